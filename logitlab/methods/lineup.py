"""The entries of a run: each strategy, with the settings that reach it, under each correction and multiclass scheme."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from logitlab.data.dataset import Dataset
from logitlab.data.sources import Needs
from logitlab.errors import InputError, listing
from logitlab.methods.entry import SHARED, Entry
from logitlab.methods.named import as_mapping, open_settings
from logitlab.settings import Settings, as_list
from logitlab.usage import Changes, under

DEFAULT_STRATEGIES = ("mle", "map", "map_tuned", "adaptive", "posterior", "early_stopping", "firth", "flic")


def _with_options(strategies: Sequence[Any], options: Settings) -> list[Settings]:
    """Give each `strategy.*` setting to the strategies that have it, unless an entry sets its own."""
    entries = list(map(as_mapping, strategies))
    taken = [options.keys() & open_settings(entry) for entry in entries]
    for key in set(options).difference(*taken):
        raise InputError(f"None of the strategies can take the setting strategy.{key}.")
    return [{key: options[key] for key in sorted(keys)} | entry for entry, keys in zip(entries, taken)]


def lineup(strategies: Any, changes: Changes, **further: Any) -> list[Entry]:
    shared = {key: changes[key] for key in SHARED if key in changes} | further
    schemes, entries = as_list(shared.get("multiclass")) or [None], []
    corrections = as_list(changes.get("corrections") or shared.get("correction")) or ["none"]
    for scheme in schemes:
        for position, given in enumerate(
            _with_options(as_list(strategies) or DEFAULT_STRATEGIES, under("strategy", changes))
        ):
            for correction in as_list(given.pop("correction", corrections)):
                own = shared | {"correction": correction, "multiclass": scheme, "position": position}
                entry = Entry.of(given, under("prior", changes), **own)
                entries.append(replace(entry, label=f"{entry.label} {scheme}") if len(schemes) > 1 else entry)
                if not entry.learns:
                    break
    for title, times in Counter(entry.title for entry in entries).items():
        if times > 1:
            raise InputError(
                f"strategies lists {title} {times} times. Give each a label, as in {{name:map,label:tight}}."
            )
    return entries


def check_honoured(entries: Sequence[Entry], changes: Changes) -> None:
    """Refuse a shared setting that reaches none of the entries."""
    labels = listing(dict.fromkeys(entry.label for entry in entries))
    for key, value in under("prior", changes).items():
        with_prior = [entry for entry in entries if entry.takes_prior]
        if not with_prior:
            raise InputError(
                f"prior.{key} does not apply to {labels}. The strategies map, laplace and posterior take it."
            )
        if all(entry.prior_settings[key] != value for entry in with_prior):
            entry = with_prior[0]
            raise InputError(
                f"{entry.label} fixes prior.{key} at {entry.prior_settings[key]}, so it cannot be {value}."
            )
    if changes.get("repair") and not any(entry.repair for entry in entries):
        raise InputError("repair applies only after a class correction. Set correction, or leave repair out.")
    policies = {entry.missing or changes.get("data.missing") for entry in entries}
    if "data.imputations" in changes and "multiple" not in policies:
        raise InputError("data.imputations applies only to data.missing=multiple.")
    if "data.dates" in changes and "eval.time" not in changes:
        raise InputError("data.dates applies only to the column that eval.time names.")
    if changes.get("smote_amount") == "whole" and all(entry.correction != "smote" for entry in entries):
        raise InputError("smote_amount applies only to correction=smote.")


def needs(entries: Sequence[Entry], aside: Mapping[str, str]) -> Needs:
    """`aside` has the validation's columns."""
    risks = {entry.target: "risks" for entry in entries if entry.name == "column"}
    formulas, policies = (
        [value for entry in entries if (value := getattr(entry, key))] for key in ("formula", "missing")
    )
    return Needs(risks | dict(aside), formulas, policies)


def those_that_serve(entries: Iterable[Entry], data: Dataset) -> list[Entry]:
    """The default set leaves out what cannot fit this outcome, formula or prior."""
    serving, refusals = [], []
    for entry in entries:
        try:
            entry.check_data(data)
            serving.append(entry)
        except InputError as refusal:
            refusals.append(refusal)
    if not serving:
        raise refusals[0]
    return serving
