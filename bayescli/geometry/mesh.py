"""Linear and bilinear finite elements on a regular grid in one or two dimensions."""

import math
from functools import reduce

import numpy as np
from scipy import sparse

from bayescli.core.arrays import Array, Shape, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError
from bayescli.core.limits import fits_in_memory, format_bytes
from bayescli.geometry.grid import Grid
from bayescli.linalg.operators import SparseArray

# The minimum number of elements along each axis of a default mesh, in one and in two dimensions.
_MIN_DEFAULT_ELEMENTS_1D = 128
_MIN_DEFAULT_ELEMENTS_2D = 32
# The estimated memory of a solve for each node: a fixed part, and a part for each diagonal of the banded factor.
_BYTES_PER_NODE = 3000
_BYTES_PER_BAND_ENTRY = 40
# A point at most this many elements outside the extent counts as inside, to allow for rounding.
_BOUNDARY_TOLERANCE = 1e-9


class StructuredMesh:
    """A uniform mesh that divides each cell of a coefficient's grid into equal elements.

    Nodes are numbered in row-major order. `element_counts` is the number of elements along each axis, a single number
    for all axes, or None for the default resolution.
    """

    def __init__(self, grid: Grid, element_counts: list[int] | None) -> None:
        self._grid = grid
        self.axis_count = len(grid.shape)
        self._element_counts = _resolve_element_counts(grid.shape, element_counts)
        self.node_count = math.prod(count + 1 for count in self._element_counts)
        bandwidth = min(self._element_counts) * (self.axis_count - 1)
        required_bytes = self.node_count * (_BYTES_PER_NODE + _BYTES_PER_BAND_ENTRY * bandwidth)
        if not fits_in_memory(required_bytes):
            raise SpecError(
                f"a mesh of {self.node_count:,} nodes needs {format_bytes(required_bytes)} of memory. "
                "Use a coarser mesh."
            )
        self._element_sizes = np.ptp(grid.extent, axis=1) / self._element_counts
        self._node_indices = np.arange(self.node_count).reshape(np.add(self._element_counts, 1))

    @property
    def band_ordering(self) -> Array:
        """The node indices with the shorter axis varying fastest, which minimises the stiffness matrix's bandwidth."""
        return self._node_indices.ravel("C" if self._element_counts[0] >= self._element_counts[-1] else "F")

    def get_side(self, axis: int, end: int) -> tuple[Array, Array]:
        """Return the nodes and trapezoidal quadrature weights of the lower (`end` 0) or upper (-1) side of `axis`."""
        nodes = np.atleast_1d(self._node_indices.take(end, axis))
        weights = np.full(nodes.size, np.delete(self._element_sizes, axis).prod())
        if nodes.size > 1:
            weights[[0, -1]] /= 2
        return nodes, weights

    def build_stiffness_factors(self) -> tuple[SparseArray, SparseArray]:
        """Return G and W such that the stiffness matrix of a flattened coefficient a is Gᵀ diag(W a) G.

        The rows of G give the mean derivative in each element along each axis. In two dimensions, further rows give
        the scaled mixed derivative (the hourglass mode), which makes the integral exact. W maps the coefficient to
        its value in each row's element, multiplied by the element's volume.
        """
        differences = []
        averages = []
        for count in self._element_counts:
            lower_nodes = sparse.eye_array(count, count + 1)
            upper_nodes = sparse.eye_array(count, count + 1, k=1)
            differences.append(upper_nodes - lower_nodes)
            averages.append((upper_nodes + lower_nodes) / 2)
        gradient_blocks = [
            _build_kronecker_product([*averages[:axis], differences[axis], *averages[axis + 1 :]]) / size
            for axis, size in enumerate(self._element_sizes)
        ]
        if self.axis_count == 2:
            hourglass_scale = np.sqrt((self._element_sizes**-2.0).sum() / 12)
            gradient_blocks.append(_build_kronecker_product(differences) * hourglass_scale)
        cell_selections = [
            sparse.eye_array(cell_count, format="csr")[np.arange(element_count) * cell_count // element_count]
            for cell_count, element_count in zip(self._grid.shape, self._element_counts, strict=True)
        ]
        weights = self._element_sizes.prod() * _build_kronecker_product(cell_selections)
        gradient = sparse.vstack(gradient_blocks, format="csr")
        return gradient, sparse.vstack([weights] * len(gradient_blocks), format="csr")

    def build_load_matrix(self, source_shape: Shape) -> SparseArray:
        """Return the integral of each node's basis function (row) over each cell of a source grid (column).

        The source grid has shape `source_shape` and covers the same extent as the mesh.
        """
        factors = []
        for cell_count, element_count, element_size in zip(
            source_shape, self._element_counts, self._element_sizes, strict=True
        ):
            # The basis functions are linear between these breakpoints, so the midpoint rule is exact.
            cell_edges = np.arange(cell_count + 1) * element_count / cell_count
            breakpoints = np.union1d(np.arange(element_count + 1), cell_edges)
            midpoints = (breakpoints[1:] + breakpoints[:-1]) / 2
            lengths = np.diff(breakpoints) * element_size
            cell_indices = np.minimum(midpoints * cell_count // element_count, cell_count - 1).astype(int)
            weights = sparse.csr_array(
                (lengths, (np.arange(midpoints.size), cell_indices)), (midpoints.size, cell_count)
            )
            factors.append(_evaluate_hat_functions(midpoints, element_count).T @ weights)
        return _build_kronecker_product(factors)

    def build_interpolation(self, points: Array) -> SparseArray:
        """Return the matrix that maps nodal values to the values at `points`, of shape (point count, axis count)."""
        coordinates = self._to_element_coordinates(points)
        row_weights = _evaluate_hat_functions(coordinates[:, 0], self._element_counts[0])
        if self.axis_count == 1:
            return row_weights
        column_weights = _evaluate_hat_functions(coordinates[:, 1], self._element_counts[1])
        weights = row_weights.data.reshape(-1, 2, 1) * column_weights.data.reshape(-1, 1, 2)
        nodes = self._node_indices[row_weights.indices.reshape(-1, 2, 1), column_weights.indices.reshape(-1, 1, 2)]
        row_starts = 4 * np.arange(len(coordinates) + 1)
        return sparse.csr_array((weights.ravel(), nodes.ravel(), row_starts), (len(coordinates), self.node_count))

    def _to_element_coordinates(self, points: Array) -> Array:
        """Validate `points`, and return their offsets from the lower corner in units of elements."""
        is_single_point = points.size == self.axis_count
        if is_single_point or (self.axis_count == 1 and len(squeeze_shape(points.shape)) == 1):
            points = points.reshape(-1, self.axis_count)
        if points.ndim != 2 or points.shape[1] != self.axis_count:
            raise SpecError(
                f"the value is {describe_shape(points.shape)}. "
                f"Give a row of {self.axis_count} coordinates for each point."
            )
        extent = self._grid.extent
        coordinates = (points - extent[:, 0]) / self._element_sizes
        upper_bounds = np.add(self._element_counts, _BOUNDARY_TOLERANCE)
        is_outside = ((coordinates < -_BOUNDARY_TOLERANCE) | (coordinates > upper_bounds)).any(axis=1)
        if is_outside.any():
            raise SpecError(
                f"the point {points[is_outside][0].tolist()} lies outside the extent {extent.tolist()}. "
                "Give coordinates in axis order, and give the unknown an `extent` that contains them."
            )
        return coordinates


def _resolve_element_counts(grid_shape: Shape, requested_counts: list[int] | None) -> list[int]:
    """Return the number of elements along each axis, which is a multiple of the number of grid cells."""
    if requested_counts is None:
        min_count = _MIN_DEFAULT_ELEMENTS_2D if len(grid_shape) > 1 else _MIN_DEFAULT_ELEMENTS_1D
        return [length * math.ceil(min_count / length) for length in grid_shape]
    counts = requested_counts * len(grid_shape) if len(requested_counts) == 1 else requested_counts
    if len(counts) != len(grid_shape) or np.any(np.mod(counts, grid_shape)):
        raise SpecError(
            f"give the number of cells along each axis, as multiples of the coefficient's shape {list(grid_shape)}."
        )
    return counts


def _build_kronecker_product(factors: list[SparseArray]) -> SparseArray:
    return reduce(lambda left, right: sparse.kron(left, right, format="csr"), factors).tocsr()


def _evaluate_hat_functions(coordinates: Array, element_count: int) -> SparseArray:
    """Return the 1-D linear basis function of each node (column) at `coordinates` (row), in units of elements."""
    lower_nodes = np.clip(coordinates.astype(int), 0, element_count - 1)
    weights = np.column_stack([lower_nodes + 1 - coordinates, coordinates - lower_nodes])
    nodes = lower_nodes[:, None] + [0, 1]
    row_starts = 2 * np.arange(coordinates.size + 1)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), row_starts), (coordinates.size, element_count + 1))
