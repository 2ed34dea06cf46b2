"""The interfaces of the linear-Gaussian solvers and of the posteriors that they return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.progress import ProgressCallback, ignore_progress
from bayescli.linalg.operators import LinearOperator
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Check

# The relative tolerance of the solves for draws that need only show where the std is large.
APPROXIMATE_DRAW_TOLERANCE = 0.1
# The relative tolerance of the solves in a stochastic trace estimate.
TRACE_SOLVE_TOLERANCE = 1e-3
# Seeds for derived random generators are drawn from the integers below this.
MAX_SEED = 2**62
# The number of elements in each block of rows when a covariance matrix is formed.
_COVARIANCE_BLOCK_ELEMENTS = 2**19


@dataclass(frozen=True)
class Unsupported:
    """The result of a cost estimate when the solver or method cannot be applied to the problem."""

    # A lower-case clause without a full stop, which is shown to the user.
    reason: str


class GaussianPosterior(ABC):
    """The Gaussian with a density proportional to exp(-misfit(x) / 2), where misfit is a sum of whitened squares.

    The precision may be singular. Directions in its null space, and elements that they move, are called undetermined.
    An argument named `rows` has the shape (row count, size), and each row is a linear functional of x.
    """

    mean: Array
    # The rank of the precision.
    rank: int
    # The minimum of the sum of squares, which is attained at the mean.
    misfit: float
    # The name of the factorisation or iteration, for the diagnostics.
    factorisation: str
    # The approximate cost of `apply_covariance` for one row.
    cost_ns: float
    # The mean factor by which correlations inflate a variance, or None if the solver does not compute it.
    variance_inflation: float | None = None

    @property
    @abstractmethod
    def log_marginal_likelihood(self) -> float:
        """The log of the integral over x of the product of all terms' densities.

        It is the log marginal likelihood if the prior is proper and each element has exactly one prior.
        """

    @cached_property
    def variances(self) -> Array | None:
        """The variance of each element, inf if it is undetermined; or None if the solver cannot cheaply give all."""
        return None

    @cached_property
    def undetermined_mask(self) -> Array:
        """For each element, whether a direction in the null space of the precision moves it."""
        if self.rank == self.mean.size:
            return np.zeros(self.mean.size, bool)
        return np.isinf(np.asarray(self.variances))

    @property
    def total_iteration_count(self) -> int:
        """The number of iterations in all solves so far, which is 0 for a direct solver."""
        return 0

    def translate(self, offset: Array) -> None:
        """Add `offset` to the mean, for a system that was solved relative to that origin."""
        # A subclass may compute the misfit lazily from the mean, so it is evaluated first.
        self.misfit = self.misfit
        self.mean = self.mean + offset

    @abstractmethod
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        """Return `rows` times the covariance, which excludes the undetermined directions.

        A positive `tolerance` is the relative error that an iterative solver may leave.
        """

    @abstractmethod
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        """Return independent draws minus the mean, shaped (count, size). `tolerance` is as in `apply_covariance`."""

    def draw_approximate_deviations(self, rng: np.random.Generator, count: int) -> Array:
        """Return cheap draws minus the mean, which are accurate enough to show where the std is large."""
        return self.draw_deviations(rng, count, APPROXIMATE_DRAW_TOLERANCE)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return independent draws, shaped (count, size)."""
        return self.mean + self.draw_deviations(rng, count)

    def compute_variances(self, rows: Array) -> Array:
        """Return the variance of each element of `rows` @ x."""
        return np.einsum("ki,ki->k", rows, self.apply_covariance(rows))

    def compute_covariance(self, matrix: LinearOperator) -> Array:
        """Return the dense covariance matrix of `matrix` @ x."""

        def compute_block(block: slice) -> Array:
            return matrix.matvec(self.apply_covariance(matrix.to_dense_rows(block)))

        blocks = iter_blocks(matrix.shape[0], self.mean.size, _COVARIANCE_BLOCK_ELEMENTS)
        covariance = np.concatenate(map_in_threads(compute_block, blocks))
        return (covariance + covariance.T) / 2

    def find_undetermined(self, rows: Array) -> Array:
        """Return for each row whether it may vary along an undetermined direction."""
        return np.count_nonzero(rows[:, self.undetermined_mask], axis=1) > 0

    def compute_signal_dofs(self) -> float | None:
        """Return the trace of the resolution matrix, or None if the solver cannot compute it cheaply."""
        return None

    def sample_signal_dofs(self, system: LinearGaussianSystem, rng: np.random.Generator, count: int) -> Array:
        """Return `count` unbiased estimates of the trace of the resolution matrix (Hutchinson, 1989).

        Each measures how far the fit follows a perturbation of the whitened data by random signs.
        """
        first, *others = (
            term.apply_precision_factor(rng.choice([-1.0, 1.0], (count, term.covariance.whitened_size)))
            for term in system.likelihood
        )
        probes = sum(others, first)
        return np.einsum("ki,ki->k", probes, self.apply_covariance(probes, TRACE_SOLVE_TOLERANCE))

    def compute_data_misfits(self, system: LinearGaussianSystem) -> list[float]:
        """Return the misfit of each likelihood term of `system` at the mean."""
        return [term.compute_misfit(self.mean) for term in system.likelihood]

    def get_checks(self) -> list[Check]:
        """Return the checks on the numerical accuracy of everything that has been computed so far."""
        return []

    def get_statistics(self) -> dict[str, Any]:
        """Return the entries that describe the solve in a result's diagnostics."""
        return {"factorisation": self.factorisation, "rank": self.rank}


@dataclass(eq=False)
class GaussianSolver(ABC):
    """A solver of one linear-Gaussian system at any scales of its terms. It caches what the scales do not affect."""

    system: LinearGaussianSystem
    rng: np.random.Generator
    progress: ProgressCallback = ignore_progress
    # A label for each term. Terms with equal labels keep the ratio of their scales. Empty for a single solve.
    scale_groups: Sequence[int] = field(default_factory=list)

    # Whether the error of the log marginal likelihood varies between scales by far more than rounding.
    is_noisy = False

    @abstractmethod
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        """Return the posterior when the covariance of term i is multiplied by `scales[i]` squared."""

    def estimate_misfits_and_dofs(self, scales: Sequence[float], is_scan: bool) -> tuple[Array, Array] | None:
        """Return each term's misfit and residual degrees of freedom, or None if that is no cheaper than `solve`.

        The two are equal at the scales that maximise the marginal likelihood (MacKay, 1992). With `is_scan`, also
        return None if the estimate would cost several times as much as any earlier one without `is_scan`.
        """
        return None

    def evaluate_at_scales(self, scales: Array) -> Array:
        """Return the log marginal likelihood and the misfit for each row of `scales`, shaped (count, 2).

        A row is NaN unless the work of an earlier `solve` makes it far cheaper than another one.
        """
        return np.full((len(scales), 2), np.nan)

    def draw_at_scales(self, scales: Array, rng: np.random.Generator) -> tuple[Array, Array] | None:
        """Return one draw and the log marginal likelihood for each row of `scales`, which is (count, term count).

        Return None if that is no cheaper than calling `solve` for each row.
        """
        return None
