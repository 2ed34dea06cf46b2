"""Operations that are linear in their arguments, and the functions that apply them to nodes.

A linear operation is its own derivative, so each one only has to provide its adjoint.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, batched, pairwise
from typing import Any, ClassVar, override

import numpy as np

from bayescli.core.arrays import Array, Order, Shape, describe_shape
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.graph.node import Kind, Node, Op, apply_op, make_constant

# A NumPy index that starts with an ellipsis, which stands for the batch axes.
type IndexKey = tuple[Any, ...]

# The derivative for each part of a concatenation or a split is as large as the full array. Many parts are therefore
# joined and split in a tree of this fan-out, which reduces the cost from quadratic in their number to almost linear.
_MAX_FAN_OUT = 32
# Below this length of the last axis, einsum sums it several times faster than ndarray.sum.
_EINSUM_LENGTH_BOUND = 128
# The cost of a Fourier transform, in nanoseconds per element.
_FFT_ELEMENT_COST_NS = 10
# An error message lists the shapes of at most this many arrays.
_MAX_LISTED_SHAPES = 6


class LinearOp(Op):
    """An operation that is linear in its only argument."""

    @abstractmethod
    def apply_adjoint(self, cotangent: Node) -> Node:
        """Return the graph of the adjoint operation applied to `cotangent`."""

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node:
        return apply_op(self, [tangent], node.shape, node.kind)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        return self.apply_adjoint(cotangent)

    @override
    def get_degree(self, degrees: Sequence[float]) -> float:
        return degrees[0]


class Gather(LinearOp):
    """An operation in which each element of the result is a copy of one element of the argument."""

    # Whether the flattened result equals the flattened argument.
    preserves_order: ClassVar[bool] = False


@dataclass(frozen=True, eq=False)
class Reshape(Gather):
    """A change of shape, in C order."""

    input_shape: Shape
    output_shape: Shape
    preserves_order: ClassVar[bool] = True

    @override
    def evaluate(self, value: Array) -> Array:
        return value.reshape(value.shape[: value.ndim - len(self.input_shape)] + self.output_shape)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return reshape(cotangent, self.input_shape)


@dataclass(frozen=True, eq=False)
class Transpose(Gather):
    """A permutation of the axes. `axes` lists the axes of the argument in their new order, as negative indices."""

    axes: tuple[int, ...]

    @override
    def evaluate(self, value: Array) -> Array:
        return value.transpose(*range(value.ndim - len(self.axes)), *self.axes)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return transpose(cotangent, np.argsort(self.axes).tolist())


@dataclass(frozen=True, eq=False)
class Broadcast(Gather):
    """A repetition along the axes of length 1. Both shapes have the same number of axes."""

    input_shape: Shape
    output_shape: Shape

    @override
    def evaluate(self, value: Array) -> Array:
        return np.broadcast_to(value, _get_batch_shape(value, len(self.output_shape)) + self.output_shape)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return sum_to_shape(cotangent, self.input_shape)


@dataclass(frozen=True, eq=False)
class Subscript(Gather):
    """The selection `value[key]`. `has_repeats` is true if `key` selects some element more than once."""

    key: IndexKey
    input_shape: Shape
    has_repeats: bool

    @override
    def evaluate(self, value: Array) -> Array:
        return value[self.key]

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return _scatter_at(cotangent, self.key, self.input_shape, self.has_repeats)


@dataclass(frozen=True, eq=False)
class Scatter(LinearOp):
    """The adjoint of `Subscript`: the argument is added at `key` to an array of zeros."""

    key: IndexKey
    input_shape: Shape
    output_shape: Shape
    has_repeats: bool

    @override
    def evaluate(self, value: Array) -> Array:
        result = np.zeros(_get_batch_shape(value, len(self.input_shape)) + self.output_shape, value.dtype)
        if self.has_repeats:
            np.add.at(result, self.key, value)
        else:
            result[self.key] = value
        return result

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return _gather_at(cotangent, self.key, self.input_shape, self.has_repeats)


@dataclass(frozen=True, eq=False)
class Sum(LinearOp):
    """A sum over `axes`, which are negative indices."""

    input_shape: Shape
    axes: tuple[int, ...]

    @override
    def evaluate(self, value: Array) -> Array:
        if self.axes == (-1,) and self.input_shape[-1] < _EINSUM_LENGTH_BOUND:
            return np.einsum("...i->...", value)
        return value.sum(axis=self.axes)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        lengths = enumerate(self.input_shape, -len(self.input_shape))
        aligned_shape = tuple(1 if axis in self.axes else length for axis, length in lengths)
        return broadcast(reshape(cotangent, aligned_shape), self.input_shape)


@dataclass(frozen=True, eq=False)
class CumulativeSum(LinearOp):
    """A cumulative sum along `axis`, which is a negative index."""

    axis: int

    @override
    def evaluate(self, value: Array) -> Array:
        return value.cumsum(self.axis)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        axis = cotangent.ndim + self.axis
        reversal = build_axis_key(axis, slice(None, None, -1))
        return index(cumsum(index(cotangent, reversal), axis), reversal)


@dataclass(frozen=True, eq=False)
class FourierTransform(LinearOp):
    """The unitary discrete Fourier transform over `axes`, which are negative indices."""

    input_shape: Shape
    axes: tuple[int, ...]
    is_inverse: bool

    @property
    @override
    def cost_ns(self) -> float:
        return _FFT_ELEMENT_COST_NS * math.prod(self.input_shape)

    @override
    def evaluate(self, value: Array) -> Array:
        transform = np.fft.ifftn if self.is_inverse else np.fft.fftn
        return transform(value, axes=self.axes, norm="ortho")

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return apply_fft(cotangent, [cotangent.ndim + axis for axis in self.axes], not self.is_inverse)


@dataclass(frozen=True, eq=False)
class RealPart(LinearOp):
    """The real part of each element."""

    @override
    def evaluate(self, value: Array) -> Array:
        return value.real

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return cotangent


@dataclass(frozen=True, eq=False)
class ImaginaryPart(LinearOp):
    """The imaginary part of each element."""

    @override
    def evaluate(self, value: Array) -> Array:
        return value.imag

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return cotangent * 1j


@dataclass(frozen=True, eq=False)
class Conjugate(LinearOp):
    """The complex conjugate of each element."""

    @override
    def evaluate(self, value: Array) -> Array:
        return np.conj(value)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return conj(cotangent)


@dataclass(frozen=True, eq=False)
class Concatenate(Op):
    """The concatenation of arguments with these `shapes` along `axis`, which is counted from the left."""

    axis: int
    shapes: tuple[Shape, ...]

    @cached_property
    def offsets(self) -> list[int]:
        """The index along `axis` at which each argument starts, followed by the total length."""
        return list(accumulate((shape[self.axis] for shape in self.shapes), initial=0))

    @override
    def evaluate(self, *values: Array) -> Array:
        ndim = len(self.shapes[0])
        batch_shape = np.broadcast_shapes(*(_get_batch_shape(value, ndim) for value in values))
        parts = [np.broadcast_to(value, batch_shape + shape) for value, shape in zip(values, self.shapes, strict=True)]
        return np.concatenate(parts, self.axis - ndim)

    def _get_slice(self, position: int) -> slice:
        return slice(self.offsets[position], self.offsets[position + 1])

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node:
        key = (..., self._get_slice(position), *[slice(None)] * (node.ndim - self.axis - 1))
        return _scatter_at(tangent, key, node.shape, has_repeats=False)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        return index(cotangent, build_axis_key(self.axis, self._get_slice(position)))

    @override
    def get_degree(self, degrees: Sequence[float]) -> float:
        return max(degrees)


class LinearMap(ABC):
    """A real matrix A that is known only by its products. They act on the last axis; leading axes are batch axes."""

    # The numbers of rows and columns, (m, n).
    shape: tuple[int, int]

    @abstractmethod
    def matvec(self, x: Array) -> Array:
        """Return A x, shaped (..., m), for `x` shaped (..., n)."""

    @abstractmethod
    def rmatvec(self, y: Array) -> Array:
        """Return A.T y, shaped (..., n), for `y` shaped (..., m)."""


@dataclass(frozen=True, eq=False)
class ApplyLinearMap(LinearOp):
    """The product of `operator`, or of its adjoint, with the last axis of the argument."""

    operator: LinearMap
    is_adjoint: bool

    @property
    def structured_operator(self) -> Any:
        """The `LinearOperator` that equals this operation and may stand in for it, or None if there is none."""
        return None

    @property
    def output_size(self) -> int:
        """The length of the last axis of the result."""
        return self.operator.shape[1] if self.is_adjoint else self.operator.shape[0]

    @override
    def evaluate(self, value: Array) -> Array:
        # A linear problem is expanded about 0, where there is nothing to compute.
        if value.ndim <= 1 and not value.any():
            return np.zeros(self.output_size)
        return self.operator.rmatvec(value) if self.is_adjoint else self.operator.matvec(value)

    @override
    def apply_adjoint(self, cotangent: Node) -> Node:
        return apply_linear_map(self.operator, cotangent, is_adjoint=not self.is_adjoint)


def apply_linear_map(operator: LinearMap, vector: Node, *, is_adjoint: bool = False) -> Node:
    """Return the product of `operator`, or of its adjoint, with the last axis of `vector`.

    The product counts as a single elementwise pass in cost estimates, and solvers see no structure in it. Use
    `LinearOperator.apply_to` for an operator whose cost and structure are known.
    """
    op = ApplyLinearMap(operator, is_adjoint)
    return apply_op(op, [vector], (*vector.shape[:-1], op.output_size))


def _get_batch_shape(value: Array, ndim: int) -> Shape:
    return value.shape[: value.ndim - ndim]


def reshape(array: Node, shape: Shape) -> Node:
    """Return `array` with this `shape`, in C order."""
    if shape == array.shape:
        return array
    if math.prod(shape) != array.size:
        raise SpecError(f"cannot reshape {describe_shape(array.shape)} to {describe_shape(shape)}.")
    return apply_op(Reshape(array.shape, shape), [array], shape, array.kind)


def transpose(array: Node, axes: Sequence[int] | None = None) -> Node:
    """Return `array` with its axes in the order `axes`, or reversed by default."""
    order = list(reversed(range(array.ndim)) if axes is None else axes)
    if order == list(range(array.ndim)):
        return array
    op = Transpose(tuple(axis - array.ndim for axis in order))
    return apply_op(op, [array], tuple(array.shape[axis] for axis in order), array.kind)


def flatten(array: Node, order: Order = "C") -> Node:
    """Return the elements of `array` as a vector, in row-major ("C") or column-major ("F") `order`."""
    return reshape(transpose(array) if order == "F" else array, (array.size,))


def unflatten(vector: Node, shape: Shape, order: Order) -> Node:
    """Return the array of this `shape` that `flatten` maps to `vector`."""
    return transpose(reshape(vector, shape[::-1])) if order == "F" else reshape(vector, shape)


def expand_to_ndim(array: Node, ndim: int) -> Node:
    """Prepend axes of length 1 to `array` until it has at least `ndim` axes."""
    return reshape(array, (1,) * (ndim - array.ndim) + array.shape)


def broadcast(array: Node, shape: Shape) -> Node:
    """Broadcast `array` to `shape`, by NumPy's rules."""
    if shape == array.shape:
        return array
    aligned = expand_to_ndim(array, len(shape))
    return apply_op(Broadcast(aligned.shape, shape), [aligned], shape, array.kind)


