"""Black boxes as graph operations. A derivative that a black box does not provide is a central difference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.black_box import EXPENSIVE_COST_NS, BlackBox, FunctionBlackBox
from bayescli.graph.finite_differences import BatchFunction
from bayescli.graph.linear import reshape
from bayescli.graph.node import Node, Op, apply_op, sort_topologically
from bayescli.graph.products import matmul

# Second derivatives of a forward model are omitted if one point needs more evaluations than this. An evaluation that
# is cheaper than `EXPENSIVE_COST_NS` counts in proportion to its cost.
_MAX_HESSIAN_EVALUATIONS = 4000
# They are also omitted if they have more elements than this,
_MAX_HESSIAN_ELEMENTS = 2e7
# or if they would be second differences of values with at least this relative error.
_HESSIAN_RELATIVE_ERROR_BOUND = 1e-4
# With a relative error e, first differences use steps of about e**(1/3) and second differences need e**(1/4).
_SECOND_DIFFERENCE_STEP_EXPONENT = -1 / 12


@dataclass(frozen=True, eq=False)
class BlackBoxOp(Op):
    """An operation that calls the black box `box`."""

    box: BlackBox

    @property
    @override
    def cost_ns(self) -> float:
        return self.box.cost_ns

    @property
    @override
    def call_count(self) -> float:
        return self.box.call_count


@dataclass(frozen=True, eq=False)
class BlackBoxCall(BlackBoxOp):
    """The output of a black box for an input vector. With `has_zero_derivative`, its Jacobian is taken to be zero."""

    has_zero_derivative: bool = False
    # One Jacobian node for each argument node, so that all products with it use the same evaluation.
    _jacobians: dict[Node, Node] = field(default_factory=dict, init=False, repr=False)

    @override
    def evaluate(self, points: Array) -> Array:
        outputs = self.box.evaluate(points.reshape(-1, points.shape[-1]))
        return outputs.reshape(*points.shape[:-1], self.box.output_size)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node | None:
        if self.box.is_matrix_free:
            return _build_jacobian_product(self.box, node.args[0], tangent, is_transposed=False)
        return None if self.has_zero_derivative else matmul(tangent, self._get_transposed_jacobian(node.args[0]))

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node | None:
        if self.box.is_matrix_free:
            return _build_jacobian_product(self.box, node.args[0], cotangent, is_transposed=True)
        return None if self.has_zero_derivative else matmul(self._get_transposed_jacobian(node.args[0]), cotangent)

    def _get_transposed_jacobian(self, point: Node) -> Node:
        if point not in self._jacobians:
            op = BlackBoxCall(_JacobianBlackBox(self.box), has_zero_derivative=not has_second_derivatives(self.box))
            entries = apply_op(op, [point], (op.box.output_size,))
            self._jacobians[point] = reshape(entries, (point.size, self.box.output_size))
        return self._jacobians[point]


def has_second_derivatives(box: BlackBox) -> bool:
    """Return whether graphs include the second derivatives of `box`, which must be affordable and accurate."""
    if box.is_matrix_free or not box.is_forward_model:
        return True
    input_size = box.lower.size
    evaluation_count = 2 * input_size * (1 if box.has_jacobian else 2 * input_size)
    is_affordable = evaluation_count * min(box.cost_ns / EXPENSIVE_COST_NS, 1) <= _MAX_HESSIAN_EVALUATIONS
    fits_in_memory = input_size**2 * box.output_size <= _MAX_HESSIAN_ELEMENTS
    is_accurate = box.relative_error < _HESSIAN_RELATIVE_ERROR_BOUND or box.has_jacobian or box.has_step_limit
    return is_affordable and fits_in_memory and is_accurate


class _JacobianBlackBox(BlackBox):
    """The flattened transposed Jacobian of another black box."""

    is_forward_model = False

    def __init__(self, box: BlackBox) -> None:
        self._box = box
        super().__init__(box.lower.size * box.output_size, box.lower, box.upper)

    @property
    @override
    def cost_ns(self) -> float:  # type: ignore[override]
        return (1 if self._box.has_jacobian else 2) * self.lower.size * self._box.cost_ns

    @property
    @override
    def call_count(self) -> float:  # type: ignore[override]
        return 2 * self._box.call_count

    @override
    def should_cache(self, point_count: int) -> bool:
        return False

    @override
    def compute_values(self, points: Array) -> Array:
        return self._box.evaluate_jacobians(points).reshape(len(points), -1)

    @override
    def compute_jacobians(self, points: Array) -> Array:
        box = self._box
        if not has_second_derivatives(box):
            return np.zeros((*points.shape, self.output_size))
        _, steps = box.estimate_jacobians(points)
        if not box.has_jacobian:
            steps = steps * box.relative_error**_SECOND_DIFFERENCE_STEP_EXPONENT
        return self.estimate_jacobians(points, steps)[0]


def _map_over_points(function: Callable[..., Array], output_size: int, points: Array, *vectors: Array) -> Array:
    """Call `function(point, *rows)` once for each finite point, with all rows of `vectors` that broadcast with it."""
    batch_shape = np.broadcast_shapes(*(array.shape[:-1] for array in (points, *vectors)))
    point_rows = points.reshape(-1, points.shape[-1])
    point_indices = np.broadcast_to(np.arange(len(point_rows)).reshape(points.shape[:-1]), batch_shape)
    broadcast_vectors = [np.broadcast_to(vector, batch_shape + vector.shape[-1:]) for vector in vectors]
    results = np.full((*batch_shape, output_size), np.nan)
    for point_index in np.flatnonzero(np.isfinite(point_rows).all(axis=1)):
        is_selected = point_indices == point_index
        results[is_selected] = function(point_rows[point_index], *(vector[is_selected] for vector in broadcast_vectors))
    return results


@dataclass(frozen=True, eq=False)
class BlackBoxJacobianProduct(BlackBoxOp):
    """The Jacobian of a matrix-free black box at the first argument, or its transpose, times the second argument.

    The derivative with respect to the first argument exists only for the transposed product in forward mode, which is
    what a Hessian-vector product needs.
    """

    is_transposed: bool

    @property
    def output_size(self) -> int:
        """The length of the product."""
        return self.box.lower.size if self.is_transposed else self.box.output_size

    @override
    def evaluate(self, points: Array, vectors: Array) -> Array:
        return _map_over_points(self.box.vjp if self.is_transposed else self.box.jvp, self.output_size, points, vectors)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node:
        point, vector = node.args
        if position:
            return apply_op(self, [point, tangent], node.shape)
        assert self.is_transposed
        return apply_op(BlackBoxHessianProduct(self.box), [point, vector, tangent], point.shape)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        assert position
        return _build_jacobian_product(self.box, node.args[0], cotangent, is_transposed=not self.is_transposed)


def _build_jacobian_product(box: BlackBox, point: Node, vector: Node, is_transposed: bool) -> Node:
    op = BlackBoxJacobianProduct(box, is_transposed)
    return apply_op(op, [point, vector], (op.output_size,))


@dataclass(frozen=True, eq=False)
class BlackBoxHessianProduct(BlackBoxOp):
    """The derivative of J(x).T w along a direction in x, by finite differences, for a matrix-free black box.

    The arguments are the point x, the cotangent w and the direction. This operation has no derivatives.
    """

    @override
    def evaluate(self, points: Array, cotangents: Array, directions: Array) -> Array:
        return _map_over_points(self._evaluate_at_point, self.box.lower.size, points, cotangents, directions)

    def _evaluate_at_point(self, point: Array, cotangents: Array, directions: Array) -> Array:
        def compute_vjps(cotangent: Array, points: Array) -> Array:
            return _map_over_points(self.box.vjp, point.size, points, cotangent)

        def differentiate(cotangent: Array, direction_rows: Array) -> Array:
            return self.box.estimate_directional_derivatives(partial(compute_vjps, cotangent), point, direction_rows)

        if (cotangents == cotangents[0]).all():
            return differentiate(cotangents[0], directions)
        return np.vstack(list(map(differentiate, cotangents, directions[:, None], strict=True)))

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node:
        raise NotImplementedError("A matrix-free black box has no third derivatives.")

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        raise NotImplementedError("A matrix-free black box has no third derivatives.")


def apply_black_box(box: BlackBox, vector: Node) -> Node:
    """Return the output of `box` for the input `vector`."""
    return apply_op(BlackBoxCall(box), [vector], (box.output_size,))


def apply_function(function: BatchFunction, vector: Node, output_size: int, cost_ns: float) -> Node:
    """Return `function(vector)` as a node, with finite-difference derivatives. `cost_ns` is the cost of one point."""
    return apply_black_box(FunctionBlackBox(function, vector.size, output_size, cost_ns), vector)


def has_black_box(*outputs: Node) -> bool:
    """Return whether any of `outputs` depends on a call of a black box."""
    return any(isinstance(node.op, BlackBoxCall) for node in sort_topologically(*outputs))


def find_black_box_models(*outputs: Node) -> dict[Node, BlackBox]:
    """Return each node in the graph of `outputs` that calls a black-box forward model, with that model."""
    return {
        node: node.op.box
        for node in sort_topologically(*outputs)
        if isinstance(node.op, BlackBoxCall) and node.op.box.is_forward_model
    }
