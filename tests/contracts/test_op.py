"""The contract of `Op`, for every implementation.

Each case is a small graph of one vector. A new class fails `test_every_implementation_has_a_case` until a case uses it.
"""

import dataclasses
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from support.graphs import estimate_transposed_jacobian
from support.implementations import find_implementations

from bayescli.graph import (
    Program,
    build_jvp,
    build_vjp,
    compute_max_degree,
    elementwise,
    linear,
    make_constant,
    make_variable,
    parse_formula,
    sort_topologically,
)
from bayescli.graph.black_box import FunctionBlackBox
from bayescli.graph.black_box_op import apply_black_box, apply_function
from bayescli.graph.node import Op, apply_op
from bayescli.linalg.operators import DenseOperator
from bayescli.pde.conduction import ConductionSystem
from bayescli.spec.batched_problem import _Lookup

SIZE = 6
X = make_variable((SIZE,))
MATRIX = np.random.default_rng(0).normal(size=(4, SIZE))
IMPLEMENTATIONS = sorted(find_implementations(Op), key=lambda cls: cls.__name__)
ELEMENTWISE_OPS = {op.name: op for op in elementwise.NAMED_FUNCTIONS} | {
    name: op for name, op in vars(elementwise).items() if isinstance(op, elementwise.Elementwise)
}


def compute_sines(points):
    return np.sin(points @ MATRIX.T)


class MatrixFreeSines(FunctionBlackBox):
    """The function `compute_sines` with exact Jacobian products."""

    is_matrix_free = True

    def __init__(self):
        super().__init__(compute_sines, SIZE, len(MATRIX), cost_ns=100)

    def jvp(self, point, directions):
        return directions @ MATRIX.T * np.cos(MATRIX @ point)

    def vjp(self, point, cotangents):
        return cotangents * np.cos(MATRIX @ point) @ MATRIX


def define_formula_case(text):
    return lambda: parse_formula(text, {"x": X, "A": linear.reshape(X, (2, 3))})


