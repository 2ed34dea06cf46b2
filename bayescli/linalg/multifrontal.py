"""Sparse Cholesky factorisation by the multifrontal method, with the diagonal of the inverse by selected inversion."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.core.errors import SpecError
from bayescli.core.limits import BYTES_PER_ELEMENT, fits_in_memory, format_bytes
from bayescli.linalg.dissection import DissectionLevel, NestedDissection
from bayescli.linalg.operators import SelectionOperator, SparseArray
from bayescli.linalg.triangular import cholesky

# A matrix with a unit diagonal is numerically singular if it has an eigenvalue below this. A singular matrix is
# regularised by adding this multiple of its diagonal.
_RIDGE = 1e-13
# The cost of a solve in nanoseconds, for each row of the matrix on each level.
_ROW_COST_NS = 10.0
# Pivot blocks with fewer rows than this are factorised in one NumPy batch, and larger ones individually.
_BATCHED_SIZE_BOUND = 200


class SparseCholesky(ABC):
    """A factorisation P = L @ L.T of a sparse precision matrix. All methods act on the last axis."""

    # The name of the algorithm in the summary of a run.
    name: str
    size: int
    log_determinant: float
    # The cost of one solve in nanoseconds.
    solve_cost_ns: float
    is_singular = False
    _diagonal: Array

    @abstractmethod
    def colour(self, z: Array) -> Array:
        """Return inv(L.T) z, which has the covariance inv(P) if `z` is standard normal."""

    @abstractmethod
    def colour_adjoint(self, x: Array) -> Array:
        """Return inv(L) x."""

    @cached_property
    def variances(self) -> Array:
        """The diagonal of inv(P)."""
        raise NotImplementedError

    def solve(self, x: Array) -> Array:
        """Return inv(P) x."""
        return self.colour(self.colour_adjoint(x))

    def _is_nonsingular(self) -> bool:
        """Estimate the smallest eigenvalue of P, scaled to a unit diagonal, by inverse iteration, and test it."""
        scales = np.sqrt(self._diagonal)
        vector = scales * self.solve(scales * np.random.default_rng(0).standard_normal(self.size))
        return bool(vector @ vector / compute_squared_norms(self.colour_adjoint(scales * vector)) > _RIDGE)

    @cached_property
    def null_space_fractions(self) -> Array:
        """The diagonal of the projector onto the null space of the scaled P. Its sum is the nullity."""
        return _RIDGE * self._diagonal * self.variances if self.is_singular else np.zeros(self.size)

    @property
    def rank(self) -> int:
        """The numerical rank of P."""
        return self.size - (max(round(self.null_space_fractions.sum()), 1) if self.is_singular else 0)


class MultifrontalCholesky(SparseCholesky):
    """A multifrontal factorisation (Duff and Reid, 1983) in nested dissection order.

    A singular P is regularised at the level of rounding errors, and has `is_singular` set. An indefinite P raises
    LinAlgError.
    """

    name = "nested dissection"

    def __init__(self, matrix: SparseArray, dissection: NestedDissection | None = None) -> None:
        """`matrix` is CSR, with its entries stored in the same order as in the pattern of `dissection`."""
        self.size = matrix.shape[0]
        if dissection is None:
            dissection = NestedDissection(matrix)
        byte_count = BYTES_PER_ELEMENT * dissection.element_count
        if not fits_in_memory(byte_count):
            raise SpecError(f"factorising this sparse matrix needs {format_bytes(byte_count)}. Use fewer unknowns.")
        self._levels = dissection.levels
        diagonal = matrix.diagonal()
        self._diagonal = np.where(diagonal > 0, diagonal, 1)
        self.solve_cost_ns = sum(
            level.pivots.size * level.front_size + _ROW_COST_NS * self.size for level in self._levels
        )
        try:
            self._factorise(matrix.data, 0)
            self.is_singular = not self._is_nonsingular()
        except np.linalg.LinAlgError:
            self.is_singular = True
        if self.is_singular:
            self._factorise(matrix.data, _RIDGE)

    def _factorise(self, values: Array, ridge: float) -> None:
        """Factorise the matrix with the stored `values`, plus `ridge` times its diagonal, from the leaves up."""
        # For each level: the inverse W of the factor of each pivot block, and W times the pivot-border block.
        self._factors: list[tuple[Array, Array]] = []
        self.log_determinant = 0.0
        # The last element gives the padding a unit diagonal.
        diagonal_shifts = np.append(ridge * self._diagonal, 1)
        child_updates = None
        for level in reversed(self._levels):
            pivots, border = _get_block_slices(level)
            fronts = _allocate_fronts(level)
            fronts[level.entry_positions] = values[level.entry_indices]
            pivot_slots = np.arange(level.pivot_count)
            fronts[:, pivot_slots, pivot_slots] += diagonal_shifts[level.pivots]
            if child_updates is not None:
                child, updates = child_updates
                # The two children of a front overlap, so each half is added separately.
                for is_in_half in (child.halves == 0, child.halves == 1):
                    fronts.reshape(-1)[_get_parent_indices(child, level.front_size, is_in_half)] += updates[is_in_half]
            inverse = _compute_inverse_factors(fronts[:, pivots, pivots])
            coupling = inverse @ fronts[:, pivots, border]
            child_updates = (level, fronts[:, border, border] - coupling.mT @ coupling)
            self._factors.insert(0, (inverse, coupling))
            self.log_determinant -= 2 * float(np.log(inverse.diagonal(0, 1, 2)).sum())

    @cached_property
    def _border_scatters(self) -> list[SparseArray]:
        """For each level, the matrix that adds the border values of its fronts to their nodes."""
        return [SelectionOperator(self.size + 1, level.border.ravel()).to_sparse().T for level in self._levels]

    def _to_padded_columns(self, x: Array) -> Array:
        """Return the vectors of `x` as columns, with a final row of zeros for the padding."""
        return np.vstack([x.reshape(-1, self.size).T, np.zeros(x.size // self.size)])

    @override
    def colour_adjoint(self, x: Array) -> Array:
        columns = self._to_padded_columns(x)
        stages = list(zip(self._levels, self._factors, self._border_scatters, strict=True))
        for level, (inverse, coupling), border_scatter in reversed(stages):
            solved = inverse @ columns[level.pivots]
            columns[level.pivots] = solved
            columns -= border_scatter @ (coupling.mT @ solved).reshape(level.border.size, -1)
        return columns[:-1].T.reshape(x.shape)

    @override
    def colour(self, z: Array) -> Array:
        columns = self._to_padded_columns(z)
        for level, (inverse, coupling) in zip(self._levels, self._factors, strict=True):
            columns[level.pivots] = inverse.mT @ (columns[level.pivots] - coupling @ columns[level.border])
        return columns[:-1].T.reshape(z.shape)

    @cached_property
    @override
    def variances(self) -> Array:
        # In Takahashi's recursion, a front needs inv(P) only on its border, which its parent has computed.
        diagonal = np.empty(self.size + 1)
        parent_fronts = None
        for level, (inverse, coupling) in zip(self._levels, self._factors, strict=True):
            pivots, border = _get_block_slices(level)
            fronts = _allocate_fronts(level)
            if parent_fronts is not None:
                parent_indices = _get_parent_indices(level, parent_fronts.shape[1] - 1, slice(None))
                fronts[:, border, border] = parent_fronts.reshape(-1)[parent_indices]
            gain = inverse.mT @ coupling
            cross_covariance = -gain @ fronts[:, border, border]
            fronts[:, pivots, border] = cross_covariance
            fronts[:, border, pivots] = cross_covariance.mT
            fronts[:, pivots, pivots] = inverse.mT @ inverse - cross_covariance @ gain.mT
            diagonal[level.pivots] = fronts.diagonal(0, 1, 2)[:, pivots]
            parent_fronts = fronts
        return diagonal[:-1]


def _get_block_slices(level: DissectionLevel) -> tuple[slice, slice]:
    """Return the slots of the pivots and those of the border."""
    return slice(level.pivot_count), slice(level.pivot_count, level.front_size)


def _allocate_fronts(level: DissectionLevel) -> Array:
    """Return a zero matrix for each front, with a spare row and column for the padding."""
    return np.zeros((len(level.pivots), level.front_size + 1, level.front_size + 1))


def _get_parent_indices(level: DissectionLevel, parent_front_size: int, front_index: Array | slice) -> Array:
    """Return the flat indices, in the array of parent fronts, of the border block of each selected front."""
    slots = level.parent_slots[front_index]
    stride = parent_front_size + 1
    return ((level.parents[front_index, None] * stride + slots) * stride)[:, :, None] + slots[:, None, :]


def _compute_inverse_factors(matrices: Array) -> Array:
    """Return the inverse of the lower Cholesky factor of each matrix, or raise LinAlgError."""
    if matrices.shape[1] < _BATCHED_SIZE_BOUND:
        return np.linalg.inv(np.linalg.cholesky(matrices).mT).mT
    factors = [cholesky(matrix) for matrix in matrices]
    if not all(factors):
        raise np.linalg.LinAlgError
    return np.array([factor.invert_in_place() for factor in factors if factor])
