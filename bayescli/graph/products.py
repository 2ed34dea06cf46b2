"""Matrix products, which are linear in each factor."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.core.arrays import Array, describe_shape, multiply_last_axis
from bayescli.core.errors import SpecError
from bayescli.graph.elementwise import absorbing_multiply
from bayescli.graph.linear import conj, expand_to_ndim, reduce_sum, reshape, sum_to_shape, transpose
from bayescli.graph.node import Node, Op, SparseConstant, apply_op


@dataclass(frozen=True, eq=False)
class MatrixProduct(Op):
    """A product of two arrays. With `is_zero_absorbing`, which derivatives need, 0 * inf and 0 * NaN are 0."""

    is_zero_absorbing: bool = False

    @abstractmethod
    def multiply(self, left: Array, right: Array) -> Array:
        """Return the product in ordinary floating-point arithmetic."""

    @override
    def evaluate(self, left: Array, right: Array) -> Array:
        product = self.multiply(left, right)
        if not self.is_zero_absorbing or not np.isnan(product).any():
            return product
        is_left_finite = np.isfinite(left)
        is_right_finite = np.isfinite(right)
        # These count, for each element of the product, the terms that have a non-finite and a nonzero factor.
        left_counts = self.multiply(1.0 * ~is_left_finite, right != 0)
        right_counts = self.multiply(left != 0, 1.0 * ~is_right_finite)
        finite_part = self.multiply(np.where(is_left_finite, left, 0), np.where(is_right_finite, right, 0))
        return np.where(left_counts + right_counts > 0, product, finite_part)

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> Node:
        left, right = node.args
        op = type(self)(is_zero_absorbing=True)
        return apply_op(op, [left, tangent] if position else [tangent, right], node.shape, node.kind)

    @override
    def get_degree(self, degrees: Sequence[float]) -> float:
        return sum(degrees)


@dataclass(frozen=True, eq=False)
class MatrixVector(MatrixProduct):
    """The product of an (m, n) matrix and a vector of length n."""

    @override
    def multiply(self, left: Array, right: Array) -> Array:
        return (left @ right[..., None])[..., 0] if left.ndim > 2 else multiply_last_axis(left, right)

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        matrix, vector = node.args
        if position:
            return matmul(_build_adjoint(matrix), cotangent, is_zero_absorbing=True)
        return absorbing_multiply(reshape(cotangent, (node.size, 1)), conj(vector))


@dataclass(frozen=True, eq=False)
class MatrixMatrix(MatrixProduct):
    """The product of two matrices, or of two stacks of matrices with the same number of axes."""

    @override
    def multiply(self, left: Array, right: Array) -> Array:
        return left @ right

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node:
        left, right = node.args
        factors = (_build_adjoint(left), cotangent) if position else (cotangent, _build_adjoint(right))
        return sum_to_shape(matmul(*factors, is_zero_absorbing=True), node.args[position].shape)


def _build_adjoint(matrix: Node) -> Node:
    return conj(transpose(matrix, [*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2]))


def matmul(left: Node, right: Node, *, is_zero_absorbing: bool = False) -> Node:
    """Return `left @ right`, by NumPy's rules."""
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        shapes = f"{describe_shape(left.shape)} by {describe_shape(right.shape)}"
        raise SpecError(f"@ cannot multiply {shapes}. Check the shapes.")
    if isinstance(left, SparseConstant) and right.ndim == 1 and right.kind != "complex":
        return left.apply_to(right)
    if left.ndim == right.ndim == 1:
        return reduce_sum(left * right)
    if right.ndim == 1:
        row_count = left.size // right.size
        matrix = reshape(left, (row_count, right.size))
        return reshape(apply_op(MatrixVector(is_zero_absorbing), [matrix, right], (row_count,)), left.shape[:-1])
    if left.ndim == 1:
        return matmul(conj(_build_adjoint(right)), left)
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    factors = [expand_to_ndim(left, len(shape)), expand_to_ndim(right, len(shape))]
    return apply_op(MatrixMatrix(is_zero_absorbing), factors, shape)
