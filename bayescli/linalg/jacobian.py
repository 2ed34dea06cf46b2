"""The Jacobian of a graph at a point, as a linear operator that retains as much structure as possible."""

from functools import cached_property
from itertools import pairwise
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.graph import (
    Node,
    Program,
    build_jvp,
    build_vjp,
    elementwise,
    make_constant,
    make_variable,
    sort_topologically,
    substitute,
)
from bayescli.graph.linear import ApplyLinearMap, FourierTransform, Gather, Scatter, flatten
from bayescli.graph.products import MatrixVector
from bayescli.linalg.bases import Basis, FourierBasis
from bayescli.linalg.operators import DenseOperator, LinearOperator, SelectionOperator, SparseArray

# In a linear graph, one factor of each of these products is a constant.
_SCALING_OPS = (elementwise.multiply, elementwise.absorbing_multiply)
# Tolerances of a measured spectrum, relative to its largest eigenvalue. A smaller eigenvalue than this has lost its
# digits to rounding, and is accepted only if it is really 0.
_MIN_RELATIVE_EIGENVALUE = 1e-8
# The largest mean square of the product with a vector from the supposed null space.
_NULL_SPACE_TOLERANCE = 1e-28
# The largest deviation of A.T @ A from a diagonal matrix in the basis.
_DIAGONAL_TOLERANCE = 1e-12


def linearise(output: Node, source: Node, point: Array) -> tuple[Array, LinearOperator]:
    """Return the flattened value of `output`, and its Jacobian with respect to the vector `source`, at `point`."""
    direction = make_variable(source.shape)
    vector = flatten(output)
    value, tangent = substitute([vector, build_jvp(vector, source, direction)], {source: make_constant(point)})
    assert value.value is not None
    jacobian = _match_operator_chain(tangent, direction)
    if jacobian is None:
        jacobian = GraphOperator(tangent, direction).simplify()
    return value.value, jacobian


def _match_operator_chain(tangent: Node, direction: Node) -> LinearOperator | None:
    """Return the operator of a linear graph that is a chain of selections, scalings and one matrix, or else None."""
    chain = [node for node in sort_topologically(tangent) if node.value is None]
    if not chain:
        return SelectionOperator(direction.size, np.zeros(tangent.size, int), 0.0)
    operator: LinearOperator | None = SelectionOperator(direction.size)
    for previous, node in pairwise(chain):
        if operator is None or previous not in node.args or node.kind == "complex":
            return None
        constants = [argument.value for argument in node.args if argument.value is not None]
        if len(constants) != len(node.args) - 1:
            return None
        operator = _compose(node, previous, constants, operator)
    return operator


def _compose(node: Node, argument: Node, constants: list[Array], operator: LinearOperator) -> LinearOperator | None:
    """Return the operator of `node`, from the `operator` of its only non-constant `argument`; None if it has none."""
    if isinstance(node.op, Gather):
        return _select_rows(operator, _get_source_indices(node, argument))
    if node.op in _SCALING_OPS:
        selected = _select_rows(operator, _get_source_indices(node, argument))
        (factors,) = constants
        if selected is None:
            return None
        return _scale_rows(selected, factors if factors.size == 1 else np.broadcast_to(factors, node.shape))
    if isinstance(node.op, MatrixVector) and argument is node.args[1] and isinstance(operator, SelectionOperator):
        (matrix,) = constants
        return DenseOperator(matrix if _is_identity(operator) else operator.rmatvec(matrix))
    if isinstance(node.op, ApplyLinearMap) and _is_identity(operator):
        return node.op.structured_operator
    return None


def _is_identity(operator: LinearOperator) -> bool:
    return isinstance(operator, SelectionOperator) and operator.columns is None and operator.has_unit_weights


def _get_source_indices(node: Node, argument: Node) -> Array | None:
    """Return the flat index in `argument` of each element of a gather or a broadcast, or None for the identity."""
    preserves_order = node.op.preserves_order if isinstance(node.op, Gather) else node.size == argument.size
    if preserves_order:
        return None
    indices = np.arange(argument.size).reshape(argument.shape)
    return (node.op.evaluate(indices) if isinstance(node.op, Gather) else np.broadcast_to(indices, node.shape)).ravel()


def _select_rows(operator: LinearOperator, row_indices: Array | None) -> LinearOperator | None:
    if row_indices is None:
        return operator
    if isinstance(operator, SelectionOperator):
        selected = operator.select_rows(row_indices)
        is_diagonal = np.array_equal(np.asarray(selected.columns), np.arange(operator.shape[1]))
        return SelectionOperator(operator.shape[1], None, selected.weights) if is_diagonal else selected
    return DenseOperator(operator.array[row_indices], operator.weight) if isinstance(operator, DenseOperator) else None


def _scale_rows(operator: LinearOperator, factors: Array) -> LinearOperator | None:
    if factors.size == 1:
        return operator.scale_by(factors.item())
    if isinstance(operator, DenseOperator):
        return DenseOperator(operator.array * factors.reshape(-1, 1), operator.weight)
    return operator.scale_by(factors.ravel()) if isinstance(operator, SelectionOperator) else None


