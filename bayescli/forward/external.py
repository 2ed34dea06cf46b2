"""Shared code for black-box forward models: the joined input vector, concurrent calls and derivative checks."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from threading import Event
from typing import Annotated, override

import numpy as np
from pydantic import BeforeValidator

from bayescli.core.arrays import Array, Shape, describe_shape, format_element_name, format_point, squeeze_shape
from bayescli.core.errors import ModelError, SpecError, attach_key
from bayescli.forward.base import ForwardModel
from bayescli.forward.concurrency import map_concurrently
from bayescli.graph import Node
from bayescli.graph.black_box import BlackBox
from bayescli.graph.black_box_op import apply_black_box
from bayescli.graph.derivative_check import choose_test_point, find_derivative_mismatch
from bayescli.graph.linear import concatenate, flatten, unflatten
from bayescli.settings import BuildContext

# Derivatives are tested at this fraction of the model's length scale from the start point.
_TEST_POINT_FRACTION = 0.1
# The relative error against finite differences above which a derivative is rejected.
_MAX_DERIVATIVE_ERROR = 1e-4


class JoinedUnknowns:
    """The unknowns `names`, each flattened in the spec's `flatten` order, concatenated into one input vector.

    `node` is the graph of that vector, and `lower` and `upper` are its bounds. Each row of `trial_points` is a value
    within the bounds, and the first row is `start_point`.
    """

    def __init__(self, context: BuildContext, names: Sequence[str]) -> None:
        self.order = context.order
        self.unknowns = [context.get_unknown(name) for name in names]
        self.shapes = {name: unknown.shape for name, unknown in zip(names, self.unknowns, strict=True)}
        self.node = concatenate([flatten(unknown, self.order) for unknown in self.unknowns])
        bounds = [context.get_bounds(name) for name in names]
        self.lower = np.concatenate([lower.ravel(self.order) for lower, _ in bounds])
        self.upper = np.concatenate([upper.ravel(self.order) for _, upper in bounds])
        trial_blocks = [
            [row.reshape(shape).ravel(self.order) for row in context.get_trial_values(name)]
            for name, shape in self.shapes.items()
        ]
        self.trial_points = np.hstack(trial_blocks)
        self.start_point = self.trial_points[0]

    def format_element(self, index: int) -> str:
        """Return the name of the element at `index` in the joined vector, such as `f[2, 3]`."""
        for name, shape in self.shapes.items():
            if index < math.prod(shape):
                return format_element_name(name, shape, index, self.order)
            index -= math.prod(shape)
        raise IndexError(index)

    def build_call(self, black_box: BlackBox, output_shape: Shape) -> Node:
        """Return the graph that calls `black_box` on the joined vector, and reshapes the result to `output_shape`."""
        return unflatten(apply_black_box(black_box, self.node), output_shape, self.order)


class ModelCallError(Exception):
    """One call of a model failed. The run can continue, since a call at another point may succeed."""


class ConcurrentBlackBox(BlackBox):
    """A model outside this process that takes one point per call. Threads wait for several calls concurrently."""

    @abstractmethod
    def call_model(self, point: Array, cancellation: Event) -> Array:
        """Return the output vector at `point`, or raise `ModelCallError`. End early once `cancellation` is set."""

    @override
    def compute_values(self, points: Array) -> Array:
        return self.map_calls(self.call_model, [(point,) for point in points], self.output_size)

    def map_calls(self, function: Callable[..., Array], tasks: Sequence[tuple[Array, ...]], row_size: int) -> Array:
        """Return the row `function(*task, cancellation)` for each task, whose first item is the point.

        A call that raises `ModelCallError` is recorded as a failure, and its row is NaN.
        """

        def try_call(*arguments: object) -> Array | ModelCallError:
            try:
                return function(*arguments)
            except ModelCallError as error:
                return error

        rows = np.full((len(tasks), row_size), np.nan)
        for index, result in enumerate(map_concurrently(try_call, tasks)):
            if isinstance(result, ModelCallError):
                self.record_failure(f"{result}, at the input {format_point(tasks[index][0])}")
            else:
                rows[index] = result
        return rows

    def initialise_at(self, start_point: Array) -> None:
        """Measure the model's rounding error at `start_point`, or raise `ModelError` if the call there fails."""
        self.evaluate(start_point[None])
        if self.failure_count:
            raise ModelError(f"the model failed at the start point: {self.last_failure}")
        self.adapt_tolerances(start_point)


def _wrap_name_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class ExternalModel(ForwardModel):
    """A forward model that receives its unknowns as a single vector."""

    acts_on: Annotated[list[str], BeforeValidator(_wrap_name_in_list)] | None = None
    """The unknown, or the list of unknowns, that the model receives. The default is all of them, in declared order."""

    def join_unknowns(self, context: BuildContext) -> JoinedUnknowns:
        """Return the unknowns that `acts_on` selects."""
        with attach_key("acts_on"):
            if self.acts_on is None:
                return JoinedUnknowns(
                    context, [name for name, node in context.get_named_nodes().items() if node.value is None]
                )
            if not self.acts_on or len(set(self.acts_on)) < len(self.acts_on):
                raise SpecError("list each unknown that the model takes exactly once.")
            return JoinedUnknowns(context, self.acts_on)


def infer_output_shape(context: BuildContext, output_size: int, data_shape: Shape | None) -> Shape:
    """Return the shape of a prediction that a model gives as a flat list of `output_size` numbers."""
    if data_shape is None or math.prod(data_shape) != output_size:
        return (output_size,)
    if len(squeeze_shape(data_shape)) > 1:
        context.require_order(f"the model gives a list of numbers for data that are {describe_shape(data_shape)}")
    return data_shape


def check_derivative(black_box: BlackBox, joined: JoinedUnknowns, name: str, is_adjoint: bool, hint: str) -> None:
    """Raise `SpecError` if the user's Jacobian, or its adjoint, disagrees with finite differences near the start.

    Otherwise register the derivative with `black_box` under `name`, so that it is tested again at the estimate.
    """
    point = choose_test_point(black_box, joined.start_point, _TEST_POINT_FRACTION)
    if point is None:
        raise SpecError(
            f"the {name} cannot be tested, because the model is undefined at the start point. Give another `start`."
        )
    mismatch = find_derivative_mismatch(black_box, point, is_adjoint, _MAX_DERIVATIVE_ERROR)
    if mismatch:
        if mismatch.element is None:
            direction = "along a random direction"
        else:
            direction = f"for {joined.format_element(mismatch.element)}"
        raise SpecError(
            f"the {name} is wrong: {direction} it differs from finite differences of the model by "
            f"{mismatch.relative_error:.2%}, at {format_point(point)}. {hint}"
        )
    black_box.user_derivatives[name] = is_adjoint
