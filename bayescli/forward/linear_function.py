"""Conversion of a `python` model with `linear: true` to the affine graph A x + b, which closed-form methods need."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, override

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_blocks
from bayescli.core.errors import SpecError
from bayescli.core.limits import MAX_ARRAY_ELEMENTS
from bayescli.forward.external import JoinedUnknowns
from bayescli.forward.matrix import build_matrix_product
from bayescli.graph import Node, Program
from bayescli.graph.black_box import BlackBox
from bayescli.linalg.operators import LinearOperator

if TYPE_CHECKING:
    from bayescli.forward.python_black_box import PythonBlackBox

# If the function has an adjoint, A is formed only up to this many elements.
MAX_FORMED_ELEMENTS = 4e6
# The cost of passing one element of the input or output to the model's process.
_TRANSFER_COST_PER_ELEMENT_NS = 40
# So that A x is not lost in the rounding of b, x is scaled to the first of these norms at which the function is finite.
_PROBE_NORMS: tuple[float, ...] = (2.0**240, 2.0**100, 2.0**40)
# A larger relative rounding error indicates single precision, in which the first probe norm would overflow.
_MAX_DOUBLE_PRECISION_ROUNDING = 1e-9
# The floor on the norm of x when it is scaled, which avoids a division by zero.
_MIN_INPUT_NORM = 1e-200
# The coefficients of the two combinations of random points in the superposition test: near the start, and far from it.
_SUPERPOSITION_WEIGHTS = ([0.6, -1.3], [-700.0, 2100.0])
# That test allows this relative error, or this multiple of the function's rounding error.
_SUPERPOSITION_TOLERANCE = 1e-11
_SUPERPOSITION_ROUNDING_FACTOR = 30
# At the estimate, the function may differ from A x + b by this relative error, or this multiple of its rounding error.
_ESTIMATE_TOLERANCE = 1e-10
_ESTIMATE_ROUNDING_FACTOR = 100


def build_affine_output(black_box: PythonBlackBox, joined: JoinedUnknowns) -> Node:
    """Return the graph A x + b of the function, or raise `SpecError` if the function is not affine."""
    operator = _FunctionOperator(black_box)
    _check_superposition(black_box, operator.offset, joined.start_point)
    row_count, column_count = operator.shape
    if black_box.has_jacobian:
        product = build_matrix_product(black_box.evaluate_user_jacobian(np.zeros(column_count)), joined.node)
    elif black_box.is_matrix_free and row_count * column_count > MAX_FORMED_ELEMENTS:
        product = operator.apply_to(joined.node)
    elif row_count * column_count > MAX_ARRAY_ELEMENTS:
        raise SpecError(
            f"a matrix of {row_count:,} x {column_count:,} is too large to form. Give the function's `adjoint`."
        )
    else:
        product = build_matrix_product(operator.assemble_by_columns(), joined.node)
    return product + LinearFunctionOffset(black_box, joined, product, operator.offset)


class LinearFunctionOffset(Node):
    """The constant node b of a function that is declared linear. It lets the checks find and retest the function."""

    def __init__(self, black_box: BlackBox, joined: JoinedUnknowns, product: Node, offset: Array) -> None:
        super().__init__(offset.shape, "real", value=offset)
        self._black_box = black_box
        self._joined = joined
        self._offset = offset
        self._product_program = Program(joined.unknowns, [product])

    def is_linear_at(self, values: Mapping[str, Array]) -> bool:
        """Return whether the function equals A x + b at `values`, whose arrays have a first axis for the points."""
        joined = self._joined
        if not joined.shapes.keys() <= values.keys():
            return True
        arguments = [values[name] for name in joined.shapes]
        points = np.hstack([[point.ravel(joined.order) for point in argument] for argument in arguments])
        is_finite = np.isfinite(points).all(axis=1)
        if not is_finite.any():
            return True
        arguments = [argument[is_finite] for argument in arguments]
        products = self._product_program(*arguments)[0]
        # Random weights undo any cancellation between the terms of A x, whose magnitude sets the rounding error.
        rng = np.random.default_rng(0)
        terms = self._product_program(*(argument * rng.uniform(0, 2, argument.shape) for argument in arguments))[0]
        magnitude = abs(terms).max() + abs(products).max() + abs(self._offset).max()
        tolerance = max(_ESTIMATE_TOLERANCE, _ESTIMATE_ROUNDING_FACTOR * self._black_box.relative_error) * magnitude
        return bool(
            np.all(abs(self._black_box.compute_values(points[is_finite]) - self._offset - products) <= tolerance)
        )


class _FunctionOperator(LinearOperator):
    """The matrix-free operator A of an affine black box, whose constant term b is `offset`."""

    def __init__(self, black_box: BlackBox) -> None:
        self._black_box = black_box
        self._origin = np.zeros(black_box.lower.size)
        self.shape = (black_box.output_size, black_box.lower.size)
        self.offset = black_box.compute_values(self._origin[None])[0]
        self.cost_ns = black_box.cost_ns + _TRANSFER_COST_PER_ELEMENT_NS * sum(self.shape)
        is_double_precision = black_box.relative_error <= _MAX_DOUBLE_PRECISION_ROUNDING
        self._probe_norms = _PROBE_NORMS if is_double_precision else _PROBE_NORMS[1:]

    @override
    def matvec(self, x: Array) -> Array:
        rows = x.reshape(-1, self.shape[1])
        products = self._multiply_by_probing(rows) if self.offset.any() else self._black_box.compute_values(rows)
        return products.reshape(*x.shape[:-1], -1)

    @override
    def rmatvec(self, y: Array) -> Array:
        return self._black_box.vjp(self._origin, y.reshape(-1, self.shape[0])).reshape(*y.shape[:-1], -1)

    def assemble_by_columns(self) -> Array:
        """Return the dense matrix from its products with unit vectors, which need no adjoint."""
        column_count = self.shape[1]
        column_blocks = [
            self.matvec(build_identity_rows(np.arange(column_count)[span], column_count)).T
            for span in iter_blocks(column_count, max(self.shape))
        ]
        return np.hstack(column_blocks)

    def _multiply_by_probing(self, rows: Array) -> Array:
        """Return A times each of `rows`, from calls at multiples that are large enough to dominate the offset."""
        norms = np.maximum(abs(rows).max(axis=1, keepdims=True), _MIN_INPUT_NORM)
        while True:
            gains = self._probe_norms[0] / norms
            products = (self._black_box.compute_values(rows * gains) - self.offset) / gains
            if len(self._probe_norms) == 1 or np.isfinite(products).all():
                return products
            self._probe_norms = self._probe_norms[1:]


def _check_superposition(black_box: BlackBox, offset: Array, start_point: Array) -> None:
    """Raise `SpecError` unless the function minus `offset` preserves linear combinations of two random points."""
    scales = np.where(start_point == 0, 1, abs(start_point))
    points = scales * np.random.default_rng(0).standard_normal((2, scales.size))
    relative_tolerance = max(_SUPERPOSITION_TOLERANCE, _SUPERPOSITION_ROUNDING_FACTOR * black_box.relative_error)
    for weights in _SUPERPOSITION_WEIGHTS:
        outputs = black_box.compute_values(np.vstack([points, weights @ points]))
        products = outputs - offset
        tolerance = relative_tolerance * abs(outputs).max() * max(map(abs, weights)) ** 0.5
        tolerance += _SUPERPOSITION_TOLERANCE * abs(offset).max()
        if not np.all(abs(weights @ products[:2] - products[2]) <= tolerance):
            raise SpecError(
                "the function is not linear: it does not preserve a linear combination of two points. Remove this key."
            )
