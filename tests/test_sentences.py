"""Every sentence of a finding and a methods paragraph, checked against the table that was fitted and the result."""

import json
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import logitlab
from logitlab import InputError
from logitlab.model.conclusions import data_sentences
from logitlab.separation import diagnosis as separation
from logitlab.store.records import as_dict, shareable
from logitlab.words import of_fits

CASES, BATCHES = 300, 6
STRATEGIES = [
    ("mle", {}),
    ("mle", {"interval": "wald"}),
    ("firth", {}),
    ("flic", {}),
    ("map", {}),
    ("map", {"prior_sd": 2.5}),
    ("adaptive", {}),
    ("elastic_net", {"penalty": 0.02}),
    ("capped", {"max_iter": 20}),
    ("early_stopping", {"max_iter": 100}),
]
FORMULAS = ["y ~ x", "y ~ x + g", "y ~ x + z + flag", "y ~ g * flag", "y ~ x + copy + g", "y ~ rcs(x, 3) + flag"]
NUMBER = r"([\d,.]+)"


def number(text):
    return float(text.replace(",", ""))


def names(text):
    return re.split(r", (?!3\))| and ", text)


class Case:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        n = int(rng.choice([14, 30, 80, 250]))
        frame = pd.DataFrame({"x": rng.normal(size=n).round(2), "z": rng.exponential(size=n).round(2)})
        frame["g"], frame["flag"] = rng.choice(list("abc"), n, p=[0.6, 0.3, 0.1]), (rng.random(n) < 0.3).astype(int)
        frame["y"] = (rng.random(n) < expit(rng.choice([0.5, 2, 30]) * frame.x - rng.choice([0, 1.5]))).astype(int)
        frame["copy"], frame["w"] = 2 * frame.x, 1
        self.formula, (self.strategy, settings) = rng.choice(FORMULAS), STRATEGIES[rng.integers(len(STRATEGIES))]
        self.settings = dict(settings)
        if rng.random() < 0.4:
            frame.loc[rng.random(n) < rng.choice([0.03, 0.15, 0.4]) * (1 + frame.y * rng.integers(2)), "x"] = np.nan
            self.settings["missing"] = str(rng.choice(["drop", "drop", "impute", "indicator", "multiple"]))
            if self.settings["missing"] == "multiple":
                self.settings["imputations"] = 3
        if rng.random() < 0.2:
            frame["w"], self.settings["weights"] = rng.integers(1, 5, n), "w"
            self.settings["weights_are"] = "counts"
        if rng.random() < 0.15:
            self.settings["correction"] = str(rng.choice(["weight", "undersample", "oversample+repair"]))
        self.model = logitlab.fit(frame, str(self.formula), self.strategy, **self.settings)
        self.result = as_dict(self.model.content)
        self.has_gaps = "x" in self.formula.replace("rcs", "") and frame.x.isna().any()
        self.drops = self.has_gaps and self.settings["missing"] == "drop"
        self.frame, self.kept = frame, frame.dropna() if self.drops else frame
        self.rows = self.model.coefficients
        self.kind, self.status = self.result["separation"]["kind"], self.result["status"]
        self.corrected = "correction" in self.settings

    def rate(self, rows):
        return pytest.approx(100 * np.average(rows.y, weights=rows.w), rel=6e-3)

    def dropped(self, gone, total, share, rate, kept_rate):
        left_out = self.frame.drop(self.kept.index)
        counts = (number(gone), number(total)) == (len(left_out), len(self.frame))
        rates = number(rate) == self.rate(left_out) and number(kept_rate) == self.rate(self.kept)
        return counts and rates and number(share) == pytest.approx(100 * len(left_out) / len(self.frame), rel=6e-3)

    def explained(self, extent, clauses):
        for clause in clauses.split("; "):
            if rule := re.fullmatch(r"(?:all ([\d,]+)|the one) \w+ with (.*) (?:are|is an?) (non-)?events?", clause):
                condition = re.sub(r" = ([a-c])\b", r" = '\1'", rule[2]).replace(" = ", " == ")
                rows = self.kept.query(condition.replace(" missing", ".isna()"), engine="python")
                assert rows.w.sum() == number(rule[1] or "1") and (rows.y == (not rule[3])).all(), clause
            elif counted := re.search(r"perfectly in (all )?(?:a further )?([\d,]+) rows?$", clause):
                assert (number(counted[2]) == len(self.kept)) == bool(counted[1]), clause
            else:
                assert self.corrected and "resampled rows" in clause, clause
        return self.kind == ("quasi" if extent else "complete")

    def diverging(self, sign, terms):
        return all(self.rows.estimate[term] == float(sign) for term in names(terms) if not term.endswith("more"))

    def unbounded_without_a_penalty(self, terms):
        if self.corrected or "imputations" in self.settings:
            return self.kind in ("quasi", "complete")
        about_data = {
            key: value for key, value in self.settings.items() if key in ("missing", "weights", "weights_are")
        }
        estimates = logitlab.fit(self.frame, str(self.formula), "mle", **about_data).coefficients.estimate
        named = [term for term in names(terms) if not term.endswith("more")]
        return np.isfinite(self.rows.estimate[named]).all() and not np.isfinite(estimates[named]).any()

    def terms(self, named):
        typed = self.formula.removeprefix("y ~ ").replace("rcs(x, 3)", "x").replace("g * flag", "g + flag + g:flag")
        levels = sorted(set(self.kept.g))
        words = {"g": f"g ({len(levels)} levels, against {levels[0]})", "g:flag": "the interaction of g with flag"}
        return re.split(r", (?!against)| and ", named) == [words.get(term, term) for term in typed.split(" + ")]

    def bends(self, clauses):
        smooth = set(self.rows.term.str.extract(r"^s\((\w+)\)")[0].dropna())
        for clause in clauses.split("; "):
            subject, shape = re.split(" (?:each )?entered as ", clause)
            if knots := re.fullmatch("a restricted cubic spline with knots at (.*)", shape):
                (state,) = (state for key, state in self.model.scorer.encoding.state.items() if "rcs" in key)
                assert subject == "x" and list(map(float, names(knots[1]))) == pytest.approx(state["knots"], 1e-5)
            else:
                assert set(names(subject)) == smooth
        return True

    def analysed(self, rows, observations, events, share):
        counts = [number(rows), number(observations or rows), number(events)]
        expected = [len(self.kept), self.kept.w.sum(), self.kept.w @ self.kept.y]
        return counts == expected and number(share) == self.rate(self.kept)


