"""The sparse solver: a Cholesky factorisation of the precision, with exact variances by selected inversion."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.linalg.banded import BandedCholesky
from bayescli.linalg.multifrontal import MultifrontalCholesky, SparseCholesky
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior, GaussianSolver

# An element is undetermined if its fraction of the null space exceeds this divided by the number of elements.
_NULL_SPACE_TOLERANCE = 1e-3


class SparsePosterior(GaussianPosterior):
    """A posterior that is represented by a sparse Cholesky factor of its precision."""

    def __init__(self, system: LinearGaussianSystem, factor: SparseCholesky) -> None:
        self._system = system
        self._factor = factor
        self.cost_ns = factor.solve_cost_ns
        self.factorisation = factor.name
        self.mean = np.zeros(system.size)
        # The second pass is iterative refinement, which recovers the digits that the normal equations lose.
        for _ in range(2):
            self.mean = self.mean + factor.solve(system.compute_negative_gradient(self.mean))
        self.rank = factor.rank
        self.misfit = system.compute_misfit(self.mean)

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        return self._system.compute_log_marginal_likelihood(self.misfit, self._factor.log_determinant)

    @cached_property
    @override
    def variances(self) -> Array:
        fractions = self._factor.null_space_fractions
        threshold = min(_NULL_SPACE_TOLERANCE / fractions.size, fractions.max() / 2)
        return np.where(fractions > threshold, np.inf, self._factor.variances)

    @override
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        return self._factor.solve(rows)

    @override
    def compute_variances(self, rows: Array) -> Array:
        return compute_squared_norms(self._factor.colour_adjoint(rows))

    @override
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        return self._factor.colour(rng.standard_normal((count, self.mean.size)))


class SparseSolver(GaussianSolver):
    """A solver that factorises a narrow precision as a band, and any other by nested dissection."""

    @override
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        pattern, contributions = self.system.sparse_contributions
        precision = pattern.copy()
        precision.data = np.power(scales, -2.0) @ contributions
        scaled_system = self.system.with_scales(scales)
        if self.system.narrow_bandwidth:
            # A singular band falls through to the multifrontal factorisation, which reveals its rank.
            with suppress(np.linalg.LinAlgError):
                return SparsePosterior(scaled_system, BandedCholesky(precision))
        return SparsePosterior(scaled_system, MultifrontalCholesky(precision, self.system.dissection))
