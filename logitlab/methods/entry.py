"""Entries: each a method with its label and settings. Making one imports nothing that it names; fitting it does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from logitlab.arrays.likelihood import logit
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.lookup import instantiate, option, options, takes
from logitlab.config.schema import (
    DEFAULT_OPTIONS,
    EntrySettings,
    PriorSettings,
    SharedSettings,
    StrategySettings,
    as_list,
    checked,
)
from logitlab.config.spec import Changes, Spec, as_mapping, default_of, described, group_of, under
from logitlab.core.problem import MAX_SPARSE_TERMS, MAX_TERMS, Problem, SoftmaxProblem
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import prepare
from logitlab.data.sources import Needs
from logitlab.errors import InputError, listing
from logitlab.inference.fit import Fit
from logitlab.methods import learners, outside
from logitlab.priors.prior import Prior
from logitlab.words import of_intervals

BASE_RATE = "base_rate"
SHARED = SharedSettings.__struct_fields__  # beside the prior
_OWN = ("label", "formula", "missing", "frame")  # of the entry, not of its strategy


def _fixed_by(name: str) -> Changes:
    """What a preset changes in the strategy that it builds on."""
    preset = option("strategy", name)
    base = option("strategy", preset["name"])
    return {key: value for key, value in preset.items() if value != base.get(key)}


def open_settings(name: Any) -> set[str]:
    """The settings that a shipped strategy has, and that no preset has fixed."""
    if name not in options("conf/strategy"):
        return set()
    return option("strategy", name).keys() - _fixed_by(name).keys() - {"name", "_target_"}


def _refuse_conflicts(preset: str, prefix: str, fixed: Changes, given: Changes) -> None:
    for key, value in given.items():
        if fixed.get(key, value) != value:
            raise InputError(f"{preset} fixes {prefix}{key} at {fixed[key]}, so it cannot be {value}.")


def _identified(given: Changes) -> tuple[str, str, Any, Changes]:
    """The label, name, target and options of a column, a class, an object or a shipped strategy."""
    name = given.pop("name", None)
    target = given.pop("_target_", None)
    is_shipped = name in options("conf/strategy")
    label = None if is_shipped else name
    if "column" in given:
        column = str(given.pop("column"))
        if given:
            raise InputError(f"{min(given)} is not a setting of a column entry.")
        return label or column, "column", column, {}
    if target is not None and not (is_shipped and str(target).startswith("logitlab.strategies.")):
        return label or str(target).rpartition(".")[2], "outside", str(target), given
    if "estimator" in given:
        estimator = given.pop("estimator")
        label = label or getattr(estimator, "__name__", type(estimator).__name__)
        if isinstance(estimator, str):
            raise InputError(f"{estimator}: estimator takes an object. To name a class, use _target_.")
        if given and not isinstance(estimator, type):
            raise InputError(f"{min(given)} is not a setting of an entry. Give it to {label} itself.")
        return label, "outside", estimator, given
    if name is None:
        raise InputError("An entry needs one of name, estimator, column and _target_.")
    _refuse_conflicts(name, "strategy.", _fixed_by(name), given)
    settings = StrategySettings.named(name, given).as_dict()
    return name, settings.pop("name"), option("strategy", name)["_target_"], settings


def _shared_settings(given: Changes) -> SharedSettings:
    """A correction may end in "+repair"."""
    correction = str(given.get("correction", "none"))
    shared = SharedSettings.of(given | {"correction": correction.removesuffix("+repair")})
    repair = shared.repair or correction.endswith("+repair")
    return shared.but(repair=repair and shared.correction != "none")


@dataclass(frozen=True, eq=False)
class Entry:
    label: str
    name: str  # a shipped strategy's, or else "column" or "outside"
    target: Any  # a class's dotted path, the object that the user gave, or the column's name
    options: Changes
    prior_settings: Changes
    own_prior: Changes  # those of them that it fixes, whatever the run's are
    correction: str
    repair: bool
    population_prevalence: float | None
    multiclass: str | None
    smote_amount: str
    tune_on: str = "given"  # or "resampled", to reproduce a paper that tuned that way
    formula: str | None = None
    missing: str | None = None
    frame: bool = False
    position: int = 0  # in the list that it came from
    reported_fit: Key | None = None  # the key of the fit that task=fit reports

    @classmethod
    def of(cls, given: Any, prior: Changes | None = None, **shared: Any) -> Entry:
        """`given` is a name, a classifier or strategy, or a mapping. Its own settings win over the `shared` ones."""
        given = as_mapping(given)
        own = EntrySettings.of({key: given.pop(key) for key in _OWN if key in given})
        wrapping = _shared(shared) | {key: given.pop(key) for key in _shared(given)}
        own_prior = checked("prior", given.pop("prior", None) or {}, dict)
        label, name, target, arguments = _identified(given)
        preset = {} if name in ("outside", "column") else option("strategy", label).get("prior", {})
        _refuse_conflicts(label, "prior.", preset, own_prior)
        if name in (BASE_RATE, "column"):
            wrapping |= {"correction": "none", "multiclass": wrapping.get("multiclass") and "softmax"}
        entry = cls(
            own.label or str(label),
            name,
            target,
            arguments,
            PriorSettings.of((prior or {}) | preset | own_prior).as_dict(),
            preset | own_prior,
            formula=own.formula,
            missing=own.missing,
            frame=own.frame,
            **shared | _shared_settings(wrapping).as_dict(),
        )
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
            arguments = dict(self.options)
            if self.takes_prior:
                arguments["prior"] = self.prior
            if arguments.get("sampler") == "auto":
                arguments["sampler"] = "compiled" if self.reported_fit is None else "pymc"
            return instantiate(self.target, arguments)
        made = instantiate(self.target, self.options) if isinstance(self.target, str | type) else self.target
        if not hasattr(made, "fit"):
            raise InputError(f"{self.label} has no fit method, so it is neither a strategy nor a classifier.")
        if hasattr(made, "predict_proba"):
            return outside.Classifier(made, self.frame)
        if hasattr(made, "predict"):
            raise InputError(f"{self.label} has no predict_proba, so it gives no risks to compare.")
        return made

    def learn(self, problem: Problem, key: Key) -> learners.Learnt:
        """Its strategy's fit to encoded rows, with any correction, repair and prevalence."""
        if self.multiclass == "ovr" and isinstance(problem, SoftmaxProblem):
            codes = range(problem.classes)
            parts: list[Any] = [self.learn(problem.against_rest(code), (*key, code)) for code in codes]
            return parts[0].against_the_rest(problem, parts)
        rows = problem
        if self.correction != "none":
            rows = learners.resampled(problem, self.correction, self.smote_amount, self.tune_on, key)
        rng = keyed_rng(*key, self.name)
        with rows.design.quiet_blas():
            if self.is_shipped or isinstance(self.strategy, outside.Classifier):
                learnt = self.strategy.fit(rows, rng)
            else:
                learnt = outside.checked_fit(self.strategy, rows, rng)
        if self.correction != "none" and isinstance(learnt, Fit):
            learnt = replace(learnt, rebalanced=True)
            if self.correction != "undersample":
                reason = of_intervals.no_intervals_after_rebalancing(self.correction)
                learnt = learnt.without_intervals(reason)
        if self.repair:
            learnt = learners.repaired(learnt, problem)
        if self.population_prevalence is None:
            return learnt
        sampled = learners.log_odds_of_event(problem if self.repair else rows)
        return learnt.shifted(float(logit(self.population_prevalence)) - sampled, "prevalence_shift")

    @cached_property
    def _for_refits(self) -> Entry:
        return replace(self, reported_fit=None)

    def fit(self, train: Dataset, key: Key) -> learners.Fitted:
        if self.name == "column":
            return self.strategy
        entry = self if self.reported_fit in (None, key) else self._for_refits
        own = train.for_entry(self.formula, self.missing).complete()
        if self.frame:  # the formula's columns as they are, without its transforms
            own = replace(own, formula=None)
        return learners.encoded(entry.learn, own, self.has_curves, key)

    @property
    def correction_label(self) -> str:
        return f"{self.correction}+repair" if self.repair else self.correction

    @property
    def has_softmax(self) -> bool:
        return self._takes("softmax") and self.correction_label in ("none", "weight")

    @cached_property
    def has_curves(self) -> bool:
        return self._takes("curves")

    def _takes(self, what: str) -> bool:
        """A class attribute of its strategy, such as "groups" or "wide"."""
        return getattr(self.strategy, what, False)

    @property
    def learns_prior(self) -> bool:
        return self.has_curves or (self.takes_prior and self.prior_settings["sd"] == "learn")

    @property
    def title(self) -> str:
        return self.label if self.correction == "none" else f"{self.label} ({self.correction_label})"

    def _choice(self) -> Changes:
        if self.is_shipped:
            return {"strategy": self.name}
        if self.name == "column":
            return {"strategy.column": self.target}
        return {"strategy._target_" if isinstance(self.target, str) else "strategy.estimator": self.target}

    def settings(self) -> Changes:
        """The command line's settings that give this entry."""
        found = {key: described(value) for key, value in self._choice().items()}
        own = {key: getattr(self, key) for key in _OWN[1:] if getattr(self, key)}
        found |= {f"strategy.{key}": value for key, value in (self.options | own).items()}
        if self.takes_prior:
            found |= {f"prior.{key}": value for key, value in self.prior_settings.items()}
        return found | {key: getattr(self, key) for key in SHARED}

    def changed_settings(self) -> Changes:
        """The strategy, and only those of its settings that are not defaults."""
        settings = self.settings()
        changed = {key: value for key, value in settings.items() if value != default_of(key, settings)}
        if self.correction != "smote":
            changed.pop("smote_amount", None)
        if not self.is_shipped:
            changed["strategy.label"] = self.label
        return changed | self._choice()

    def check_data(self, data: Dataset) -> None:
        """Refuse what is not supported, so that it is an error and not a row of failed fits."""
        encoding, problem = prepare(data.for_entry(self.formula, self.missing), self.has_curves)
        self.check_problem(problem)
        spellings = {"group": "(1|{})", "curve": "s({})"}
        pooled = [spellings[kind].format(name) for name, kind, *_ in encoding.blocks if kind in spellings]
        if pooled and not self._takes("groups"):
            raise InputError(
                f"{self.label} cannot fit {listing(pooled)}, which needs a prior. "
                "Use map, laplace, posterior or adaptive."
            )

    def check_problem(self, problem: Problem) -> None:
        classes = problem.classes
        joint = classes > 2 and self.multiclass == "softmax"
        size = problem.size if joint else problem.design.terms
        takes_many = self._takes("groups") or self._takes("wide")
        limit = MAX_SPARSE_TERMS if takes_many and not joint else MAX_TERMS
        if size > limit:
            raise InputError(
                f"{size:,} coefficients is past the limit of {limit:,} for {self.label}. Use fewer "
                "columns, or strategy=map with (1|name) for a category of many levels."
            )
        numbers = problem.design.dense_columns
        if numbers > MAX_TERMS and not self._takes("wide"):
            raise InputError(
                f"{numbers:,} columns of numbers is past the limit of {MAX_TERMS:,}. Use strategy=elastic_net."
            )
        if classes == 2:
            return
        if self.multiclass is None:
            raise InputError(f"The outcome has {classes} classes. Set multiclass=softmax or multiclass=ovr.")
        if problem.offset is not None or self.population_prevalence is not None or self.name == "column":
            raise InputError("An offset, a column of risks and population_prevalence need an outcome with two classes.")
        if self.multiclass == "softmax" and not self.has_softmax:
            raise InputError(f"strategy={self.title} does not support multiclass=softmax. Use multiclass=ovr.")


