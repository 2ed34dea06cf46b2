"""Array types, and the array utilities that every layer uses."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]
# The order in which an array is flattened: row-major (C) or column-major (F).
Order = Literal["C", "F"]

# The machine epsilon of float64.
EPSILON = float(np.finfo(float).eps)
# The default size of a block of rows, in elements. It limits a temporary float64 array to about 17 MB.
_DEFAULT_BLOCK_ELEMENTS = 2**21
# A message shows at most this many elements of a point.
_MAX_FORMATTED_ELEMENTS = 12


def iter_blocks(row_count: int, row_size: int, max_elements: int = _DEFAULT_BLOCK_ELEMENTS) -> Iterator[slice]:
    """Split `row_count` rows of `row_size` elements into slices of up to `max_elements`, and of at least one row."""
    rows_per_block = max(1, max_elements // max(row_size, 1))
    return (slice(start, min(start + rows_per_block, row_count)) for start in range(0, row_count, rows_per_block))


def iter_slices(sizes: Iterable[int]) -> Iterator[slice]:
    """Yield consecutive slices from index 0, with the lengths `sizes`."""
    start = 0
    for size in sizes:
        yield slice(start, start + size)
        start += size


def compute_inward_moves(point: Array, magnitudes: Array, lower: Array, upper: Array) -> Array:
    """Return a move of each element toward its farther bound, as long as `magnitudes` unless that bound is nearer."""
    offsets_to_bound = np.where(upper - point >= point - lower, upper, lower) - point
    return np.sign(offsets_to_bound) * np.minimum(magnitudes, abs(offsets_to_bound))


def compute_squared_norms(vectors: Array) -> Array:
    """Return the squared Euclidean norms of real `vectors` along the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def multiply_last_axis(matrix: Array, vectors: Array) -> Array:
    """Return the products of an (m, n) `matrix` with `vectors` of shape (..., n), computed in one BLAS call."""
    return (vectors.reshape(-1, vectors.shape[-1]) @ matrix.T).reshape(*vectors.shape[:-1], len(matrix))


def build_identity_rows(indices: Array, size: int) -> Array:
    """Return the rows `indices` of the `size` x `size` identity matrix, without forming that matrix."""
    rows = np.zeros((len(indices), size))
    rows[np.arange(len(indices)), indices] = 1
    return rows


def flatten_array(array: Array, order: Order = "C") -> Array:
    """Return `array` as a vector. A broadcast scalar remains broadcast, so that it takes no memory."""
    is_broadcast_scalar = array.size > 0 and not any(array.strides)
    return np.broadcast_to(array.flat[0], array.size) if is_broadcast_scalar else array.ravel(order)


def squeeze_shape(shape: Shape) -> Shape:
    """Return `shape` without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def is_refinement(shape: Shape, coarse_shape: Shape) -> bool:
    """Return whether a grid of `shape` divides each cell of a grid of `coarse_shape` into several equal cells."""
    return shape != coarse_shape and len(shape) == len(coarse_shape) and not np.mod(shape, coarse_shape).any()


def bin_array(values: Array, coarse_shape: Shape) -> Array:
    """Return the means of `values` over equal blocks. `values.shape` must be a multiple of `coarse_shape`."""
    # Each axis is split into one that indexes the blocks and one that runs within a block.
    split_shape = np.column_stack([coarse_shape, np.floor_divide(values.shape, coarse_shape)]).ravel().tolist()
    return values.reshape(split_shape).mean(axis=tuple(range(1, len(split_shape), 2)))


def create_random_stream(seed: int, purpose: str) -> np.random.Generator:
    """Return the generator for one `purpose` of a run.

    Streams with different purposes are independent, so requesting an additional estimate changes no other result.
    Changing the text of `purpose` changes the draws.
    """
    return np.random.default_rng([seed, *purpose.encode()])


def describe_shape(shape: Shape) -> str:
    """Return a noun phrase for `shape`, such as "a 3 x 4 array", "a vector of 5" or "a single number"."""
    if len(shape) > 1:
        return f"a {' x '.join(map(str, shape))} array"
    return f"a vector of {shape[0]}" if shape else "a single number"


def describe_first_index(mask: Array) -> str:
    """Return a suffix such as " at index [1, 2]" for the first true element of `mask`, or "" if it is a scalar."""
    if not mask.ndim:
        return ""
    return f" at index {list(map(int, np.unravel_index(mask.argmax(), mask.shape)))}"


def format_element_name(name: str, shape: Shape, flat_index: int, order: Order = "C") -> str:
    """Return an element of the array `name` as a formula would write it, such as `f[1, 2]`."""
    if not shape:
        return name
    return f"{name}[{', '.join(map(str, np.unravel_index(flat_index, shape, order)))}]"


def format_point(point: Array) -> str:
    """Return the leading elements of `point` at full precision, so that a failed call can be reproduced."""
    texts = list(map(repr, point.ravel()[:_MAX_FORMATTED_ELEMENTS].tolist()))
    if point.size > _MAX_FORMATTED_ELEMENTS:
        texts.append("...")
    return f"[{', '.join(texts)}]"
