"""Comparison of stored results, with Bayes factors where their marginal likelihoods are comparable."""

from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.output.contents import find_quantity_keys
from bayescli.output.stored_result import Results
from bayescli.output.summary import to_json_value


def compare_results(all_results: list[Results]) -> dict[str, Any]:
    """Return a row for each result, in the form that `bayes compare --json` prints.

    Each Bayes factor is relative to the first result that has a usable marginal likelihood.
    """
    usable_results = [results for results in all_results if not _explain_unusable_evidence(results)]
    baseline = usable_results[0] if usable_results else all_results[0]
    rows = [_build_row(results, baseline, all_results[0]) for results in all_results]
    rows_with_factor = [row for row in rows if not row["no_factor_because"]]
    if len(rows_with_factor) == 1:
        rows_with_factor[0] |= {"log_bayes_factor": None, "no_factor_because": "no other result is comparable with it"}
    return to_json_value({"results": rows})


def _build_row(results: Results, baseline: Results, first_results: Results) -> dict[str, Any]:
    summary = results.summary
    estimates = summary["estimates"]
    reason = _explain_unusable_evidence(results) or _explain_different_data(results, baseline)
    errors = [estimate["log_evidence_error"] for estimate in estimates.values() if "log_evidence_error" in estimate]
    return {
        "folder": str(results.folder),
        **{key: summary[key] for key in ("title", "status", "log_evidence", "tuned")},
        "log_evidence_error": errors[0] if errors else 0.0,
        "no_factor_because": reason,
        "log_bayes_factor": None if reason else summary["log_evidence"] - baseline.summary["log_evidence"],
        "methods": {name: estimate["method"] for name, estimate in estimates.items()},
        "quantities": _summarise_quantities(results, first_results),
    }


def _explain_unusable_evidence(results: Results) -> str | None:
    """Return why the marginal likelihood of `results` cannot enter a Bayes factor, or None if it can."""
    summary = results.summary
    if summary["log_evidence"] is None:
        return (
            "it has no marginal likelihood (evidence), which needs a proper prior, "
            "and a closed form or `method: tempering`"
        )
    if not results.trusted:
        return "it failed a check"
    if summary["tuned"]:
        return (
            f"its marginal likelihood was maximised over {', '.join(summary['tuned'])}, which biases it upward. "
            "Give numbers instead of auto"
        )
    return None


def _explain_different_data(results: Results, baseline: Results) -> str | None:
    # The defaults differ, so that a result without a digest matches no other.
    if results.summary.get("data_digest", 0) != baseline.summary.get("data_digest", 1):
        return f"its data are not those of {baseline.folder}"
    return None


def _summarise_quantities(results: Results, first_results: Results) -> dict[str, dict[str, Any]]:
    """Return the value and std of each scalar estimate.

    For an array, return the root mean squares of its value, its std and its difference from `first_results`.
    """
    summaries = {}
    for name in find_quantity_keys(results):
        for estimate_name in results.summary["estimates"]:
            key = f"{name}_{estimate_name}"
            value = results[key]
            std = results.get(f"{key}_std")
            if value.size == 1 and not np.iscomplexobj(value):
                summaries[key] = {"value": value.item(), "std": None if std is None else std.item()}
                continue
            summaries[key] = {"rms": _compute_rms(value), "std": None if std is None else _compute_rms(std)}
            reference = None if results is first_results else _find_estimate(first_results, name, estimate_name)
            if reference is not None and reference.shape == value.shape:
                summaries[key]["rms_from_first"] = _compute_rms(value - reference)
    return summaries


def _find_estimate(results: Results, name: str, preferred_estimate: str) -> Array | None:
    """Return the `preferred_estimate` of the quantity `name`, or else any other estimate of it."""
    for estimate_name in (preferred_estimate, *results.summary["estimates"]):
        if f"{name}_{estimate_name}" in results:
            return results[f"{name}_{estimate_name}"]
    return None


def _compute_rms(values: Array) -> float:
    magnitudes = abs(values[~np.isnan(values)])
    return float(np.sqrt(np.mean(magnitudes**2))) if magnitudes.size else np.nan
