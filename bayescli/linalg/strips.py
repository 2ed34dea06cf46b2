"""A band matrix stored as dense strips of rows, so that BLAS can apply it along one axis of an image."""

from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks, multiply_last_axis

# A matrix with up to this many rows is one strip.
_MAX_SINGLE_STRIP_ROWS = 140
# A larger matrix is divided into strips of this many rows.
_ROWS_PER_STRIP = 32


class _Strip(NamedTuple):
    """The dense block `matrix[rows, columns]`, which contains all nonzero entries of those rows."""

    rows: slice
    columns: slice
    entries: Array


class BandStrips:
    """A band matrix of this `shape`, from its entries in coordinate format. Duplicate entries are summed."""

    def __init__(self, rows: Array, columns: Array, values: Array, shape: Shape) -> None:
        self._row_count = shape[0]
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        columns = columns[order]
        values = values[order]
        strip_height = _MAX_SINGLE_STRIP_ROWS if shape[0] <= _MAX_SINGLE_STRIP_ROWS else _ROWS_PER_STRIP
        self._strips: list[_Strip] = []
        for row_slice in iter_blocks(shape[0], 1, strip_height):
            in_strip = slice(*np.searchsorted(rows, [row_slice.start, row_slice.stop]))
            first_column = int(columns[in_strip].min(initial=shape[1] - 1))
            stop_column = int(columns[in_strip].max(initial=0)) + 1
            entries = np.zeros((row_slice.stop - row_slice.start, max(stop_column - first_column, 0)))
            np.add.at(entries, (rows[in_strip] - row_slice.start, columns[in_strip] - first_column), values[in_strip])
            self._strips.append(_Strip(row_slice, slice(first_column, stop_column), entries))

    def apply_along_rows(self, grids: Array) -> Array:
        """Multiply the matrix with each row of `grids`, that is, along the last axis."""
        if len(self._strips) == 1:
            (strip,) = self._strips
            return multiply_last_axis(strip.entries, grids[..., strip.columns])
        vectors = grids.reshape(-1, grids.shape[-1])
        products = np.empty((len(vectors), self._row_count))
        for rows, columns, entries in self._strips:
            np.matmul(vectors[:, columns], entries.T, out=products[:, rows])
        return products.reshape(*grids.shape[:-1], -1)

    def apply_along_columns(self, grids: Array) -> Array:
        """Multiply the matrix with each column of `grids`, that is, along the second last axis."""
        products = np.empty((*grids.shape[:-2], self._row_count, grids.shape[-1]))
        for rows, columns, entries in self._strips:
            np.matmul(entries, grids[..., columns, :], out=products[..., rows, :])
        return products