def sum_to_shape(array: Node, shape: Shape) -> Node:
    """Apply the adjoint of broadcasting from `shape` to the shape of `array`."""
    aligned_shape = (1,) * (array.ndim - len(shape)) + shape
    axes = [axis for axis in range(array.ndim) if aligned_shape[axis] != array.shape[axis]]
    return reshape(reduce_sum(array, axes), shape)


def reduce_sum(array: Node, axes: Sequence[int] | None = None) -> Node:
    """Sum `array` over the non-negative `axes`, or over all axes by default."""
    if axes is None:
        return reduce_sum(flatten(array), [0]) if array.ndim else array
    if not axes:
        return array
    shape = tuple(length for axis, length in enumerate(array.shape) if axis not in axes)
    return apply_op(Sum(array.shape, tuple(axis - array.ndim for axis in axes)), [array], shape)


def index(array: Node, key: tuple[Any, ...]) -> Node:
    """Return `array[key]`, by NumPy's rules."""
    index_arrays = [item for item in key if isinstance(item, np.ndarray)]
    check_shape(np.broadcast_shapes(*(item.shape for item in index_arrays if item.dtype != bool)))
    shape = np.broadcast_to(np.False_, array.shape)[key].shape
    if index_arrays:
        check_shape(shape)
        return take(flatten(array), np.arange(array.size).reshape(array.shape)[key])
    # The ellipsis is needed for the batch axes, so the one in `key` is expanded into slices.
    if not any(item is ... for item in key):
        key = (*key, ...)
    ellipsis_position = next(position for position, item in enumerate(key) if item is ...)
    indexed_axis_count = sum(item is not None for item in key) - 1
    full_slices = [slice(None)] * (array.ndim - indexed_axis_count)
    batch_key = (..., *key[:ellipsis_position], *full_slices, *key[ellipsis_position + 1 :])
    return _gather_at(array, batch_key, shape, has_repeats=False)


