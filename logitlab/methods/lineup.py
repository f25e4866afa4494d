"""The entries of a run: each strategy, with the settings that reach it, under each correction and multiclass scheme."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from logitlab.config.lookup import options
from logitlab.config.schema import DEFAULT_OPTIONS, StrategySettings, as_list
from logitlab.config.spec import Changes, Spec, as_mapping, group_of, under
from logitlab.data.dataset import Dataset
from logitlab.data.sources import Needs
from logitlab.errors import InputError, listing
from logitlab.methods.entry import SHARED, Entry, open_settings

DEFAULT_STRATEGIES = ("mle", "map", "map_tuned", "adaptive", "posterior", "early_stopping", "firth", "flic")


def _with_options(strategies: Sequence[Any], settings: Changes) -> list[Changes]:
    """Give each `strategy.*` setting to the strategies that have it, unless an entry sets its own."""
    entries = list(map(as_mapping, strategies))
    taken = [settings.keys() & open_settings(entry.get("name")) for entry in entries]
    for key in set(settings).difference(*taken):
        raise InputError(f"None of the strategies can take the setting strategy.{key}.")
    return [{key: settings[key] for key in sorted(keys)} | entry for entry, keys in zip(entries, taken)]


def lineup(strategies: Any, changes: Changes, **further: Any) -> list[Entry]:
    shared = {key: changes[key] for key in SHARED if key in changes} | further
    schemes = as_list(shared.get("multiclass")) or [None]
    corrections = as_list(changes.get("corrections") or shared.get("correction")) or ["none"]
    entries = []
    for scheme in schemes:
        listed = _with_options(as_list(strategies) or DEFAULT_STRATEGIES, under("strategy", changes))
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
        return lineup(changes.get("strategies"), changes)
    own = under("strategy", changes)
    default = {} if own.keys() & {"_target_", "column", "estimator"} else DEFAULT_OPTIONS["strategy"]
    shared = {key: changes[key] for key in SHARED if key in changes}
    return [Entry.of(as_mapping(changes.get("strategy", default)) | own, under("prior", changes), **shared)]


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
    if changes.get("repair") and not any(entry.repair for entry in entries):
        unused["repair"] = "repair applies only after a class correction. Set correction, or leave repair out."
    policies = {entry.missing or changes.get("data.missing") for entry in entries}
    if "data.imputations" in changes and "multiple" not in policies:
        unused["data.imputations"] = "data.imputations applies only to data.missing=multiple."
    if "data.dates" in changes and "eval.time" not in changes:
        unused["data.dates"] = "data.dates applies only to the column that eval.time names."
    if changes.get("smote_amount") == "whole" and all(entry.correction != "smote" for entry in entries):
        unused["smote_amount"] = "smote_amount applies only to correction=smote."
    return unused


def entries_of(spec: Spec) -> list[Entry]:
    """Refuses a setting that reaches none of them."""
    entries = _entries(spec)
    for reason in _unused(entries, spec.changes).values():
        raise InputError(reason)
    return entries


def _without(spec: Spec, keys: Iterable[str]) -> Spec:
    left_out = set(keys)
    return replace(spec, changes={key: value for key, value in spec.changes.items() if key not in left_out})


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
    if (entry.missing or kept.get("data.missing")) != "multiple":
        kept.pop("data.imputations", None)
    if "eval.time" not in kept:
        kept.pop("data.dates", None)
    return replace(spec, changes=kept | entry.changed_settings())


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