def define_elementwise_case(op):
    return lambda: op(*linear.split(X, [SIZE // op.arity] * op.arity))


def build_conduction_system():
    """Return a chain of SIZE resistors with both ends grounded."""
    gradient_matrix = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(SIZE, SIZE - 1), format="csr")
    return ConductionSystem(gradient_matrix, sparse.eye_array(SIZE, format="csr"))


def build_table_lookup():
    row_index = elementwise.greater(linear.index(X, (0,)), 0.5)
    return apply_op(_Lookup(MATRIX), [row_index], (SIZE,)) * X


FORMULAS = [
    "A",
    "transpose(A)",
    "x[0] * ones((2, 3))",
    "A[::-1, 1:]",
    "x[[4, 0, 4]]",
    "diag(x)",
    "sum(A, axis=0)",
    "cumsum(A, axis=0)",
    "fft2(A)",
    "ifft(A * (1 + 2j))",
    "real(exp(1j * x))",
    "imag(exp(1j * x))",
    "conj(exp(1j * x))",
    "concatenate([A, A[:, :1]**2], axis=1)",
    "A @ x[:3]",
    "A @ transpose(A)",
    "interp(x, [0, 0.5, 1], [1, 3, 2])",
]
CASES = {
    **{text: define_formula_case(text) for text in FORMULAS},
    **{f"elementwise {name}": define_elementwise_case(op) for name, op in ELEMENTWISE_OPS.items()},
    "broadcast": lambda: linear.broadcast(X, (2, SIZE)),
    "linear map": lambda: linear.apply_linear_map(DenseOperator(MATRIX), X),
    "adjoint linear map": lambda: linear.apply_linear_map(DenseOperator(MATRIX.T), X, is_adjoint=True),
    "linear operator": lambda: DenseOperator(MATRIX).apply_to(X),
    "linear operator on rows": lambda: DenseOperator(MATRIX[:, :3]).apply_to(linear.reshape(X, (2, 3))),
    "black box": lambda: apply_function(compute_sines, X, len(MATRIX), cost_ns=100),
    "matrix-free black box": lambda: apply_black_box(MatrixFreeSines(), X),
    "conduction solve": lambda: build_conduction_system().build_solution(X, linear.slice_vector(X, slice(1, None))),
    "resistance matrix": lambda: build_conduction_system().build_resistances(X, np.array([0, 3])),
    "table lookup": build_table_lookup,
}
for_every_case = pytest.mark.parametrize("name", CASES)


@dataclasses.dataclass
class DerivativeGraphs:
    """The graph of a case, and its derivatives for a fixed direction and a fixed cotangent."""

    output: object
    direction: np.ndarray
    cotangent: np.ndarray
    jvp: object
    vjp: object
    hvp: object

    @property
    def roots(self):
        return [self.output, self.jvp, self.vjp, self.hvp]


@cache
def build_graphs(name):
    rng = np.random.default_rng(1)
    output = CASES[name]()
    direction = rng.normal(size=SIZE)
    cotangent = rng.normal(size=output.shape)
    if output.kind == "complex":
        cotangent = cotangent + 1j * rng.normal(size=output.shape)
    jvp = build_jvp(output, X, make_constant(direction))
    vjp = build_vjp(output, X, make_constant(cotangent))
    return DerivativeGraphs(output, direction, cotangent, jvp, vjp, build_jvp(vjp, X, make_constant(direction)))


def evaluate(node, points):
    return Program([X], [node])(points)[0]


def list_ops(name):
    return [node.op for node in sort_topologically(*build_graphs(name).roots) if node.op]


@pytest.fixture
def point(rng):
    return rng.uniform(0.1, 0.9, SIZE)


def test_every_implementation_has_a_case():
    assert {type(op) for name in CASES for op in list_ops(name)} == set(IMPLEMENTATIONS)


@pytest.mark.parametrize("cls", IMPLEMENTATIONS, ids=lambda cls: cls.__name__)
def test_implementation_is_a_frozen_dataclass_that_compares_by_identity(cls):
    assert vars(cls)["__dataclass_params__"].frozen
    assert cls.__eq__ is object.__eq__


@for_every_case
def test_evaluation_depends_on_no_closure(name):
    for op in list_ops(name):
        assert op.cost_ns >= 0
        assert op.call_count >= 1
        if isinstance(op, elementwise.Elementwise):
            assert "<" not in op.function.__qualname__
        else:
            assert not any(callable(getattr(op, field.name)) for field in dataclasses.fields(op))


@for_every_case
def test_jvp_and_hessian_product_match_finite_differences(name, point):
    graphs = build_graphs(name)
    for function, derivative in [(graphs.output, graphs.jvp), (graphs.vjp, graphs.hvp)]:
        jacobian = estimate_transposed_jacobian(lambda x, node=function: evaluate(node, x), point, 1e-5)
        expected = np.tensordot(graphs.direction, jacobian, 1)
        np.testing.assert_allclose(evaluate(derivative, point), expected, rtol=1e-4, atol=1e-4)


@for_every_case
def test_vjp_is_the_adjoint_of_jvp(name, point):
    graphs = build_graphs(name)
    expected = np.vdot(graphs.cotangent, evaluate(graphs.jvp, point)).real
    assert evaluate(graphs.vjp, point) @ graphs.direction == pytest.approx(expected, rel=1e-10, abs=1e-12)


@for_every_case
def test_batch_matches_individual_points(name, rng):
    points = rng.uniform(0.1, 0.9, (2, 3, SIZE))
    for node in build_graphs(name).roots:
        program = Program([X], [node])
        (values,) = program(points)
        assert values.shape == (2, 3, *node.shape)
        for index in np.ndindex(2, 3):
            np.testing.assert_allclose(values[index], program(points[index])[0], rtol=1e-4, atol=1e-5)


@for_every_case
def test_degree_bounds_the_order_of_nonzero_differences(name, point):
    graphs = build_graphs(name)
    degree = compute_max_degree([graphs.output], [X])
    assert degree >= 1
    if np.isfinite(degree):
        values = evaluate(graphs.output, point + np.outer(np.arange(degree + 2), graphs.direction))
        np.testing.assert_allclose(np.diff(values, int(degree) + 1, axis=0), 0, atol=1e-10)
