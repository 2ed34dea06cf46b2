"""The `ode` forward model, which translates a spec's formulas into an initial value problem for `dynamics`."""

from typing import Annotated, NamedTuple, override

import numpy as np
from pydantic import BeforeValidator, Field

from bayescli.core.arrays import Array, Shape, describe_shape, iter_slices
from bayescli.core.errors import SpecError, attach_key, suggest_name
from bayescli.core.limits import check_shape
from bayescli.dynamics.equations import ImpulseEvent, OdeSystem, StateFunction
from bayescli.dynamics.solution import OdeBlackBox
from bayescli.forward.base import ForwardModel
from bayescli.graph import Node, find_variables, make_constant, make_variable, substitute
from bayescli.graph.black_box_op import apply_black_box
from bayescli.graph.linear import broadcast, concatenate, flatten, index, reshape, slice_vector, transpose
from bayescli.graph.transforms import fill_missing
from bayescli.settings import ArraySetting, BuildContext, Formula, PositiveInt, Settings


def _convert_list_to_formula(value: object) -> object:
    """Convert a YAML list of numbers and formulas, such as [1, 2 * a], to the text of a single formula."""
    return str(value).replace("'", "") if isinstance(value, list) else value


def _wrap_mapping_in_list(value: object) -> object:
    return [value] if isinstance(value, dict) else value


class StateSettings(Settings):
    """A state variable of the differential equations."""

    rate: Formula
    """The time derivative of the state. It may use the states, the unknowns, the inputs and the time `t`, which shadows
    an input of that name.
    """
    initial: Annotated[Formula, BeforeValidator(_convert_list_to_formula)]
    """The value at `start_time`. The state has the shape of this value, which may be an array."""


class DoseSettings(Settings):
    """An event that changes some states instantaneously. A measurement at the time of an event precedes the event."""

    times: ArraySetting
    """The times of the event. They may be a `{formula: …}` of unknowns, as for a lag time."""
    add: dict[str, Annotated[Formula, BeforeValidator(_convert_list_to_formula)]]
    """The increment of each named state: one amount, or one for each time. It may use the states, so `-c` resets `c` to
    zero.
    """


class _EventGraphs(NamedTuple):
    """The vector of times of one event, and the increment of each state with a last axis for those times."""

    times: Node
    increments: list[Node]


