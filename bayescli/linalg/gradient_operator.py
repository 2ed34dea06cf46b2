"""The forward-difference gradient on a grid, as a linear operator."""

import math
from collections.abc import Sequence
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.linalg.bases import Basis, CosineBasis
from bayescli.linalg.operators import LinearOperator, SparseArray

# The cost of a product, in nanoseconds for each difference.
_DIFFERENCE_COST_NS = 3


class GradientOperator(LinearOperator):
    """The operator from a flattened grid to `weight` times its forward differences, divided by the grid spacings.

    The result concatenates one array of the grid's size for each axis longer than 1, with 0 at the end of that axis.
    `spacings` has an array for each axis, with one common value or one value for each pair of neighbours.
    """

    nonzeros_per_row = 2

    def __init__(self, shape: Shape, spacings: Sequence[Array], weight: float = 1.0) -> None:
        self._grid_shape = shape
        self._spacings = spacings
        self._weight = weight
        size = math.prod(shape)
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        self.axis_count = len(axes)
        self.shape = (self.axis_count * size, size)
        self.cost_ns = _DIFFERENCE_COST_NS * self.axis_count * size
        # In the flattened grid, each neighbour along an axis is one stride away, so a contiguous slice reaches it.
        self._strides = [math.prod(shape[axis + 1 :]) for axis in axes]
        self._factors = []
        for axis, stride in zip(axes, self._strides, strict=True):
            axis_factors = np.append(weight / np.broadcast_to(spacings[axis], shape[axis] - 1), 0)
            self._factors.append(np.tile(np.repeat(axis_factors, stride), size // (stride * shape[axis]))[:-stride])

    @override
    def matvec(self, x: Array) -> Array:
        gradient = np.empty((*x.shape[:-1], self.axis_count, self.shape[1]))
        for index, (stride, factors) in enumerate(zip(self._strides, self._factors, strict=True)):
            component = np.subtract(x[..., stride:], x[..., :-stride], out=gradient[..., index, :-stride])
            component *= factors
            gradient[..., index, -stride:] = 0
        return gradient.reshape(*x.shape[:-1], -1)

    @override
    def rmatvec(self, y: Array) -> Array:
        gradient = y.reshape(*y.shape[:-1], self.axis_count, -1)
        result = np.zeros((*y.shape[:-1], self.shape[1]))
        for index, (stride, factors) in enumerate(zip(self._strides, self._factors, strict=True)):
            component = gradient[..., index, :-stride] * factors
            result[..., stride:] += component
            result[..., :-stride] -= component
        return result

    @override
    def scale_by(self, weight: float) -> GradientOperator:
        return GradientOperator(self._grid_shape, self._spacings, self._weight * weight)

    @override
    def to_sparse(self) -> SparseArray:
        from scipy import sparse

        blocks = [
            sparse.diags_array([np.append(-factors, np.zeros(stride)), factors], offsets=[0, stride])
            for stride, factors in zip(self._strides, self._factors, strict=True)
        ]
        matrix = sparse.vstack(blocks, format="csr")
        matrix.eliminate_zeros()
        return matrix

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        is_uniform = all(spacing.size == 1 for spacing in self._spacings)
        if not (isinstance(basis, CosineBasis) and basis.shape == self._grid_shape and is_uniform):
            return None
        axis_spectra = [
            (2 * self._weight * np.sin(basis.get_frequencies(length) / 2) / spacing) ** 2
            for length, spacing in zip(self._grid_shape, self._spacings, strict=True)
        ]
        return basis.compute_outer_sum(axis_spectra)
