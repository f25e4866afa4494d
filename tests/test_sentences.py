"""Every sentence of a finding and a methods paragraph, checked against the table that was fitted and the result."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import logitlab
from logitlab import InputError
from logitlab.core.separation import diagnosis as separation
from logitlab.model.data_summary import data_sentences, describe_data
from logitlab.model.records import fit_record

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
        if rng.random() < 0.15:
            self.settings["correction"] = str(rng.choice(["weight", "undersample", "oversample+repair"]))
        self.model = logitlab.fit(frame, str(self.formula), self.strategy, **self.settings)
        self.result = describe_data(self.model.analysis.data) | fit_record(self.model.analysis)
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
        about_data = {key: value for key, value in self.settings.items() if key in ("missing", "weights")}
        estimates = logitlab.fit(self.frame, str(self.formula), "mle", **about_data).coefficients.estimate
        named = [term for term in names(terms) if not term.endswith("more")]
        return np.isfinite(self.rows.estimate[named]).all() and not np.isfinite(estimates[named]).any()

    def terms(self, named, smooth):
        typed = self.formula.removeprefix("y ~ ").replace("g * flag", "g + flag + g:flag").split(" + ")
        indicators = list(self.rows.index[self.rows.term.str.endswith("[missing]")])
        bent = set(self.rows.term.str.extract(r"^s\((\w+)\)")[0].dropna())
        return names(named) == typed + indicators and set(names(smooth) if smooth else ()) == bent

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
    r"Missing predictors were filled in .*?(, and each column with gaps got a term.*)?": lambda c, indicator: (
        c.has_gaps and not c.drops and bool(indicator) == ("x[missing]" in c.rows.index)
    ),
    r"Missing predictors were imputed (\d+) times .*": lambda c, times: int(times) == 3 and c.has_gaps,
    r"The model was a logistic regression on (.*?)(?:, with a smooth curve for (?:each of )?(.*))?\.": Case.terms,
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
    analysis, finding = case.model.analysis, case.result["finding"]
    details, prior = analysis.fit.details, analysis.entry.prior
    # A strategy's own words need no claim here, though those that have one must meet it.
    own = [details.outcome(analysis.fit), *details.remarks(analysis.fit), prior and prior.described]
    for sentence in sentences(finding) + sentences(case.model.methods):
        matches = [(claim, found) for pattern, claim in CLAIMS.items() if (found := re.fullmatch(pattern, sentence))]
        assert matches or any(sentence in text for text in own if text), f"unchecked: {sentence}"
        assert all(claim(case, *found.groups()) for claim, found in matches), f"false: {sentence}"
    assert finding.startswith(case.result["headline"]) and not re.search(
        r"no_finite|stopped_early|iteration_limit|\bnan\b", finding
    )
    if case.status not in ("converged", "stopped_early") or case.kind != "none":
        assert case.result["needs_attention"]
    if case.drops:
        assert case.dropped(*re.match(DROPPED, data_sentences(case.result)[1]).groups())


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

    monkeypatch.setattr(separation, "_is_proved", lambda problem: False)
    monkeypatch.setattr(separation, "find_cone", give_up)
    for strategy in ("map", "mle"):
        model = logitlab.fit(t20, "y", strategy)
        assert model.separation["kind"] == "undecided" and "it ran out of time" in model.finding
        assert not re.search("is not separated|completely separated|no finite", model.finding)
        assert ("do not rely" in model.headline) == (strategy == "mle")
