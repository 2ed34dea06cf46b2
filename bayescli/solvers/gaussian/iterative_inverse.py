"""The inverse of a positive definite operator by preconditioned conjugate gradients, with error control.

The stopping rules receive, for each row, the residual r, its energy r' inv(M) r under the preconditioner M, and the
squared norm of the current solution under the operator.
"""

from collections.abc import Callable
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms, iter_blocks
from bayescli.linalg.conjugate_gradients import (
    ConjugateGradientResult,
    MatvecFunction,
    compute_row_dots,
    solve_conjugate_gradients,
)
from bayescli.parallel.threads import map_in_threads
from bayescli.result import Check
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.gaussian.inverse import InverseOperator
from bayescli.solvers.preconditioners import Preconditioner

MAX_CG_ITERATIONS = 10_000
# In posterior stds, in the worst direction. Solves aim at the first error, and the `solves` check allows the second.
_ABSOLUTE_TOLERANCE = 1e-3
MAX_SOLVE_ERROR = 10 * _ABSOLUTE_TOLERANCE
_RELATIVE_TOLERANCE = 1e-7
# A squared error below this fraction of the solution's squared norm is attributed to rounding.
_SQUARED_ROUNDING_ERROR = 1e-24
# The number of elements in one block of right-hand sides, which is small enough for the processor's cache.
SOLVE_BLOCK_ELEMENTS = 2**17
# The trial solve reduces its energy to this fraction of the initial energy of one element.
_TRIAL_TOLERANCE = 1e-5
# A solve may take this multiple of the trial's iterations, plus a margin.
_TRIAL_ITERATION_FACTOR = 4
_ITERATION_MARGIN = 100
# After one solve has failed, the result is untrusted, so later solves stop after this many iterations.
_MAX_ITERATIONS_AFTER_FAILURE = 50
# The probes of the log-determinant have about this many elements in all, within limits on their number.
_DETERMINANT_PROBE_ELEMENTS = 3e5
_MIN_DETERMINANT_PROBES = 4
_MAX_DETERMINANT_PROBES = 100
# Their solves stop at an energy of this multiple of the smallest eigenvalue.
_DETERMINANT_TOLERANCE = 1e-4
# Correlated noise has directions whose std is far below the marginal std. This ratio is assumed.
_CORRELATED_NOISE_STD_RATIO = 30
# In data space, a tolerance is divided by the square root of this to give the rms residual in noise stds.
_DATA_TOLERANCE_DIVISOR = 100


