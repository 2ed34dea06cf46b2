"""The Gaussian Markov random field that penalises finite differences on a grid."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.covariance.sparse_covariance import SparseWhitening
from bayescli.linalg.bases import BASIS_BY_BOUNDARY, Basis
from bayescli.linalg.operators import SparseArray, SparseOperator

# The number of first differences along an axis, minus the length of that axis.
_EXTRA_DIFFERENCE_COUNTS = {"reflect": -1, "zero": 1, "periodic": 0}


class DifferenceCovariance(SparseWhitening):
    """The covariance whose whitening operator takes first or second differences on a grid of the shape `shape`.

    For each axis, `steps` holds either one distance between neighbours or all of them. With uniform steps and a
    boundary other than `free`, a fast transform diagonalises the precision and no matrix is needed.
    """

    has_known_rank = True

    def __init__(self, shape: Shape, steps: Sequence[Array], order: int, boundary: str) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self._steps = steps
        self._order = order
        # First differences across a reflecting boundary are 0, so the two boundaries give the same precision.
        self._boundary = "reflect" if boundary == "free" and order == 1 else boundary
        self._has_uniform_steps = all(step.size == 1 for step in steps)
        self.has_fast_matvec = self._boundary != "free" and self._has_uniform_steps
        self._basis = BASIS_BY_BOUNDARY.get(self._boundary, BASIS_BY_BOUNDARY["reflect"])(shape)

    @override
    def colour(self, z: Array) -> Array:
        if not self.has_fast_matvec:
            return super().colour(z)
        return self._basis.synthesise(np.sqrt(self._covariance_eigenvalues) * z)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        if not self.has_fast_matvec:
            return super().colour_adjoint(x)
        return np.sqrt(self._covariance_eigenvalues) * self._basis.analyse(x)

    @property
    @override
    def log_determinant(self) -> float:
        if not self.has_fast_matvec:
            return super().log_determinant
        return -float(np.log(self._precision_eigenvalues).sum())

    @property
    @override
    def whitened_size(self) -> int:
        if self._boundary == "free":
            return sum(
                math.prod(max(length - pair.count(axis), 0) for axis, length in enumerate(self.shape))
                for pair in self._axis_pairs
            )
        if self._order == 2:
            return self.size
        extra_count = _EXTRA_DIFFERENCE_COUNTS[self._boundary]
        return sum(self.size // length * (length + extra_count) for length in self.shape)

    @property
    @override
    def nonzeros_per_row(self) -> float:
        axis_count = len(self.shape)
        return 1 + 2 * axis_count if self._order == 1 else 1 + 2 * axis_count * (axis_count + 1)

    @property
    @override
    def cost_ns(self) -> float:
        return 2 * self._basis.cost_ns

    @property
    @override
    def rank(self) -> int:
        if self._boundary == "zero":
            return self.size
        return self.size - 1 - len(self._unpenalised_slope_axes)

    @override
    def get_null_space(self) -> Array:
        if self._boundary == "zero":
            return np.zeros((0, self.size))
        directions = [np.ones(self.size)]
        for axis in self._unpenalised_slope_axes:
            coordinates = np.cumsum(np.append(0, np.broadcast_to(self._steps[axis], self.shape[axis] - 1)))
            other_axes = tuple(set(range(len(self.shape))) - {axis})
            ramp = np.expand_dims(coordinates / coordinates[-1] - 0.5, other_axes)
            directions.append(np.broadcast_to(ramp, self.shape).ravel())
        return np.array(directions)

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        is_eigenbasis = type(basis) is type(self._basis) and basis.shape == self.shape
        return self._precision_eigenvalues if is_eigenbasis and self.has_fast_matvec else None

    @override
    def restrict_to_grid(self, shape: Shape) -> DifferenceCovariance | None:
        if len(shape) != len(self.shape) or not self._has_uniform_steps:
            return None
        return DifferenceCovariance(shape, self._steps, self._order, self._boundary)

    @override
    def matvec(self, x: Array) -> Array:
        if not self.has_fast_matvec:
            return super().matvec(x)
        return self._basis.synthesise(self._covariance_eigenvalues * self._basis.analyse(x))

    @override
    def compute_variances(self) -> Array:
        if not self.has_fast_matvec:
            return super().compute_variances()
        return self._basis.compute_variances(self._covariance_eigenvalues)

    @property
    def _axis_pairs(self) -> list[tuple[int, int]]:
        """The two axes of each distinct second derivative."""
        return list(combinations_with_replacement(range(len(self.shape)), 2))

    @property
    def _unpenalised_slope_axes(self) -> list[int]:
        """The axes along which a linear ramp is in the null space."""
        if self._boundary != "free":
            return []
        return [axis for axis, length in enumerate(self.shape) if length > 1]

    @cached_property
    def _precision_eigenvalues(self) -> Array:
        half_angles = [self._basis.get_frequencies(length) / 2 for length in self.shape]
        per_axis = [(2 * np.sin(angles) / step) ** 2 for angles, step in zip(half_angles, self._steps, strict=True)]
        return self._basis.compute_outer_sum(per_axis) ** self._order

    @cached_property
    def _covariance_eigenvalues(self) -> Array:
        """The eigenvalues of the pseudo-inverse of the precision."""
        eigenvalues = self._precision_eigenvalues
        return np.divide(1, eigenvalues, out=np.zeros(self.size), where=eigenvalues > 0)

    @cached_property
    def _whitening(self) -> SparseOperator:  # type: ignore[override]
        from scipy import sparse

        if self._boundary == "free":
            return SparseOperator(sparse.vstack([self._build_second_derivative(*pair) for pair in self._axis_pairs]))
        axes = range(len(self.shape))
        gradient = sparse.vstack([self._extend_to_grid({axis: self._build_first_difference(axis)}) for axis in axes])
        return SparseOperator(gradient if self._order == 1 else gradient.T @ gradient)

    def _build_second_derivative(self, first_axis: int, second_axis: int) -> SparseArray:
        """Return one component of the Hessian. A mixed one has the weight √2, because it occurs twice."""
        if first_axis == second_axis:
            return self._extend_to_grid({first_axis: self._build_second_difference(first_axis)})
        differences = {axis: self._build_first_difference(axis) for axis in (first_axis, second_axis)}
        return 2**0.5 * self._extend_to_grid(differences)

    def _extend_to_grid(self, matrices: dict[int, SparseArray]) -> SparseArray:
        """Return the Kronecker product of `matrices`, keyed by axis, with the identity on all other axes."""
        from scipy import sparse

        factors = [matrices.get(axis, sparse.eye_array(length)) for axis, length in enumerate(self.shape)]
        return reduce(lambda left, right: sparse.kron(left, right, format="csr"), factors)

    def _compute_distances(self, axis: int) -> Array:
        """Return the distances between neighbours, with the nearest one repeated across each boundary."""
        step = self._steps[axis]
        return np.full(self.shape[axis] + 1, step.item()) if step.size == 1 else np.pad(step, 1, mode="edge")

    def _build_first_difference(self, axis: int) -> SparseArray:
        from scipy import sparse

        length = self.shape[axis]
        # Row i is element i minus element i - 1, with zeros outside the grid.
        differences = (sparse.eye_array(length + 1, length) - sparse.eye_array(length + 1, length, k=-1)).tocsr()
        if self._boundary == "periodic":
            differences = sparse.vstack([differences[:-1], differences[[0]] + differences[[length]]])
        rows = {"zero": slice(None), "periodic": slice(1, None)}.get(self._boundary, slice(1, length))
        return (sparse.diags_array(1 / self._compute_distances(axis)) @ differences).tocsr()[rows]

    def _build_second_difference(self, axis: int) -> SparseArray:
        slopes = self._build_first_difference(axis)
        distances = self._compute_distances(axis)[1:-1]
        return (slopes[1:] - slopes[:-1]).multiply((2 / (distances[1:] + distances[:-1]))[:, None])
