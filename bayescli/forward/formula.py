"""The `formula` forward model."""

from typing import override

from bayescli.core.arrays import Shape, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.forward.base import ForwardModel
from bayescli.graph import Node, make_variable
from bayescli.settings import BuildContext, Formula

# The number of distinct axis lengths of the inputs that are tried as the length of f. Each trial parses the formula.
_MAX_CANDIDATE_LENGTHS = 12


class FormulaModel(ForwardModel):
    """h is a formula of the unknowns and inputs."""

    formula: Formula
    """The expression for h. If it is linear in the unknowns, as `A @ f @ B` is, the problem is treated as linear, and
    the expression is applied without forming its matrix.
    """

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        """Return the only candidate shape of f for which the formula has the shape of the data."""
        candidates = _list_candidate_shapes(context, data_shape)
        matching_shapes = []
        error_messages = []
        for shape in candidates:
            try:
                output = context.parse_formula(self.formula, f=make_variable(shape))
            except SpecError as error:
                error_messages.append(error.message)
                continue
            if squeeze_shape(output.shape) == squeeze_shape(data_shape):
                matching_shapes.append(shape)
        if len(matching_shapes) == 1:
            return matching_shapes[0]
        if len(error_messages) == len(candidates):
            cause = error_messages[0]
        elif matching_shapes:
            cause = f"f could be {' or '.join(map(describe_shape, matching_shapes))}."
        else:
            cause = "the shape of f cannot be inferred."
        raise SpecError(f"{cause} Declare each unknown, as in `unknowns: {{f: {{shape: 3}}}}`.", "formula")

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        with attach_key("formula"):
            return context.parse_formula(self.formula)


def _list_candidate_shapes(context: BuildContext, data_shape: Shape) -> list[Shape]:
    """Return the distinct shapes among that of the data, a scalar, and vectors as long as an axis of an input."""
    lengths = sorted({length for shape in context.list_input_shapes() for length in shape})[:_MAX_CANDIDATE_LENGTHS]
    vector_shapes = [(length,) for length in lengths if length > 1]
    return list(dict.fromkeys([data_shape, (), *vector_shapes]))
