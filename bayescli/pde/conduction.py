"""The discretised equation of steady conduction, K(a) u = b with K(a) = Gᵀ diag(W a) G, as graph operations.

Each row of the sparse matrix G is a component of the gradient within one element of a mesh, and W maps the coefficient
vector a to the conductance of each row. The derivative of a solve is another solve with the same factorisation, so
tangents, adjoints and second derivatives are all built from the same operations.
"""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import sparse

from bayescli.core.arrays import Array, build_identity_rows
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import apply_linear_map, concatenate, expand_to_ndim, index, reduce_sum, reshape, take
from bayescli.graph.node import Op, apply_op
from bayescli.graph.products import matmul
from bayescli.linalg.operators import SparseArray, SparseOperator, multiply_sparse
from bayescli.pde.assembled import StiffnessSolver, create_stiffness_solver

# The overhead of a factorisation and of a solve for a batch of any size, as an equivalent number of NumPy calls.
_FACTORISE_CALL_COUNT = 5
_SOLVE_CALL_COUNT = 15
# The overhead of a solve for each point of a batch.
_SOLVE_OVERHEAD_NS = 3e3


class ConductionSystem:
    """The linear system K(a) u = b, where `gradient_matrix` is G and `weight_matrix` is W."""

    def __init__(self, gradient_matrix: SparseArray, weight_matrix: SparseArray) -> None:
        self._gradient = _ElementGradientOperator(gradient_matrix)
        self._weights = SparseOperator(weight_matrix)
        self.size = gradient_matrix.shape[1]
        self.solver = _create_solver(self._gradient.array, weight_matrix)

    def build_solution(self, coefficient: Node, load: Node) -> Node:
        """Return the graph of u = K(`coefficient`)⁻¹ b, where b is the vector `load` or each of its rows."""
        factor = apply_op(_FactoriseStiffness(self.solver), [coefficient], self.solver.factor_shape)
        arguments = [expand_to_ndim(factor, load.ndim + 1), expand_to_ndim(coefficient, load.ndim), load]
        return apply_op(_SolveStiffness(self, load.size // self.size), arguments, load.shape)

    def build_resistances(self, coefficient: Node, terminals: Array) -> Node:
        """Return the graph of the symmetric submatrix of K(`coefficient`)⁻¹ at the rows and columns `terminals`."""
        fields = self.build_solution(coefficient, make_constant(build_identity_rows(terminals, self.size)))
        return apply_op(_SelectTerminals(self, terminals), [fields, coefficient], (terminals.size, terminals.size))

    def apply_gradient(self, field: Node) -> Node:
        """Return G `field`."""
        return self._gradient.apply_to(field)

    def apply_stiffness(self, coefficient: Node, field: Node) -> Node:
        """Return K(`coefficient`) `field`."""
        fluxes = self._weights.apply_to(coefficient) * self.apply_gradient(field)
        return apply_linear_map(self._gradient, fluxes, is_adjoint=True)

    def apply_weights_adjoint(self, row_values: Node) -> Node:
        """Return Wᵀ `row_values`, which sums a value for each row of G into a value for each coefficient."""
        return apply_linear_map(self._weights, row_values, is_adjoint=True)


def _create_solver(gradient_matrix: SparseArray, weight_matrix: SparseArray) -> StiffnessSolver:
    """Precompute the linear map from a to the lower triangle of K(a), and return a solver for that pattern."""
    row_count, size = gradient_matrix.shape
    entries = gradient_matrix.tocoo()
    # Each pair of entries G[r, i] and G[r, j] in the same row r contributes G[r, i] G[r, j] (W a)[r] to K[i, j].
    entry_rows = sparse.csr_array((np.ones(entries.nnz), (np.arange(entries.nnz), entries.row)))
    left, right = (entry_rows @ entry_rows.T).tocoo().coords
    is_lower = entries.col[left] >= entries.col[right]
    left = left[is_lower]
    right = right[is_lower]
    pair_positions = entries.col[right].astype(np.int64) * size + entries.col[left]
    positions, position_indices = np.unique(pair_positions, return_inverse=True)
    products = sparse.csr_array(
        (entries.data[left] * entries.data[right], (position_indices, entries.row[left])), (positions.size, row_count)
    )
    columns, rows = np.divmod(positions, size)
    return create_stiffness_solver((products @ weight_matrix).tocsr(), rows, columns)


class _ElementGradientOperator(SparseOperator):
    """The matrix G, with its transpose stored in CSR format for faster adjoint products."""

    def __init__(self, array: SparseArray) -> None:
        super().__init__(array)
        self._transposed = self.array.T.tocsr()

    @override
    def rmatvec(self, y: Array) -> Array:
        return multiply_sparse(self._transposed, y)


@dataclass(frozen=True, eq=False)
class _FactoriseStiffness(Op):
    """The factor of K(a). Its derivative counts as zero, because `_SolveStiffness` differentiates with respect to a."""

    solver: StiffnessSolver

    @property
    @override
    def cost_ns(self) -> float:
        return self.solver.factor_cost_ns

    @property
    @override
    def call_count(self) -> float:
        return _FACTORISE_CALL_COUNT

    @override
    def evaluate(self, coefficients: Array) -> Array:
        factors = self.solver.factorise(coefficients.reshape(-1, coefficients.shape[-1]))
        return factors.reshape(coefficients.shape[:-1] + self.solver.factor_shape)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> None:
        return None

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _SolveStiffness(Op):
    """The solution u = K(a)⁻¹ b, from the arguments (factor, a, b). Its differential is K⁻¹ (db - K(da) u)."""

    system: ConductionSystem
    load_count: int

    @property
    @override
    def cost_ns(self) -> float:
        return _SOLVE_OVERHEAD_NS + self.load_count * self.system.solver.solve_cost_ns

    @property
    @override
    def call_count(self) -> float:
        return _SOLVE_CALL_COUNT

    @override
    def evaluate(self, factors: Array, coefficients: Array, loads: Array) -> Array:
        batch_shape = np.broadcast_shapes(factors.shape[:-2], loads.shape[:-1])
        factor_list = factors.reshape(-1, *factors.shape[-2:])
        # All loads that share a factor through broadcasting are solved in one call.
        factor_indices = np.broadcast_to(np.arange(len(factor_list)).reshape(factors.shape[:-2]), batch_shape).ravel()
        load_groups = np.argsort(factor_indices, kind="stable").reshape(len(factor_list), -1)
        fields = np.array(np.broadcast_to(loads, (*batch_shape, self.system.size)), order="C")
        fields = fields.reshape(factor_indices.size, -1)
        for factor, load_indices in zip(factor_list, load_groups, strict=True):
            fields[load_indices] = self.system.solver.solve(factor, fields[load_indices])
        return fields.reshape(*batch_shape, -1)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node | None:
        if position == 0:
            return None
        load = -self.system.apply_stiffness(tangent, node) if position == 1 else tangent
        return self._solve_with_same_factor(node, load)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node | None:
        if position == 0:
            return None
        adjoint_field = self._solve_with_same_factor(node, cotangent)
        if position == 2:
            return adjoint_field
        products = self.system.apply_gradient(node) * self.system.apply_gradient(adjoint_field)
        sum_over_loads = reduce_sum(products, range(node.ndim - 1))
        return reshape(-self.system.apply_weights_adjoint(sum_over_loads), node.args[1].shape)

    def _solve_with_same_factor(self, node: Node, load: Node) -> Node:
        return apply_op(self, [*node.args[:2], load], node.shape)


@dataclass(frozen=True, eq=False)
class _SelectTerminals(Op):
    """The resistance matrix R[i, j] = uᵢ[terminals[j]], from the arguments (fields uᵢ for unit loads, a).

    By reciprocity each field is its own adjoint field, so dR[i, j] = -(G uᵢ)ᵀ diag(W da) (G uⱼ) needs no further solve.
    This is the total derivative, so the derivative with respect to the fields counts as zero.
    """

    system: ConductionSystem
    terminals: Array

    @override
    def evaluate(self, fields: Array, coefficients: Array) -> Array:
        return fields[..., self.terminals]

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node | None:
        if position == 0:
            return None
        # Tangents usually come in large batches, which justifies forming the Jacobian of the upper triangle of R.
        terminal_count = self.terminals.size
        gradients = self.system.apply_gradient(node.args[0])
        jacobian_blocks = [
            self.system.apply_weights_adjoint(index(gradients, (slice(row, None),)) * index(gradients, (row,)))
            for row in range(terminal_count)
        ]
        upper_triangle = matmul(concatenate(jacobian_blocks), -tangent)
        packed_indices = np.zeros((terminal_count, terminal_count), int)
        packed_indices[np.triu_indices(terminal_count)] = np.arange(upper_triangle.size)
        return take(upper_triangle, np.maximum(packed_indices, packed_indices.T))

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node | None:
        if position == 0:
            return None
        gradients = self.system.apply_gradient(node.args[0])
        return -self.system.apply_weights_adjoint(reduce_sum(matmul(cotangent, gradients) * gradients, [0]))