class GraphOperator(LinearOperator):
    """The operator of any graph `output` that is linear in the vector `source`.

    Products evaluate the graph. The operator has a sparse form if every operation in the graph has one.
    """

    def __init__(self, output: Node, source: Node) -> None:
        self._output = output
        self._source = source
        self._forward_program = Program([source], [output])
        self._operations = [node for node in sort_topologically(output) if node.value is None and node.op]
        self._spectra: dict[Shape, Array | None] = {}
        self.shape = (output.size, source.size)
        self.cost_ns = 2 * self._forward_program.cost_ns
        nonzero_counts = {source: 1.0}
        for node in self._operations:
            argument_count = sum(nonzero_counts[argument] for argument in node.args if argument in nonzero_counts)
            nonzero_counts[node] = _count_nonzeros_per_row(node) * argument_count
        self.nonzeros_per_row = nonzero_counts[output]

    def simplify(self) -> LinearOperator:
        """Return a `SelectionOperator` if the graph connects each row to at most one column, and otherwise `self`.

        This holds for unknowns that are concatenated or have fixed elements. The magnitudes of the weights play no part
        in the decision, because they depend on the units of the unknowns.
        """
        if np.isinf(self.nonzeros_per_row) or any(isinstance(node.op, ApplyLinearMap) for node in self._operations):
            return self
        column_count = self.shape[1]
        labels = {self._source: np.arange(1.0, column_count + 1)}
        for node in self._operations:
            node_labels = _propagate_column_labels(node, labels)
            if node_labels is None:
                return self
            labels[node] = node_labels
        columns = np.maximum(labels[self._output].astype(int) - 1, 0)
        weights = self.matvec(np.ones(column_count))
        if not np.isfinite(weights).all():
            return self
        is_diagonal = np.array_equal(columns, np.arange(column_count))
        return SelectionOperator(
            column_count, None if is_diagonal else columns, weights if np.ptp(weights) else float(weights[0])
        )

    @cached_property
    def _adjoint_program(self) -> Program:
        cotangent = make_variable(self._output.shape)
        return Program([cotangent], [build_vjp(self._output, self._source, cotangent)])

    @override
    def matvec(self, x: Array) -> Array:
        return self._forward_program(x)[0]

    @override
    def rmatvec(self, y: Array) -> Array:
        return self._adjoint_program(y)[0]

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        if not isinstance(basis, FourierBasis):
            return None
        if not any(isinstance(node.op, FourierTransform) for node in self._operations):
            return None
        if basis.shape not in self._spectra:
            self._spectra[basis.shape] = self._measure_spectrum(basis)
        return self._spectra[basis.shape]

    def _measure_spectrum(self, basis: Basis) -> Array | None:
        """Measure all eigenvalues with one product, and check with two more that `basis` diagonalises A.T @ A."""
        probe = np.random.default_rng(0).uniform(1, 2, basis.size)
        vectors = basis.synthesise(np.array([np.ones(basis.size), probe]))
        eigenvalues, probe_image = basis.analyse(self.rmatvec(self.matvec(vectors)))
        max_eigenvalue = eigenvalues.max()
        is_null = eigenvalues < _MIN_RELATIVE_EIGENVALUE * max_eigenvalue
        null_space_residual = np.mean(self.matvec(basis.synthesise(is_null * probe)) ** 2)
        is_diagonal = np.all(abs(probe_image - eigenvalues * probe) < _DIAGONAL_TOLERANCE * max_eigenvalue)
        if is_diagonal and null_space_residual < _NULL_SPACE_TOLERANCE * max_eigenvalue:
            return np.where(is_null, 0, eigenvalues)
        return None

    @override
    def to_sparse(self) -> SparseArray:
        matrices = {self._source: SelectionOperator(self.shape[1]).to_sparse()}
        for node in self._operations:
            terms = [
                _build_sparse_jacobian(node, position) @ matrices[argument]
                for position, argument in enumerate(node.args)
                if argument in matrices
            ]
            matrices[node] = sum(terms[1:], terms[0])
        return matrices[self._output].tocsr()


def _propagate_column_labels(node: Node, labels: dict[Node, Array]) -> Array | None:
    """Return 1 + the column that each element of `node` depends on (0 for none), or None if one depends on several.

    `node` is a gather, a scatter, an addition or a scaling. `labels` holds the labels of its non-constant arguments.
    """
    assert node.op
    operands = [labels[argument] for argument in node.args if argument in labels]
    if node.op in _SCALING_OPS:
        (factors,) = (argument.value for argument in node.args if argument not in labels)
        return np.where(factors == 0, 0, operands[0])
    if isinstance(node.op, Gather):
        return node.op.evaluate(*operands)
    if isinstance(node.op, Scatter):
        has_overlap = node.op.evaluate(np.sign(operands[0])).max(initial=0) > 1
        return None if has_overlap else node.op.evaluate(*operands)
    merged = np.broadcast_to(np.maximum(operands[0], operands[-1]), node.shape)
    has_conflict = any(np.any((operand != 0) & (operand != merged)) for operand in operands)
    return None if has_conflict else merged


def _count_nonzeros_per_row(node: Node) -> float:
    """Return the nonzeros in a row of the Jacobian of `node` for one argument, or inf if that has no sparse form."""
    if node.kind == "complex":
        return np.inf
    if isinstance(node.op, ApplyLinearMap):
        operator = node.op.structured_operator
        return np.inf if operator is None else operator.nonzeros_per_row
    return 1 if isinstance(node.op, Gather | Scatter) or node.op in (elementwise.add, *_SCALING_OPS) else np.inf


def _build_sparse_jacobian(node: Node, position: int) -> SparseArray:
    """Return the sparse Jacobian of the linear operation `node` with respect to its argument at `position`."""
    argument = node.args[position]
    if isinstance(node.op, ApplyLinearMap):
        return node.op.structured_operator.to_sparse()
    if isinstance(node.op, Scatter):
        target_indices = np.arange(node.size).reshape(node.shape)[node.op.key].ravel()
        return SelectionOperator(node.size, target_indices).to_sparse().T
    weights: Array | float = 1.0
    if node.op in _SCALING_OPS:
        weights = np.broadcast_to(np.asarray(node.args[1 - position].value), node.shape).ravel()
    return SelectionOperator(argument.size, _get_source_indices(node, argument), weights).to_sparse()