def slice_vector(vector: Node, span: slice) -> Node:
    """Return `vector[span]`, which is `vector` itself if `span` selects every element in order."""
    return vector if range(vector.size)[span] == range(vector.size) else index(vector, (span,))


def split(vector: Node, sizes: Sequence[int]) -> list[Node]:
    """Return the consecutive parts of `vector` that have these `sizes`."""
    if len(sizes) > _MAX_FAN_OUT:
        groups = list(batched(sizes, _MAX_FAN_OUT, strict=False))
        sections = split(vector, [sum(group) for group in groups])
        return [piece for section, group in zip(sections, groups, strict=True) for piece in split(section, group)]
    return [slice_vector(vector, slice(start, stop)) for start, stop in pairwise(accumulate(sizes, initial=0))]


def take(vector: Node, indices: Array) -> Node:
    """Return `vector[indices]` for an array of non-negative integers. Consecutive indices become a slice."""
    if indices.ndim == 1 and indices.size and indices[0] >= 0 and np.all(np.diff(indices) == 1):
        return slice_vector(vector, slice(int(indices[0]), int(indices[-1]) + 1))
    has_repeats = vector.value is None and bool(np.bincount(indices.ravel(), minlength=1).max() > 1)
    return _gather_at(vector, (..., indices), indices.shape, has_repeats)


