"""The graphs that define an ODE system, and their evaluation for a batch.

A state array is shaped (element, 1 + direction, member). Index 0 on the second axis holds the states. The other indices
hold their forward sensitivities along directions in parameter space, which obey the linearised equations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.graph import Node, Program, compute_max_degree, make_variable, rewrite_graph, sort_topologically
from bayescli.graph.derivatives import build_jvps, find_dependents
from bayescli.graph.elementwise import absorbing_multiply, multiply
from bayescli.graph.node import apply_op


class StateFunction:
    """The graphs `outputs` as a function of `time`, `states` and `parameters`.

    The invariants, which are the subexpressions that depend only on the parameters, are evaluated once by `bind`.
    """

    def __init__(self, outputs: Sequence[Node], time: Node, states: Sequence[Node], parameters: Node) -> None:
        varying = find_dependents(outputs, time, *states)
        operands = [argument for node in sort_topologically(*outputs) if node in varying for argument in node.args]
        placeholders = {
            node: Node(node.shape, node.kind)
            for node in [*operands, *outputs]
            if node not in varying and node.value is None
        }
        self._time = time
        self._parameters = parameters
        self._invariants = list(placeholders)
        self._inputs = [*states, *placeholders.values()]
        self._outputs = _insert_placeholders(outputs, placeholders)
        self._invariant_program = Program([parameters], self._invariants)
        # The index of each state on the element axis: a slice for a vector, and an integer for a scalar.
        self.state_keys = [
            span if state.ndim else span.start
            for state, span in zip(states, iter_slices(state.size for state in states), strict=True)
        ]
        # The program from the time, the states and the invariants to the outputs.
        self.value_program = Program([time, *self._inputs], self._outputs)

    @cached_property
    def tangent_program(self) -> Program:
        """`value_program`, extended with the tangents of its inputs (except the time) and of its outputs."""
        tangents = {node: make_variable(node.shape) for node in self._inputs}
        outputs = [*self._outputs, *build_jvps(self._outputs, tangents)]
        if compute_max_degree(self._outputs, self._inputs) < np.inf:
            # A polynomial has no infinite derivative, so the faster ordinary product is safe.
            outputs = rewrite_graph(
                outputs, lambda node: multiply(*node.args) if node.op is absorbing_multiply else node
            )
        return Program([self._time, *self._inputs, *tangents.values()], outputs)

    @cached_property
    def _invariant_tangent_program(self) -> Program:
        direction = make_variable(self._parameters.shape)
        return Program([self._parameters, direction], build_jvps(self._invariants, {self._parameters: direction}))

    def bind(self, points: Array, directions: Array | None) -> BoundStateFunction:
        """Fix the parameters at `points`, shaped (member, parameter).

        `directions`, shaped (direction, member, parameter), are those of the sensitivities; None means that there are
        none.
        """
        tangents = None if directions is None else self._invariant_tangent_program(points, directions)
        return BoundStateFunction(self, [np.array(value) for value in self._invariant_program(points)], tangents)


def _insert_placeholders(outputs: Sequence[Node], placeholders: dict[Node, Node]) -> list[Node]:
    """Replace nodes without rebuilding them first, which `substitute` would do if one depends on another."""
    rebuilt = dict(placeholders)
    for node in sort_topologically(*outputs):
        if node not in rebuilt:
            args = [rebuilt[argument] for argument in node.args]
            rebuilt[node] = apply_op(node.op, args, node.shape, node.kind) if node.op else node
    return [rebuilt[output] for output in outputs]


@dataclass
class BoundStateFunction:
    """A `StateFunction` at the parameters of each member."""

    function: StateFunction
    invariants: list[Array]
    # None if there are no sensitivities.
    invariant_tangents: list[Array] | None

    def select_members(self, members: Array) -> BoundStateFunction:
        """Return the function for the members with these indices."""
        tangents = None
        if self.invariant_tangents is not None:
            tangents = [tangent[:, members] for tangent in self.invariant_tangents]
        return BoundStateFunction(self.function, [invariant[members] for invariant in self.invariants], tangents)

    def split_states(self, states: Array) -> list[Array]:
        """Return a view of each state in the state array, then of each one's sensitivities, with batch axes first."""
        rows: list[int | slice] = [0] if self.invariant_tangents is None else [0, slice(1, None)]
        return [states.transpose(1, 2, 0)[row, :, key] for row in rows for key in self.function.state_keys]

    def build_evaluator(self, states: Array) -> Callable[[Array], list[Array]]:
        """Return a function from the time to the outputs and their tangents, for the current content of `states`."""
        views = self.split_states(states)
        state_count = len(self.function.state_keys)
        arguments = [*views[:state_count], *self.invariants]
        program = self.function.value_program
        if self.invariant_tangents is not None:
            arguments += [*views[state_count:], *self.invariant_tangents]
            program = self.function.tangent_program
        return lambda time: program.evaluate_unbroadcast([time, *arguments])

    def evaluate_into(self, time: Array, states: Array, out: Array) -> Array:
        """Write the outputs, one for each state, into the state array `out`, and return it."""
        copy_into(self.split_states(out), self.build_evaluator(states)(time))
        return out


def copy_into(views: list[Array], outputs: list[Array]) -> None:
    """Copy each of `outputs` into its view, with broadcasting."""
    for view, output in zip(views, outputs, strict=False):
        view[...] = output


@dataclass
class ImpulseEvent:
    """Instantaneous additions to the states, such as doses."""

    # A vector that may depend on `parameters`.
    times: Node
    parameters: Node
    # The amount that is added to each state, with a last axis for `times`.
    increments: StateFunction

    def evaluate_times(self, points: Array) -> Array:
        """Return the event times: one row for each of `points`, or a single row if they are constant."""
        return Program([self.parameters], [self.times])(points if self.times.value is None else points[:1])[0]


@dataclass
class OdeSystem:
    """An initial value problem with parameters, and the values of its solution that are observed."""

    # The variables. Each state is a scalar or a vector.
    time: Node
    states: list[Node]
    parameters: Node
    # One graph for each state.
    rates: list[Node]
    initial_values: list[Node]
    events: list[ImpulseEvent]
    start_time: float
    # In increasing order.
    observation_times: Array
    # Indices into the concatenated states.
    observed_indices: Array

    @property
    def size(self) -> int:
        """The total number of elements in the states."""
        return sum(state.size for state in self.states)

    @property
    def end_time(self) -> float:
        """The last observation time."""
        return self.observation_times[-1]

    @property
    def duration(self) -> float:
        """The length of the integration interval."""
        return self.end_time - self.start_time

    @cached_property
    def rate_function(self) -> StateFunction:
        """The right-hand side of the equations."""
        return StateFunction(self.rates, self.time, self.states, self.parameters)

    @cached_property
    def initial_function(self) -> StateFunction:
        """The initial condition."""
        return StateFunction(self.initial_values, self.time, self.states, self.parameters)