DEFAULT_STRATEGIES = ("mle", "map", "map_tuned", "adaptive", "posterior", "early_stopping", "firth", "flic")
AUDITED_STRATEGIES = ("firth", "mle", "map")  # the default, where they are judged on an effect


def _with_options(strategies: Sequence[Any], settings: Changes) -> list[Changes]:
    """Give each `strategy.*` setting to the strategies that have it, unless an entry sets its own."""
    entries = list(map(as_mapping, strategies))
    taken = [settings.keys() & open_settings(entry.get("name")) for entry in entries]
    if key := min(set(settings).difference(*taken), default=None):
        raise InputError(f"None of the strategies can take the setting strategy.{key}.")
    return [{key: settings[key] for key in sorted(keys)} | entry for entry, keys in zip(entries, taken)]


def _shared(changes: Changes) -> Changes:
    return {key: changes[key] for key in SHARED if key in changes}


def lineup(strategies: Any, changes: Changes, **further: Any) -> list[Entry]:
    shared = _shared(changes) | further
    schemes = as_list(shared.get("multiclass")) or [None]
    corrections = as_list(changes.get("corrections") or shared.get("correction")) or ["none"]
    entries = []
    for scheme in schemes:
        listed = _with_options(as_list(strategies), under("strategy", changes))
        for position, given in enumerate(listed):
            for correction in as_list(given.pop("correction", corrections)):
                own = shared | {"correction": correction, "multiclass": scheme, "position": position}
                entry = Entry.of(given, under("prior", changes), **own)
                entries.append(replace(entry, label=f"{entry.label} {scheme}") if len(schemes) > 1 else entry)
                if not entry.learns:
                    break
    for title, times in Counter(entry.title for entry in entries).items():
        if times > 1:
            advice = "Give each a label, as in {name:map,label:tight}."
            raise InputError(f"strategies lists {title} {times} times. {advice}")
    return entries


