"""The `identity` forward model."""

from typing import override

from bayescli.core.arrays import Shape
from bayescli.forward.base import ForwardOperator
from bayescli.graph import Node
from bayescli.settings import BuildContext


class IdentityModel(ForwardOperator):
    """The unknown is observed directly: h(f) = f. With missing data, this gives inpainting or kriging."""

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        return data_shape

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        return self.get_operand(context)
