"""Derivatives of a root, a power or a logarithm whose argument is zero for all values of the unknowns.

In `sqrt(a - a * exp(-k * t))` at t = 0, reverse mode would propagate an infinite cotangent to both terms and add inf to
-inf. The derivative of such an element is stopped at the argument instead. Other formulas are left unchanged.
"""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.derivatives import build_vjp
from bayescli.graph.elementwise import Elementwise, equal
from bayescli.graph.linear import ApplyLinearMap, Concatenate, LinearOp
from bayescli.graph.node import Node, apply_op, find_variables, make_constant, sort_topologically
from bayescli.graph.products import MatrixProduct
from bayescli.graph.program import Program

_ARITHMETIC_OPS = (Elementwise, LinearOp, Concatenate, MatrixProduct)
_SINGULAR_AT_ZERO = ("sqrt", "**", "log", "log2", "log10")


def _return_first(x: Array, mask: Array) -> Array:
    return x


# The identity in x. Its derivative is 0 where `mask` is true and x is exactly 0, so no finite derivative changes.
_stop_gradient_at_zero = Elementwise(
    "stop_gradient_at_zero", 2, _return_first, lambda y, x, mask: (1 - mask * equal(x, 0), None)
)


def stop_singular_gradients(outputs: Sequence[Node]) -> list[Node]:
    """Return graphs with the values of `outputs`, and with a zero derivative at each constant singular element."""
    nodes = sort_topologically(*outputs)
    masks = _find_cancelled_zeros(_find_singular_arguments(nodes))
    if not masks:
        return list(outputs)
    rebuilt: dict[Node, Node] = {}
    for node in nodes:
        args = [rebuilt[argument] for argument in node.args]
        if _is_singular_at_zero(node) and node.args[0] in masks:
            args[0] = _stop_gradient_at_zero(args[0], masks[node.args[0]])
        rebuilt[node] = apply_op(node.op, args, node.shape, node.kind) if node.op and tuple(args) != node.args else node
    return [rebuilt[output] for output in outputs]


def _is_singular_at_zero(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.name in _SINGULAR_AT_ZERO


def _find_singular_arguments(nodes: Sequence[Node]) -> list[Node]:
    """Return the real arguments of the singular operations in `nodes`, except those that would run a model."""
    inexpensive: set[Node] = set()
    for node in nodes:
        is_arithmetic = isinstance(node.op, _ARITHMETIC_OPS) and not isinstance(node.op, ApplyLinearMap)
        if node.op is None or (is_arithmetic and inexpensive.issuperset(node.args)):
            inexpensive.add(node)
    arguments = dict.fromkeys(node.args[0] for node in nodes if _is_singular_at_zero(node))
    return [argument for argument in arguments if argument.op and argument.kind == "real" and argument in inexpensive]


def _find_cancelled_zeros(arguments: Sequence[Node]) -> dict[Node, Node]:
    """Return a mask for each of `arguments` that is 0 at a random point where an infinite cotangent would give NaN."""
    if not arguments:
        return {}
    variables = [node for node in sort_topologically(*arguments) if node.op is None and node.value is None]
    rng = np.random.default_rng(0)
    point = [rng.uniform(0.5, 1, variable.shape) for variable in variables]
    masks = {}
    with np.errstate(all="ignore"):
        for argument, value in zip(arguments, Program(variables, arguments)(*point), strict=True):
            is_zero = value == 0
            if not is_zero.any():
                continue
            cotangent = make_constant(np.where(is_zero, np.inf, 0))
            gradients = [build_vjp(argument, variable, cotangent) for variable in find_variables(argument)]
            if any(np.isnan(gradient).any() for gradient in Program(variables, gradients)(*point)):
                masks[argument] = make_constant(is_zero)
    return masks
