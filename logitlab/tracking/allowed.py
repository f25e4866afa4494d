"""What may go to a tracking store. A field that is not listed here stays in the user's own files."""

import math
from typing import Any

from logitlab.errors import listing
from logitlab.evaluation.diagnosis import diagnose
from logitlab.evaluation.sentences import about_evaluation
from logitlab.evaluation.verdict import verdict
from logitlab.files import real
from logitlab.store.records import as_json

Content = dict[str, Any]

# For each place in a result, comparison or calibration, the keys that may be logged. A list's items share its place,
# and a mapping is logged only if it has a row. `#` is any key that holds one number, `*` is any key, and `**` is
# everything below. List nothing that can hold a cell's value, a row's number, a figure for each row, or text that
# may quote one.
FIELDS = {
    "": "format format_version command versions settings strategy label title correction status target event n_rows "
    "missing rows_dropped data separation aliased coefficients interval interval_note log_likelihood details "
    "convergence marginal_effects groups term_tests metrics metric_intervals evaluation reliability decision_curve "
    "calibration_verdict faults prior_path headline needs_attention methods table term_tests_note effect_curves "
    "thresholds bends update",
    "versions": "*",
    "settings": "**",
    "missing": "#",
    "data": "# name target fingerprint class_totals policy",
    "data.class_totals": "#",
    "separation": "kind terms reason",
    "separation.terms": "*",
    "coefficients": "class term estimate se lower upper p_value odds_ratio or_lower or_upper df fmi truth note",
    "table": "# kind class against label term where note text",
    "table.text": "estimate se interval odds_ratio or_interval p_value",
    "details": "# still_moving by_class tuning path prior_sds from_prior prior_risks prior_and_posterior",
    "details.prior_risks": "edges prior posterior intercept",
    "details.prior_and_posterior": "terms quantiles prior posterior",
    "details.prior_sds": "#",
    "details.by_class": "*",
    "details.by_class.*": "#",
    "details.tuning": "method values log_loss chosen",
    "details.path": "values chosen slopes",
    "details.path.slopes": "*",
    "prior_path": "tuning path",
    "prior_path.tuning": "method values log_loss chosen",
    "prior_path.path": "values chosen slopes",
    "prior_path.path.slopes": "*",
    "convergence": "step objective gradient_norm coefficient_norm validation_log_loss slopes",
    "convergence.slopes": "*",
    "marginal_effects": "effect estimate se lower upper rows",
    "effect_curves": "column kind x lines held spread",
    "effect_curves.lines": "label class risk lower upper",
    "effect_curves.spread": "edges shares",
    "groups": "*",
    "groups.*": "sd lower upper levels",
    "groups.*.levels": "#",
    "term_tests": "term chi2 df p_value",
    "metrics": "#",
    "metric_intervals": "*",
    "thresholds": "# intervals",
    "thresholds.intervals": "*",
    "bends": "#",
    "update": "#",
    "evaluation": "# kind method split fold_log_loss losses_id paired_errors parts spread apparent "
    "out_of_bag stability",
    "evaluation.paired_errors": "*",
    "evaluation.parts": "n events status one_class metrics metric_intervals",
    "evaluation.parts.metrics": "#",
    "evaluation.parts.metric_intervals": "*",
    "evaluation.spread": "*",
    "evaluation.spread.*": "#",
    "evaluation.apparent": "#",
    "evaluation.out_of_bag": "metrics metric_intervals",
    "evaluation.out_of_bag.metrics": "#",
    "evaluation.out_of_bag.metric_intervals": "*",
    "evaluation.stability": "risk lower upper share",
    "reliability": "class rate events predicted observed lower upper edges shares",
    "decision_curve": "threshold net_benefit lower upper treat_all",
}
# The keys of model.json that scoring needs, logged whole. Its other keys are a result's, and follow FIELDS.
SCORING = "logitlab classes encoding offset low high percentiles predictor level_sds df recalibration"
# What a study's run may hold. All of it is averaged over replicates.
STUDY_FILES = ("report.html", "summary.csv", "*.png")

_RISK_STEP = 0.125  # in log-odds: finer than a figure shows, and too coarse to give back a row's risk
_EXTENTS = {"complete": "completely", "quasi": "quasi-completely"}