def scatter(vector: Node, indices: Array, size: int) -> Node:
    """Return a vector of length `size` that holds `vector` at the distinct `indices` and 0 elsewhere."""
    return _scatter_at(vector, (..., indices), (size,), has_repeats=False)


def _gather_at(array: Node, key: IndexKey, shape: Shape, has_repeats: bool) -> Node:
    return apply_op(Subscript(key, array.shape, has_repeats), [array], shape, array.kind)


def _scatter_at(array: Node, key: IndexKey, shape: Shape, has_repeats: bool) -> Node:
    return apply_op(Scatter(key, array.shape, shape, has_repeats), [array], shape)


def build_axis_key(axis: int, span: slice) -> tuple[slice, ...]:
    """Return the index that applies `span` to the non-negative `axis` and leaves the other axes unchanged."""
    return (*[slice(None)] * axis, span)


def cumsum(array: Node, axis: int) -> Node:
    """Return the cumulative sum of `array` along the non-negative `axis`."""
    return apply_op(CumulativeSum(axis - array.ndim), [array], array.shape)


def concatenate(parts: Sequence[Node], axis: int = 0) -> Node:
    """Concatenate `parts` along the non-negative `axis`. No parts give an empty vector."""
    if len(parts) < 2:
        return parts[0] if parts else make_constant(np.zeros(0))
    if len({(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in parts}) > 1:
        shapes = ", ".join(str(array.shape) for array in parts[:_MAX_LISTED_SHAPES])
        raise SpecError(f"cannot join arrays of shapes {shapes} on axis {axis}.")
    if len(parts) > _MAX_FAN_OUT:
        return concatenate([concatenate(group, axis) for group in batched(parts, _MAX_FAN_OUT, strict=False)], axis)
    op = Concatenate(axis, tuple(array.shape for array in parts))
    first_shape = parts[0].shape
    kind: Kind | None = "mask" if all(array.kind == "mask" for array in parts) else None
    return apply_op(op, parts, (*first_shape[:axis], op.offsets[-1], *first_shape[axis + 1 :]), kind)


def apply_fft(array: Node, axes: Sequence[int], is_inverse: bool) -> Node:
    """Apply the unitary discrete Fourier transform, or its inverse, over the non-negative `axes`."""
    op = FourierTransform(array.shape, tuple(axis - array.ndim for axis in axes), is_inverse)
    return apply_op(op, [array], array.shape, "complex")


def real(x: Node) -> Node:
    """Return the real part of `x`."""
    return apply_op(RealPart(), [x], x.shape, "real") if x.kind == "complex" else x


def imag(x: Node) -> Node:
    """Return the imaginary part of `x`."""
    return apply_op(ImaginaryPart(), [x], x.shape, "real")


def conj(x: Node) -> Node:
    """Return the complex conjugate of `x`."""
    return apply_op(Conjugate(), [x], x.shape) if x.kind == "complex" else x
