"""Solve Bayesian inverse problems from a YAML spec, on the command line or through `solve` and `load`."""

from typing import TYPE_CHECKING, Any

from bayescli.core.errors import ModelError, SpecError

if TYPE_CHECKING:
    from bayescli.api import Results, UntrustedWarning, load, solve

__version__ = "0.2.0"
__all__ = ["ModelError", "Results", "SpecError", "UntrustedWarning", "load", "solve"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `bayes --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module 'bayescli' has no attribute '{name}'")
    from bayescli import api

    return getattr(api, name)
