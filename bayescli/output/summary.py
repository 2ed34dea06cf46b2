"""The content of summary.json."""

import math
import platform
from importlib.metadata import version
from typing import Any

import numpy as np

from bayescli import __version__
from bayescli.core.redaction import redact_spec
from bayescli.result import Estimate, Result

SUMMARY_FORMAT_VERSION = 1
# The summary lists the values of a quantity with at most this many elements. Larger ones are only in estimates.npz.
_MAX_LISTED_SIZE = 100


def build_summary(result: Result) -> dict[str, Any]:
    """Return the JSON-serialisable summary of `result`. `ResultDirectory.publish` adds `spec_file` and `outputs`."""
    estimates = result.estimates.values()
    log_evidences = (estimate.log_evidence for estimate in estimates if estimate.log_evidence is not None)
    return to_json_value(
        {
            "format": SUMMARY_FORMAT_VERSION,
            "status": "ok" if result.is_trusted else "untrusted",
            "title": result.title,
            "checks": [{"estimate": estimator, **vars(check)} for estimator, check in result.checks],
            "notes": result.notes,
            "note_details": [
                {"estimates": estimators, "code": note.code.value, "message": note.message}
                for note, estimators in result.group_notes().items()
            ],
            "problem": result.sizes,
            "estimates": {estimator: _summarise_estimate(estimate) for estimator, estimate in result.estimates.items()},
            "log_evidence": next(log_evidences, None),
            "tuned": next((estimate.tuned for estimate in estimates if estimate.tuned), {}),
            **result.provenance,
            "spec": redact_spec(result.provenance["spec"]),
            "versions": {
                "bayescli": __version__,
                "python": platform.python_version(),
                "numpy": np.__version__,
                "scipy": version("scipy"),
            },
        }
    )


def to_json_value(value: Any) -> Any:
    """Convert NumPy values and tuples to plain Python values, recursively, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summarise_estimate(estimate: Estimate) -> dict[str, Any]:
    values = {
        name: {field: array for field, array in vars(marginal).items() if array is not None and field != "covariance"}
        for name, marginal in estimate.marginals.items()
        if marginal.value.size <= _MAX_LISTED_SIZE
    }
    return {**estimate.diagnostics, "tuned": estimate.tuned, "values": values}