class OdeModel(ForwardModel):
    """h is the solution of the [ordinary differential equations](equations.md#ode) d(state)/dt = rate."""

    states: Annotated[dict[str, StateSettings], Field(min_length=1)]
    """The equations, with one entry under the name of each state."""
    times: ArraySetting
    """The measurement times, in any order."""
    observe: str | Annotated[list[str], Field(min_length=1)] | None = None
    """The states that are measured. The default is all states. h has shape (times, observed), or (times) for a single
    name. To measure a function of the states, use `then`.
    """
    start_time: float = 0.0
    """The time at which the initial values apply."""
    events: Annotated[list[DoseSettings], BeforeValidator(_wrap_mapping_in_list)] = []
    """Doses and other instantaneous changes: one event, or a list of events."""
    rtol: Annotated[float, Field(ge=1e-13, le=0.01)] | None = None
    """The relative error tolerance of each step. By default it adapts to the noise level."""
    atol: Annotated[float, Field(ge=0)] | None = None
    """The absolute error tolerance of each step. By default it adapts to the magnitude of each state."""
    max_steps: Annotated[PositiveInt, Field(le=10**8)] | None = None
    """The number of steps after which an integration fails. The default is 100,000 at the start, and later 3 to 20
    times the number that the best point so far needs.
    """

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        with attach_key("times"):
            unique_times, time_indices = np.unique(self._read_times(context, self.times), return_inverse=True)
        system = _StateGraphs(context, self.states)
        events = [self._build_event_graphs(context, system, number) for number in range(len(self.events))]
        observed_indices, observed_shape = self._select_observed(system.shaped_states)
        check_shape((time_indices.size, observed_indices.size))

        unknowns = _find_used_unknowns(context, system, events)
        parameter_values = concatenate([flatten(unknown) for unknown in unknowns.values()])
        equations = self._build_equations(system, events, list(unknowns.values()), unique_times, observed_indices)
        lower = np.concatenate([context.get_bounds(name)[0].ravel() for name in unknowns])
        upper = np.concatenate([context.get_bounds(name)[1].ravel() for name in unknowns])
        solution = OdeBlackBox(equations, (lower, upper), self.rtol, self.atol, self.max_steps)

        trajectory = reshape(apply_black_box(solution, parameter_values), (unique_times.size, observed_indices.size))
        if not np.array_equal(time_indices, np.arange(unique_times.size)):
            trajectory = index(trajectory, (time_indices,))
        return reshape(trajectory, (time_indices.size, *observed_shape))

    def _build_equations(
        self,
        system: _StateGraphs,
        event_graphs: list[_EventGraphs],
        unknowns: list[Node],
        times: Array,
        observed_indices: Array,
    ) -> OdeSystem:
        """Return the initial value problem, with `unknowns` replaced by slices of a single parameter vector."""
        parameters = make_variable((sum(unknown.size for unknown in unknowns),))
        spans = iter_slices(unknown.size for unknown in unknowns)
        replacements = {
            unknown: reshape(slice_vector(parameters, span), unknown.shape)
            for unknown, span in zip(unknowns, spans, strict=True)
        }
        events = []
        for graphs in event_graphs:
            (event_times,) = substitute([graphs.times], replacements)
            increments = StateFunction(
                substitute(graphs.increments, replacements), system.time, system.states, parameters
            )
            events.append(ImpulseEvent(event_times, parameters, increments))
        rates = substitute(system.rates, replacements)
        initial_values = substitute(system.initial_values, replacements)
        return OdeSystem(
            system.time,
            system.states,
            parameters,
            rates,
            initial_values,
            events,
            self.start_time,
            times,
            observed_indices,
        )

    def _read_times(self, context: BuildContext, source: ArraySetting) -> Array:
        times = np.atleast_1d(context.read_array(source))
        if times.ndim > 1:
            raise SpecError(f"the value is {describe_shape(times.shape)}. Give a list of times.")
        if times.min() < self.start_time:
            raise SpecError(
                f"the time {times.min():g} is before start_time, {self.start_time:g}. Set an earlier start_time."
            )
        return times

    def _check_state_name(self, name: str) -> None:
        if name not in self.states:
            raise SpecError(f"there is no state '{name}'. {suggest_name(name, self.states)}")

    def _select_observed(self, states: dict[str, Node]) -> tuple[Array, Shape]:
        """Return the indices of the observed elements in the concatenated states, and the shape of one measurement."""
        names = [self.observe] if isinstance(self.observe, str) else self.observe or list(states)
        with attach_key("observe"):
            for name in names:
                self._check_state_name(name)
        offsets = dict(zip(states, np.cumsum([0, *(state.size for state in states.values())]), strict=False))
        indices = np.concatenate([offsets[name] + np.arange(states[name].size) for name in names])
        is_single_state = len(names) == 1 and not isinstance(self.observe, list)
        return indices, states[names[0]].shape if is_single_state else indices.shape

    def _build_event_graphs(self, context: BuildContext, system: _StateGraphs, event_index: int) -> _EventGraphs:
        event = self.events[event_index]
        with attach_key("events", event_index, "times"):
            times = context.build_dependent_node(event.times, None)
            if times is None:
                times = make_constant(self._read_times(context, event.times))
            times = flatten(times)
        # Each matrix has a row for each element of its state, and one column or a column for each time.
        matrices = {}
        for name, formula in event.add.items():
            with attach_key("events", event_index, "add", name):
                self._check_state_name(name)
                state = system.shaped_states[name]
                amount = system.parse_formula(formula)
                if amount.shape == (times.size, *state.shape):
                    matrices[name] = transpose(reshape(amount, (times.size, state.size)))
                else:
                    amount = _broadcast_to_state(amount, state, f", or one for each of the {times.size} times")
                    matrices[name] = reshape(amount, (state.size, 1))
        increments = []
        for name, state in zip(system.shaped_states, system.states, strict=True):
            matrix = broadcast(matrices.get(name, make_constant(0.0)), (state.size, times.size))
            increments.append(reshape(matrix, state.shape + times.shape))
        return _EventGraphs(times, increments)


