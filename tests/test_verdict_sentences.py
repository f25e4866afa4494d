"""Every finding of a verdict or a calibration, on varied seeded cases, against the numbers beside it.

A finding that has no check below fails the test, so a new one cannot go unchecked.
"""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import logitlab
from logitlab.evaluation.results import Result
from logitlab.evaluation.verdict import verdict
from logitlab.store.records import as_json, from_json
from logitlab.words import of_validation


def check_each(findings, checks):
    for one in findings:
        assert checks[one.code](**one.values), one.text
    return {one.code for one in findings}


def same(said, figure):
    return list(said) == pytest.approx(list(figure), nan_ok=True)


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
        self.verdict, self.best = content.verdict, content.verdict.reference
        self.rows = {row.title: row for row in self.verdict.differences}
        self.results = {result.title: result for result in content.results}
        self.models = {title for title, one in self.results.items() if title != "base_rate" and one.metrics}

    def unseen(self, title):
        return self.results[title].evaluation.out_of_bag or self.results[title]

    def figure(self, title, name="auc"):
        return self.results[title].figure(name)

    def loss(self, title):
        return self.unseen(title).metrics["log_loss"]

    def among(self, *standings):
        return {title for title, row in self.rows.items() if row.standing in standings} - {"base_rate"}

    def has_signal(self, title):
        return self.figure(title).lower > 0.5

    def all_below_base_rate(self):
        return all(self.loss(title) > self.loss("base_rate") for title in self.models)

    def is_sure(self, title, beaten):
        rivals = self.among("worse", "tied", "undecided")
        return title == self.best and self.rows["base_rate"].worse and rivals == beaten

    def true_flaws(self, title):
        result, about = self.results[title], self.results[title].evaluation
        ratio, slope = self.figure(title, "observed_expected"), self.figure(title, "calibration_slope")
        auc = self.figure(title)
        near_zero = self.figure(title, "events_near_zero").value
        claims = [
            (ratio.upper < 1, lambda: of_validation.flaw("too_high", ratio.value)),
            (ratio.lower > 1, lambda: of_validation.flaw("too_low", ratio.value)),
            (slope.upper < 1, lambda: of_validation.flaw("too_extreme", ratio.value)),
            (slope.lower > 1, lambda: of_validation.flaw("too_timid", ratio.value)),
            (auc.upper < 0.5, lambda: of_validation.flaw("reversed", ratio.value)),
            ("bent" in result.faults, lambda: of_validation.flaw("bent", ratio.value)),
            (near_zero >= 1, lambda: of_validation.events_near_zero(near_zero)),
            (result.status in ("no_finite_mle", "failed"), lambda: of_validation.troubled(result.status, 1, 1, None)),
        ]
        flaws = {word() for holds, word in claims if holds}
        for status, count in (("no_finite_mle", about.n_no_finite_mle), ("failed", about.n_failed)):
            flaws |= {of_validation.troubled(status, count, about.n_fits, about.kind)} if count else set()
        return flaws

    def flawed(self, standing, entries):
        return all(
            title in self.among(standing) and set(flaws) <= self.true_flaws(title) and gap == self.rows[title].mean
            for title, flaws, gap in entries
        )

    def rebalancing(self, rebalanced, plain):
        corrected = {title for title in self.models if self.results[title].correction != "none"}
        best = max(self.figure(title).value for title in corrected)
        return rebalanced == best and same(plain, max(map(self.figure, self.models - corrected)))

    def passed_over(self, leader, loss, best, for_calibration):
        row = self.rows[leader]
        is_small = row.upper >= 0 or -row.mean <= 0.005 * loss
        is_sound = not (for_calibration and self.rows[best].reasons)
        return loss == pytest.approx(self.loss(leader)) and row.mean <= 0 and is_small and is_sound

    def checks(self):
        rebalanced = all(self.results[title].correction != "none" for title in self.models)
        return {
            "best_is_clear": lambda title, has_rivals: (
                has_rivals == bool(self.among("worse")) and self.is_sure(title, self.among("worse"))
            ),
            "best_is_tied": lambda title, rivals: (
                set(rivals) == self.among("tied") and self.is_sure(title, self.among("tied", "worse"))
            ),
            "best_is_unsure": lambda title, rivals, base_rate: (
                (title, set(rivals), base_rate)
                == (self.best, self.among("undecided"), not self.rows["base_rate"].worse)
            ),
            "best_is_unsound": lambda title, troubles: (
                set(troubles) <= self.true_flaws(title)
                and self.verdict.command is None
                and all(self.loss(other) > self.loss("base_rate") for other in self.among("worse", "tied", "undecided"))
            ),
            "base_rate_is_better": lambda: self.among("worse") == self.models and self.all_below_base_rate(),
            "nothing_beats_base_rate": lambda was_compared: was_compared and self.all_below_base_rate(),
            "nothing_is_shown_better": lambda title: (
                title == self.best and self.all_below_base_rate() and not self.rows["base_rate"].worse
            ),
            "miscalibrated_in_parts": lambda noun, count, worst: (
                count == sum(bool(part.faults) for part in self.results[self.best].evaluation.parts)
            ),
            "rebalancing_spoils_all": lambda: rebalanced and self.all_below_base_rate(),
            "loss_of_best": lambda loss, base, kind: same((loss, base), map(self.loss, (self.best, "base_rate"))),
            "leader_passed_over": self.passed_over,
            "best_has_flaws": lambda title, flaws: set(flaws) <= self.true_flaws(title),
            "signal": lambda title, auc: (
                same(auc, self.figure(title)) and self.has_signal(title) == any(map(self.has_signal, self.models))
            ),
            "rebalancing_distorts": lambda: rebalanced,
            "rebalancing_and_auc": self.rebalancing,
            "ranked_out_of_bag": lambda: self.rows[self.best].log_loss == pytest.approx(self.loss(self.best)),
            "flawed_entries": self.flawed,
            "entries_failed": lambda titles: all(self.results[title].evaluation.n_failed for title in titles),
            "verdict_is_about_risks": lambda: "about risks" in self.verdict.sentences[-1],
        }


