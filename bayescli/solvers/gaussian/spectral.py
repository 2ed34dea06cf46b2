"""Solvers for systems whose terms are all diagonal in one basis. Each coefficient's mean is a weighted average."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.covariance.base import DiagonalCovariance
from bayescli.linalg.bases import Basis, DenseBasis, SpectralBasis
from bayescli.linalg.operators import SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior, GaussianSolver

# An eigenvalue from a fast transform is rounding error if it is below this fraction of the largest one.
_MIN_RELATIVE_EIGENVALUE = 1e-29
# The misfits are expanded about a new centre once the log ratio of two terms' weights has changed by this much.
_MAX_LOG_WEIGHT_CHANGE = 9
# An element is undetermined if its fraction of the null space exceeds this divided by the number of elements.
_NULL_SPACE_TOLERANCE = 1e-10
# After a fast transform, this fraction of a row's squared norm may appear in the null space through rounding.
_TRANSFORM_LEAKAGE = 1e-24


class DiagonalisedTerm:
    """One term's misfit at a scale of 1, as a quadratic in the coefficients y about a centre c.

    The misfit is centre_misfit - 2 negative_gradient . (y - c) + spectrum . (y - c)**2. The term adds `spectrum` to
    the diagonal precision of y, and `rhs` to the right-hand side of the normal equations.
    """

    def __init__(self, term: ResidualBlock, basis: Basis, spectrum: Array | float) -> None:
        if isinstance(basis, SpectralBasis):
            threshold = _MIN_RELATIVE_EIGENVALUE * np.max(spectrum)
            if np.min(spectrum) < threshold and not term.is_on_coordinates:
                spectrum = np.where(spectrum < threshold, 0, spectrum)
        self._term = term
        self.spectrum = spectrum
        self.rhs: Array | float = 0.0
        self._centre: Array | float = 0.0
        self._centre_misfit = 0.0
        # None if the centre is the term's own minimum, or if the residuals are computed directly.
        self._negative_gradient: Array | None = None
        # The whitened eigenvalues and target, if the operator itself is diagonal in the basis.
        self._residual_form: tuple[Array, Array] | None = None

        matrix = term.matrix
        if isinstance(basis, SpectralBasis) and isinstance(matrix, SelectionOperator) and matrix.weights:
            if term.target.any():
                self._centre = basis.analyse(term.target / matrix.weights)
                self.rhs = spectrum * self._centre
            return
        if isinstance(term.covariance, DiagonalCovariance):
            eigenvalues = matrix.get_eigenvalues(basis)
            if eigenvalues is not None:
                gains = eigenvalues / term.covariance.std[0]
                target = basis.analyse(term.target) / term.covariance.std[0]
                self._residual_form = gains, target
                self.rhs = gains * target
                return
        self._negative_gradient = basis.analyse(term.compute_negative_gradient(np.zeros(basis.size)))
        self.rhs = self._negative_gradient

    def recentre(self, coefficients: Array, point: Array) -> None:
        """Expand the misfit about the solution `point`, since its three parts would cancel about the origin."""
        if self._negative_gradient is not None:
            self._centre = coefficients
            self._negative_gradient = self.rhs - self.spectrum * coefficients
            self._centre_misfit = self._term.compute_misfit(point)

    def compute_misfit(self, coefficients: Array) -> Any:
        """Return the misfit at `coefficients`, which may have batch axes.

        If the basis diagonalises only the sum of several terms, only the sum of their values is a misfit, and a single
        value may be negative.
        """
        if self._residual_form:
            gains, target = self._residual_form
            return compute_squared_norms(gains * coefficients - target)
        if coefficients is self._centre:
            return self._centre_misfit
        step = coefficients - self._centre
        linear_part = 0 if self._negative_gradient is None else 2 * step @ self._negative_gradient
        return self._centre_misfit - linear_part + np.vecdot(self.spectrum * step, step)


class DiagonalisedSystem:
    """A system in a basis that diagonalises its precision at all scales.

    `spectra` are the terms' diagonal precisions at a scale of 1. By default the terms compute them.
    """

    def __init__(
        self, system: LinearGaussianSystem, basis: Basis, spectra: Sequence[Array | float | None] | None = None
    ) -> None:
        unit_terms = system.with_scales([1.0] * len(system.terms)).terms
        if spectra is None:
            spectra = [term.get_spectrum(basis) for term in unit_terms]
        self.system = system
        self.basis = basis
        self.terms = [
            DiagonalisedTerm(term, basis, 0.0 if spectrum is None else spectrum)
            for term, spectrum in zip(unit_terms, spectra, strict=True)
        ]
        # The terms' weights, 1 / scale**2, at the solution that their misfits are expanded about.
        self._centre_weights: Array | None = None

    def solve(self, scales: Sequence[float]) -> SpectralPosterior:
        """Return the posterior at `scales`, which has one entry for each term."""
        posterior = SpectralPosterior(self, scales)
        weights = np.power(scales, -2.0)
        if self.terms and not self._is_near_centre(weights):
            self._centre_weights = weights
            for term in self.terms:
                term.recentre(posterior.coefficients, posterior.mean)
        posterior.term_misfits = [
            weight * term.compute_misfit(posterior.coefficients)
            for weight, term in zip(weights, self.terms, strict=True)
        ]
        posterior.misfit = max(sum(posterior.term_misfits), 0)
        return posterior

    def _is_near_centre(self, weights: Array) -> bool:
        if self._centre_weights is None:
            return False
        return bool(np.ptp(np.log(weights / self._centre_weights)) < _MAX_LOG_WEIGHT_CHANGE)

    def draw_at_scales(self, scales: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return one draw and the log marginal likelihood for each row of `scales`."""
        precisions, coefficients, _, log_marginals = self.solve_batch(scales)
        draws = self.basis.synthesise(coefficients + rng.standard_normal(precisions.shape) / np.sqrt(precisions))
        return draws, log_marginals

    def solve_batch(self, scales: Array) -> tuple[Array, Array, Array, Array]:
        """Return the precisions, coefficients, misfit and log marginal likelihood for each row of `scales`."""
        weights = scales**-2.0
        zeros = np.zeros(self.basis.size)
        precisions = weights @ [term.spectrum + zeros for term in self.terms]
        coefficients = weights @ [term.rhs + zeros for term in self.terms] / precisions
        misfits = np.vecdot(weights, np.transpose([term.compute_misfit(coefficients) for term in self.terms]))
        log_determinants = np.log(precisions).sum(axis=1) - 2 * self.basis.log_determinant
        log_marginals = self.system.compute_log_marginal_likelihoods(scales, misfits, log_determinants)
        return precisions, coefficients, misfits, log_marginals


