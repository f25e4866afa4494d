"""A strategy with its prior, class correction and multiclass scheme: all that is needed to fit a problem."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np

from logitlab.core.fit import Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.core.separation import diagnose
from logitlab.core.softmax import SoftmaxProblem
from logitlab.errors import InputError
from logitlab.settings import Settings, choice, flag, group_defaults, merged, number, root_defaults
from logitlab.strategies import corrections

BASE_RATE = "base_rate"
SHARED = ("correction", "repair", "population_prevalence", "multiclass", "smote_amount")  # beside the prior
SHORTHANDS: dict[str, Settings] = {
    "map_tuned": {"name": "map", "prior": {"sd": "auto"}},
    "lasso": {"name": "elastic_net", "l1_ratio": 1.0},
}
_WORST_FIRST = ("failed", "no_finite_mle", "unreliable", "iteration_limit", "stopped_early", "converged")


def keyed_rng(*key: Any) -> np.random.Generator:
    """Randomness that depends on the key alone, never on what else ran or in what order."""
    return np.random.default_rng([part if isinstance(part, int) else zlib.crc32(str(part).encode()) for part in key])


class _LazyRng:
    """Most strategies draw nothing, and seeding a generator would be a tenth of a small fit."""

    def __init__(self, *key: Any) -> None:
        self._key = key

    @cached_property
    def _generator(self) -> np.random.Generator:
        return keyed_rng(*self._key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


class _BaseRate:
    """No predictors: the yardstick in a comparison."""

    softmax = wide = True

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return Fit("converged", problem, problem.intercept_only(), no_intervals="The base rate has no coefficients.")


@cache
def _strategy_class(name: str) -> tuple[Any, bool]:
    kind = import_module(f"logitlab.strategies.{name}").Strategy
    return kind, any(field.name == "prior" for field in fields(kind))


@dataclass(frozen=True)
class Recipe:
    label: str
    name: str
    options: Settings
    strategy: Any
    prior: Prior | None = None
    correction: str = "none"
    repair: bool = False
    population_prevalence: float | None = None
    multiclass: str | None = None
    smote_amount: str = "exact"

    @classmethod
    def of(
        cls,
        spec: str | Settings,
        prior: Settings | None = None,
        correction: str = "none",
        repair: bool = False,
        population_prevalence: float | None = None,
        multiclass: str | None = None,
        smote_amount: str = "exact",
    ) -> Recipe:
        """`spec` is a strategy's name, or a mapping with its `name`, its settings, and perhaps a `label` and `prior`.

        A correction may end in "+repair".
        """
        given: Settings = dict(spec) if isinstance(spec, dict) else {"name": spec}
        label = str(given.pop("label", given.get("name")))
        prior = (prior or {}) | given.pop("prior", {})
        given = given | SHORTHANDS.get(str(given.get("name")), {})
        name, prior = str(given.pop("name", None)), prior | given.pop("prior", {})
        correction, plus, suffix = str(correction).partition("+")
        if plus:
            choice("the suffix of correction", suffix, ["repair"])
        choice("correction", correction, corrections.CORRECTIONS)
        repair = (flag("repair", repair) or bool(plus)) and correction != "none"
        if population_prevalence is not None:
            population_prevalence = number("population_prevalence", population_prevalence, 0, 1, strict=True)
        choice("smote_amount", smote_amount, ["exact", "whole"])
        if multiclass is not None:
            choice("multiclass", multiclass, ["softmax", "ovr"])
        if name == BASE_RATE:
            return cls(
                label, name, {}, _BaseRate(), None, "none", False, population_prevalence, multiclass and "softmax"
            )
        options = merged(f"strategy={name}", group_defaults("strategy", name), given)
        del options["name"]
        kind, takes_prior = _strategy_class(name)
        checked = Prior(**merged("prior", root_defaults()["prior"], prior))
        strategy = kind(**options, prior=checked) if takes_prior else kind(**options)
        used = checked if takes_prior else None
        return cls(
            label, name, options, strategy, used, correction, repair, population_prevalence, multiclass, smote_amount
        )

    @property
    def correction_label(self) -> str:
        return self.correction + "+repair" * self.repair

    @property
    def has_softmax(self) -> bool:
        return getattr(self.strategy, "softmax", False) and self.correction_label in ("none", "weight")

    @property
    def title(self) -> str:
        return self.label if self.correction == "none" else f"{self.label} ({self.correction_label})"

    def settings(self) -> Settings:
        """The command line's settings that give this recipe."""
        prior = {f"prior.{key}": value for key, value in (vars(self.prior) if self.prior else {}).items()}
        shared = {key: getattr(self, key) for key in SHARED}
        return (
            {"strategy": self.name, **{f"strategy.{key}": value for key, value in self.options.items()}}
            | prior
            | shared
        )

    def changed_settings(self) -> Settings:
        """The strategy, and only those of its settings that are not defaults."""
        defaults = Recipe.of(self.name).settings()
        return {key: value for key, value in self.settings().items() if key == "strategy" or value != defaults[key]}

    def check(self, classes: int, terms: int, has_offset: bool) -> None:
        """Refuse what is not supported, before any work."""
        size = terms * (classes - 1 if self.multiclass == "softmax" else 1)
        if size > MAX_TERMS and not getattr(self.strategy, "wide", False):
            raise InputError(f"{size:,} coefficients is past the limit of {MAX_TERMS:,}. Use strategy=elastic_net.")
        if classes == 2:
            return
        if self.multiclass is None:
            raise InputError(f"The outcome has {classes} classes. Set multiclass=softmax or multiclass=ovr.")
        if has_offset or self.population_prevalence is not None:
            raise InputError("An offset and population_prevalence need an outcome with two classes.")
        if self.multiclass == "softmax" and not self.has_softmax:
            raise InputError(f"strategy={self.title} does not support multiclass=softmax. Use multiclass=ovr.")

    def fit(self, problem: Problem, *key: Any) -> Fit:
        """`key` names the trial, and seeds it."""
        self.check(problem.classes, problem.design.terms, problem.offset is not None)
        if isinstance(problem, SoftmaxProblem) and self.multiclass == "ovr":
            parts = tuple(self.fit(problem.against_rest(code), *key, code) for code in range(problem.classes))
            status = min((part.status for part in parts), key=_WORST_FIRST.index)
            return Fit(status, problem, np.concatenate([part.theta for part in parts]), parts=parts)
        fitted = problem
        if self.correction != "none":  # strategies that share a trial share its resample
            memo_key = self.correction, self.smote_amount, key
            if memo_key not in problem.memo:
                rng = keyed_rng(*key, self.correction)
                problem.memo[memo_key] = corrections.rebalanced(problem, self.correction, rng, self.smote_amount)
            fitted = problem.memo[memo_key]
        diagnose(fitted)
        fit = self.strategy.fit(fitted, _LazyRng(*key, self.name))
        if self.correction in ("weight", "oversample", "smote"):
            fit = replace(fit, no_intervals=f"correction={self.correction} invents events, so no interval holds.")
        if self.repair:
            fit = corrections.with_mean_risk(fit, problem)
        if self.population_prevalence is not None:
            sampled = problem if self.repair else fitted
            fit = corrections.to_prevalence(fit, sampled.class_totals, self.population_prevalence)
        return fit
