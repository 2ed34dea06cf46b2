"""The functions that a formula may call, with NumPy's names and semantics.

Formulas pass keyword arguments to these functions, so their parameters have NumPy's names too.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.graph import elementwise, linear
from bayescli.graph.node import Node, apply_op, make_constant
from bayescli.graph.products import matmul

# A list in a formula stays a list until it is known whether it is to be stacked or concatenated.
type Operand = Node | list[Operand]

# Integers are smaller than this in magnitude, so that they convert to int64 without overflow.
_INTEGER_BOUND = 2**62
# Each order of `diff` adds nodes to the graph, so the order is limited.
_MAX_DIFF_ORDER = 100
# NumPy's default number of points for linspace and geomspace.
_DEFAULT_POINT_COUNT = 50


def as_node(operand: Operand) -> Node:
    """Return `operand` as a node. A list is stacked along a new first axis."""
    return _stack(operand) if isinstance(operand, list) else operand


def require_constant(node: Node, description: str) -> Array:
    """Return the value of `node`. Raise a SpecError that starts with `description` unless it is a real constant."""
    if node.value is None or node.kind == "complex":
        hint = " To look a value up, use interp." if description == "an index" else ""
        raise SpecError(f"{description} must be real, and cannot depend on an unknown or a state.{hint}")
    return node.value


def require_integers(node: Node, description: str) -> Array:
    """Return the value of `node` as int64. Raise a SpecError that starts with `description` unless it is integral."""
    value = require_constant(node, description)
    if not np.all((value == np.round(value)) & (abs(value) < _INTEGER_BOUND)):
        if node.ndim:
            raise SpecError(f"{description} must contain only integers.")
        raise SpecError(f"{description} must be an integer, not {value}.")
    return value.astype(np.int64)


def _get_integer(node: Node | None, description: str, default: int = 0) -> int:
    return default if node is None else int(require_integers(node, description).item())


def _get_shape(node: Node) -> Shape:
    shape = tuple(np.atleast_1d(require_integers(node, "a shape")).tolist())
    check_shape(shape)
    return shape


def _get_axes(axis: Node | None, ndim: int, default: Sequence[int] = ()) -> list[int]:
    """Return the axes that the argument `axis` selects, as non-negative indices."""
    axes = default if axis is None else _get_shape(axis)
    return list(np.lib.array_utils.normalize_axis_tuple(tuple(axes), ndim))


def _get_axis(axis: Node | None, ndim: int, default: int = 0) -> int:
    if axis is not None and axis.ndim:
        raise SpecError("axis must be a single number here. Apply the function once for each axis.")
    return _get_axes(axis, ndim, [default])[0]


def _sum(a: Node, axis: Node | None = None) -> Node:
    return linear.reduce_sum(a, None if axis is None else _get_axes(axis, a.ndim))


def _average(a: Node, axis: Node | None = None) -> Node:
    total = _sum(a, axis)
    return total / (a.size / total.size)


def _define_reduction(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    """Return a function that reduces an array by a binary tree of the elementwise operation `combine`."""

    def reduce(a: Node, *, axis: Node | None = None) -> Node:
        if axis is None:
            a = linear.flatten(a)
        else:
            reduced_axis = _get_axis(axis, a.ndim)
            a = linear.transpose(a, [reduced_axis, *(other for other in range(a.ndim) if other != reduced_axis)])
        while a.shape[0] > 1:
            half_length = a.shape[0] // 2
            first_half = linear.index(a, (slice(half_length),))
            second_half = linear.index(a, (slice(half_length, 2 * half_length),))
            remainder = linear.index(a, (slice(2 * half_length, None),))
            combined = combine(first_half, second_half)
            a = linear.concatenate([combined, remainder]) if remainder.size else combined
        return linear.index(a, (0,))

    return reduce


def _diff(a: Node, n: Node | None = None, axis: Node | None = None) -> Node:
    axis_index = _get_axis(axis, a.ndim, -1)
    order = _get_integer(n, "the order of diff", 1)
    if not 0 <= order <= _MAX_DIFF_ORDER:
        raise SpecError(f"the order of diff must be from 0 to {_MAX_DIFF_ORDER}, not {order}.")
    tail_key = linear.build_axis_key(axis_index, slice(1, None))
    head_key = linear.build_axis_key(axis_index, slice(-1))
    for _ in range(order):
        a = linear.index(a, tail_key) - linear.index(a, head_key)
    return a


def _cumsum(a: Node, axis: Node | None = None) -> Node:
    return linear.cumsum(linear.flatten(a), 0) if axis is None else linear.cumsum(a, _get_axis(axis, a.ndim))


def _get_parts(arrays: Operand) -> list[Node]:
    if not isinstance(arrays, list) or not arrays:
        raise SpecError("give the arrays to join as a list, such as [a, b].")
    return [as_node(array) for array in arrays]


def _stack(arrays: Operand, axis: Node | None = None) -> Node:
    parts = _get_parts(arrays)
    new_axis = _get_axis(axis, parts[0].ndim + 1)
    expanded = [linear.reshape(part, (*part.shape[:new_axis], 1, *part.shape[new_axis:])) for part in parts]
    return linear.concatenate(expanded, new_axis)


def _concatenate(arrays: Operand, axis: Node | None = None) -> Node:
    parts = [linear.expand_to_ndim(part, 1) for part in _get_parts(arrays)]
    return linear.concatenate(parts, _get_axis(axis, parts[0].ndim))


def _reshape(a: Node, shape: Node) -> Node:
    # NumPy resolves a length of -1, on a view that takes no memory.
    return linear.reshape(a, np.broadcast_to(np.False_, a.shape).reshape(_get_shape(shape)).shape)


def _define_rearrangement(function: Callable[..., Array]) -> Callable[..., Node]:
    """Wrap a NumPy function that only moves elements. Applying it to their flat indices gives the gather to build."""

    def convert_setting(node: Node) -> int | Shape:
        return _get_shape(node) if node.ndim else _get_integer(node, f"each setting of {function.__name__}")

    def rearrange(a: Node, *args: Node, **keywords: Node) -> Node:
        indices = function(
            np.arange(a.size).reshape(a.shape),
            *map(convert_setting, args),
            **{name: convert_setting(node) for name, node in keywords.items()},
        )
        return linear.take(linear.flatten(a), indices)

    return rearrange


def _transpose(a: Node, axes: Node | None = None) -> Node:
    return linear.transpose(a) if axes is None else _define_rearrangement(np.transpose)(a, axes)


def _define_shift(name: str) -> Callable[..., Node]:
    """Wrap the function `name` of `numpy.fft`, which NumPy imports only on first use."""

    def shift_frequencies(a: Node, axes: Node | None = None) -> Node:
        rearrange = _define_rearrangement(getattr(np.fft, name))
        return rearrange(a) if axes is None else rearrange(a, axes)

    return shift_frequencies


def _define_fft(axis_count: int, is_inverse: bool) -> Callable[..., Node]:
    """Return a unitary Fourier transform that acts on the last `axis_count` axes by default."""
    return lambda a, *, axis=None: linear.apply_fft(a, _get_axes(axis, a.ndim, range(-axis_count, 0)), is_inverse)


def _define_range(function: Callable[..., Array]) -> Callable[..., Node]:
    """Wrap `np.linspace` or `np.geomspace`."""

    def build_range(start: Node, stop: Node, num: Node | None = None, endpoint: Node | None = None) -> Node:
        point_count = _get_integer(num, "the number of points", _DEFAULT_POINT_COUNT)
        check_shape((point_count, *np.broadcast_shapes(start.shape, stop.shape)))
        ends = [require_constant(end, f"each end of {function.__name__}") for end in (start, stop)]
        return make_constant(function(*ends, point_count, endpoint=bool(_get_integer(endpoint, "endpoint", 1))))

    return build_range


def _arange(start: Node, stop: Node | None = None, step: Node | None = None) -> Node:
    arguments = [make_constant(0), start] if stop is None else [start, stop]
    arguments.append(make_constant(1) if step is None else step)
    first, last, stride = (require_constant(node, "each argument of arange").item() for node in arguments)
    check_shape((int((last - first) / stride),))
    return make_constant(np.arange(first, last, stride))


def _eye(n: Node) -> Node:
    size = _get_integer(n, "the size of eye")
    check_shape((size, size))
    return make_constant(np.eye(size))


def _diag(v: Node) -> Node:
    if v.ndim != 1:
        return _define_rearrangement(np.diag)(v)
    check_shape((v.size, v.size))
    return linear.reshape(linear.scatter(v, np.arange(v.size) * (v.size + 1), v.size**2), (v.size, v.size))


def _take(a: Node, indices: Node, axis: Node | None = None) -> Node:
    """Select by integer `indices`, even where they would also be a valid mask."""
    integers = require_integers(indices, "an index")
    if axis is None:
        return linear.index(linear.flatten(a), (integers,))
    return linear.index(a, (*[slice(None)] * _get_axis(axis, a.ndim), integers))


def _interp(x: Node, xp: Node, fp: Node) -> Node:
    knots = require_constant(xp, "the points xp of interp")
    if knots.ndim != 1 or knots.size < 2 or not np.all(np.diff(knots) > 0):
        raise SpecError("interp needs two or more increasing points xp. Sort them and remove duplicates.")
    if x.kind == "complex":
        raise SpecError("interp needs a real x. Take real(), imag() or abs() first.")
    if fp.shape != knots.shape:
        raise SpecError(f"interp needs a value for each of its {knots.size} points, not {describe_shape(fp.shape)}.")
    if x.value is not None:
        return _interpolate_at_constant(x.value, knots, fp)
    if fp.value is None:
        # The interpolant is the first value plus a clipped ramp for each interval.
        fractions = (linear.reshape(x, (*x.shape, 1)) - knots[:-1]) / np.diff(knots)
        return matmul(_clip(fractions, make_constant(0), make_constant(1)), _diff(fp)) + linear.index(fp, (0,))
    values = require_constant(fp, "the values of interp")
    slopes = np.concatenate([[0], np.diff(values) / np.diff(knots), [0]])
    derivative = elementwise.Elementwise("interp", 1, _look_up_slopes, parameters=(knots, slopes))
    interpolant = elementwise.Elementwise(
        "interp", 1, _interpolate, lambda y, x: [derivative(x)], knots=knots, parameters=(knots, values)
    )
    return apply_op(interpolant, [x], x.shape)


def _interpolate_at_constant(positions: Array, knots: Array, values: Node) -> Node:
    """Return the piecewise linear interpolant of `values` at constant `positions`, which is linear in `values`."""
    intervals = np.clip(np.searchsorted(knots, positions) - 1, 0, knots.size - 2)
    weights = np.clip((positions - knots[intervals]) / np.diff(knots)[intervals], 0, 1)
    # On a knot, both terms read that knot, so that a NaN at its neighbour has no effect.
    left_indices = np.where(weights == 1, intervals + 1, intervals)
    right_indices = np.where(weights == 0, intervals, intervals + 1)
    return linear.take(values, left_indices) * (1 - weights) + linear.take(values, right_indices) * weights


def _interpolate(knots: Array, values: Array, x: Array) -> Array:
    return np.interp(x, knots, values)


def _look_up_slopes(knots: Array, slopes: Array, x: Array) -> Array:
    return slopes[np.searchsorted(knots, x)]


def _clip(a: Node, a_min: Node, a_max: Node) -> Node:
    return elementwise.minimum(elementwise.maximum(a, a_min), a_max)


def _lstsq(a: Node, b: Node) -> Node:
    """Return the least-squares solution x of a @ x = b, which is linear in b."""
    matrix = require_constant(a, "the matrix of lstsq")
    if matrix.ndim != 2 or b.shape[:1] != matrix.shape[:1] or not np.isfinite(matrix).all():
        raise SpecError(f"lstsq needs a finite matrix with as many rows as b has, not {describe_shape(matrix.shape)}.")
    column_norms = np.linalg.norm(matrix, axis=0)
    if not column_norms.all() or np.linalg.matrix_rank(matrix / column_norms) < column_norms.size:
        raise SpecError("the columns of the matrix of lstsq are not independent. Remove one, or add rows.")
    return matmul(make_constant(np.linalg.pinv(matrix / column_norms) / column_norms[:, None]), b)


def _get_length(a: Node) -> Node:
    if not a.ndim:
        raise SpecError("len needs an array, not a single number.")
    return make_constant(a.shape[0])


# The functions that receive a list argument as a list, instead of as a stacked array.
JOINING_FUNCTIONS: dict[str, Callable[..., Node]] = {"stack": _stack, "concatenate": _concatenate}

FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{op.name: op for op in elementwise.NAMED_FUNCTIONS},
    **JOINING_FUNCTIONS,
    "abs": elementwise.absolute,
    "square": lambda x, /: elementwise.power(x, 2),
    "hypot": elementwise.build_hypot,
    "clip": _clip,
    "sum": _sum,
    "mean": _average,
    "prod": _define_reduction(elementwise.multiply),
    "max": _define_reduction(elementwise.maximum),
    "min": _define_reduction(elementwise.minimum),
    "diff": _diff,
    "cumsum": _cumsum,
    "outer": lambda a, b: linear.reshape(a, (a.size, 1)) * linear.flatten(b),
    "interp": _interp,
    "lstsq": _lstsq,
    "len": _get_length,
    "reshape": _reshape,
    "ravel": lambda a: linear.flatten(a),
    "transpose": _transpose,
    "diag": _diag,
    "take": _take,
    "roll": _define_rearrangement(np.roll),
    "flip": _define_rearrangement(np.flip),
    "linspace": _define_range(np.linspace),
    "geomspace": _define_range(np.geomspace),
    "arange": _arange,
    "zeros": lambda shape: make_constant(np.zeros(_get_shape(shape))),
    "ones": lambda shape: make_constant(np.ones(_get_shape(shape))),
    "eye": _eye,
    "real": linear.real,
    "imag": linear.imag,
    "conj": linear.conj,
    "angle": lambda z: elementwise.arctan2(linear.imag(z), linear.real(z)),
    "fft": _define_fft(1, is_inverse=False),
    "ifft": _define_fft(1, is_inverse=True),
    "fft2": _define_fft(2, is_inverse=False),
    "ifft2": _define_fft(2, is_inverse=True),
    "fftshift": _define_shift("fftshift"),
    "ifftshift": _define_shift("ifftshift"),
}