class SpectralPosterior(GaussianPosterior):
    """A posterior whose coefficients in a basis are independent. `DiagonalisedSystem.solve` sets its misfits."""

    term_misfits: list[float]

    def __init__(self, diagonalised: DiagonalisedSystem, scales: Sequence[float]) -> None:
        self._diagonalised = diagonalised
        self._scales = scales
        self._basis = diagonalised.basis
        precisions, rhs = np.zeros((2, self._basis.size))
        for term, scale in zip(diagonalised.terms, scales, strict=True):
            precisions += term.spectrum / scale**2
            rhs += term.rhs / scale**2
        self._null_mask = precisions == 0
        self._coefficient_variances = np.divide(1, precisions, out=np.zeros(precisions.size), where=~self._null_mask)
        self.coefficients = rhs * self._coefficient_variances
        self.rank = precisions.size - int(np.count_nonzero(self._null_mask))
        self.factorisation = f"{self._basis.name} basis"
        self.cost_ns = 2 * self._basis.cost_ns
        if isinstance(self._basis, SpectralBasis):
            self.variance_inflation = float(precisions.mean() * self._coefficient_variances.mean())

    @cached_property
    @override
    def mean(self) -> Array:  # type: ignore[override]
        return self._basis.synthesise(self.coefficients)

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        log_determinant = -np.log(self._coefficient_variances).sum() - 2 * self._basis.log_determinant
        system = self._diagonalised.system.with_scales(self._scales)
        return system.compute_log_marginal_likelihood(self.misfit, log_determinant)

    @cached_property
    @override
    def variances(self) -> Array:
        variances = self._basis.compute_variances(self._coefficient_variances)
        if self.rank == variances.size:
            return variances
        null_space_fractions = self._basis.compute_variances(self._null_mask.astype(float))
        return np.where(null_space_fractions > _NULL_SPACE_TOLERANCE / variances.size, np.inf, variances)

    @override
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        return self._basis.synthesise(self._coefficient_variances * self._basis.analyse(rows))

    @override
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        stds = np.sqrt(self._coefficient_variances)
        return self._basis.synthesise(stds * rng.standard_normal((count, self._basis.size)))

    @override
    def find_undetermined(self, rows: Array) -> Array:
        leakage = _TRANSFORM_LEAKAGE if isinstance(self._basis, SpectralBasis) else 0
        null_space_parts = self._basis.analyse(rows)[:, self._null_mask]
        return compute_squared_norms(null_space_parts) > leakage * compute_squared_norms(rows)

    @override
    def compute_signal_dofs(self) -> float:
        count = len(self._diagonalised.system.likelihood)
        scaled_terms = zip(self._diagonalised.terms[:count], self._scales[:count], strict=True)
        return float(
            sum((term.spectrum * self._coefficient_variances).sum() / scale**2 for term, scale in scaled_terms)
        )

    @override
    def compute_data_misfits(self, system: LinearGaussianSystem) -> list[float]:
        if isinstance(self._basis, DenseBasis):
            return super().compute_data_misfits(system)
        return [max(misfit, 0) for misfit in self.term_misfits[: len(system.likelihood)]]


class DiagonalSolver(GaussianSolver):
    """A solver for systems whose elements are independent."""

    def _get_basis(self) -> Basis:
        return Basis((self.system.size,))

    @cached_property
    def _diagonalised(self) -> DiagonalisedSystem:
        return DiagonalisedSystem(self.system, self._get_basis())

    @override
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        return self._diagonalised.solve(scales)

    @override
    def draw_at_scales(self, scales: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        return self._diagonalised.draw_at_scales(scales, rng)


class TransformSolver(DiagonalSolver):
    """A solver for systems that a fast Fourier, cosine or sine transform diagonalises."""

    @override
    def _get_basis(self) -> Basis:
        assert self.system.transform
        return self.system.transform
