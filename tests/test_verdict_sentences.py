"""Every sentence of a verdict or a calibration, on varied seeded cases, against the numbers beside it.

A sentence that no check below recognises fails the test, so a new one cannot go unchecked.
"""

import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import logitlab
from logitlab.evaluation.verdict import verdict
from logitlab.store.records import as_json

NUMBER = r"(-?[\d.,]+(?:e[-+]\d+)?|-?inf)"
FIGURE = rf"{NUMBER}(?: \({NUMBER} to {NUMBER}\))?"


def reads(text, value):
    """Whether the value, rounded as the text is, gives the text."""
    decimals = len(text.partition(".")[2])
    printed = float(text.replace(",", ""))
    return printed == pytest.approx(value, abs=0.5001 * 10**-decimals if "e" not in text else 0.06 * abs(value))


def shows(texts, result, name):
    values = [result["metrics"][name], *result["metric_intervals"][name]]
    return all(math.isnan(value) if text is None else reads(text, value) for text, value in zip(texts, values))


def named(listed):
    return set(re.split(r", | and ", listed))


def check_each(sentences, checks):
    used = set()
    for sentence in sentences:
        matches = [(pattern, match) for pattern in checks if (match := re.fullmatch(pattern, sentence))]
        assert len(matches) == 1, f"unchecked: {sentence}"
        ((pattern, match),) = matches
        assert checks[pattern](*match.groups()), sentence
        used.add(pattern)
    return used