def _entries(spec: Spec) -> list[Entry]:
    changes = spec.changes
    if spec.task == "compare":
        default_set = AUDITED_STRATEGIES if "exposure" in changes else DEFAULT_STRATEGIES
        return lineup(changes.get("strategies") or default_set, changes)
    own = under("strategy", changes)
    default = {} if own.keys() & {"_target_", "column", "estimator"} else DEFAULT_OPTIONS["strategy"]
    return [Entry.of(as_mapping(changes.get("strategy", default)) | own, under("prior", changes), **_shared(changes))]


def _unused(entries: Sequence[Entry], changes: Changes) -> dict[str, str]:
    """The shared settings that reach none of the entries, each with the reason."""
    unused = {}
    with_prior = [entry for entry in entries if entry.takes_prior]
    for name, value in under("prior", changes).items():
        key = f"prior.{name}"
        if not with_prior:
            labels = listing(dict.fromkeys(entry.label for entry in entries))
            unused[key] = f"{key} does not apply to {labels}. The strategies map, laplace and posterior take it."
        elif all(entry.own_prior.get(name, value) != value for entry in with_prior):
            first = with_prior[0]
            unused[key] = f"{first.label} fixes {key} at {first.own_prior[name]}, so it cannot be {value}."
    policies = {entry.missing or changes.get("data.missing") for entry in entries}
    has_time = "eval.time" in changes
    conditions = {  # for each, whether it is met, and in words
        "repair": (
            not changes.get("repair") or any(entry.repair for entry in entries),
            "after a class correction. Set correction, or leave repair out",
        ),
        "smote_amount": (
            changes.get("smote_amount") != "whole" or "smote" in [entry.correction for entry in entries],
            "to correction=smote",
        ),
        "data.imputations": ("multiple" in policies, "to data.missing=multiple"),
        "data.dates": (has_time, "to the column that eval.time names"),
        "data.century_from": (has_time, "to the column that eval.time names"),
        "eval.simulations": ("exposure" in changes, "to the audit of an effect, so it needs an exposure"),
    }
    for key, (is_met, words) in conditions.items():
        if key in changes and not is_met:
            unused[key] = f"{key} applies only {words}."
    return unused


