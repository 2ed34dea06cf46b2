"""The description of an estimate's interval method, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

# The source of the intervals, by the value of `interval` in the diagnostics.
_SOURCES = {
    "gaussian": "a Gaussian",
    "quadrature": "quadrature over the hyperparameters",
    "importance_sampling": "importance sampling",
    "sampling": "posterior draws",
    "profile": "the profile likelihood",
}


def describe_interval_source(estimator: str, diagnostics: Mapping[str, Any]) -> str | None:
    """Return a noun phrase for the method of the intervals, or None if there are none or it is not recorded.

    Under `each`, the diagnostics may list several methods.
    """
    sources = _SOURCES | {"gaussian": "Wald's method"} if estimator == "ML" else _SOURCES
    methods = diagnostics.get("interval", "").replace(",", " ").split()
    return " or ".join(sources[method] for method in methods if method in sources) or None