def test_every_finding_of_a_verdict_is_true_of_its_numbers():
    used = set()
    for seed in range(150):
        content = varied_comparison(seed)
        said = Said(content)
        used |= check_each(said.verdict.findings, said.checks())
        assert content.headline.startswith("Use ") and said.verdict.best == said.best
        if said.best == "base_rate":
            assert said.among("worse", "not trusted") >= said.models
        assert [row.standing for row in said.rows.values()].count("best") == 1
        for title, row in said.rows.items():
            if title in said.models:
                assert row.mean == pytest.approx(said.loss(title) - said.loss(said.best), abs=1e-9)
            assert row.standing != "worse" or row.lower > 0
            assert row.standing != "tied" or max(-row.lower, row.upper) <= 0.005 * said.loss(said.best)
        assert said.rows["base_rate"].standing != "tied" or not any(map(said.has_signal, said.models))
        assert as_json(verdict(from_json(as_json(content.results), list[Result]))) == as_json(said.verdict)
    assert used >= set(said.checks()) - {"entries_failed", "miscalibrated_in_parts"}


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


def calibration_checks(result):
    ratio, slope, auc = map(result.figure, ("observed_expected", "calibration_slope", "auc"))
    (bend,) = result.bends

    def is_close(figure):
        return figure.lower >= 0.8 and figure.upper <= 1.25

    def miscalibrated(classes):
        ((_, faults, said),) = classes
        named = ["too_extreme" if fault in ("uninformative", "too_certain") else fault for fault in faults]
        return named == result.faults and said == ratio.value and (auc.lower <= 0.5 or "uninformative" not in faults)

    return {
        "miscalibrated": miscalibrated,
        "calibration_unproven": lambda: not result.faults,
        "calibrated": lambda error, is_constant: (
            error == 0.25 and is_close(ratio) and (is_constant or is_close(slope)) and not result.faults
        ),
        "level_of_risks": lambda label, ratio, is_vague: same(ratio, result.figure("observed_expected")),
        "slope_of_risks": lambda label, slope, is_fault: (
            same(slope, result.figure("calibration_slope")) and not (is_fault and slope[1] <= 1 <= slope[2])
        ),
        "ranking_of_risks": lambda label, auc: same(auc, result.figure("auc")) and auc[1] <= 0.5,
        "bent_curve": lambda label, risk, rate: bend.p_value < 0.005 and bend.size > 0.2,
        "certain_predictions": lambda certain, wrong, rounding: (
            certain == result.metrics["certain_predictions"] and bool(wrong) == math.isinf(result.metrics["log_loss"])
        ),
    }


def test_every_finding_of_a_calibration_is_true_of_its_numbers():
    used = set()
    for seed in range(250):
        result = varied_calibration(seed)
        used |= check_each(result.findings, calibration_checks(result))
        faults, (_, lower, upper) = result.faults, result.figure("observed_expected")
        assert result.headline.lower().startswith(result.calibration_verdict)
        assert (result.calibration_verdict == "miscalibrated") == bool(faults) == result.needs_attention
        assert upper < 1 if "too_high" in faults else not upper < 0.95
        assert not lower <= 1 if "too_low" in faults else not lower > 1.05
    assert used == set(calibration_checks(result))


@pytest.mark.parametrize(
    ("ratio", "level", "flaw"),
    [
        (0.8, "25% too high", "over-predicts by 25%"),
        (1.25, "20% too low", "under-predicts by 20%"),
        (0.2, "5.0 times too high", "over-predicts fivefold"),
        (30, "30 times too low", "under-predicts 30-fold"),
        (0, "too high", "over-predicts"),
    ],
)
def test_observed_over_expected_is_worded_as_the_error_in_the_risks(ratio, level, flaw):
    said = of_validation.flaw("too_high" if ratio < 1 else "too_low", ratio)
    assert (of_validation.level_text(ratio), said) == (level, flaw)
