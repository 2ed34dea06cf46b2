"""The dense solver: one factorisation of the precision in the space of the unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms, iter_slices, multiply_last_axis
from bayescli.core.errors import SpecError
from bayescli.core.limits import BYTES_PER_ELEMENT, describe_memory_shortage, fits_in_memory
from bayescli.covariance.base import DiagonalCovariance
from bayescli.linalg.bases import DenseBasis
from bayescli.linalg.factor import InverseGramFactor, factorise_gram, solve_least_squares
from bayescli.linalg.operators import DenseOperator, LinearOperator, SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior, GaussianSolver
from bayescli.solvers.gaussian.spectral import DiagonalisedSystem

# An eigenbasis is reused while the ratio of two scales is within a factor of 1,000 of its original value.
_MAX_LOG_RATIO_CHANGE = np.log(1e3)
# A batch of scales shares one solve while that ratio is within a factor of 30 of the one at its centre.
_MAX_BATCH_LOG_RATIO_CHANGE = np.log(30)
# The number of elements of the covariance factor that a product with it processes in one nanosecond.
_FACTOR_ELEMENTS_PER_NS = 15
# Iterative refinement is skipped if a system has at least this many elements and at most this mean variance inflation.
_MIN_UNREFINED_SIZE = 1000
_MAX_UNREFINED_INFLATION = 10


class DensePosterior(GaussianPosterior):
    """A posterior with a dense `covariance_factor` R of shape (rank, size), whose covariance is R.T @ R.

    Without `system`, the misfit and the log marginal likelihood are NaN.
    """

    def __init__(self, mean: Array, factor: InverseGramFactor, system: LinearGaussianSystem | None = None) -> None:
        self.mean = mean
        self.factor = factor
        self._system = system
        self.covariance_factor = factor.root
        self.rank = factor.rank
        self.factorisation = factor.name
        self.cost_ns = self.covariance_factor.size / _FACTOR_ELEMENTS_PER_NS
        self.variance_inflation = factor.inflation / factor.size

    @cached_property
    @override
    def misfit(self) -> float:  # type: ignore[override]
        return self._system.compute_misfit(self.mean) if self._system else np.nan

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        if not self._system:
            return np.nan
        return self._system.compute_log_marginal_likelihood(self.misfit, self.factor.log_determinant)

    @cached_property
    @override
    def variances(self) -> Array:
        return np.where(self.factor.find_undetermined_elements(), np.inf, self.factor.variances)

    @override
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        return multiply_last_axis(self.covariance_factor, rows) @ self.covariance_factor

    @override
    def compute_variances(self, rows: Array) -> Array:
        return compute_squared_norms(multiply_last_axis(self.covariance_factor, rows))

    @override
    def compute_covariance(self, matrix: LinearOperator) -> Array:
        if not len(self.covariance_factor):
            return np.zeros((matrix.shape[0], matrix.shape[0]))
        mapped_factor = matrix.matvec(self.covariance_factor)
        return mapped_factor.T @ mapped_factor

    @override
    def find_undetermined(self, rows: Array) -> Array:
        return self.factor.find_undetermined_rows(rows)

    @override
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        return rng.standard_normal((count, len(self.covariance_factor))) @ self.covariance_factor


class NonCentredPosterior(DensePosterior):
    """The posterior of x = `offset` + z @ `basis`, derived from `latent`, the posterior of z."""

    def __init__(self, latent: DensePosterior, offset: Array, basis: Array) -> None:
        self._latent = latent
        self._basis = basis
        self.mean = offset + latent.mean @ basis
        self.covariance_factor = latent.covariance_factor @ basis
        self.misfit = latent.misfit
        self.rank = offset.size - (latent.mean.size - latent.rank)
        self.factorisation = latent.factorisation
        self.cost_ns = self.covariance_factor.size / _FACTOR_ELEMENTS_PER_NS

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        return self._latent.log_marginal_likelihood

    @cached_property
    @override
    def variances(self) -> Array:
        is_undetermined = self._latent.find_undetermined(self._basis.T)
        return np.where(is_undetermined, np.inf, compute_squared_norms(self.covariance_factor.T))

    @override
    def find_undetermined(self, rows: Array) -> Array:
        return self._latent.find_undetermined(rows @ self._basis.T)


def solve_dense(system: LinearGaussianSystem) -> DensePosterior:
    """Solve by the normal equations if they are accurate, and otherwise by an orthogonal factorisation."""
    size = system.size
    factor = factorise_gram(system.build_precision()) if system.row_count >= size else None
    if factor:
        # Iterative refinement recovers the digits that the normal equations lose.
        needs_refinement = factor.inflation > _MAX_UNREFINED_INFLATION * size or size < _MIN_UNREFINED_SIZE
        mean = np.zeros(size)
        for _ in range(2 if needs_refinement else 1):
            mean = mean + factor.root @ system.compute_negative_gradient(mean) @ factor.root
        return DensePosterior(mean, factor, system)
    # The augmented matrix, and the factors of its QR or singular value decomposition.
    required_bytes = 3 * BYTES_PER_ELEMENT * system.row_count * size
    if not fits_in_memory(required_bytes):
        raise SpecError(
            "the orthogonal factorisation of this ill-conditioned system needs "
            f"{describe_memory_shortage(required_bytes)}. Use fewer unknowns, a narrower prior, or `method: cg`."
        )
    factor, mean = solve_least_squares(system.build_augmented_matrix())
    return DensePosterior(mean, factor, system)


@dataclass
class _NonCentredSystem:
    """A system for the latent vector z, where x = offset + z @ basis."""

    system: LinearGaussianSystem
    offset: Array
    basis: Array


def _build_non_centred_system(system: LinearGaussianSystem) -> _NonCentredSystem | None:
    """Write each prior that is too ill-conditioned to invert as mean + C z with white z. Return None if none is."""
    offset = np.zeros(system.size)
    is_replaced = np.zeros(system.size, bool)
    prior_factors = {}
    for term in system.priors:
        if term.covariance.is_ill_conditioned and term.is_on_coordinates and not is_replaced[term.indices].any():
            covariance = term.covariance.factorised
            offset[term.indices] = term.target
            is_replaced[term.indices] = True
            prior_factors[term] = term.matrix.rmatvec(covariance.colour(np.eye(covariance.latent_size)))
        elif not term.covariance.can_whiten:
            raise SpecError(
                "a numerically singular covariance cannot be combined with fixed elements, an unknown mean or a second "
                "singular covariance. Add a small term to its diagonal, or use a less smooth kernel.",
                "prior",
            )
    if not prior_factors:
        return None
    remaining_rows = SelectionOperator(system.size, np.flatnonzero(~is_replaced)).to_dense()
    basis = np.vstack([*prior_factors.values(), remaining_rows])
    latent_slices = dict(zip(prior_factors, iter_slices(map(len, prior_factors.values())), strict=True))

    def transform_term(term: ResidualBlock) -> ResidualBlock:
        if term not in latent_slices:
            matrix = DenseOperator(term.matrix.matvec(basis).T)
            return replace(term, matrix=matrix, target=term.compute_residual(offset))
        indices = np.arange(len(basis))[latent_slices[term]]
        selection = SelectionOperator(len(basis), indices)
        return ResidualBlock(selection, np.zeros(indices.size), DiagonalCovariance(np.ones(indices.size)), term.scale)

    latent_system = replace(system.with_terms([transform_term(term) for term in system.terms]), size=len(basis))
    return _NonCentredSystem(latent_system, offset, basis)


class DenseSolver(GaussianSolver):
    """A solver that factorises the precision as a dense matrix.

    If the terms form one or two scale groups, it diagonalises them simultaneously. Further scales then cost O(size).
    """

    _diagonalised: DiagonalisedSystem | None = None

    @override
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        non_centred = self._non_centred
        if non_centred:
            latent = solve_dense(non_centred.system.with_scales(scales))
            return NonCentredPosterior(latent, non_centred.offset, non_centred.basis)
        if len(set(self.scale_groups)) not in (1, 2):
            return solve_dense(self.system.with_scales(scales))
        if not self._diagonalised or _compute_log_ratio_changes(scales, self._diagonalised) > _MAX_LOG_RATIO_CHANGE:
            system = self.system.with_scales(scales)
            posterior = solve_dense(system)
            if posterior.rank < system.size:
                return posterior
            self._diagonalised = self._diagonalise(system, posterior)
        return self._diagonalised.solve(scales)

    @override
    def evaluate_at_scales(self, scales: Array) -> Array:
        fits = super().evaluate_at_scales(scales)
        if not self._diagonalised:
            return fits
        # This solve moves the eigenbasis and the expansion of the misfit to the batch, if they are far from it.
        centre = scales[len(scales) // 2]
        if self.solve(centre.tolist()).rank == self.system.size:
            is_near = np.ptp(np.log(scales / centre), axis=1) <= _MAX_BATCH_LOG_RATIO_CHANGE
            _, _, misfits, log_marginals = self._diagonalised.solve_batch(scales[is_near])
            fits[is_near] = np.column_stack([log_marginals, misfits])
        return fits

    @override
    def draw_at_scales(self, scales: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        draws = np.zeros((len(scales), self.system.size))
        log_marginals = np.zeros(len(scales))
        is_near = np.zeros(len(scales), bool)
        if self._diagonalised:
            is_near = _compute_log_ratio_changes(scales, self._diagonalised) <= _MAX_LOG_RATIO_CHANGE
            if is_near.any():
                draws[is_near], log_marginals[is_near] = self._diagonalised.draw_at_scales(scales[is_near], rng)
        # The eigenbasis is not updated here, so that a resumed run uses the same one.
        for row in np.flatnonzero(~is_near):
            if self._non_centred:
                posterior = self.solve(scales[row])
            else:
                posterior = solve_dense(self.system.with_scales(scales[row]))
            draws[row] = posterior.draw(rng, 1)[0]
            log_marginals[row] = posterior.log_marginal_likelihood if posterior.rank == self.system.size else -np.inf
        return draws, log_marginals

    @cached_property
    def _non_centred(self) -> _NonCentredSystem | None:
        return _build_non_centred_system(self.system)

    def _diagonalise(self, system: LinearGaussianSystem, posterior: DensePosterior) -> DiagonalisedSystem:
        """Return `system` in the generalised eigenbasis of the precisions of its scale groups."""
        groups = self.scale_groups
        images = [term.whiten(term.matrix.matvec(posterior.covariance_factor)) for term in system.terms]
        first_group_precision = sum(
            image @ image.T for image, group in zip(images, groups, strict=True) if group == groups[0]
        )
        rotation = np.linalg.eigh(first_group_precision)[1].T
        # A single term is not diagonal in this basis, but its group is, and only sums over groups are used.
        spectra = [
            compute_squared_norms(rotation @ image) * term.scale**2
            for image, term in zip(images, system.terms, strict=True)
        ]
        basis = DenseBasis(rotation @ posterior.covariance_factor, -posterior.factor.log_determinant / 2)
        return DiagonalisedSystem(system, basis, spectra)


def _compute_log_ratio_changes(scales: Array | Sequence[float], reference: DiagonalisedSystem) -> Array:
    """Return for each row of `scales` the largest change of the log ratio of two scales from `reference`."""
    return np.ptp(np.log(np.divide(scales, reference.system.scales)), axis=-1)
