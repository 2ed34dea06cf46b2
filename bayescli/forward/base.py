'''The interface of forward models.

To add a forward model:

1. Create a module in this package, with a subclass of `ForwardOperator` if the model acts on one unknown, or else of
   `ForwardModel`. Its fields are the spec keys. Their docstrings and the class docstring become its section of
   docs/reference.md (`make docs`).
2. Implement `build_output`, which returns h as an expression graph. All other methods are optional.
3. Add the class to `FORWARD_MODELS` in `bayescli/forward/__init__.py`.

tests/contracts/test_forward_model.py then fails until its `CASES` have an example spec of the new type.

Solvers see only the graph. They derive the Jacobian, its adjoint, batched evaluation and linearity from it, so a model
declares none of these. There are three ways to build the graph:

- Combine existing operations, from `bayescli.graph` or `context.parse_formula`. For example:

      class AttenuationModel(ForwardOperator):
          """Attenuation by the Beer-Lambert law: h(f) = exp(-thickness f)."""

          thickness: PositiveFloat = 1.0
          """The path length through the sample."""

          @override
          def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
              return context.parse_formula("exp(depth)", depth=-self.thickness * self.get_operand(context))

- For a matrix-free linear map, subclass `LinearOperator` in the same module, as `heat` does.
- For code that a graph cannot express, subclass `BlackBox`, as `command` does.
'''

from abc import abstractmethod
from typing import override

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import broadcast, reshape
from bayescli.settings import ArraySource, BuildContext, Formula, Settings


class ForwardModel(Settings):
    """A forward model h maps the unknowns to the predicted data."""

    type: str
    then: Formula | None = None
    """A formula that transforms the model's output `h` into the prediction. It may use the inputs and the unknowns.
    A linear formula, such as `h + background`, keeps a linear problem linear.
    """

    @abstractmethod
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        """Return h as a graph of the unknowns, in the shape of the data.

        `context` provides the unknowns, their grids and the values of array settings. `data_shape` is None if the
        data are to be simulated or predicted. The caller compares the result with `data_shape` and applies `then`.

        For an invalid setting, raise `SpecError` inside `attach_key(key)`, so that the message names the key and its
        line. The method may be called more than once, with different contexts.
        """

    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        """Return the shape of the default unknown f, for a spec that declares no unknowns."""
        raise SpecError(
            f"the {self.type} model cannot infer the shape of f. "
            "Declare it, as in `unknowns: {f: {shape: [40, 60]}}`."
        )

    def build_prediction(self, context: BuildContext, data_shape: Shape | None) -> Node:
        """Return the predicted data: the result of `build_output`, transformed by `then`."""
        output = self.build_output(context, data_shape)
        if self.then is None:
            return output
        with attach_key("then"):
            return context.parse_formula(self.then, h=output)


class ForwardOperator(ForwardModel):
    """A forward model that acts on a single unknown."""

    acts_on: str | None = None
    """The unknown on which the model acts. The default is the first unknown."""

    def get_operand(self, context: BuildContext) -> Node:
        """Return the unknown that `acts_on` selects."""
        with attach_key("acts_on"):
            return context.get_unknown(self.acts_on)

    def compute_domain_extent(self, context: BuildContext) -> Array | None:
        """Return the bounding box of the model's physical domain, or None if the model does not define a domain.

        The box has shape (axis count, 2), and is the default `extent` of the operand.
        """
        return None

    def compute_domain_mask(self, context: BuildContext, grid: Grid) -> Array | None:
        """Return a Boolean mask of the cells of `grid` inside the physical domain, or None if all cells are."""
        return None

    @override
    def build_prediction(self, context: BuildContext, data_shape: Shape | None) -> Node:
        try:
            return super().build_prediction(context, data_shape)
        except SpecError as error:
            # If the default operand is a scalar, the user probably meant another unknown.
            if self.acts_on is None and not self.get_operand(context).ndim and error.key[:1] != ("then",):
                error.message += " The model acts on the first unknown, unless `acts_on` names another."
            raise


def build_setting_node(context: BuildContext, source: ArraySource, shape: Shape) -> Node:
    """Return the graph of an array setting that may depend on unknowns, broadcast to `shape`."""
    node = context.build_dependent_node(source, None)
    if node is None:
        return make_constant(context.read_broadcast_array(source, shape))
    if node.size > 1 and node.shape != shape:
        raise SpecError(f"the value is {describe_shape(node.shape)}. Give one number, or {describe_shape(shape)}.")
    return broadcast(node if node.size > 1 else reshape(node, ()), shape)
