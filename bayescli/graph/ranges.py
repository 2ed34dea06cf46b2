"""Interval arithmetic on graphs, and bounds on how heavy the tails of a node are, given those of its variables.

Both are conservative: an operation without a rule has an infinite range and tails of unknown weight.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from itertools import product
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.elementwise import Elementwise
from bayescli.graph.linear import Concatenate, CumulativeSum, Gather, Scatter, Sum
from bayescli.graph.node import Node, sort_topologically
from bayescli.graph.products import MatrixProduct

# The elementwise functions that are monotone in each argument, so that their extremes lie at the corners of a box.
_MONOTONE_NAMES = frozenset(
    {"+", "-", "*", "maximum", "minimum", "logaddexp", "exp", "expm1", "sinh", "tanh", "expit", "arctan", "arcsinh"}
    | {"erf", "erfc", "sign", "floor", "ceil"}
)
# Those that are monotone only while their first argument is not negative.
_POSITIVE_DOMAIN_NAMES = frozenset({"sqrt", "log", "log1p", "log2", "log10", "**"})
_EVEN_NAMES = frozenset({"abs", "square", "cosh"})
_BOUNDED_MAGNITUDES = {"sin": 1.0, "cos": 1.0, "arcsin": math.pi / 2, "arccos": math.pi, "arctan2": math.pi}
_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal, np.logical_and, np.logical_or)
_EXPONENTIAL_NAMES = frozenset({"exp", "expm1", "sinh", "cosh"})
_LOGARITHM_NAMES = frozenset({"log", "log1p", "log2", "log10"})
# These grow at most linearly, although they are not polynomials.
_SUBLINEAR_NAMES = frozenset({"abs", "maximum", "minimum", "logaddexp", "where", "sqrt", "arcsinh", "floor", "ceil"})
# These are constant on a region of their arguments.
_PIECEWISE_NAMES = frozenset({"maximum", "minimum", "sign", "floor", "ceil", "floor_divide"})


class TailWeight(IntEnum):
    """An upper bound on the weight of the tails of a random variable X, in increasing order."""

    BOUNDED = 0
    # The tails are no heavier than a Gaussian's, so exp(X) has every moment.
    GAUSSIAN = 1
    ALL_MOMENTS = 2
    UNKNOWN = 3


class Range(NamedTuple):
    """Bounds on each element of a node, which broadcast to its shape, and one bound on the tails of all."""

    lower: Array
    upper: Array
    weight: TailWeight

    @property
    def is_finite(self) -> Array:
        """The mask of the elements that have two finite bounds."""
        return np.isfinite(self.lower) & np.isfinite(self.upper)


class RangeAnalysis:
    """Computes the `Range` of nodes. `describe_variable` returns that of a variable, and may itself call `analyse`."""

    def __init__(self, describe_variable: Callable[[Node], Range]) -> None:
        self._describe_variable = describe_variable
        self._ranges: dict[Node, Range] = {}

    def analyse(self, output: Node) -> Range:
        """Return the range of `output`."""
        for node in sort_topologically(output):
            if node in self._ranges:
                continue
            # This is the range that a variable has while its own description refers to it.
            self._ranges[node] = Range(*_get_infinite_bounds(), TailWeight.UNKNOWN)
            with np.errstate(all="ignore"):
                result = self._compute_range(node)
            self._ranges[node] = result._replace(weight=TailWeight.BOUNDED) if result.is_finite.all() else result
        return self._ranges[output]

    def _compute_range(self, node: Node) -> Range:
        if node.op is None:
            return self._describe_variable(node) if node.value is None else _describe_constant(node.value)
        arguments = [self._ranges[argument] for argument in node.args]
        is_real = all(part.kind != "complex" for part in (node, *node.args))
        lower, upper = _compute_bounds(node, arguments) if is_real else _get_infinite_bounds()
        lower = np.where(np.isnan(lower), -np.inf, lower)
        upper = np.where(np.isnan(upper), np.inf, upper)
        return Range(lower, upper, _compute_weight(node, arguments))


def is_piecewise(output: Node) -> bool:
    """Return whether `output` depends on a comparison, or on another function that is constant on a region."""
    return any(
        isinstance(node.op, Elementwise) and (node.kind == "mask" or node.op.name in _PIECEWISE_NAMES)
        for node in sort_topologically(output)
    )


def _get_infinite_bounds() -> tuple[Array, Array]:
    return np.array(-np.inf), np.array(np.inf)


def _describe_constant(value: Array) -> Range:
    lower, upper = _get_infinite_bounds() if np.iscomplexobj(value) else (value, value)
    return Range(lower, upper, TailWeight.BOUNDED)


def _compute_bounds(node: Node, arguments: list[Range]) -> tuple[Array, Array]:
    op = node.op
    if isinstance(op, Elementwise):
        return _bound_comparison(node, op, arguments) if op.kind == "mask" else _bound_function(op, arguments)
    pairs = list(zip(arguments, node.args, strict=True))
    lowers = [np.broadcast_to(argument.lower, part.shape) for argument, part in pairs]
    uppers = [np.broadcast_to(argument.upper, part.shape) for argument, part in pairs]
    if isinstance(op, Gather | Scatter | Sum | CumulativeSum | Concatenate):
        return op.evaluate(*lowers), op.evaluate(*uppers)
    if isinstance(op, MatrixProduct) and all(argument.weight == TailWeight.BOUNDED for argument in arguments):
        magnitudes = op.evaluate(*(np.maximum(-lower, upper) for lower, upper in zip(lowers, uppers, strict=True)))
        return -magnitudes, magnitudes
    return _get_infinite_bounds()


def _bound_comparison(node: Node, op: Elementwise, arguments: list[Range]) -> tuple[Array, Array]:
    if op.parameters[0] not in _ORDERINGS:
        return np.array(0.0), np.array(1.0)
    ends = [(argument.lower, argument.upper) for argument in arguments]
    if not is_piecewise(node.args[0]) and not is_piecewise(node.args[1]):
        # A continuous variable never equals its bound, so x > 0 is constant if the lower bound of x is 0.
        ends = [(np.nextafter(lower, upper), np.nextafter(upper, lower)) for lower, upper in ends]
    lower, upper = _bound_by_corners(op, ends)
    return np.nan_to_num(lower, nan=0), np.nan_to_num(upper, nan=1)


def _bound_function(op: Elementwise, arguments: list[Range]) -> tuple[Array, Array]:
    first = arguments[0]
    ends = [(argument.lower, argument.upper) for argument in arguments]
    if op.name in _BOUNDED_MAGNITUDES:
        return np.array(-_BOUNDED_MAGNITUDES[op.name]), np.array(_BOUNDED_MAGNITUDES[op.name])
    if op.name in _MONOTONE_NAMES or op.name == "where":
        return _bound_by_corners(op, ends)
    if op.name in _EVEN_NAMES:
        nearest_to_zero = np.clip(0.0, first.lower, first.upper)
        return op.evaluate(nearest_to_zero), op.evaluate(np.maximum(abs(first.lower), abs(first.upper)))
    if op.name in _POSITIVE_DOMAIN_NAMES:
        is_monotone = first.lower >= 0
    elif op.name == "/":
        is_monotone = _excludes_zero(arguments[1])
    else:
        return _get_infinite_bounds()
    lower, upper = _bound_by_corners(op, ends)
    return np.where(is_monotone, lower, -np.inf), np.where(is_monotone, upper, np.inf)


def _bound_by_corners(op: Elementwise, ends: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the extremes of `op` over the corners of a box. They are NaN if it is undefined at a corner."""
    corners = np.array(np.broadcast_arrays(*(op.evaluate(*corner) for corner in product(*ends))))
    return corners.min(axis=0), corners.max(axis=0)