class ConjugateGradientInverse(InverseOperator):
    """The inverse of the operator `matvec`. It records whether every solve has converged."""

    name = "conjugate gradients"

    def __init__(
        self, matvec: MatvecFunction, preconditioner: Preconditioner, seed: int, iteration_cost_ns: float
    ) -> None:
        self.matvec = matvec
        self.preconditioner = preconditioner
        self._seed = seed
        self._iteration_cost_ns = iteration_cost_ns
        self._has_converged = True
        # The number of iterations of the longest solve so far.
        self.max_iteration_count = 0
        self.total_iteration_count = 0

    @cached_property
    def _trial(self) -> ConjugateGradientResult:
        """A solve for a random right-hand side, which converges only if the operator is invertible."""
        rhs = self.preconditioner.draw_probes(np.random.default_rng(self._seed), 1)
        max_energy = _TRIAL_TOLERANCE * compute_row_dots(rhs, self.preconditioner(rhs)) / rhs.size
        return solve_conjugate_gradients(
            self.matvec, self.preconditioner, rhs, lambda _, energies, __: energies < max_energy, MAX_CG_ITERATIONS
        )

    @cached_property
    def _min_eigenvalue(self) -> float:
        """The smallest Ritz value of the preconditioned operator."""
        return float(self._trial.compute_ritz_quadrature(0)[0][0])

    @property
    @override
    def cost_ns(self) -> float:
        return self._iteration_cost_ns * len(self._trial.step_lengths)

    @cached_property
    @override
    def log_determinant(self) -> float:
        """An estimate by stochastic Lanczos quadrature. Its probes are fixed, so it is smooth in the scales."""
        size = self.preconditioner.size
        probe_count = int(np.clip(_DETERMINANT_PROBE_ELEMENTS / size, _MIN_DETERMINANT_PROBES, _MAX_DETERMINANT_PROBES))
        probes = self.preconditioner.draw_probes(np.random.default_rng(self._seed), probe_count)
        results = self._solve_blocks(
            probes, lambda _, energies, __: energies <= _DETERMINANT_TOLERANCE * self._min_eigenvalue
        )
        rules = [result.compute_ritz_quadrature(row) for result in results for row in range(len(result.solution))]
        mean_log_eigenvalue = np.mean([weights @ np.log(nodes) for nodes, weights in rules])
        return float(self.preconditioner.log_determinant + size * mean_log_eigenvalue)

    @override
    def solve(self, rows: Array, tolerance: float = 0) -> Array:
        """Solve to the relative `tolerance`, or by default to both a small relative and a small absolute error."""

        def has_converged(residuals: Array, energies: Array, squared_norms: Array) -> Array:
            if tolerance:
                max_squared_errors = tolerance**2 * squared_norms
            else:
                max_squared_errors = np.minimum(_RELATIVE_TOLERANCE**2 * squared_norms, _ABSOLUTE_TOLERANCE**2)
            return self._bound_squared_errors(residuals, energies) <= max_squared_errors

        solutions = np.concatenate([result.solution for result in self._solve_blocks(rows, has_converged)])
        if not tolerance:
            self._verify_solutions(rows, solutions)
        return solutions

    @override
    def get_checks(self) -> list[Check]:
        figures = {"iterations": self.max_iteration_count}
        if self._has_converged and self._trial.has_converged:
            return [Check("solves", True, "every iterative solve is within 0.01 std of the exact solution", figures)]
        message = (
            "an iterative solve did not converge. The prior may be far wider than the noise, or a direction may be "
            "constrained by neither the prior nor the data. Use a narrower or less smooth prior, fewer unknowns, or a "
            "direct method."
        )
        return [Check("solves", False, message, figures)]

    def _bound_squared_errors(self, residuals: Array, energies: Array) -> Array:
        """Return a bound on e' P e for the error e and precision P. It bounds each squared error in variances."""
        return energies / self._min_eigenvalue

    def _solve_blocks(
        self, rows: Array, has_converged: Callable[[Array, Array, Array], Array]
    ) -> list[ConjugateGradientResult]:
        """Solve for blocks of `rows` in threads, and update the convergence flag and the counters."""
        if self._has_converged and self._trial.has_converged:
            max_iterations = _TRIAL_ITERATION_FACTOR * len(self._trial.step_lengths) + _ITERATION_MARGIN
        else:
            max_iterations = _MAX_ITERATIONS_AFTER_FAILURE

        def solve_block(block: slice) -> ConjugateGradientResult:
            return solve_conjugate_gradients(
                self.matvec, self.preconditioner, rows[block], has_converged, max_iterations
            )

        results = map_in_threads(solve_block, iter_blocks(len(rows), rows.shape[1], SOLVE_BLOCK_ELEMENTS))
        for result in results:
            iteration_count = len(result.step_lengths)
            self._has_converged &= result.has_converged
            self.max_iteration_count = max(self.max_iteration_count, iteration_count)
            self.total_iteration_count += iteration_count * len(result.solution)
        return results

    def _verify_solutions(self, rows: Array, solutions: Array) -> None:
        """Test the true residuals, from which those of the recurrence drift."""
        residuals = rows - self.matvec(solutions)
        energies = compute_row_dots(residuals, self.preconditioner(residuals))
        max_squared_errors = np.maximum(MAX_SOLVE_ERROR**2, _SQUARED_ROUNDING_ERROR * compute_row_dots(rows, solutions))
        self._has_converged &= bool(np.all(self._bound_squared_errors(residuals, energies) <= max_squared_errors))


class DataConjugateGradientInverse(ConjugateGradientInverse):
    """The inverse of the data covariance A G A' + N.

    The error of the unknowns in posterior stds is at most the norm of the residual in noise stds.
    """

    def __init__(
        self, operators: DataSpaceOperators, preconditioner: Preconditioner, seed: int, iteration_cost_ns: float
    ) -> None:
        super().__init__(operators.apply_data_covariance, preconditioner, seed, iteration_cost_ns)
        is_correlated = any(term.covariance.nonzeros_per_row > 1 for term in operators.system.likelihood)
        std_ratio = _CORRELATED_NOISE_STD_RATIO if is_correlated else 1
        self._residual_weights = std_ratio / np.sqrt(operators.compute_noise_variances())

    @override
    def solve(self, rows: Array, tolerance: float = 0) -> Array:
        if not tolerance:
            return super().solve(rows)
        max_squared_error = tolerance**2 * rows.shape[1] / _DATA_TOLERANCE_DIVISOR
        results = self._solve_blocks(
            rows, lambda residuals, energies, _: self._bound_squared_errors(residuals, energies) <= max_squared_error
        )
        return np.concatenate([result.solution for result in results])

    @override
    def _bound_squared_errors(self, residuals: Array, energies: Array) -> Array:
        return compute_squared_norms(residuals * self._residual_weights)
