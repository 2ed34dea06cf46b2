"""Line integrals of a piecewise constant field on a grid, with exact path lengths (Siddon, 1985)."""

import math
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.linalg.operators import LinearOperator, SparseArray, multiply_sparse
from bayescli.parallel.threads import map_in_threads

# The sparse matrix is stored up to this many nonzeros. Beyond that, the rays are traced again for each product.
MAX_STORED_NONZEROS = 2.5e8
# The cost of a product for each nonzero, with a stored and with a retraced matrix, and for each vector element.
_STORED_COST_PER_NONZERO_NS = 0.5
_TRACED_COST_PER_NONZERO_NS = 50
_COST_PER_ELEMENT_NS = 4
# Rays are traced in blocks that have about this many intersections with grid planes.
_BLOCK_INTERSECTION_COUNT = 2**18
# A segment within this distance, in cells, of the face between two cells is divided equally between them.
_FACE_TOLERANCE = 1e-9


class RayIntegralOperator(LinearOperator):
    """The matrix whose entry (i, j) is the length of ray i within cell j of a grid of `grid_shape`.

    `starts` and `ends` have shape (ray count, axis count), and are measured in cells from the corner of the grid.
    `lengths` has the physical length of each ray. A ray is parameterised as start + t (end - start), for t in [0, 1].
    """

    def __init__(self, grid_shape: Shape, starts: Array, ends: Array, lengths: Array) -> None:
        ray_count = len(starts)
        self._grid_shape = grid_shape
        self._starts = starts
        self._displacements = ends - starts
        self._lengths = lengths
        self._ray_blocks = list(iter_blocks(ray_count, sum(grid_shape), _BLOCK_INTERSECTION_COUNT))
        self.shape = (ray_count, math.prod(grid_shape))
        self.nonzeros_per_row = self._estimate_cells_per_ray()
        self._is_stored = ray_count * self.nonzeros_per_row < MAX_STORED_NONZEROS
        nonzero_cost_ns = _STORED_COST_PER_NONZERO_NS if self._is_stored else _TRACED_COST_PER_NONZERO_NS
        self.cost_ns = nonzero_cost_ns * ray_count * self.nonzeros_per_row + _COST_PER_ELEMENT_NS * sum(self.shape)

    @override
    def matvec(self, x: Array) -> Array:
        if self._is_stored:
            return multiply_sparse(self._matrix, x)
        products = map_in_threads(lambda rays: multiply_sparse(self._trace_rays(rays), x), self._ray_blocks)
        return np.concatenate(products, axis=-1)

    @override
    def rmatvec(self, y: Array) -> Array:
        if self._is_stored:
            return multiply_sparse(self._matrix.T, y)
        return np.asarray(sum(multiply_sparse(self._trace_rays(rays).T, y[..., rays]) for rays in self._ray_blocks))

    @override
    def to_sparse(self) -> SparseArray:
        return self._matrix

    @override
    def to_dense_rows(self, row_slice: slice) -> Array:
        return (self._matrix[row_slice] if self._is_stored else self._trace_rays(row_slice)).toarray()

    @cached_property
    def _matrix(self) -> SparseArray:
        from scipy import sparse

        return sparse.vstack(map_in_threads(self._trace_rays, self._ray_blocks), format="csr")

    def _estimate_cells_per_ray(self) -> float:
        """Return the root mean square number of cells that a ray crosses, which is small for a long, thin grid."""
        corners = np.array([np.zeros(len(self._grid_shape)), self._grid_shape])
        with np.errstate(all="ignore"):
            lower_t, upper_t = (corners[:, None] - self._starts) / self._displacements
        entry_t = np.fmin(lower_t, upper_t).max(axis=1, initial=0)
        exit_t = np.fmax(lower_t, upper_t).min(axis=1, initial=1)
        crossing_counts = np.fmax(exit_t - entry_t, 0) * abs(self._displacements).sum(axis=1)
        return 1 + float(np.mean(crossing_counts**2) ** 0.5)

    def _trace_rays(self, rays: slice) -> SparseArray:
        """Return the rows `rays` of the matrix."""
        from scipy import sparse

        starts = self._starts[rays]
        displacements = self._displacements[rays]
        # The values of t at which a ray crosses the grid planes divide it into segments, each inside one cell.
        plane_t = [
            (np.arange(length + 1) - starts[:, axis, None]) / displacements[:, axis, None]
            for axis, length in enumerate(self._grid_shape)
        ]
        t = np.hstack([*plane_t, np.broadcast_to([0, 1], (len(starts), 2))])
        t = np.sort(np.clip(np.where(np.isnan(t), 0, t), 0, 1), axis=1)
        fractions = np.diff(t, axis=1)
        rows, segment_indices = np.nonzero(fractions > 0)
        fractions = fractions[rows, segment_indices]
        midpoints = starts[rows] + (t[rows, segment_indices] + fractions / 2)[:, None] * displacements[rows]

        lower_cells = np.floor(midpoints - _FACE_TOLERANCE).astype(np.int64)
        upper_cells = np.floor(midpoints + _FACE_TOLERANCE).astype(np.int64)
        is_on_face = (lower_cells != upper_cells).any(axis=1)
        path_lengths = fractions * self._lengths[rays][rows]
        path_lengths[is_on_face] /= 2
        rows = np.concatenate([rows, rows[is_on_face]])
        cells = np.concatenate([lower_cells, upper_cells[is_on_face]])
        path_lengths = np.concatenate([path_lengths, path_lengths[is_on_face]])

        is_inside = ((cells >= 0) & (cells < self._grid_shape)).all(axis=1)
        columns = np.ravel_multi_index(tuple(cells[is_inside].T), self._grid_shape)
        coordinates = (rows[is_inside].astype(np.int32), columns.astype(np.int32))
        return sparse.csr_array((path_lengths[is_inside], coordinates), (len(starts), self.shape[1]))
