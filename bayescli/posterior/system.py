"""A linear-Gaussian problem as a stacked least-squares system, with the structure that selects its solver."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_slices
from bayescli.geometry.domain import Domain, get_single_grid_shape
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import BASIS_BY_BOUNDARY, Basis
from bayescli.linalg.operators import SparseArray
from bayescli.posterior.residual_block import ResidualBlock

if TYPE_CHECKING:
    from bayescli.linalg.dissection import NestedDissection

# The largest number of coordinates without a prior that the data-space solvers accept.
MAX_FLAT_PRIOR_SIZE = 50
# Up to this bandwidth, a banded factorisation is preferred to nested dissection even if the band is mostly zeros.
_MAX_NARROW_BANDWIDTH = 100
# An unknown with fewer elements than this does not prevent nested dissection along the grid of the largest unknown.
_MIN_FIELD_SIZE = 50


@dataclass(eq=False)
class LinearGaussianSystem:
    """The density of `size` coordinates x that is proportional to exp(-misfit(x) / 2), summed over all blocks."""

    likelihood: list[ResidualBlock]
    priors: list[ResidualBlock]
    size: int
    # The domains of the consecutive blocks of coordinates.
    domains: list[Domain] = field(default_factory=list)

    @property
    def terms(self) -> list[ResidualBlock]:
        """The blocks of the likelihood, followed by those of the priors."""
        return [*self.likelihood, *self.priors]

    @property
    def scales(self) -> list[float]:
        """The scale of each of `terms`."""
        return [term.scale for term in self.terms]

    @property
    def data_count(self) -> int:
        """The number of observed data."""
        return sum(term.target.size for term in self.likelihood)

    @property
    def row_count(self) -> int:
        """The number of rows of the whitened system."""
        return sum(term.covariance.whitened_size for term in self.terms)

    def with_terms(self, terms: Sequence[ResidualBlock]) -> LinearGaussianSystem:
        """Return the system with one replacement for each of its terms."""
        likelihood_count = len(self.likelihood)
        return replace(self, likelihood=list(terms[:likelihood_count]), priors=list(terms[likelihood_count:]))

    def with_scales(self, scales: Sequence[float]) -> LinearGaussianSystem:
        """Return the system with a new scale for each of its terms."""
        return self.with_terms([replace(term, scale=scale) for term, scale in zip(self.terms, scales, strict=True)])

    def shift_origin(self, origin: Array) -> LinearGaussianSystem:
        """Return the system for the step from `origin`."""
        return self.with_terms([replace(term, target=term.compute_residual(origin)) for term in self.terms])

    def restrict_to_grid(self, shape: Shape) -> LinearGaussianSystem | None:
        """Return the system with zero targets on a smaller grid, or None if one of its terms is not stationary."""
        candidates = [term.restrict_to_grid(shape) for term in self.terms]
        terms = [term for term in candidates if term]
        if len(terms) < len(candidates):
            return None
        return replace(self.with_terms(terms), size=math.prod(shape), domains=[Grid.with_unit_cells(shape)])

    def compute_negative_gradient(self, x: Array) -> Array:
        """Return the negative gradient of half the misfit at the vector `x`."""
        return sum((term.compute_negative_gradient(x) for term in self.terms), np.zeros(self.size))

    def compute_misfit(self, x: Array) -> float:
        """Return the squared norm of all whitened residuals at the vector `x`."""
        return sum(term.compute_misfit(x) for term in self.terms)

    def compute_log_marginal_likelihood(self, misfit: float, log_determinant: float) -> float:
        """Return the log of the integral over x of the product of all densities.

        `misfit` is the minimum of the misfit, and `log_determinant` is that of the posterior precision.
        """
        log_normaliser = sum(term.covariance.compute_log_normaliser(term.scale) for term in self.terms)
        return float(log_normaliser + (self.size * np.log(2 * np.pi) - log_determinant - misfit) / 2)

    def compute_log_marginal_likelihoods(self, scales: Array, misfits: Array, log_determinants: Array) -> Array:
        """Return the log marginal likelihood for each row of `scales`, which has the shape (batch, term)."""
        normaliser_changes = np.log(scales / self.scales) @ [term.covariance.rank for term in self.terms]
        return self.compute_log_marginal_likelihood(0, 0) - normaliser_changes - (misfits + log_determinants) / 2

    @cached_property
    def flat_prior_indices(self) -> Array | None:
        """The coordinates that have no prior, or None unless each other one has exactly one prior directly on it."""
        if not all(term.is_on_coordinates for term in self.priors):
            return None
        prior_counts = np.zeros(self.size, np.int8)
        for term in self.priors:
            prior_counts[term.indices] += 1
        prior_row_count = sum(term.target.size for term in self.priors)
        if prior_counts.max() > 1 or prior_counts.sum(dtype=int) != prior_row_count:
            return None
        return np.flatnonzero(prior_counts == 0)

    @property
    def has_proper_direct_prior(self) -> bool:
        """Whether each coordinate has exactly one prior, which is proper and acts directly on the coordinates."""
        flat_indices = self.flat_prior_indices
        if flat_indices is None or flat_indices.size:
            return False
        return all(term.covariance.is_proper for term in self.priors)

    @cached_property
    def has_data_space_form(self) -> bool:
        """Whether the prior covariance can be applied, and the prior is flat in only a few known directions."""
        if not (self.likelihood and self.priors):
            return False
        if self.flat_prior_indices is None or self.flat_prior_indices.size > MAX_FLAT_PRIOR_SIZE:
            return False
        covariances = [term.covariance for term in self.priors]
        return all(covariance.has_fast_matvec and covariance.get_null_space() is not None for covariance in covariances)

    @cached_property
    def needs_data_space(self) -> bool:
        """Whether iterative solvers should avoid inverting a covariance, which is expensive or ill-conditioned."""
        covariances = [term.covariance for term in self.terms]
        is_inverse_costly = any(
            covariance.whitening_element_count or covariance.is_ill_conditioned for covariance in covariances
        )
        return is_inverse_costly and self.has_data_space_form

    def compute_prior_variances(self) -> Array:
        """Return the prior variance of each coordinate. The priors must act directly on disjoint coordinates."""
        variances = np.zeros(self.size)
        for term in self.priors:
            variances[term.indices] = term.scale**2 * term.covariance.compute_variances()
        return variances

    def is_diagonalised_by(self, basis: Basis) -> bool:
        """Return whether `basis` diagonalises the contribution of every term to the precision."""
        return all(term.get_spectrum(basis) is not None for term in reversed(self.terms))

    @cached_property
    def transform(self) -> Basis | None:
        """The basis of a fast transform that diagonalises the precision, or None if there is none."""
        shape = get_single_grid_shape(self.domains)
        if not shape:
            return None
        bases = (basis_type(shape) for basis_type in BASIS_BY_BOUNDARY.values())
        return next(filter(self.is_diagonalised_by, bases), None)

    def build_precision(self) -> Array:
        """Return a dense array whose lower triangle holds the posterior precision."""
        precision = None
        # Priors come first, because their precision is often an array already, to which the rest is added in place.
        for term in reversed(self.terms):
            precision = term.add_precision(precision)
        return np.zeros((self.size, self.size)) if precision is None else precision

    def build_augmented_matrix(self) -> Array:
        """Return the whitened system [A, b], shaped (`row_count`, `size` + 1)."""
        augmented = np.empty((self.row_count, self.size + 1))
        row_slices = iter_slices(term.covariance.whitened_size for term in self.terms)
        for term, rows in zip(self.terms, row_slices, strict=True):
            augmented[rows, :-1] = term.build_whitened_matrix()
            augmented[rows, -1] = term.whiten(term.target)
        return augmented

    @cached_property
    def sparse_contributions(self) -> tuple[SparseArray, Array]:
        """The CSR pattern of the precision, and each term's entries on it at a scale of 1, shaped (term, entry)."""
        from scipy import sparse

        contributions = [term.build_sparse_precision().tocoo() for term in self.terms]
        pattern = sum((abs(matrix) + abs(matrix.T) for matrix in contributions), sparse.eye_array(self.size)).tocsr()
        pattern.sort_indices()
        flat_indices = np.repeat(np.arange(self.size), np.diff(pattern.indptr)) * self.size + pattern.indices
        entries = np.empty((len(contributions), flat_indices.size))
        for term_index, matrix in enumerate(contributions):
            entry_indices = np.searchsorted(flat_indices, matrix.row.astype(np.int64) * self.size + matrix.col)
            entries[term_index] = np.bincount(entry_indices, matrix.data, flat_indices.size + 1)[:-1]
        return pattern, entries

    @cached_property
    def narrow_bandwidth(self) -> int | None:
        """The bandwidth of the precision, or None if nested dissection is faster than a banded factorisation."""
        from bayescli.linalg.banded import compute_bandwidth

        pattern, _ = self.sparse_contributions
        bandwidth = compute_bandwidth(pattern)
        return bandwidth if bandwidth <= max(pattern.nnz / self.size, _MAX_NARROW_BANDWIDTH) else None

    @cached_property
    def dissection(self) -> NestedDissection:
        """The elimination order of the precision.

        Images are dissected along their grid. A vector may be a mesh in any order, so it is dissected along its graph.
        """
        from bayescli.linalg.dissection import NestedDissection

        pattern, _ = self.sparse_contributions
        shapes = [domain.grid_shape or (domain.size,) for domain in self.domains]
        field_shape = max(shapes, key=math.prod, default=())
        if len(field_shape) < 2 or any(
            shape != field_shape and math.prod(shape) >= _MIN_FIELD_SIZE for shape in shapes
        ):
            return NestedDissection(pattern, None)
        cell_coordinates = np.indices(field_shape).reshape(len(field_shape), -1).T
        # The elements of the small unknowns are located at the origin of the grid.
        coordinates = [
            cell_coordinates if shape == field_shape else np.zeros_like(cell_coordinates[: math.prod(shape)])
            for shape in shapes
        ]
        return NestedDissection(pattern, np.vstack(coordinates))
