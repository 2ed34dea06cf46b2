"""Cholesky factorisation of a banded matrix, with the diagonal of its inverse."""

from functools import cached_property
from typing import Literal, override

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.linalg.multifrontal import SparseCholesky
from bayescli.linalg.operators import SparseArray

# The cost of a solve in nanoseconds, for each entry of the band and for each row.
_ENTRY_COST_NS = 2.0
_ROW_COST_NS = 20


def compute_bandwidth(matrix: SparseArray) -> int:
    """Return the largest distance of a stored entry of the CSR `matrix` from the diagonal, and at least 1."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    return int(abs(rows - matrix.indices).max(initial=1))


class BandedCholesky(SparseCholesky):
    """A factorisation in LAPACK's band storage. It raises LinAlgError unless P is numerically positive definite."""

    name = "banded Cholesky"

    def __init__(self, matrix: SparseArray) -> None:
        self.size = matrix.shape[0]
        self._diagonal = matrix.diagonal()
        self._matrix = matrix.tocoo()
        self._bandwidth = compute_bandwidth(matrix)
        # The matrix is padded with the identity to an integer number of blocks whose size is the bandwidth.
        self._padded_size = -(-self.size // self._bandwidth) * self._bandwidth
        self._band = self._factorise(self._matrix.row, self._matrix.col)
        self.log_determinant = 2 * float(np.log(self._band[0]).sum())
        self.solve_cost_ns = _ENTRY_COST_NS * self._band.size + _ROW_COST_NS * self.size
        if not self._is_nonsingular():
            raise np.linalg.LinAlgError

    def _factorise(self, rows: Array, columns: Array) -> Array:
        """Return the band of the lower factor of the padded matrix with its entries at `rows` and `columns`."""
        from scipy.linalg import cholesky_banded

        band = np.zeros((self._bandwidth + 1, self._padded_size), order="F")
        band[0] = 1
        is_lower = rows >= columns
        band[(rows - columns)[is_lower], columns[is_lower]] = self._matrix.data[is_lower]
        return cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)

    def _solve_triangular(self, x: Array, transposition: Literal["N", "T"]) -> Array:
        from scipy.linalg.lapack import dtbtrs

        columns, _ = dtbtrs(self._band[:, : self.size], x.reshape(-1, self.size).T, "L", transposition)
        return columns.T.reshape(x.shape)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self._solve_triangular(x, "N")

    @override
    def colour(self, z: Array) -> Array:
        return self._solve_triangular(z, "T")

    @cached_property
    @override
    def variances(self) -> Array:
        # P is block tridiagonal. The marginal precision of a diagonal block is the sum of its Schur complements from
        # eliminating forwards and backwards, minus the block itself.
        width = self._bandwidth
        last_index = self._padded_size - 1
        rows, columns = self._matrix.coords
        reversed_band = self._factorise(last_index - rows, last_index - columns)[:, ::-1]
        diagonal_blocks = self._extract_diagonal_blocks()
        block_rows, block_columns = np.indices((width, width))
        variances = []
        for span in iter_blocks(len(diagonal_blocks), width**2):
            band_columns = width * np.arange(span.start, span.stop)[:, None, None] + block_columns
            forward = self._band[block_rows - block_columns, band_columns] * (block_rows >= block_columns)
            backward = reversed_band[block_columns - block_rows, band_columns] * (block_columns >= block_rows)
            precisions = forward @ forward.mT + backward @ backward.mT - diagonal_blocks[span]
            variances.append(np.linalg.inv(precisions).diagonal(0, 1, 2).ravel())
        return np.concatenate(variances)[: self.size]

    def _extract_diagonal_blocks(self) -> Array:
        """Return the diagonal blocks of the padded matrix, shaped (block, bandwidth, bandwidth)."""
        width = self._bandwidth
        rows, columns = self._matrix.coords
        blocks = np.zeros((self._padded_size, width))
        padding = np.arange(self.size, self._padded_size)
        blocks[padding, padding % width] = 1
        is_in_block = rows // width == columns // width
        blocks[rows[is_in_block], columns[is_in_block] % width] = self._matrix.data[is_in_block]
        return blocks.reshape(-1, width, width)