def _excludes_zero(argument: Range) -> Array:
    return (argument.lower > 0) | (argument.upper < 0)


def _compute_weight(node: Node, arguments: list[Range]) -> TailWeight:
    assert node.op
    heaviest = max(argument.weight for argument in arguments)
    name = node.op.name if isinstance(node.op, Elementwise) else ""
    if name == "/":
        return arguments[0].weight if _excludes_zero(arguments[1]).all() else TailWeight.UNKNOWN
    if name in _SUBLINEAR_NAMES:
        return heaviest
    # A density that is integrable at 0 as a power gives the logarithm an exponential tail.
    if name in _LOGARITHM_NAMES:
        return max(heaviest, TailWeight.ALL_MOMENTS)
    if name == "**" and arguments[1].weight == TailWeight.BOUNDED and np.all(arguments[1].lower >= 0):
        return max(heaviest, TailWeight.ALL_MOMENTS)
    has_constant_base = name == "**" and node.args[0].value is not None
    if name in _EXPONENTIAL_NAMES or has_constant_base:
        return TailWeight.ALL_MOMENTS if heaviest <= TailWeight.GAUSSIAN else TailWeight.UNKNOWN
    # A bounded factor cannot make tails heavier, so it counts as a constant.
    degree = node.op.get_degree([float(argument.weight != TailWeight.BOUNDED) for argument in arguments])
    if degree == math.inf:
        return TailWeight.UNKNOWN
    return heaviest if degree <= 1 else max(heaviest, TailWeight.ALL_MOMENTS)
