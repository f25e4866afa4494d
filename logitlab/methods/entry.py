"""An entry: a method with its label and settings. Making one imports nothing that it names; fitting it does."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitlab.core.priors.prior import Prior
from logitlab.core.problem import MAX_SPARSE_TERMS, MAX_TERMS, Problem
from logitlab.core.seeds import Key
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import most_terms, prepare
from logitlab.errors import InputError, listing
from logitlab.methods import outside, wrappers
from logitlab.methods.contracts import Fitted, Learner, Method
from logitlab.methods.corrections import CORRECTIONS
from logitlab.methods.imputed import ImputingEncoder
from logitlab.methods.named import as_mapping, described, identified, refuse_conflicts
from logitlab.settings import Settings, choice, flag, merged, number, root_defaults
from logitlab.targets import instantiate, takes

BASE_RATE = "base_rate"
SHARED = ("correction", "repair", "population_prevalence", "multiclass", "smote_amount")  # beside the prior
OWN = ("label", "formula", "missing", "frame")  # of the entry, not of its strategy


@dataclass(frozen=True, eq=False)
class Entry:
    label: str
    name: str  # a shipped strategy's, or else "column" or "outside"
    target: Any  # a class's dotted path, the object that the user gave, or the column's name
    options: Settings
    prior_settings: Settings
    correction: str
    repair: bool
    population_prevalence: float | None
    multiclass: str | None
    smote_amount: str
    tune_on: str = "given"  # or "resampled", to reproduce a paper that tuned that way
    formula: str | None = None
    missing: str | None = None
    frame: bool = False
    is_named: bool = True  # by text that the user typed, and not given as an object
    position: int = 0  # in the list that it came from

    @classmethod
    def of(cls, given: Any, prior: Settings | None = None, **shared: Any) -> Entry:
        """`given` is a name, a classifier or strategy, or a mapping. Its own settings win over the `shared` ones.

        A correction may end in "+repair".
        """
        given = as_mapping(given)
        own = {key: given.pop(key) for key in (*OWN, *SHARED) if key in given}
        own_prior = given.pop("prior", None) or {}
        merged("prior", root_defaults()["prior"], own_prior)
        own["is_named"] = "estimator" not in given
        label, name, target, settings = identified(given)
        preset_prior = settings.pop("prior", {})
        refuse_conflicts(label, "prior.", preset_prior, own_prior)
        prior = merged("prior", root_defaults()["prior"], (prior or {}) | preset_prior | own_prior)
        found = {key: root_defaults()[key] for key in SHARED} | shared | own
        if name in (BASE_RATE, "column"):
            found |= {"correction": "none", "multiclass": found["multiclass"] and "softmax"}
        found |= _checked(found) | {"label": str(found.get("label") or label)}
        entry = cls(name=name, target=target, options=settings, prior_settings=prior, **found)
        if entry.frame and entry.name != "outside":
            raise InputError(f"frame applies only to a scikit-learn classifier, which {entry.label} is not.")
        if own_prior and not entry.takes_prior:
            raise InputError(
                f"A prior does not apply to {entry.label}. The strategies map, laplace and posterior take one."
            )
        return entry

    @property
    def is_shipped(self) -> bool:
        return self.name not in ("outside", "column")

    @property
    def learns(self) -> bool:
        """Whether a class correction could change it."""
        return self.name not in (BASE_RATE, "column")

    @property
    def is_slow(self) -> bool:
        """Whether one fit may take long even on a small table."""
        return self.name in ("posterior", "outside")

    @property
    def takes_prior(self) -> bool:
        return self.is_shipped and takes(self.target, "prior")

    @cached_property
    def prior(self) -> Prior | None:
        return Prior(**self.prior_settings) if self.takes_prior else None

    @cached_property
    def strategy(self) -> Any:
        if self.name == "column":
            return outside.GivenRisks(self.target)
        if self.is_shipped:
            return instantiate(self.target, self.options | ({} if self.prior is None else {"prior": self.prior}))
        if isinstance(self.target, str) and not self.is_named:
            raise InputError(f"{self.label}: estimator takes an object. To name a class, use _target_.")
        made = instantiate(self.target, self.options)
        if not hasattr(made, "fit"):
            raise InputError(f"{self.label} has no fit method, so it is neither a strategy nor a classifier.")
        if hasattr(made, "predict_proba"):
            return outside.Classifier(made, self.frame)
        if hasattr(made, "predict"):
            raise InputError(f"{self.label} has no predict_proba, so it gives no risks to compare.")
        return made

    @cached_property
    def learner(self) -> Learner:
        trusted = self.is_shipped or isinstance(self.strategy, outside.Classifier)
        learner: Learner = wrappers.Seeded(self.strategy if trusted else outside.Checked(self.strategy), self.name)
        prevalence = self.population_prevalence
        if prevalence is not None and not self.repair:
            learner = wrappers.ToPrevalence(learner, prevalence)
        if self.correction != "none":
            learner = wrappers.Rebalanced(learner, self.correction, self.smote_amount, self.tune_on, self.repair)
        if prevalence is not None and self.repair:
            learner = wrappers.ToPrevalence(learner, prevalence)
        return wrappers.OneAgainstRest(learner) if self.multiclass == "ovr" else learner

    @cached_property
    def method(self) -> Method:
        if self.name == "column":
            return self.strategy
        encoder = ImputingEncoder(self.learner, self.formula, self.missing, self.has_curves)
        return outside.PlainColumns(encoder) if self.frame else encoder

    def fit(self, train: Dataset, key: Key) -> Fitted:
        return self.method.fit(train, key)

    @property
    def correction_label(self) -> str:
        return f"{self.correction}+repair" if self.repair else self.correction

    @property
    def has_softmax(self) -> bool:
        return getattr(self.strategy, "softmax", False) and self.correction_label in ("none", "weight")

    @cached_property
    def has_curves(self) -> bool:
        return getattr(self.strategy, "curves", False)

    @property
    def serves_groups(self) -> bool:
        return self.has_curves or getattr(self.strategy, "groups", False)

    @property
    def learns_prior(self) -> bool:
        return self.has_curves or (self.takes_prior and self.prior_settings["sd"] == "learn")

    @property
    def title(self) -> str:
        return self.label if self.correction == "none" else f"{self.label} ({self.correction_label})"

    def settings(self) -> Settings:
        """The command line's settings that give this entry."""
        found: Settings = {"strategy": self.name}
        if not self.is_shipped:
            key = "column" if self.name == "column" else "_target_" if self.is_named else "estimator"
            found = {f"strategy.{key}": described(self.target)}
        found |= {f"strategy.{key}": value for key, value in self.options.items()}
        found |= {f"strategy.{key}": value for key in OWN[1:] if (value := getattr(self, key))}
        if self.takes_prior:
            found |= {f"prior.{key}": value for key, value in self.prior_settings.items()}
        return found | {key: getattr(self, key) for key in SHARED}

    def changed_settings(self) -> Settings:
        """The strategy, and only those of its settings that are not defaults."""
        defaults = Entry.of(self.name).settings() if self.is_shipped else root_defaults()
        changed = {
            key: value for key, value in self.settings().items() if key == "strategy" or value != defaults.get(key)
        }
        if "strategy.estimator" in changed:
            changed["strategy.estimator"] = self.target
        if self.correction != "smote":
            changed.pop("smote_amount", None)
        return changed if self.is_shipped else changed | {"strategy.label": self.label}

    def check_data(self, data: Dataset) -> None:
        """Refuse what is not supported, before any fit. A fault in the data is then an error, not a row of failures."""
        data = data.for_entry(self.formula, self.missing).complete()
        self._check_shape(len(data.classes), most_terms(data.columns, data.formula), data.offset is not None)
        if not self.learns:
            return
        encoding, problem = prepare(data, self.has_curves)
        self.check_problem(problem)
        blocks = encoding.layout.blocks
        pooled = [
            f"(1|{b.name})" if b.kind == "group" else f"s({b.name})" for b in blocks if b.kind in ("group", "curve")
        ]
        if pooled and not self.serves_groups:
            raise InputError(
                f"{self.label} cannot fit {listing(pooled)}, which needs a prior. "
                "Use map, laplace, posterior or adaptive."
            )

    def check_problem(self, problem: Problem) -> None:
        self._check_shape(problem.classes, problem.design.terms, problem.offset is not None)
        if (numbers := problem.design.dense_columns) > MAX_TERMS and not getattr(self.strategy, "wide", False):
            raise InputError(
                f"{numbers:,} columns of numbers is past the limit of {MAX_TERMS:,}. Use strategy=elastic_net."
            )

    def _check_shape(self, classes: int, terms: int, has_offset: bool) -> None:
        joint = classes > 2 and self.multiclass == "softmax"
        size = terms * (classes - 1) if joint else terms
        is_wide = not self.learns or ((self.serves_groups or getattr(self.strategy, "wide", False)) and not joint)
        if size > (limit := MAX_SPARSE_TERMS if is_wide else MAX_TERMS):
            advice = (
                "Use fewer columns." if is_wide else "Use strategy=map, with (1|name) for a category of many levels."
            )
            raise InputError(f"{size:,} coefficients is past the limit of {limit:,} for {self.label}. {advice}")
        if classes == 2:
            return
        if self.multiclass is None:
            raise InputError(f"The outcome has {classes} classes. Set multiclass=softmax or multiclass=ovr.")
        if has_offset or self.population_prevalence is not None or self.name == "column":
            raise InputError("An offset, a column of risks and population_prevalence need an outcome with two classes.")
        if self.multiclass == "softmax" and not self.has_softmax:
            raise InputError(f"strategy={self.title} does not support multiclass=softmax. Use multiclass=ovr.")


def _checked(shared: Settings) -> Settings:
    correction, plus, suffix = str(shared["correction"]).partition("+")
    if plus:
        choice("the suffix of correction", suffix, ["repair"])
    choice("correction", correction, CORRECTIONS)
    choice("smote_amount", shared["smote_amount"], ["exact", "whole"])
    if shared["multiclass"] is not None:
        choice("multiclass", shared["multiclass"], ["softmax", "ovr"])
    prevalence = shared["population_prevalence"]
    if prevalence is not None:
        prevalence = number("population_prevalence", prevalence, 0, 1, strict=True)
    repair = (flag("repair", shared["repair"]) or bool(plus)) and correction != "none"
    return {"correction": correction, "repair": repair, "population_prevalence": prevalence}