DROPPED = rf"{NUMBER} of {NUMBER} rows \({NUMBER}%\) \w+ left out for missing values, with an event rate of {NUMBER}% against {NUMBER}% in those kept"  # noqa: E501
CLAIMS = {
    r"The fit converged\.": lambda c: c.status == "converged",
    r"The fit did not converge.*": lambda c: c.status in ("failed", "iteration_limit"),
    r"There is no finite maximum-likelihood estimate, .*: use strategy=.*": lambda c: (
        not np.isfinite(c.rows.estimate).all()
    ),
    r"The data was separated, so that some estimates were infinite\.": lambda c: c.status == "no_finite_mle",
    r"The data was separated, .* no finite estimate for (.*)\.": Case.unbounded_without_a_penalty,
    r"The (?:data|resampled data|completed table .*) is not separated\.": lambda c: (
        c.kind == "none" and c.status != "no_finite_mle"
    ),
    r"The (?:data|resampled data|completed table .*) is (quasi-)?completely separated: (.*)\.": Case.explained,
    r"Diverging to ([+-]inf): (.*)\.": Case.diverging,
    r"Not finite, and of no fixed sign: (.*)\.": lambda c, terms: c.rows.estimate[names(terms)].isna().all(),
    r"Predictions come from the last iterate\.": lambda c: c.status == "no_finite_mle",
    r"The estimates are finite, but .* limits the size of (.*): (?:do not )?quote .*": Case.unbounded_without_a_penalty,
    r"Aliased \(.*\) and (left out|shared out by the strategy): (.*)\.": lambda c, action, terms: (
        c.rows.estimate[names(terms)].isna().all() == (action == "left out")
    ),
    r"There are more terms than rows, so (\d+) \w+ aliased .*": lambda c, count: (
        c.model.analysis.fit.whole.rows < len(c.rows) and int(count) == len(c.result["aliased"])
    ),
    rf"(?:Before that, )?{DROPPED}.*": Case.dropped,
    r"Rebalancing the classes miscalibrates the risks.*": lambda c: (
        c.corrected and "repair" not in c.settings["correction"]
    ),
    r"(\d+) of (\d+) slopes are not zero\.": lambda c, some, slopes: (
        (int(some), int(slopes)) == (np.count_nonzero(c.rows.estimate[1:]), len(c.rows) - 1)
    ),
    r"Descent was cut at (\d+) steps.*": lambda c, steps: c.result["convergence"]["step"][-1] == int(steps) == 20,
    r".* \(still moving: (.*)\); .*": lambda c, terms: (
        terms == "none by much" or (c.rows.note[[t for t in names(terms) if "more" not in t]] == "still moving").all()
    ),
    r"Descent had not stopped by its limit of (\d+) steps.*": lambda c, steps: (
        c.status == "iteration_limit" and c.result["convergence"]["step"][-1] == int(steps)
    ),
    r".* kept step (\d+), the best on validation.*": lambda c, step: (
        np.argmin(c.result["convergence"]["validation_log_loss"]) == int(step)
    ),
    rf"A sample size of {NUMBER} is far below the {NUMBER} rows.*": lambda c, size, needed: (
        number(size) == c.kept.w.sum() < number(needed) / 2
    ),
    rf"We analysed {NUMBER} rows(?: that count {NUMBER} observations)?, of which {NUMBER} \({NUMBER}%\) had the event \(y = 1\)\.": Case.analysed,  # noqa: E501
    r"No value was missing\.": lambda c: not c.has_gaps,
    r"Missing predictors were filled in .*?(, and each predictor with gaps got a term.*)?": lambda c, indicator: (
        c.has_gaps and not c.drops and bool(indicator) == ("x[missing]" in c.rows.index)
    ),
    r"Missing predictors were imputed (\d+) times .*": lambda c, times: int(times) == 3 and c.has_gaps,
    r"The model was a logistic regression on (.*)\.": Case.terms,
    r"Of these, (.*)\.": Case.bends,
    r"Values were missing for x in (\d+) rows? \((.*)%\)\.": lambda c, rows, share: (
        int(rows) == c.frame.x.isna().sum() and float(share) == pytest.approx(100 * c.frame.x.isna().mean(), rel=6e-3)
    ),
    r"It was fitted by (.*)\.": lambda c, method: (method == "maximum likelihood") == (c.strategy == "mle"),
    r"No intervals are given\.|.*(?:no|No standard) (?:valid )?interval.*|For intervals, use .*": lambda c: (
        c.rows.lower.isna().all()
    ),
    r"The 95% intervals (.*)\.": lambda c, how: (
        c.rows.lower.notna().any()
        and (
            "Wald" not in how
            or np.allclose((c.rows.upper - c.rows.estimate - 1.959964 * c.rows.se).dropna(), 0, atol=1e-3)
        )
    ),
    r"The (?:classes were weighted|common class was undersampled|rare class was oversampled).*?( corrected back)?\.": (
        lambda c, repair: c.corrected and bool(repair) == ("repair" in c.settings["correction"])
    ),
    r"Performance was not validated\.": lambda c: not c.model.metrics,
    r"We used logitlab (\S+) on Python .* NumPy (\S+),.*": lambda c, *found: (
        found == (logitlab.__version__, np.__version__)
    ),
}


