"""Preconditioned conjugate gradients for a batch of right-hand sides, with Lanczos quadrature from its coefficients.

The system is P x = b, the preconditioner is M, and the residual is r = b - P x.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array

# The product of a matrix with each row of an array.
type MatvecFunction = Callable[[Array], Array]

# Ritz values are raised to this bound, so that rounding cannot make their logarithm undefined.
_MIN_RITZ_VALUE = 1e-300


def compute_row_dots(left: Array, right: Array) -> Array:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.einsum("ki,ki->k", left, right)


@dataclass
class ConjugateGradientResult:
    """The solutions for a batch, with the coefficients of the iterations."""

    solution: Array
    # Whether every right-hand side has converged.
    has_converged: bool
    # Both are shaped (iteration, right-hand side). A step length is 0 after convergence.
    step_lengths: Array
    # r.T inv(M) r before each step.
    squared_residual_norms: Array

    def compute_ritz_quadrature(self, rhs_index: int) -> tuple[Array, Array]:
        """Return the Ritz values of inv(M) P for one right-hand side, and their Gauss quadrature weights.

        The weights sum to 1. They come from the Lanczos tridiagonal matrix that the coefficients define.
        """
        from scipy.linalg import eigh_tridiagonal

        iteration_count = int(np.count_nonzero(self.step_lengths[:, rhs_index]))
        if not iteration_count:
            return np.ones(1), np.ones(1)
        step_lengths = self.step_lengths[:iteration_count, rhs_index]
        squared_norms = self.squared_residual_norms[:iteration_count, rhs_index]
        norm_ratios = squared_norms[1:] / squared_norms[:-1]
        diagonal = 1 / step_lengths + np.append(0, norm_ratios / step_lengths[:-1])
        ritz_values, eigenvectors = eigh_tridiagonal(diagonal, np.sqrt(norm_ratios) / step_lengths[:-1])
        return np.maximum(ritz_values, _MIN_RITZ_VALUE), eigenvectors[0] ** 2


def solve_conjugate_gradients(
    matvec: MatvecFunction,
    precondition: MatvecFunction,
    rhs: Array,
    is_converged: Callable[[Array, Array, Array], Array],
    max_iterations: int,
) -> ConjugateGradientResult:
    """Solve P x = b for each row b of `rhs`, from x = 0 (Hestenes and Stiefel, 1952).

    `matvec` applies P and `precondition` applies inv(M). `is_converged` receives the residuals r, the values of
    r.T inv(M) r and the values of x.T P x, and returns a Boolean for each row. The iteration ends without convergence
    if it finds a direction of non-positive curvature.
    """
    solution = np.zeros(rhs.shape)
    residual = np.array(rhs, order="C")
    direction = np.array(precondition(residual), order="C")
    squared_norms = compute_row_dots(residual, direction)
    squared_solution_norms = np.zeros(len(rhs))
    is_active = ~is_converged(residual, squared_norms, squared_solution_norms) & (squared_norms > 0)
    step_history: list[Array] = []
    norm_history: list[Array] = []
    while is_active.any() and len(step_history) < max_iterations and np.isfinite(squared_norms).all():
        product = matvec(direction)
        curvatures = compute_row_dots(direction, product)
        if np.any(is_active & ~(curvatures > 0)):
            break
        step_lengths = np.where(is_active, squared_norms / curvatures, 0)
        step_history.append(step_lengths)
        norm_history.append(squared_norms)
        squared_solution_norms += step_lengths * squared_norms
        solution += step_lengths[:, None] * direction
        residual -= step_lengths[:, None] * product
        preconditioned = precondition(residual)
        squared_norms = compute_row_dots(residual, preconditioned)
        direction *= np.where(is_active, squared_norms / norm_history[-1], 0)[:, None]
        direction += preconditioned
        is_active &= ~is_converged(residual, squared_norms, squared_solution_norms) & (squared_norms > 0)
    history_shape = (len(step_history), len(rhs))
    return ConjugateGradientResult(
        solution, not is_active.any(), np.reshape(step_history, history_shape), np.reshape(norm_history, history_shape)
    )
