"""The data-space solver, which works with the covariance of the data, S = A G A' + N, and never inverts the prior's G.

The posterior mean is the prior mean plus G A' inv(S) times the innovation, which is the data minus their prior
prediction. The posterior covariance is G - G A' inv(S) A G. Directions that the prior leaves unconstrained form a
drift, as in universal kriging: it is fitted by generalised least squares, and its uncertainty is added.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import EPSILON, Array, build_identity_rows, compute_squared_norms, iter_blocks
from bayescli.linalg.operators import LinearOperator, SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Check
from bayescli.solvers.gaussian.base import (
    APPROXIMATE_DRAW_TOLERANCE,
    TRACE_SOLVE_TOLERANCE,
    GaussianPosterior,
    GaussianSolver,
)
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.gaussian.inverse import FactorisedInverse, InverseOperator

# A direction's image is rounding error if its squared norm is below this fraction of that with randomised signs.
_MIN_SQUARED_IMAGE_RATIO = 1e-24
# Among images of unit length, a combination that is shorter than this is zero to rounding.
_MIN_DRIFT_SINGULAR_VALUE = 1e-12
# An element is undetermined if its entry in a null vector exceeds this fraction of that vector's largest entry.
_NULL_ELEMENT_TOLERANCE = 1e-8
# A row is undetermined if its product with a null vector exceeds this fraction of the product of absolute values.
_NULL_ROW_TOLERANCE = 1e-9
# A variance must exceed the rounding error of the prior covariance's entries by this factor.
_PRIOR_ROUNDING_MARGIN = 3e3
# A variance that was found by subtraction is recomputed unless it exceeds its rounding error by this factor.
_CANCELLATION_MARGIN = 1e7
# A covariance matrix is computed in one block if the dense operator has at most this many elements.
_MAX_UNBLOCKED_ELEMENTS = 2**25


class DataSpacePosterior(GaussianPosterior):
    """A posterior that is represented by `inverse`, the inverse of the data covariance S."""

    def __init__(self, operators: DataSpaceOperators, inverse: InverseOperator) -> None:
        system = operators.system
        self._operators = operators
        self._inverse = inverse
        self._is_accurate = True
        self.factorisation = inverse.name
        matvec_ns = sum(term.matrix.cost_ns + term.covariance.cost_ns for term in system.terms)
        self.cost_ns = inverse.cost_ns + 2 * matvec_ns

        # The rows of `_drift` have independent coefficients of variance 1. Those of `_null_space` are undetermined.
        self._drift = operators.build_prior_null_space()
        self._null_space = self._drift[:0]
        # A times each row of `_drift`, and inv(S) times that.
        self._drift_images = np.zeros((0, system.data_count))
        self._drift_weights = np.zeros((0, system.data_count))
        self._drift_log_determinant = 0.0
        if len(self._drift):
            self._separate_null_space()
        if len(self._drift):
            self._whiten_drift()
        self.rank = system.size - len(self._null_space)

        self._prior_mean = operators.assemble_prior_parts((), lambda term: term.target)
        innovation = np.concatenate([term.compute_residual(self._prior_mean) for term in system.likelihood])
        self._weights = self._compute_weights(innovation[None])[0]
        self._fitted_drift = self._fit_drift(innovation)
        # The weights are orthogonal to the drift only to rounding, so a large drift is removed before the product.
        self.misfit = float(self._remove_drift(innovation) @ self._weights)

    def _separate_null_space(self) -> None:
        """Split the drift into directions with orthonormal images and directions that the data do not determine."""
        directions = self._drift
        noise_stds = np.sqrt(self._operators.compute_noise_variances())
        images = self._operators.matvec(directions) / noise_stds
        signs = np.random.default_rng(0).choice([-1, 1], directions.shape)
        typical_images = self._operators.matvec(directions * signs) / noise_stds
        squared_norms = compute_squared_norms(images)
        is_observed = squared_norms > _MIN_SQUARED_IMAGE_RATIO * compute_squared_norms(typical_images)
        norms = np.where(is_observed, np.sqrt(squared_norms), 1)
        images = np.where(is_observed[:, None], images / norms[:, None], 0)
        # The images are orthonormalised first, since a Gram matrix would square their condition number.
        rotation, singular_values, _ = np.linalg.svd(np.linalg.qr(images.T, mode="r").T)
        singular_values = np.pad(singular_values, (0, len(directions) - singular_values.size))
        is_determined = singular_values > _MIN_DRIFT_SINGULAR_VALUE
        self._null_space = rotation.T[~is_determined] / norms @ directions
        self._drift = rotation.T[is_determined] / singular_values[is_determined, None] / norms @ directions
        self._drift_log_determinant = 2 * float(np.log(singular_values * norms).sum())

    def _whiten_drift(self) -> None:
        """Combine the drift's directions so that their fitted coefficients are independent with variance 1."""
        images = self._operators.matvec(self._drift)
        weights = self._inverse.solve(images)
        eigenvalues, eigenvectors = np.linalg.eigh(images @ weights.T)
        whitening = eigenvectors.T / np.sqrt(eigenvalues)[:, None]
        self._drift = whitening @ self._drift
        self._drift_images = whitening @ images
        self._drift_weights = whitening @ weights
        self._drift_log_determinant += float(np.log(eigenvalues).sum())

    def _fit_drift(self, data: Array) -> Array:
        """Return the generalised least-squares fit of the drift to `data`, in the space of the unknowns."""
        return data @ self._drift_weights.T @ self._drift

    def _remove_drift(self, data: Array) -> Array:
        return data - data @ self._drift_weights.T @ self._drift_images

    def _compute_weights(self, data: Array, tolerance: float = 0) -> Array:
        """Return inv(S) times the part of `data` that the drift does not explain."""
        return self._inverse.solve(self._remove_drift(data), tolerance)

    def _apply_cross_covariance(self, weights: Array) -> Array:
        """Return G A' times `weights`."""
        return self._operators.apply_prior_covariance(self._operators.rmatvec(weights))

    def _compute_gains(self, rows: Array, tolerance: float = 0) -> tuple[Array, Array]:
        """Return the weights K of the data in the estimate of each row, and the unresolved part `rows` - K A."""
        operators = self._operators
        gains = self._compute_weights(operators.matvec(operators.apply_prior_covariance(rows)), tolerance)
        gains += rows @ self._drift.T @ self._drift_weights
        return gains, rows - operators.rmatvec(gains)

    def _condition_prior_draws(self, draws: Array, rng: np.random.Generator, tolerance: float) -> Array:
        """Return prior `draws` minus their estimates from simulated data, which is Matheron's rule."""
        data = self._operators.matvec(draws) + self._operators.draw_noise(rng, len(draws))
        weights = self._compute_weights(data, tolerance)
        return draws - (self._apply_cross_covariance(weights) + self._fit_drift(data))

    @cached_property
    def _prior_variances(self) -> Array:
        return self._operators.system.compute_prior_variances()

    @cached_property
    @override
    def mean(self) -> Array:  # type: ignore[override]
        return self._prior_mean + self._apply_cross_covariance(self._weights) + self._fitted_drift

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        constant = (self._weights.size - len(self._drift)) * np.log(2 * np.pi)
        return float(-(constant + self._inverse.log_determinant + self._drift_log_determinant + self.misfit) / 2)

    @cached_property
    @override
    def variances(self) -> Array | None:
        if not isinstance(self._inverse, FactorisedInverse):
            return None
        operators = self._operators
        size = self.mean.size
        prior_variances = self._prior_variances
        inverse_factor = self._inverse.inverse_factor
        variances = prior_variances - operators.assemble_prior_parts(
            (), lambda term: operators.compute_variance_reduction(term, inverse_factor)
        )
        if len(self._drift):
            variances += compute_squared_norms((self._drift - self._apply_cross_covariance(self._drift_weights)).T)
        # Where the data leave little of the prior variance, the subtraction has lost its digits.
        suspects = np.flatnonzero(variances < _CANCELLATION_MARGIN * self._inverse.relative_error * prior_variances)
        for block in iter_blocks(suspects.size, size):
            variances[suspects[block]] = self.compute_variances(SelectionOperator(size, suspects[block]).to_dense())
        return np.where(self.undetermined_mask, np.inf, variances)

    @cached_property
    @override
    def undetermined_mask(self) -> Array:
        magnitudes = abs(self._null_space)
        return (magnitudes > _NULL_ELEMENT_TOLERANCE * magnitudes.max(axis=1, keepdims=True)).any(axis=0)

    @property
    @override
    def total_iteration_count(self) -> int:
        return self._inverse.total_iteration_count

    @override
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        gains, unresolved = self._compute_gains(rows, tolerance)
        prior_part = self._operators.apply_prior_covariance(unresolved)
        unexplained = self._operators.apply_noise_covariance(gains) - self._operators.matvec(prior_part)
        return prior_part + self._fit_drift(unexplained)

    @override
    def compute_variances(self, rows: Array) -> Array:
        """Use the Joseph form, the unresolved prior variance plus the propagated noise, which subtracts nothing."""
        gains, unresolved = self._compute_gains(rows)
        prior_part = np.vecdot(unresolved, self._operators.apply_prior_covariance(unresolved))
        variances = prior_part + np.vecdot(gains, self._operators.apply_noise_covariance(gains))
        # The entries of G are rounded, which matters for a smooth prior with nearly exact data.
        min_variances = _PRIOR_ROUNDING_MARGIN * EPSILON * unresolved**2 @ self._prior_variances
        self._is_accurate &= bool(np.all(min_variances <= variances))
        return np.maximum(variances, 0)

    @override
    def compute_covariance(self, matrix: LinearOperator) -> Array:
        if matrix.shape[0] * self.mean.size > _MAX_UNBLOCKED_ELEMENTS:
            return super().compute_covariance(matrix)
        gains, unresolved = self._compute_gains(matrix.to_dense())
        covariance = unresolved @ self._operators.apply_prior_covariance(unresolved).T
        covariance += gains @ self._operators.apply_noise_covariance(gains).T
        return (covariance + covariance.T) / 2

    @override
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        draws = self._operators.assemble_prior_parts(
            (count,), lambda term: term.scale * term.covariance.draw(rng, count)
        )
        return self._condition_prior_draws(draws, rng, tolerance)

    @override
    def draw_approximate_deviations(self, rng: np.random.Generator, count: int) -> Array:
        draws = self._operators.assemble_prior_parts(
            (count,), lambda term: term.scale * term.covariance.draw_approximately(rng, count)
        )
        return self._condition_prior_draws(draws, rng, APPROXIMATE_DRAW_TOLERANCE)

    @override
    def find_undetermined(self, rows: Array) -> Array:
        thresholds = _NULL_ROW_TOLERANCE * abs(rows) @ abs(self._null_space.T)
        return np.count_nonzero(abs(rows @ self._null_space.T) > thresholds, axis=1) > 0

    @override
    def compute_signal_dofs(self) -> float | None:
        if not isinstance(self._inverse, FactorisedInverse):
            return None
        inverse_factor = self._inverse.inverse_factor
        data_count = len(inverse_factor)

        def compute_noise_trace(rows: Array) -> float:
            return float((rows * self._operators.apply_noise_covariance(rows)).sum())

        noise_dofs = 0.0
        for block in iter_blocks(data_count, data_count):
            noise_dofs += compute_noise_trace(inverse_factor[block])
        return data_count - noise_dofs + compute_noise_trace(self._drift_weights)

    @override
    def sample_signal_dofs(self, system: LinearGaussianSystem, rng: np.random.Generator, count: int) -> Array:
        stds = np.sqrt(self._operators.compute_noise_variances())
        signs = rng.choice([-1.0, 1.0], (count, stds.size))
        residuals = self._operators.apply_noise_covariance(self._compute_weights(signs * stds, TRACE_SOLVE_TOLERANCE))
        return stds.size - (signs / stds * residuals).sum(axis=1)

    @override
    def compute_data_misfits(self, system: LinearGaussianSystem) -> list[float]:
        contributions = self._weights * self._operators.apply_noise_covariance(self._weights)
        return [float(contributions[data_slice].sum()) for _, data_slice in self._operators.observations]

    @override
    def get_checks(self) -> list[Check]:
        if self._is_accurate:
            return self._inverse.get_checks()
        message = (
            "the noise is too small relative to this smooth prior for double precision. "
            "Raise the noise std to 1e-6 times the prior std."
        )
        return [Check("precision", False, message)]