def sentences(text):
    return re.split(r"(?<=\.) (?=[A-Z\d]|\w+=)", text)


def check(case):
    model, analysis = case.model, case.model.analysis
    # The words of a strategy or of its intervals need no claim here, though those that have one must meet it.
    own = [one.text for one in model.findings if not hasattr(of_fits, one.code)]
    own += [analysis.entry.prior and analysis.entry.prior.described, getattr(analysis, "described", "")]
    for sentence in sentences(model.finding) + sentences(model.methods):
        matches = [(claim, found) for pattern, claim in CLAIMS.items() if (found := re.fullmatch(pattern, sentence))]
        assert matches or any(sentence in text for text in own if text), f"unchecked: {sentence}"
        assert all(claim(case, *found.groups()) for claim, found in matches), f"false: {sentence}"
    assert model.finding.startswith(model.headline) and model.headline == case.result["headline"]
    assert not re.search(r"no_finite|stopped_early|iteration_limit|\bnan\b", model.finding)
    if case.status not in ("converged", "stopped_early") or case.kind == "complete":
        assert model.needs_attention and case.result["needs_attention"]
    if case.drops:
        assert re.search(DROPPED, model.finding) and "left out" in data_sentences(model.content)[0]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_sentence_is_true(batch):
    cases = {}
    for seed in range(batch, CASES, BATCHES):
        with suppress(InputError):  # such as a sample with no event
            cases[seed] = Case(seed)
    assert len(cases) > 0.8 * CASES / BATCHES
    for seed, case in cases.items():
        try:
            check(case)
        except AssertionError as error:
            pytest.fail(f"seed {seed}, {case.formula}, {case.strategy}, {case.settings}: {error}")


def test_rows_that_were_dropped_and_differ_lead_the_finding():
    frame = pd.DataFrame({"x": np.arange(200.0) % 7, "y": np.arange(200) % 10 == 0})
    frame.loc[150:, "y"], frame.loc[150:, "x"] = np.arange(50) < 20, np.nan
    headline = logitlab.fit(frame, "y", "mle").headline
    assert headline.startswith(
        "50 of 200 rows (25%) were left out for missing values, with an event rate of 40% against 10%"
    )
    assert "not typical" in headline and "data.missing=multiple" in headline


