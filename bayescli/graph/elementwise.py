"""Elementwise operations, as a table of NumPy functions and their partial derivatives.

In each derivative rule, `y` is the result, and `x` or `a` and `b` are the arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import SpecError
from bayescli.graph.linear import Gather, Sum, broadcast, conj, expand_to_ndim, imag, real, sum_to_shape
from bayescli.graph.node import ARITHMETIC_OPERATORS, Kind, Node, Op, apply_op, make_constant

# A function from the result and the arguments to the partial derivative for each argument, with None for zero.
type DerivativeRule = Callable[..., Sequence[Node | float | None]]


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """The operation `function(*parameters, *arguments)`, which acts on each element and broadcasts as in NumPy.

    Calling an instance on nodes or arrays builds the node of the result.
    """

    # The name in formulas and error messages.
    name: str
    arity: int
    # A ufunc or a module-level function.
    function: Callable[..., Any]
    # None if the function is piecewise constant.
    derivative_rule: DerivativeRule | None = None
    # The polynomial degree of the result, from those of the arguments. None if the function is not a polynomial.
    degree_rule: Callable[[Sequence[float]], float] | None = None
    supports_complex: bool = True
    # The kind of the result. None promotes the kinds of the arguments.
    kind: Kind | None = None
    # The arguments at which the slope of a piecewise linear function changes.
    knots: Array | None = None
    parameters: tuple[Any, ...] = ()

    def __call__(self, *operands: Node | ArrayLike) -> Node:
        args = [make_constant(operand) for operand in operands]
        if len(args) != self.arity:
            noun = "argument" if self.arity == 1 else "arguments"
            raise SpecError(f"{self.name} takes {self.arity} {noun}, not {len(args)}.")
        if not self.supports_complex:
            _require_real(self.name, args)
        try:
            shape = np.broadcast_shapes(*(argument.shape for argument in args))
        except ValueError:
            shapes = " and ".join(describe_shape(argument.shape) for argument in args)
            raise SpecError(f"cannot combine {shapes} element by element. Check the shapes.") from None
        # A non-constant argument needs every axis. Otherwise its batch axes would align with axes of another argument.
        aligned = [expand_to_ndim(argument, len(shape)) if argument.value is None else argument for argument in args]
        return apply_op(self, aligned, shape, self.kind)

    @override
    def evaluate(self, *values: Array) -> Array:
        return self.function(*self.parameters, *values)

    @override
    def get_evaluator(self) -> Callable[..., Array]:
        return partial(self.function, *self.parameters) if self.parameters else self.function

    def _build_partial_derivative(self, node: Node, position: int) -> Node | None:
        if self.derivative_rule is None:
            return None
        derivative = self.derivative_rule(node, *node.args)[position]
        return None if derivative is None else make_constant(derivative)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node | None:
        derivative = self._build_partial_derivative(node, position)
        if derivative is None:
            return None
        return broadcast(_apply_chain_rule(derivative, tangent), node.shape)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node | None:
        derivative = self._build_partial_derivative(node, position)
        if derivative is None:
            return None
        return sum_to_shape(_apply_chain_rule(conj(derivative), cotangent), node.args[position].shape)

    @override
    def get_degree(self, degrees: Sequence[float]) -> float:
        return self.degree_rule(degrees) if self.degree_rule else math.inf


def _require_real(function_name: str, args: Sequence[Node]) -> None:
    if any(argument.kind == "complex" for argument in args):
        raise SpecError(f"{function_name} needs real values. Take real(), imag() or abs() first.")


def _apply_chain_rule(derivative: Node, perturbation: Node) -> Node:
    """Multiply by a partial derivative. A finite, nonzero constant needs no guard against 0 * inf."""
    if derivative.value is not None and not derivative.ndim and 0 < abs(derivative.value) < math.inf:
        return perturbation if derivative.value == 1 else derivative * perturbation
    return absorbing_multiply(derivative, perturbation)


def _multiply_absorbing(a: Array, b: Array) -> Array:
    """Return a * b with 0 * inf = 0 * NaN = 0, so that a branch that `where` discards cannot affect a derivative."""
    product = a * b
    is_nan = np.isnan(product)
    return np.where(is_nan & ((a == 0) | (b == 0)), 0.0, product) if is_nan.any() else product


def _select(mask: Array, a: Array, b: Array) -> Array:
    """Return `np.where(mask, a, b)`, with NaN where `mask` is NaN."""
    selected = np.where(mask, a, b)
    missing_mask = np.isnan(mask)
    return np.where(missing_mask, np.nan, selected) if missing_mask.any() else selected


def _evaluate_special(name: str, x: Array) -> Array:
    from scipy import special

    return getattr(special, name)(x)


def _evaluate_polygamma(order: int, x: Array) -> Array:
    from scipy import special

    return np.where(x > 0, special.gammaln(x) if order < 0 else special.polygamma(order, x), np.nan)


def _compare(comparison: np.ufunc, a: Array, b: Array) -> Array:
    return np.asarray(comparison(a, b), float)


def _compare_with_nan(comparison: np.ufunc, a: Array, b: Array) -> Array:
    return np.where(np.isnan(a) | np.isnan(b), np.nan, comparison(a, b))


def make_comparison(comparison: np.ufunc, propagates_nan: bool = True) -> Elementwise:
    """Return the operation that applies the Boolean ufunc `comparison` and gives a mask.

    With `propagates_nan`, the result is NaN where an operand is NaN, so that missing data stay missing.
    """
    function = _compare_with_nan if propagates_nan else _compare
    return Elementwise("a comparison", 2, function, supports_complex=False, kind="mask", parameters=(comparison,))


def _define_unary(
    name: str, derivative: Callable[[Node, Node], Node | float] | None, supports_complex: bool = True
) -> Elementwise:
    """Return the operation for the function `name` of NumPy, or else of `scipy.special`."""
    rule = None if derivative is None else lambda y, x: [derivative(y, x)]
    if hasattr(np, name):
        return Elementwise(name, 1, getattr(np, name), rule, supports_complex=supports_complex)
    return Elementwise(name, 1, _evaluate_special, rule, supports_complex=supports_complex, parameters=(name,))


def _define_binary(name: str, rule: DerivativeRule | None) -> Elementwise:
    """Return the operation for the NumPy function `name` of two real arguments."""
    return Elementwise(name, 2, getattr(np, name), rule, supports_complex=False)


def _define_polygamma(order: int) -> Elementwise:
    """Return the derivative number `order + 1` of log Γ(x). It is NaN for x <= 0, where no shape parameter is valid."""
    return Elementwise(
        "gammaln",
        1,
        _evaluate_polygamma,
        lambda y, x: [_define_polygamma(order + 1)(x)],
        supports_complex=False,
        parameters=(order,),
    )


add = Elementwise("+", 2, np.add, lambda y, a, b: (1, 1), max)
subtract = Elementwise("-", 2, np.subtract, lambda y, a, b: (1, -1), max)
negative = Elementwise("-", 1, np.negative, lambda y, x: [-1], max)
multiply = Elementwise("*", 2, np.multiply, lambda y, a, b: (b, a), sum)
absorbing_multiply = Elementwise("*", 2, _multiply_absorbing, lambda y, a, b: (b, a), sum)
divide = Elementwise(
    "/", 2, np.divide, lambda y, a, b: (1 / b, -y / b), lambda degrees: math.inf if degrees[1] else degrees[0]
)
square = Elementwise("square", 1, np.square, lambda y, x: [2 * x], lambda degrees: 2 * degrees[0])
where = Elementwise(
    "where",
    3,
    _select,
    lambda y, mask, a, b: (None, not_equal(mask, 0), equal(mask, 0)),
    lambda degrees: math.inf if degrees[0] else max(degrees),
)
general_power = Elementwise(
    "**", 2, np.power, lambda y, a, b: (absorbing_multiply(b, a ** (b - 1)), absorbing_multiply(y, log(a)))
)
modulo = _define_binary("mod", lambda y, a, b: (1, -floor_divide(a, b)))
floor_divide: Elementwise = _define_binary("floor_divide", None)

less = make_comparison(np.less)
less_equal = make_comparison(np.less_equal)
greater = make_comparison(np.greater)
greater_equal = make_comparison(np.greater_equal)
equal: Elementwise = make_comparison(np.equal)
not_equal: Elementwise = make_comparison(np.not_equal)
logical_and = make_comparison(np.logical_and)
logical_or = make_comparison(np.logical_or)

exp: Elementwise = _define_unary("exp", lambda y, x: y)
log: Elementwise = _define_unary("log", lambda y, x: 1 / x)
sqrt: Elementwise = _define_unary("sqrt", lambda y, x: 0.5 / y)
sin: Elementwise = _define_unary("sin", lambda y, x: cos(x))
cos: Elementwise = _define_unary("cos", lambda y, x: -sin(x))
sinh: Elementwise = _define_unary("sinh", lambda y, x: cosh(x))
cosh: Elementwise = _define_unary("cosh", lambda y, x: sinh(x))
sign = _define_unary("sign", None, supports_complex=False)
expit: Elementwise = _define_unary("expit", lambda y, x: y * expit(-x), supports_complex=False)
real_abs = _define_unary("abs", lambda y, x: sign(x))
maximum = _define_binary("maximum", lambda y, a, b: (greater_equal(a, b), less(a, b)))
minimum = _define_binary("minimum", lambda y, a, b: (less_equal(a, b), greater(a, b)))
arctan2 = _define_binary("arctan2", lambda y, a, b: (b / (a**2 + b**2), -a / (a**2 + b**2)))
logaddexp = _define_binary("logaddexp", lambda y, a, b: (exp(a - y), exp(b - y)))
log_ndtr: Elementwise = _define_unary(
    "log_ndtr", lambda y, x: exp(-(x**2) / 2 - y) / math.sqrt(2 * math.pi), supports_complex=False
)
log_gamma = _define_polygamma(-1)

# The operations that a formula can call by their `name`.
NAMED_FUNCTIONS = [
    *(exp, log, sqrt, sin, cos, sinh, cosh, sign, expit, maximum, minimum, arctan2, logaddexp, where),
    _define_unary("expm1", lambda y, x: exp(x)),
    _define_unary("log1p", lambda y, x: 1 / (1 + x)),
    _define_unary("log2", lambda y, x: 1 / (math.log(2) * x)),
    _define_unary("log10", lambda y, x: 1 / (math.log(10) * x)),
    _define_unary("tan", lambda y, x: 1 + y**2),
    _define_unary("tanh", lambda y, x: 1 / cosh(x) ** 2),
    _define_unary("arcsin", lambda y, x: 1 / sqrt(1 - x**2)),
    _define_unary("arccos", lambda y, x: -1 / sqrt(1 - x**2)),
    _define_unary("arctan", lambda y, x: 1 / (1 + x**2)),
    _define_unary("arcsinh", lambda y, x: 1 / cosh(y)),
    _define_unary("arctanh", lambda y, x: 1 / (1 - x**2)),
    _define_unary("erf", lambda y, x: 2 / math.sqrt(math.pi) * exp(-(x**2))),
    _define_unary("erfc", lambda y, x: -2 / math.sqrt(math.pi) * exp(-(x**2))),
    _define_unary("floor", None, supports_complex=False),
    _define_unary("ceil", None, supports_complex=False),
]


def power(base: Node, exponent: Node | ArrayLike) -> Node:
    """Return `base ** exponent`.

    The integer exponents up to 4 become products, which are faster and have a polynomial degree. 0.5 becomes `sqrt`.
    """
    exponent = make_constant(exponent)
    is_real_number = exponent.value is not None and not exponent.ndim and exponent.kind != "complex"
    if base.value is not None or not is_real_number or exponent.value not in (0, 0.5, 1, 2, 3, 4):
        return general_power(base, exponent)
    if exponent.value == 0.5:
        return sqrt(base)
    if exponent.value == 0:
        return make_constant(np.ones(base.shape))
    if exponent.value == 1:
        return base
    squared = _build_smooth_square(base)
    if exponent.value == 2:
        return squared
    return squared * base if exponent.value == 3 else square(squared)


def _build_smooth_square(base: Node) -> Node:
    """Square `base`, cancelling the abs or sqrt of a norm, through which the chain rule gives no curvature at 0."""
    if base.op is real_abs:
        return square(base.args[0])
    return base.args[0] if base.op is sqrt and _is_sum_of_squares(base.args[0]) else square(base)


def _is_sum_of_squares(output: Node) -> bool:
    """Return whether `output` only adds up real squares and non-negative constants."""
    stack = [output]
    visited = {output}
    while stack:
        node = stack.pop()
        if node.kind == "complex":
            return False
        if node.op is add or isinstance(node.op, Gather | Sum):
            stack += set(node.args) - visited
            visited.update(node.args)
        elif node.op is not square and (node.value is None or not np.all(node.value >= 0)):
            return False
    return True


def absolute(x: Node) -> Node:
    """Return the absolute value of a real `x`, or the modulus of a complex one."""
    return build_hypot(real(x), imag(x)) if x.kind == "complex" else real_abs(x)


def build_hypot(a: Node, b: Node, /) -> Node:
    """Return sqrt(a**2 + b**2). A non-constant result has that form, which optimisers recognise as nonsmooth."""
    _require_real("hypot", [a, b])
    if a.value is None or b.value is None:
        return sqrt(a**2 + b**2)
    return _define_binary("hypot", None)(a, b)


ARITHMETIC_OPERATORS.update(
    add=add, subtract=subtract, multiply=multiply, divide=divide, power=power, negative=negative
)