class UnlistedField(Exception):
    """A model cannot be logged without the field, and the field is not known to be safe."""


def is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or value in ("inf", "-inf")


def _listed(value: Any, place: str = "") -> Any:
    if isinstance(value, list):
        return [_listed(item, place) for item in value]
    keys = FIELDS.get(place, "").split()
    if not isinstance(value, dict) or "**" in keys:
        return value
    kept = {}
    for key, item in value.items():
        if "*" in keys:
            kept[key] = _listed(item, f"{place}.*")
        elif key in keys or ("#" in keys and is_number(item)):
            kept[key] = _listed(item, f"{place}.{key}".lstrip("."))
    return kept


def _off_the_rows(curve: Content) -> Content:
    """A reliability curve has its points at rows' own risks. Keep one for each step of a fixed grid."""
    positions = {}
    for position, risk in enumerate(curve["predicted"]):
        bounded = min(max(real(risk), 1e-9), 1 - 1e-9)
        positions[math.floor(math.log(bounded / (1 - bounded)) / _RISK_STEP)] = position
    heights = {key: [curve[key][at] for at in positions.values()] for key in ("observed", "lower", "upper")}
    return curve | heights | {"predicted": [1 / (1 + math.exp(-(step + 0.5) * _RISK_STEP)) for step in positions]}


def _fit_sentences(fit: Content) -> Content:
    """A headline names terms only. The rest of a finding may quote cells."""
    separation, sentences = dict(fit["separation"]), [fit["headline"]]
    if separation["kind"] in _EXTENTS:
        separation["explanation"] = f"the likelihood sets no finite size for {listing(separation['terms'])}"
        sentences.append(f"The data is {_EXTENTS[separation['kind']]} separated: {separation['explanation']}.")
    elif separation["kind"] == "none":
        sentences.append("The data is not separated.")
    if fit.get("aliased"):
        sentences.append(f"Aliased: {listing(fit['aliased'])}.")
    brief = "" if fit["status"] == "converged" else fit["headline"]
    return {"separation": separation, "finding": " ".join(sentences), "brief": brief}


def _with_evaluation_sentences(fit: Any) -> Content:
    """An error may quote a row, and a centre's or period's name is a cell."""
    about = fit["evaluation"]
    about["note"] = None if about["method"] else "There was no held-out evaluation."
    about["failure"] = "the cause is in the run's own files" if about.get("n_failed") else None
    for number, part in enumerate(about.get("parts", ()), 1):
        part["name"] = f"part {number}"
    about["sentences"] = about_evaluation(fit)
    return fit


def _fields(source: Content) -> Content:
    kept = _listed(as_json(source))
    kept["data"]["notes"] = []
    return _with_evaluation_sentences(kept) if "evaluation" in kept else kept


def _with_words(source: Content) -> Content:
    """The listed fields of a fit or calibration, with sentences made from those alone."""
    kept = _fields(source)
    if "strategy" in kept:
        return kept | _fit_sentences(kept) | {"influence": None}
    return kept | {"finding": diagnose(kept)["finding"]}


def _coarsened(content: Content) -> Content:
    """Without the figures that sentences were made from, but that in a small table are single rows'."""
    if "reliability" in content:
        content["reliability"] = [_off_the_rows(curve) for curve in content["reliability"]]
    for bend in content.get("bends", ()):
        bend |= {"risk": None, "rate": None}
    return content


def result(source: Content) -> Content:
    return _coarsened(_with_words(source))


def comparison(source: Content) -> Content:
    results = [_with_words(one) for one in source["results"]]
    return _fields(source) | {"verdict": as_json(verdict(results)), "results": list(map(_coarsened, results))}


def model(saved: Content) -> Content:
    """From the content of a model.json. Dropping a field that scoring needs would change risks, so none is dropped."""
    kept = _listed(saved) | {key: saved[key] for key in SCORING.split() if key in saved}
    kept |= _fit_sentences(kept) | {"notes": []}
    if unlisted := [key for key in saved if key not in kept]:
        raise UnlistedField(f"it holds {listing(unlisted)}, which may not be logged")
    return {key: kept[key] for key in saved}
