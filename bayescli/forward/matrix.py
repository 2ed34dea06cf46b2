"""The `matrix` forward model."""

import math
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.forward.base import ForwardOperator
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import flatten, unflatten
from bayescli.graph.products import matmul
from bayescli.linalg.operators import SparseArray, SparseOperator
from bayescli.settings import ArraySetting, BuildContext


class MatrixModel(ForwardOperator):
    """A linear model with an explicit matrix: h(f) = K f, where f and the data are flattened."""

    matrix: ArraySetting
    """The matrix K, dense or sparse, with a row for each datum and a column for each element of f."""

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        with attach_key("matrix"):
            return context.read_matrix(self.matrix, allow_missing=True, require_real=False).shape[1:]

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        with attach_key("matrix"):
            matrix = context.read_matrix(self.matrix, unknown.shape, allow_missing=True, require_real=False)
            row_count, column_count = matrix.shape
            if column_count != unknown.size:
                if row_count == unknown.size:
                    hint = "Transpose the matrix."
                else:
                    hint = f"Give the unknown `shape: {column_count}`."
                raise SpecError(
                    f"the matrix has {column_count} columns, but its unknown is {describe_shape(unknown.shape)}. {hint}"
                )
            output = build_matrix_product(matrix, flatten(unknown, context.order))
            if data_shape is None or len(squeeze_shape(data_shape)) < 2 or math.prod(data_shape) != row_count:
                return output
            context.require_order(f"this matrix predicts data that are {describe_shape(data_shape)}")
            return unflatten(output, data_shape, context.order)


def build_matrix_product(matrix: Array | SparseArray, vector: Node) -> Node:
    """Return the graph of `matrix @ vector` for a constant matrix, which may be dense or sparse."""
    if isinstance(matrix, np.ndarray):
        return matmul(make_constant(matrix), vector)
    return SparseOperator(matrix).apply_to(vector)