def entries_of(spec: Spec) -> list[Entry]:
    """Refuses a setting that reaches none of them."""
    entries = _entries(spec)
    if unused := _unused(entries, spec.changes):
        raise InputError(unused[min(unused)])
    return entries


def _without(spec: Spec, left_out: Container[str]) -> Spec:
    kept = {key: value for key, value in spec.changes.items() if key not in left_out}
    return replace(spec, changes=kept)


def as_used(spec: Spec) -> Spec:
    """A job of a sweep, without the settings that are meant for its other jobs."""
    name = spec.changes.get("strategy")
    if "strategy" in spec.swept and name in options("conf/strategy"):
        others = set(StrategySettings.__struct_fields__) - open_settings(name)
        spec = _without(spec, [f"strategy.{key}" for key in others])
    unused = _unused(_entries(spec), spec.changes)
    decides = {"strategy", "strategies", "correction", "corrections", "data.missing"}
    return _without(spec, unused) if decides.intersection(spec.swept) else spec


def for_entry(spec: Spec, entries: Sequence[Entry], entry: Entry) -> Spec:
    """The fit of one entry of a comparison."""
    left_out = ["task", "strategy", "strategies", "prior", "corrections", *SHARED]
    if spec.flags is None:  # a Python fit is evaluated only if it is told how
        left_out.append("eval")
    kept = {key: value for key, value in spec.changes.items() if group_of(key) not in left_out}
    risks = [other.target for other in entries if other.name == "column" and other is not entry]
    if risks and kept.get("data.formula") is None:
        kept["data.exclude"] = [*as_list(kept.get("data.exclude")), *risks]
    kept.pop("eval.simulations", None)
    return _without(replace(spec, changes=kept | entry.changed_settings()), _unused([entry], kept))


def needs(entries: Sequence[Entry], aside: Mapping[str, str]) -> Needs:
    """`aside` has the validation's columns."""
    risks = {entry.target: "risks" for entry in entries if entry.name == "column"}
    formulas = [entry.formula for entry in entries if entry.formula]
    policies = [entry.missing for entry in entries if entry.missing]
    return Needs(risks | dict(aside), formulas, policies)


def those_that_serve(entries: Iterable[Entry], data: Dataset) -> list[Entry]:
    """The default set leaves out what cannot fit this outcome, formula or prior."""
    serving = []
    refusals = []
    for entry in entries:
        try:
            entry.check_data(data)
            serving.append(entry)
        except InputError as refusal:
            refusals.append(refusal)
    if not serving:
        raise refusals[0]
    return serving
