"""The parser from the text of a formula to its graph. It uses Python's `ast` module and never executes the text."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Container, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from bayescli.core.arrays import Shape
from bayescli.core.errors import SpecError, quote_value, suggest_name
from bayescli.core.limits import MAX_FORMULA_LENGTH
from bayescli.core.suggestions import suggest_term
from bayescli.graph import elementwise, linear
from bayescli.graph.functions import FUNCTIONS, JOINING_FUNCTIONS, Operand, as_node, require_integers
from bayescli.graph.masks import MaskCount, apply_boolean_rules, could_be_mask, to_numpy
from bayescli.graph.node import Node, make_constant
from bayescli.graph.products import matmul

_OPERATORS: dict[type[ast.AST], Callable[..., Node]] = {
    ast.Add: elementwise.add,
    ast.Sub: elementwise.subtract,
    ast.Mult: elementwise.multiply,
    ast.Div: elementwise.divide,
    ast.Pow: elementwise.power,
    ast.MatMult: matmul,
    ast.Mod: elementwise.modulo,
    ast.FloorDiv: elementwise.floor_divide,
    ast.USub: elementwise.negative,
    ast.UAdd: lambda x: x,
}
# The operators that `apply_boolean_rules` distinguishes.
_OPERATOR_SYMBOLS: dict[type[ast.AST], str] = {ast.Add: "+", ast.Mult: "*", ast.MatMult: "@"}
_COMPARISONS: dict[type[ast.AST], np.ufunc] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_LOGICAL_OPERATORS: dict[type[ast.AST], Callable[..., Node]] = {
    ast.BitAnd: elementwise.logical_and,
    ast.And: elementwise.logical_and,
    ast.BitOr: elementwise.logical_or,
    ast.Or: elementwise.logical_or,
    ast.Invert: lambda x: elementwise.equal(x, 0),
    ast.Not: lambda x: elementwise.equal(x, 0),
}
# Patterns of MATLAB and typeset notation, each with the hint for its error message.
_FOREIGN_SYNTAX_HINTS = {
    r"\^": "Write a power as **, not ^.",
    r"(?<![\d.])\.[*/]|\b[A-Za-z_]\w*\.[*/]": "Leave out the dot: * and / act on each element, and @ on matrices.",
    r"^[^']*[\w)\]]\.?'(?!\w)": "Write a transpose as transpose(A).",
    r"[\u00b2\u00b3\u00b9\u2070-\u2079]": "Write a power as **, not as a superscript digit.",
}
_UNSUPPORTED_SYNTAX_HINTS: dict[type[ast.AST], str] = {
    ast.Attribute: " Call functions by their bare names, as in exp(x) or transpose(A).",
    ast.IfExp: " Use where(condition, a, b).",
}
# `lambda` is a keyword in Python but a common name in formulas, so it is replaced by this identifier for parsing.
_ESCAPED_LAMBDA = "_reserved_lambda"
_CONSTANT_NAMES = ("pi", "inf")
# The parameters of `FUNCTIONS` that take array operands.
_ARRAY_KEYWORDS = ("a", "b", "v", "a_min", "a_max")
# A syntax error quotes this many characters, starting this far before its column.
_EXCERPT_LENGTH = 24
_EXCERPT_OFFSET = 8


def strip_comments(text: str) -> str:
    """Return the formula `text` on one line, without its comments and line continuations."""
    code_lines = (line.partition("#")[0].rstrip().removesuffix("\\") for line in text.splitlines())
    return " ".join(" ".join(code_lines).split())


def parse_formula(
    text: str, scope: Mapping[str, Node], used: set[str] | None = None, nullable: Container[str] = ()
) -> Node:
    """Return the graph of `text` over the names in `scope`, and add the names that it mentions to `used`.

    A comparison with NaN is false, as in NumPy, unless it mentions a constant with missing data or a name in
    `nullable`, whose NaN marks missing data or a failed model. Its result is then NaN.
    """
    if len(text) > MAX_FORMULA_LENGTH:
        raise SpecError(
            f"the formula exceeds the limit of {MAX_FORMULA_LENGTH:,} characters. Move its numbers to inputs."
        )
    code = strip_comments(text)
    for pattern, hint in _FOREIGN_SYNTAX_HINTS.items():
        if re.search(pattern, code):
            raise SpecError(f"cannot read the formula {quote_value(code)}. {hint}")
    source = re.sub(r"\blambda\b", _ESCAPED_LAMBDA, code.replace("\N{MINUS SIGN}", "-"))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
            return _GraphBuilder(source, scope, set() if used is None else used, nullable).build_node(tree.body)
    except SyntaxError as error:
        start = max((error.offset or 1) - _EXCERPT_OFFSET, 0)
        excerpt = _restore_lambda(source[start : start + _EXCERPT_LENGTH])
        raise SpecError(
            f"cannot read the formula near {excerpt!r}: {error.msg}. Use Python's arithmetic, as in a * exp(-k * t)."
        ) from None
    except RecursionError:
        raise SpecError("the formula is nested too deeply. Use arrays and sum() instead of long chains.") from None


class _GraphBuilder:
    """A translator from the syntax tree of one formula to nodes."""

    def __init__(self, source: str, scope: Mapping[str, Node], used_names: set[str], nullable: Container[str]) -> None:
        self._source_bytes = source.encode()
        self._scope = scope
        self._used_names = used_names
        self._nullable = nullable

    def build_node(self, tree: ast.expr) -> Node:
        return as_node(self._build_operand(tree))

    def _build_operand(self, tree: ast.expr) -> Operand:
        try:
            return self._translate(tree)
        except (ValueError, IndexError, ArithmeticError) as error:
            raise SpecError(f"cannot evaluate {_quote_tree(tree)}: {error}.") from None

    def _translate(self, tree: ast.expr) -> Operand:
        match tree:
            case ast.Constant(value=int() | float() | complex() as number):
                return make_constant(number)
            case ast.Name():
                return self._look_up_name(self._resolve_spelling(tree))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._build_operand(item) for item in items]
            case ast.BinOp():
                return self._build_binary_chain(tree)
            case ast.UnaryOp(op=operator, operand=operand):
                return self._apply_operator(tree, operator, self.build_node(operand))
            case ast.BoolOp(op=operator, values=values):
                operands = map(self.build_node, values)
                return reduce(lambda left, right: self._apply_operator(tree, operator, left, right), operands)
            case ast.Compare():
                return self._build_comparison(tree)
            case ast.Subscript():
                return self._build_subscript(tree)
            case ast.Call(func=ast.Name(id=name)):
                return self._build_call(name, tree)
            case ast.Call(func=callee):
                raise _build_unsupported_error(callee if isinstance(callee, ast.Attribute) else tree)
        raise _build_unsupported_error(tree)

    def _resolve_spelling(self, tree: ast.Name) -> str:
        """Return the name in scope that `tree` refers to.

        Python's parser normalises similar letters, such as the two forms of phi. The exact spelling has priority.
        """
        spelling = _restore_lambda(self._source_bytes[tree.col_offset : tree.end_col_offset].decode())
        if spelling in self._scope or spelling in _CONSTANT_NAMES:
            return spelling
        return next((name for name in self._scope if unicodedata.normalize("NFKC", name) == tree.id), spelling)

    def _look_up_name(self, name: str) -> Node:
        if name in self._scope:
            self._used_names.add(name)
            return self._scope[name]
        if name in _CONSTANT_NAMES:
            return make_constant(getattr(math, name))
        hint = self._suggest_replacement(name)
        if name in ("i", "j"):
            hint += " The imaginary unit is written 1j."
        raise SpecError(f"the formula uses '{name}', which is not defined here. {hint}")

    def _suggest_replacement(self, name: str) -> str:
        """Return a hint for an undefined `name`, which may be Euler's number, a product without *, or a typo."""
        if name == "e":
            return "Did you mean exp(...)?"
        for length in range(len(name)):
            left = name[:length]
            right = name[length:]
            if left != right and left in self._scope and right in self._scope:
                return f"Did you mean {left} * {right}?"
        return suggest_name(name, self._scope)

    def _build_binary_chain(self, tree: ast.expr) -> Node:
        """Translate a left-associative chain, such as a + b + c, in a loop, so that its length is not limited."""
        operations = []
        while isinstance(tree, ast.BinOp):
            operations.append(tree)
            tree = tree.left
        result = self.build_node(tree)
        for operation in reversed(operations):
            result = self._apply_operator(operation, operation.op, result, self.build_node(operation.right))
        return result

    def _apply_operator(self, tree: ast.expr, operator: ast.AST, *args: Node) -> Node:
        operator_type = type(operator)
        if operator_type in _OPERATORS:
            result = _OPERATORS[operator_type](*args)
            is_mask_sum = operator_type is ast.Add and args[0].kind == "mask"
            has_comparison = is_mask_sum and any(isinstance(subtree, ast.Compare) for subtree in ast.walk(tree))
            return apply_boolean_rules(_OPERATOR_SYMBOLS.get(operator_type, ""), args, result, has_comparison)
        if operator_type not in _LOGICAL_OPERATORS:
            raise _build_unsupported_error(tree)
        if any(argument.kind != "mask" for argument in args):
            raise SpecError(
                f"in {_quote_tree(tree)}, a logical operator needs masks, or comparisons in brackets: "
                "(t > 0) & (t < 1)."
            )
        return _LOGICAL_OPERATORS[operator_type](*args)

    def _build_comparison(self, tree: ast.Compare) -> Node:
        if any(type(operator) not in _COMPARISONS for operator in tree.ops):
            raise _build_unsupported_error(tree)
        operands = [self.build_node(operand) for operand in (tree.left, *tree.comparators)]
        names = {self._resolve_spelling(subtree) for subtree in ast.walk(tree) if isinstance(subtree, ast.Name)}
        propagates_nan = any(map(self._is_nullable, names))
        masks = [
            elementwise.make_comparison(_COMPARISONS[type(operator)], propagates_nan)(left, right)
            for operator, (left, right) in zip(tree.ops, pairwise(operands), strict=True)
        ]
        return reduce(elementwise.logical_and, masks)

    def _is_nullable(self, name: str) -> bool:
        value = self._scope[name].value if name in self._scope else None
        return name in self._nullable or (value is not None and bool(np.isnan(value).any()))

    def _build_subscript(self, tree: ast.Subscript) -> Node:
        array = self.build_node(tree.value)
        index_trees = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        key = tuple(map(self._evaluate_index, index_trees))
        for index_tree, index, shape in zip(index_trees, key, _get_remaining_shapes(key, array.shape), strict=True):
            is_named_array = isinstance(index, np.ndarray) and not isinstance(index_tree, ast.List | ast.Tuple)
            if is_named_array and index.dtype != bool and could_be_mask(index, shape):
                code = _restore_lambda(ast.unparse(index_tree))
                raise SpecError(
                    f"the index {_quote_tree(index_tree)} holds numbers that could be a mask or integer indices. "
                    f"Index with {code} != 0 for a mask, or use take(array, {code}, axis) for integer indices."
                )
        return linear.index(array, key)

    def _evaluate_index(self, tree: ast.expr) -> Any:
        """Return one item of a subscript as a NumPy index: None, an ellipsis, a slice, an integer or an array."""
        if isinstance(tree, ast.Constant) and tree.value in (None, ...):
            return tree.value
        if isinstance(tree, ast.Slice):
            bound_trees = (tree.lower, tree.upper, tree.step)
            bounds = [None if bound is None else self._evaluate_index(bound) for bound in bound_trees]
            if not all(isinstance(bound, int | None) for bound in bounds):
                raise SpecError(f"the bounds of the slice {_quote_tree(tree)} must be single integers.")
            return slice(*bounds)
        index = self.build_node(tree)
        if isinstance(index, MaskCount):
            raise SpecError(
                f"the index {_quote_tree(tree)} is a sum of comparisons, which could be a mask or integer indices. "
                "Join the comparisons with | for a mask, or multiply the sum by 1 for integer indices."
            )
        if index.kind != "mask":
            integers = require_integers(index, "an index")
            return integers if integers.ndim else int(integers)
        if index.value is None:
            raise SpecError(f"the mask {_quote_tree(tree)} depends on an unknown or a state. Use where(mask, a, b).")
        if np.isnan(index.value).any():
            raise SpecError(
                f"the mask {_quote_tree(tree)} is undefined where an input has a missing value (NaN). "
                "Replace the missing values."
            )
        return to_numpy(index)

    def _build_call(self, name: str, tree: ast.Call) -> Node:
        if name not in FUNCTIONS:
            if name in self._scope:
                raise SpecError(f"'{name}' is not a function. Index it as {name}[0], or multiply it as {name} * (...).")
            hint = suggest_term(name, sorted(FUNCTIONS), allow_typo=name not in dir(np))
            raise SpecError(f"there is no function '{name}'. {hint}")
        build_argument = self._build_operand if name in JOINING_FUNCTIONS else self.build_node
        args = [build_argument(argument) for argument in tree.args]
        keywords = {str(keyword.arg): self.build_node(keyword.value) for keyword in tree.keywords}
        if len(keywords) < len(tree.keywords):
            raise SpecError(f"a keyword argument is repeated in {_quote_tree(tree)}. Keep one.")
        try:
            result = FUNCTIONS[name](*args, **keywords)
        except TypeError:
            hint = f" For the {name}imum of two arrays, use {name}imum(a, b)." if name in ("max", "min") else ""
            raise SpecError(f"{name} does not take the arguments in {_quote_tree(tree)}.{hint}") from None
        if name in JOINING_FUNCTIONS:
            return result
        keyword_arrays = [value for keyword, value in keywords.items() if keyword in _ARRAY_KEYWORDS]
        return apply_boolean_rules(name, [*map(as_node, args), *keyword_arrays], result)


def _get_remaining_shapes(key: tuple[Any, ...], shape: Shape) -> list[Shape]:
    """Return, for each item of the index `key`, `shape` from the first axis that the item consumes."""
    axis_counts = [
        item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else int(item is not None and item is not ...)
        for item in key
    ]
    ellipsis_axis_count = len(shape) - sum(axis_counts)
    shapes = []
    for item, axis_count in zip(key, axis_counts, strict=True):
        shapes.append(shape)
        shape = shape[ellipsis_axis_count if item is ... else axis_count :]
    return shapes


def _restore_lambda(code: str) -> str:
    return code.replace(_ESCAPED_LAMBDA, "lambda")


def _quote_tree(tree: ast.expr) -> str:
    return quote_value(_restore_lambda(ast.unparse(tree)))


def _build_unsupported_error(tree: ast.expr) -> SpecError:
    hint = _UNSUPPORTED_SYNTAX_HINTS.get(type(tree), "")
    return SpecError(f"{_quote_tree(tree)} is not allowed in a formula.{hint}")
