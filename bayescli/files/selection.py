"""Application of the `rows` and `column` settings to a stored array, without reading the unselected elements."""

from collections.abc import Callable

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.settings import FileArray

# For each axis, a slice that starts at 0 or a list of increasing indices. At most one axis has a list.
type Index = tuple[slice | list[int], ...]


def read_selection(
    source: FileArray, shape: Shape, read_index: Callable[[Index], Array], is_sparse: bool = False
) -> Array:
    """Return the `rows` and `column` of `source` from an array of `shape`, whose parts `read_index` reads."""
    index: list[slice | list[int]] = [slice(0, length) for length in shape]
    # MATLAB saves a vector as a single row, which `rows` truncates as if it were a column.
    is_row_vector = shape[:-1] == (1,) and source.rows is not None and source.rows > 1 and source.column is None
    if source.rows is not None:
        axis = 1 if is_row_vector else 0
        if not shape or shape[axis] < source.rows:
            raise SpecError(f"the array has fewer than {source.rows} rows.", "rows")
        index[axis] = slice(0, source.rows)
    if source.column is not None:
        unique_columns, column_order = np.unique(_get_column_indices(source, shape), return_inverse=True)
        index[1] = unique_columns.tolist()
    if not is_sparse:
        check_shape(get_selected_shape(tuple(index)))
    values = read_index(tuple(index))
    if source.column is None:
        return values.T if is_row_vector else values
    if isinstance(source.column, int) and not is_sparse:
        return values[:, 0]
    return values[:, column_order]


def select_part(source: FileArray, array: Array) -> Array:
    """Return the `rows` and `column` of `source` from a dense or sparse array that is in memory."""
    if source.rows is None and source.column is None:
        return array
    return read_selection(source, array.shape, array.__getitem__, is_sparse=not isinstance(array, np.ndarray))


def get_selected_shape(index: Index) -> Shape:
    """Return the shape of the part that `index` selects."""
    return tuple(axis_index.stop if isinstance(axis_index, slice) else len(axis_index) for axis_index in index)


def _get_column_indices(source: FileArray, shape: Shape) -> list[int]:
    """Return `source.column` as a list, or raise SpecError unless it indexes the columns of a matrix of `shape`."""
    columns = source.column if isinstance(source.column, list) else [source.column]
    indices = [column for column in columns if isinstance(column, int)]
    if len(shape) != 2 or len(indices) < len(columns) or max(indices) >= shape[1]:
        hint = "Columns are numbered from 0. To select an array by name, use key."
        raise SpecError(f"the array of shape {shape} has no column {source.column!r}. {hint}", "column")
    return indices