class _StateGraphs:
    """The parsed formulas of all states.

    The integrator sees each state as a scalar or a vector: `states`, `initial_values` and `rates` have those shapes.
    Formulas see it in the shape of its initial value, as in `shaped_states`.
    """

    def __init__(self, context: BuildContext, settings: dict[str, StateSettings]) -> None:
        self._context = context
        self.time = make_variable(())
        self.states: list[Node] = []
        self.initial_values: list[Node] = []
        self.rates: list[Node] = []
        # This stays empty until all initial values are parsed, since those cannot depend on states.
        self.shaped_states: dict[str, Node] = {}
        spec_names = context.get_named_nodes()
        if "t" in spec_names and spec_names["t"].value is None:
            raise SpecError("`t` is both the time variable and an unknown. Rename the unknown.", "states")
        shaped_states = {}
        for name, state_settings in settings.items():
            with attach_key("states", name):
                if name in spec_names or name == "t" or not name.isidentifier():
                    raise SpecError(f"the name '{name}' is already in use, or is not an identifier. Rename the state.")
                with attach_key("initial"):
                    initial_value = self.parse_formula(state_settings.initial)
            self.initial_values.append(flatten(initial_value) if initial_value.ndim else initial_value)
            self.states.append(make_variable(self.initial_values[-1].shape))
            shaped_states[name] = reshape(self.states[-1], initial_value.shape)
        self.shaped_states = shaped_states
        for (name, state_settings), state in zip(settings.items(), self.states, strict=True):
            with attach_key("states", name, "rate"):
                rate = _broadcast_to_state(self.parse_formula(state_settings.rate), shaped_states[name])
                self.rates.append(reshape(rate, state.shape))

    def parse_formula(self, text: str) -> Node:
        """Return the graph of a real formula of the inputs, the unknowns, the time and `shaped_states`."""
        node = self._context.parse_formula(text, "t", t=self.time, **self.shaped_states)
        if node.kind == "complex":
            raise SpecError("the formula is complex. Use separate states for the real and imaginary parts.")
        if not node.size or fill_missing(node) is not node:
            raise SpecError("the formula is empty, or it uses an input with a missing value (NaN). Supply the value.")
        return node


def _find_used_unknowns(context: BuildContext, system: _StateGraphs, events: list[_EventGraphs]) -> dict[str, Node]:
    """Return the unknowns on which the equations depend, by name and in declared order."""
    event_nodes = [node for event in events for node in (event.times, *event.increments)]
    used_variables = find_variables(*system.rates, *system.initial_values, *event_nodes)
    unknowns = {
        name: node for name, node in context.get_named_nodes().items() if node in used_variables and node.value is None
    }
    if not unknowns:
        raise SpecError("the equations use no unknown. Use one in a rate, an initial value or an event.", "states")
    return unknowns


def _broadcast_to_state(node: Node, state: Node, alternative_hint: str = "") -> Node:
    """Return `node` in the shape of `state`. It must have that shape already, or be a single number."""
    if node.size == 1:
        return broadcast(reshape(node, ()), state.shape)
    if node.shape != state.shape:
        raise SpecError(
            f"the formula gives {describe_shape(node.shape)}, but the state is {describe_shape(state.shape)}, "
            f"like its initial value. Give a value with the shape of the state{alternative_hint}. "
            "For a measured input, write interp(t, times, values)."
        )
    return node
