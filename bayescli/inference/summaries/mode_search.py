"""What an optimising method passes on to the summary of its mode and to the correction of its intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bayescli.core.arrays import Array
from bayescli.inference.summaries.uncertainty import GaussianUncertainty
from bayescli.posterior.objective import Objective
from bayescli.result import Check, Note
from bayescli.solvers.optimize.mode import RefinedModes

type CheckGroup = Literal["convergence", "uniqueness", "model_accuracy", "noise_level", "linear_solver"]


@dataclass(frozen=True)
class LaplaceApproximation:
    """The Gaussian fitted at a mode. The functions are called only if their results are needed."""

    uncertainty: GaussianUncertainty
    # Returns the ratios of the true density's width to the Gaussian's, along several lines through the mode.
    measure_width_ratios: Callable[[], Array]
    # Returns the diagnostics on the degrees of freedom for signal. It is None where the resolution is undefined.
    compute_signal_dofs: Callable[[], dict[str, float]] | None
    # False if the curvature in some direction is below the objective's numerical error.
    has_curvature: bool = True


@dataclass(frozen=True)
class ModeSearchResult:
    """The end of a search for the mode, in the coordinates of the task's posterior."""

    point: Array
    # The objective that was minimised, whose black-box models are checked for their accuracy.
    objective: Objective
    convergence_check: Check
    diagnostics: dict[str, Any]
    laplace: LaplaceApproximation | None = None
    # The reason for reporting no std. If it is set, `laplace` serves only to count ML's degrees of freedom.
    no_std_note: Note | None = None
    # The check `unique`, if the search has found the flat directions itself.
    uniqueness_check: Check | None = None
    # The groups of checks to list first. This changes their order, and cannot remove any.
    check_order: tuple[CheckGroup, ...] = ()
    # All modes that a multistart search found, of which the first is at `point`.
    modes: RefinedModes | None = None
    # The counted work of the search in nanoseconds, which sets the budget of a correction.
    cost_ns: float = 0.0
    # Points in other basins of appreciable mass, which a search without `modes` has found.
    secondary_points: Sequence[Array] = ()