def test_an_undecided_diagnosis_claims_nothing_either_way(t20, monkeypatch):
    def give_up(*arguments):
        raise separation.Undecided("it ran out of time")

    monkeypatch.setattr(separation, "is_proved", lambda problem: False)
    monkeypatch.setattr(separation, "find_cone", give_up)
    for strategy in ("map", "mle"):
        model = logitlab.fit(t20, "y", strategy)
        assert model.separation["kind"] == "undecided" and "it ran out of time" in model.finding
        assert not re.search("is not separated|completely separated|no finite", model.finding)
        assert ("do not rely" in model.headline) == (strategy == "mle")


def table_of(kind):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=120), "z": rng.normal(size=120), "g": rng.choice(list("abcdef"), 120)})
    frame["y"] = (rng.random(120) < expit(frame.x - 1)).astype(int)
    frame["w"] = rng.uniform(0.5, 3, 120)
    if kind == "separated":
        frame["y"] = (frame.x > 0.5).astype(int)
    elif kind == "classes":
        frame["y"] = pd.cut(frame.x, [-9, -0.5, 0.8, 9], labels=list("uvw")).astype(str)
    elif kind == "gaps":
        frame.loc[:39, "x"] = np.nan
    return frame


ADVISED = [
    ("separated", "y ~ x + z", {"strategy": "mle"}),
    ("separated", "y ~ x + z", {"strategy": "mle", "interval": "wald"}),
    ("separated", "y ~ x + z", {"strategy": "mle", "weights": "w"}),
    ("separated", "y ~ x + z", {"strategy": "mle", "offset": "z", "correction": "undersample"}),
    ("separated", "y ~ x + z", {"strategy": "adaptive"}),
    ("separated", "y ~ x + (1|g)", {"strategy": "adaptive"}),
    ("separated", "y ~ x + z", {"strategy": "elastic_net"}),
    ("separated", "y ~ x + z", {"strategy": "early_stopping"}),
    ("classes", "y ~ x + z", {"strategy": "mle", "multiclass": "softmax"}),
    ("classes", "y ~ x + z", {"strategy": "mle", "multiclass": "ovr"}),
    ("classes", "y ~ z", {"multiclass": "softmax", "correction": "weight"}),
    ("classes", "y ~ z", {"multiclass": "ovr", "correction": "weight"}),
    ("gaps", "y ~ x + z", {}),
    ("gaps", "y ~ s(x) + (1|g)", {"weights": "w"}),
    ("gaps", "y ~ x + z", {"strategy": "elastic_net", "correction": "smote"}),
    ("plain", "y ~ x + z + g", {"strategy": "firth", "correction": "oversample"}),
]


@pytest.mark.parametrize(("kind", "formula", "settings"), ADVISED, ids=str)
def test_every_next_step_runs_on_that_model_and_cures_what_it_was_for(kind, formula, settings):
    frame = table_of(kind)
    advice = [(one, step) for one in logitlab.fit(frame, formula, **settings).findings for step in one.next_steps]
    assert any(one.needs_attention for one, _ in advice)
    for one, step in advice:
        if step.get("task") == "plan":
            assert logitlab.plan(**from_command_line({key: step[key] for key in step if key != "task"}))["n"] > 120
            continue
        after = logitlab.fit(frame, formula, **settings | from_command_line(step))
        assert one not in after.findings and after.status != "failed", step


def from_command_line(step):
    return {key.replace("prior.", "prior_").rpartition(".")[2]: value for key, value in step.items()}


def test_miscalibration_on_held_out_rows_is_the_headline_everywhere(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 30))).add_prefix("x")
    frame["y"] = (rng.random(200) < expit(frame.x0)).astype(int)
    model = logitlab.fit(frame, "y", "mle", folds=5, repeats=1)
    assert (model.status, model.calibration_verdict, model.faults) == ("converged", "miscalibrated", ["too_extreme"])
    assert "too extreme" in model.headline and model.needs_attention and model.result["needs_attention"]
    model.save(tmp_path / "model.json")
    stored = json.loads((tmp_path / "model.json").read_text())
    assert model.headline == model.result["headline"] == stored["headline"] == shareable(model.content).headline
    assert logitlab.load(tmp_path / "model.json").headline == model.headline


def test_one_separated_row_in_a_good_model_is_only_a_note():
    frame = table_of("plain")
    frame.loc[0, "g"] = "rare"
    model = logitlab.fit(frame, "y ~ x + g")
    assert not model.needs_attention and "the one row with g = rare" in model.finding
    assert "rare is" not in shareable(model.content).finding


@pytest.mark.parametrize("strategy", ["map", "mle", "firth", "adaptive", "laplace", "elastic_net"])
def test_an_ordinary_fit_says_little_before_its_table(strategy):
    model = logitlab.fit(table_of("plain"), "y ~ x + z", strategy, folds=3, repeats=1)
    first = [one.text for one in model.findings if one.severity in ("fault", "caution", "answer")]
    assert not model.needs_attention and len(" ".join([data_sentences(model.content)[0], *first]).split()) <= 40