class DataSpaceSolver(GaussianSolver):
    """A solver that forms and factorises the dense covariance of the data."""

    @override
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        operators = DataSpaceOperators(self.system.with_scales(scales))
        covariance = self._sum_signal_covariances(operators.system.priors)
        for term, data_slice in operators.observations:
            diagonal_block = covariance[data_slice, data_slice]
            size = len(diagonal_block)
            for block in iter_blocks(size, len(covariance)):
                indices = np.arange(size)[block]
                diagonal_block[block] += term.scale**2 * term.covariance.matvec(build_identity_rows(indices, size))
        return DataSpacePosterior(operators, FactorisedInverse(covariance, operators))

    def _sum_signal_covariances(self, scaled_priors: list[ResidualBlock]) -> Array:
        """Return A G A'. Each prior's part is cached if there will be several solves, and else scaled in place."""
        is_cached = bool(self.scale_groups)
        signals = self._signal_covariances if is_cached else map(self._build_signal_covariance, self.system.priors)
        total = None
        for signal, prior in zip(signals, scaled_priors, strict=True):
            scaled = np.multiply(signal, prior.scale**2, out=None if is_cached else signal)
            total = scaled if total is None else np.add(total, scaled, out=total)
        assert total is not None
        return total

    def _build_signal_covariance(self, prior: ResidualBlock) -> Array:
        return DataSpaceOperators(self.system).build_signal_covariance(prior, self.progress)

    @cached_property
    def _signal_covariances(self) -> list[Array]:
        return [self._build_signal_covariance(prior) for prior in self.system.priors]