def varied_comparison(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.choice([40, 120, 400, 1500]), rng.integers(1, 7)
    X = rng.normal(size=(n, p))
    z = rng.choice([0, 0.3, 1, 4]) * X[:, 0] + rng.choice([-2.5, -1, 0])
    y = rng.random(n) < expit(z)
    y[:6] = [0, 1] * 3
    if p > 4:
        X[:, -1] = y & (np.arange(n) < 12)  # a flag with only events
    risks = expit(rng.choice([-1, 0.3, 1, 3]) * z + rng.choice([-1, 0, 0, 1]))
    table = pd.DataFrame(X).add_prefix("x").assign(y=y.astype(int), site=np.arange(n) // 2 % 3, score=risks)
    menu = [
        "mle",
        "firth",
        "flic",
        {"name": "map", "label": "tight", "prior": {"sd": 0.05}},
        {"column": "score"},
        "map",
    ]
    entries = [menu[k] for k in rng.choice(len(menu), rng.integers(1, 4), replace=False)]
    validations = [{"folds": 3, "repeats": 1}] * 4 + [{"centres": "site"}, {"time": "x0", "folds": 3}, {"bootstrap": 4}]
    settings = validations[rng.integers(len(validations))]
    if entries != [{"column": "score"}]:
        settings = settings | {"corrections": [None, None, None, ["weight"], ["none", "weight"]][rng.integers(5)]}
    return logitlab.compare(table, f"y ~ {' + '.join(table.columns[:p])}", entries, workers=1, **settings).content


class Said:
    """What a comparison's numbers allow its verdict to say."""

    def __init__(self, content):
        self.verdict, self.best = content["verdict"], content["verdict"]["reference"]
        self.rows = {row["title"]: row for row in self.verdict["differences"]}
        self.results = {result["title"]: result for result in content["results"]}
        self.unseen = {title: one["evaluation"].get("out_of_bag", one) for title, one in self.results.items()}
        self.shown = self.results | {title: one for title, one in self.unseen.items() if self.is_flattered(title)}
        self.models = {title for title, one in self.results.items() if title != "base_rate" and one["metrics"]}

    def loss(self, title):
        return self.unseen[title]["metrics"]["log_loss"]

    def among(self, *standings):
        return {title for title, row in self.rows.items() if row["standing"] in standings} - {"base_rate"}

    def has_signal(self, title):
        return self.shown[title]["metric_intervals"]["auc"][0] > 0.5

    def is_flattered(self, title):
        return self.results[title]["metrics"].get("auc", 0) > self.unseen[title]["metrics"].get("auc", 0) + 0.07

    def all_below_base_rate(self):
        return all(self.loss(title) > self.loss("base_rate") for title in self.models)

    def is_sure(self, title, beaten):
        rivals = self.among("worse", "tied", "undecided")
        return title == self.best and self.rows["base_rate"]["standing"] == "worse" and rivals == beaten

    def unproven(self, title, others):
        open_rows = self.among("undecided") | ({"the base rate"} if not self.rows["base_rate"]["worse"] else set())
        return title == self.best and named(others) == open_rows

    def reason_holds(self, title, reason):
        result, row = self.results[title], self.rows[title]
        figures = self.shown[title]
        metrics, limits, about = figures["metrics"], figures.get("metric_intervals"), result["evaluation"]
        counts = {"separated": "n_no_finite_mle", "failed": "n_failed"}
        statuses = {"separated": "no_finite_mle", "failed": "failed"}
        checks = {
            rf"over-predicts by {NUMBER}%": lambda size: (
                limits["observed_expected"][1] < 1 and reads(size, 100 / metrics["observed_expected"] - 100)
            ),
            rf"under-predicts by {NUMBER}%": lambda size: (
                limits["observed_expected"][0] > 1 and reads(size, 100 - 100 / metrics["observed_expected"])
            ),
            r"over-predicts \S+fold": lambda: (
                limits["observed_expected"][1] < 1 and metrics["observed_expected"] < 0.52
            ),
            r"under-predicts \S+fold": lambda: (
                limits["observed_expected"][0] > 1 and metrics["observed_expected"] > 1.9
            ),
            r"risks too extreme": lambda: limits["calibration_slope"][1] < 1,
            r"risks too close to the average": lambda: limits["calibration_slope"][0] > 1,
            r"ranks the rows backwards": lambda: limits["auc"][1] < 0.5,
            rf"gave a near-zero risk to {NUMBER} of the events": lambda n: reads(n, metrics["events_near_zero"]),
            rf"ranks worse, AUC {NUMBER} against {NUMBER}": lambda own, best: (
                reads(own, self.shown[title]["metrics"]["auc"])
                and reads(best, self.shown[self.best]["metrics"]["auc"])
                and float(own) < float(best)
            ),
            rf"log loss higher by {NUMBER}": lambda gap: reads(gap, row["mean"]) and row["lower"] > 0,
            r"(separated|failed) in (\d+) of (\d+) \w+": lambda kind, count, fits: (
                (about[counts[kind]], about["n_fits"]) == (int(count), int(fits))
            ),
            r"(separated|failed) on the whole data": lambda kind: result["status"] == statuses[kind],
        }
        return bool(check_each(reason.split("; "), checks))

    def described(self, text, *standings):
        groups = [group.split(": ") for group in re.split(r"\. (?=[a-z])", text)]
        listed = [(title, reason) for titles, reason in groups for title in named(titles)]
        return all(title in self.among(*standings) and self.reason_holds(title, reason) for title, reason in listed)

    def rebalancing_gain(self, gain, after, *before):
        aucs = {title: self.shown[title]["metrics"]["auc"] for title in self.models}

        def figure(title):
            return aucs[title], self.shown[title]["metric_intervals"]["auc"]

        plain = max((title for title in aucs if self.results[title]["correction"] == "none"), key=figure)
        best = max(auc for title, auc in aucs.items() if self.results[title]["correction"] != "none")
        higher = best > self.shown[plain]["metric_intervals"]["auc"][1]
        return reads(after, best) and shows(before, self.shown[plain], "auc") and higher == (gain == "a higher")

    def checks(self):
        rebalanced = all(self.results[title]["correction"] != "none" for title in self.models)
        return {
            r"Use (.+): it is clearly better than every other sound entry\.": lambda title: (
                self.among("worse") and self.is_sure(title, self.among("worse"))
            ),
            r"Use (.+): it is the only sound entry here, and it beats the base rate\.": lambda title: self.is_sure(
                title, set()
            ),
            r"Use (.+), though the choice matters little: (.+) (?:is|are) shown to be as good\.": lambda title, tied: (
                named(tied) == self.among("tied") and self.is_sure(title, self.among("tied", "worse"))
            ),
            r"Use (.+), though it is no sure choice: the data cannot tell it from (.+)\.": self.unproven,
            r"Use (.+) only with caution: no sound entry beat the base rate, and it (?:was )?(.+)\.": lambda title, _: (
                title == self.best
                and self.verdict["command"] is None
                and all(self.loss(other) > self.loss("base_rate") for other in self.among("worse", "tied", "undecided"))
            ),
            r"Use the base rate for now: every other entry is clearly worse\.": lambda: (
                self.among("worse") == self.models and self.all_below_base_rate()
            ),
            r"Use the base rate for now: on rows .*, no entry predicted as well as the base rate\.": (
                self.all_below_base_rate
            ),
            r"Use none of these as they are: rebalancing makes .*": lambda: rebalanced and self.all_below_base_rate(),
            rf"Its \S+ log loss is {NUMBER}, against {NUMBER} for the base rate\.": lambda own, base: (
                reads(own, self.loss(self.best)) and reads(base, self.loss("base_rate"))
            ),
            rf"(.+) scored {NUMBER}, too small a lead to go by, and (.+) (shows no|has the) .*": (
                lambda leader, loss, title, why: (
                    reads(loss, self.loss(leader))
                    and self.rows[leader]["mean"] <= 0
                    and (self.rows[leader]["upper"] >= 0 or -self.rows[leader]["mean"] <= 0.005 * self.loss(leader))
                    and (why == "has the" or not self.rows[title]["reasons"])
                )
            ),
            r"(.+) has flaws of its own: (.+)\.": lambda title, flaws: self.reason_holds(title, flaws),
            r"Compare it with map or firth, .*": lambda: self.verdict["certainty"] == "caution",
            rf"The predictors do carry a signal: (.+) has an AUC of {FIGURE}\.": lambda title, *auc: (
                shows(auc, self.shown[title], "auc") and float(auc[1]) > 0.5
            ),
            rf"These rows show no clear signal: the highest AUC is {FIGURE}, for (.+)\.": lambda *said: (
                shows(said[:3], self.shown[said[3]], "auc") and not any(map(self.has_signal, self.models))
            ),
            r"Every entry rebalances the classes, .* corrections=none, or with corrections=weight\+repair .*": (
                lambda: rebalanced
            ),
            rf"Rebalancing the classes gives (.+) AUC: at best {NUMBER}, against {FIGURE} without\.": (
                self.rebalancing_gain
            ),
            r"Entries are ranked on the rows that each resample left out, .*": lambda: (
                self.rows[self.best]["log_loss"] == pytest.approx(self.loss(self.best))
            ),
            r"The bootstrap corrects too little for (.+), whose .*": lambda titles: all(
                map(self.is_flattered, named(titles))
            ),
            r"Shown to be as good: (.+)\.": lambda tied: named(tied) == self.among("tied"),
            r"Not shown to be worse, but with clear flaws — (.+)\.": lambda text: self.described(
                text, "tied", "undecided"
            ),
            r"Worse — (.+)\.": lambda text: self.described(text, "worse"),
            r"Not to be trusted here — (.+)\.": lambda text: self.described(text, "not trusted"),
        }


def test_every_sentence_of_a_verdict_is_true_of_its_numbers():
    used = set()
    for seed in range(150):
        content = varied_comparison(seed)
        said = Said(content)
        used |= check_each(said.verdict["sentences"], said.checks())
        assert said.verdict["sentences"][0].startswith("Use ") and said.verdict["best"] == said.best
        assert said.loss(said.best) <= said.loss("base_rate") + 1e-12
        assert [row["standing"] for row in said.rows.values()].count("best") == 1
        for title, row in said.rows.items():
            if title in said.models:
                assert row["mean"] == pytest.approx(said.loss(title) - said.loss(said.best), abs=1e-9)
            assert row["standing"] != "worse" or row["lower"] > 0
            assert row["standing"] != "tied" or max(-row["lower"], row["upper"]) <= 0.005 * said.loss(said.best)
        assert said.rows["base_rate"]["standing"] != "tied" or not any(map(said.has_signal, said.models))
        assert as_json(verdict(as_json(content["results"]))) == as_json(said.verdict)
    assert used == set(said.checks())


def varied_calibration(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([15, 100, 1000, 6000])
    z = rng.normal(rng.choice([-3, -1, 0, 2]), rng.choice([0, 0.5, 1.5, 1.5]), n)
    centred = z - z.mean()
    truth = z + rng.choice([-1.5, -0.3, 0, 0, 0, 0.3]) + rng.choice([-2, -0.5, 0, 0, 0, 0.6]) * centred
    y = rng.random(n) < expit(truth + rng.choice([0, 0, 0, 0.3]) * centred**2)
    y[:2] = [0, 1]
    roles = [{}, {}, {}, {"weights": rng.uniform(1, 3, n)}, {"groups": rng.integers(8, size=n)}][rng.integers(5)]
    return logitlab.calibrate(y.astype(int), expit(z).round(rng.choice([1, 8, 8, 8])), **roles).content


def level_is(words, ratio):
    size, unit, direction = re.fullmatch(rf"(?:{NUMBER}(%| times) )?too (high|low)", words).groups()
    if size is not None and not reads(size, 100 * abs(1 / ratio - 1) if unit == "%" else max(ratio, 1 / ratio)):
        return False
    return (direction == "high") == (ratio < 1)


def calibration_checks(result):
    metrics, limits, faults = result["metrics"], result["metric_intervals"], result["faults"]
    ratio, slope, (bend,) = limits["observed_expected"], limits["calibration_slope"], result["bends"]
    shapes = {"too extreme": "too_extreme", "too close to the average": "too_timid"}

    def lists_the_faults(listed):
        levels = [words.removesuffix(" on average") for words in named(listed) if words.endswith(" on average")]
        said = {shapes.get(words, words) for words in named(listed) if not words.endswith(" on average")}
        said |= {f"too_{words.split()[-1]}" for words in levels}
        return said == set(faults) and all(level_is(words, metrics["observed_expected"]) for words in levels)

    def is_close(interval):
        return interval[0] >= 0.8 and interval[1] <= 1.25

    return {
        r"Miscalibrated: the risks are (.+)": lists_the_faults,
        r"Inconclusive: these rows show no clear fault .*": lambda: not faults,
        r"Calibrated: the intervals rule out an error of more than 25% in the risks' level": lambda: is_close(ratio),
        r"Calibrated: .* level or spread, and the curve has no clear bend": lambda: (
            is_close(ratio) and is_close(slope) and not faults
        ),
        rf"Observed over expected events is {FIGURE}": lambda *said: shows(said, result, "observed_expected"),
        rf"Observed over expected events is {FIGURE}, so on average they may be anywhere from (.+) to (.+)": (
            lambda *said: shows(said[:3], result, "observed_expected") and all(map(level_is, said[3:], ratio))
        ),
        rf"The calibration slope is {FIGURE}": lambda *said: shows(said, result, "calibration_slope"),
        r"These outcomes give no finite calibration slope": lambda: not math.isfinite(metrics["calibration_slope"]),
        rf"High and low risks are (further|closer) .*, with a slope of {FIGURE}": lambda way, *said: (
            shows(said, result, "calibration_slope")
            and (float(said[2]) < 1 if way == "further" else float(said[1]) > 1)
        ),
        rf"Higher risks go with fewer events, with an AUC of {FIGURE}": lambda *said: (
            shows(said, result, "auc") and float(said[2]) < 0.5
        ),
        rf"No one slope fits: .* the mean risk is {NUMBER}% and the rate {NUMBER}%": lambda risk, rate: (
            bend["p_value"] < 0.005 and reads(risk, 100 * bend["risk"]) and reads(rate, 100 * bend["rate"])
        ),
        r"Some outcomes that were called impossible happened": lambda: metrics["certain_and_wrong"] > 0,
        rf"{NUMBER} prediction(?: is|s are) exactly 0 or 1, and {NUMBER} of those (?:is|are) wrong(.*)": (
            lambda certain, wrong, rest: (
                reads(certain, metrics["certain_predictions"])
                and reads(wrong, metrics["certain_and_wrong"])
                and bool(rest) == math.isinf(metrics["log_loss"])
            )
        ),
        r"The calibration intercept and slope are fitted on the others": lambda: metrics["certain_predictions"] > 0,
    }


def test_every_sentence_of_a_calibration_is_true_of_its_numbers():
    used = set()
    for seed in range(250):
        result = varied_calibration(seed)
        used |= check_each(result["finding"].removesuffix(".").split(". "), calibration_checks(result))
        faults, (lower, upper) = result["faults"], result["metric_intervals"]["observed_expected"]
        assert result["finding"].lower().startswith(result["calibration_verdict"])
        assert (result["calibration_verdict"] == "miscalibrated") == bool(faults)
        assert upper < 1 if "too_high" in faults else not upper < 0.95
        assert not lower <= 1 if "too_low" in faults else not lower > 1.05
    assert used == set(calibration_checks(result))
