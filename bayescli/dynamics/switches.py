"""Breakpoints: the times at which a rate is discontinuous, is nonsmooth or may peak sharply.

An adaptive integrator can step over a short pulse without noticing it, so no step may cross a breakpoint. They are
the times at which switching functions, which are derived from the graphs of the rates, cross certain levels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.dynamics.equations import OdeSystem
from bayescli.graph import (
    Node,
    Program,
    build_jvp,
    compute_max_degree,
    elementwise,
    find_variables,
    make_constant,
    make_variable,
    sort_topologically,
    substitute,
)
from bayescli.graph.linear import flatten

# A member with more crossings of one switching function than this is abandoned.
MAX_BREAKPOINTS = 200_000
_ZERO_LEVEL = np.zeros(1)
# For a switching function whose stationary points are the only breakpoints.
_NO_LEVELS = np.zeros(0)
# The functions whose slope changes rapidly, or may do so, where their first argument is 0.
_SHARP_AT_ZERO = ("abs", "square", "**", "tanh", "expit", "erf", "erfc", "arctan", "cosh")
# The number of times at which a nonlinear switching function is sampled, if it is common to all members and otherwise.
_COMMON_GRID_SIZE = 8192
_MEMBER_GRID_SIZE = 256
_MAX_BISECTIONS = 100
# The margin around a breakpoint is this many ulps of its time, plus this fraction of the duration for a time near 0.
_MARGIN_ULPS = 8
_MARGIN_FRACTION = 1e-24


def compute_time_margin(times: Array, duration: float) -> Array:
    """Return how far a time must be from each breakpoint in `times` to lie on one side of it despite rounding."""
    return _MARGIN_ULPS * np.spacing(abs(times)) + _MARGIN_FRACTION * duration


@dataclass(frozen=True, eq=False)
class _SwitchCondition:
    """A node of a rate switches where `function` crosses one of `levels`, or any integer if that is None."""

    function: Node
    levels: Array | None
    is_discontinuous: bool = False


@dataclass(frozen=True, eq=False)
class _SwitchingFunction:
    """A program from the time and the parameters to a vector, whose crossings of `levels` are breakpoints."""

    program: Program
    levels: Array | None
    is_affine_in_time: bool

    def find_level_indices(self, times: Array, points: Array) -> Array:
        """Return the index of the interval between levels that each element is in, shaped (time, element)."""
        blocks = iter_blocks(len(times), self.program.max_array_size)
        values = np.nan_to_num(np.concatenate([self.program(times[block], points[block])[0] for block in blocks]))
        return np.floor(values) if self.levels is None else np.searchsorted(self.levels, values)


def _get_switch_condition(node: Node, is_in_denominator: bool) -> _SwitchCondition | None:
    op = node.op
    args = node.args
    if not isinstance(op, elementwise.Elementwise):
        return None
    if op.kind == "mask" or op in (elementwise.maximum, elementwise.minimum):
        if args[0].kind == args[1].kind == "mask":
            return None
        return _SwitchCondition(args[0] - args[1], _ZERO_LEVEL, is_discontinuous=op.kind == "mask")
    if op in (elementwise.modulo, elementwise.floor_divide):
        return _SwitchCondition(args[0] / args[1], None, is_discontinuous=True)
    if op.name in ("floor", "ceil", "sign"):
        return _SwitchCondition(args[0], _ZERO_LEVEL if op is elementwise.sign else None, is_discontinuous=True)
    if op.knots is not None:
        return _SwitchCondition(args[0], op.knots)
    exponent = _get_exponent(node)
    if exponent is not None and exponent.kind != "complex":
        # In a denominator, an exponential makes a sigmoid, which is steepest where the exponent is 0.
        return _SwitchCondition(exponent, _ZERO_LEVEL if is_in_denominator else _NO_LEVELS)
    return _SwitchCondition(args[0], _ZERO_LEVEL) if op.name in _SHARP_AT_ZERO and args[0].kind != "complex" else None


def _get_exponent(node: Node) -> Node | None:
    """Return the exponent of `exp` or of a power of a constant. The node peaks where that has a stationary point."""
    if node.op is elementwise.exp:
        return node.args[0]
    return node.args[1] if node.op is elementwise.general_power and node.args[0].value is not None else None


def _get_denominator(node: Node) -> Node | None:
    """Return the divisor of a quotient, or the base of a power, whose exponent may be negative."""
    if node.op is elementwise.divide:
        return node.args[1]
    return node.args[0] if node.op is elementwise.general_power else None


def _is_redundant(condition: _SwitchCondition, time: Node) -> bool:
    """Return whether `condition` is for an exponent that is stationary only at the breakpoint of a square inside it."""
    function = condition.function
    if condition.levels is not _NO_LEVELS or compute_max_degree([function], [time]) != 2:
        return False
    squares = [
        node for node in sort_topologically(function) if node.op is elementwise.square and time in find_variables(node)
    ]
    if len(squares) != 1:
        return False
    return time not in find_variables(*substitute([function], {squares[0]: make_variable(squares[0].shape)}))


class BreakpointFinder:
    """The switching functions of an ODE system, and the search for their crossings."""

    def __init__(self, system: OdeSystem) -> None:
        time = system.time
        parameters = system.parameters
        self._system = system
        # The functions of the time alone, and those of both the time and the parameters.
        self._common_functions: list[_SwitchingFunction] = []
        self._member_functions: list[_SwitchingFunction] = []
        # Whether the time of a jump in a rate depends on the parameters or on the states.
        self.has_moving_discontinuity = False
        nodes = sort_topologically(*system.rates)
        denominator_nodes = set(sort_topologically(*filter(None, map(_get_denominator, nodes))))
        for node in nodes:
            condition = _get_switch_condition(node, node in denominator_nodes)
            if condition is None:
                continue
            variables = find_variables(condition.function)
            if condition.is_discontinuous and variables not in ({time}, {parameters}):
                self.has_moving_discontinuity = True
            if time in variables and variables <= {time, parameters} and not _is_redundant(condition, time):
                functions = self._member_functions if parameters in variables else self._common_functions
                functions.extend(self._build_switching_functions(condition))
        # Whether breakpoints or event times differ between members.
        has_moving_event = any(event.times.value is None for event in system.events)
        self.depends_on_parameters = bool(self._member_functions) or has_moving_event

    def _build_switching_functions(self, condition: _SwitchCondition) -> Iterator[_SwitchingFunction]:
        """Yield the time derivative of a nonlinear function, and then the function itself.

        A function is monotonic between its stationary points, so even a brief crossing of a level is found.
        """
        time = self._system.time
        inputs = [time, self._system.parameters]
        is_affine = compute_max_degree([condition.function], [time]) <= 1
        if not is_affine:
            derivative = build_jvp(condition.function, time, make_constant(1.0))
            yield _SwitchingFunction(Program(inputs, [flatten(derivative)]), _ZERO_LEVEL, is_affine_in_time=False)
        if condition.levels is not _NO_LEVELS:
            yield _SwitchingFunction(Program(inputs, [flatten(condition.function)]), condition.levels, is_affine)

    @cached_property
    def _common_breakpoints(self) -> tuple[Array, Array]:
        unused_point = np.zeros((1, self._system.parameters.size))
        return self._add_breakpoints(
            self._common_functions, unused_point, np.zeros((1, 0)), _COMMON_GRID_SIZE, MAX_BREAKPOINTS
        )

    def find_breakpoints(self, points: Array, max_count: int) -> tuple[Array, Array]:
        """Return the sorted breakpoints, and whether each member has too many.

        There is one row of breakpoints for all members, or one for each, padded with the end time.
        """
        breakpoints, has_too_many = self._common_breakpoints
        if not self._member_functions or has_too_many.any():
            return breakpoints, np.broadcast_to(has_too_many, len(points))
        breakpoints = breakpoints.repeat(len(points), axis=0)
        return self._add_breakpoints(
            self._member_functions, points, breakpoints, _MEMBER_GRID_SIZE, min(max_count, MAX_BREAKPOINTS)
        )

    def _add_breakpoints(
        self, functions: list[_SwitchingFunction], points: Array, breakpoints: Array, grid_size: int, max_count: int
    ) -> tuple[Array, Array]:
        """Merge the crossings of `functions` into `breakpoints`, and return them as `find_breakpoints` does.

        Inner functions come first in `functions`, so each one is smooth between the breakpoints found before it.
        """
        start_time = self._system.start_time
        end_time = self._system.end_time
        duration = self._system.duration
        member_count = len(points)
        has_too_many = np.zeros(member_count, bool)
        for function in functions:
            uniform_times = np.linspace(start_time, end_time, 2 if function.is_affine_in_time else grid_size)
            margins = compute_time_margin(breakpoints, duration)
            grid = np.hstack([np.tile(uniform_times, (member_count, 1)), breakpoints - margins, breakpoints + margins])
            grid = np.sort(grid.clip(start_time, end_time))
            members, times = _find_crossings(function, points, grid, max_count, has_too_many)
            columns = np.arange(members.size) - np.searchsorted(members, members)
            crossings = np.full((member_count, columns.max(initial=-1) + 1), end_time)
            crossings[members, columns] = times
            breakpoints = np.sort(np.hstack([breakpoints, crossings]))
            # Several functions may switch at the same time.
            is_duplicate = np.diff(breakpoints) <= compute_time_margin(breakpoints[:, 1:], duration) / 2
            breakpoints[:, 1:][is_duplicate] = end_time
            breakpoints = np.sort(breakpoints)[:, : (breakpoints < end_time).sum(axis=1).max()]
        return breakpoints, has_too_many


def _find_crossings(
    function: _SwitchingFunction, points: Array, grid: Array, max_count: int, has_too_many: Array
) -> tuple[Array, Array]:
    """Return the member and the time of each crossing, sorted by member, and update `has_too_many` in place.

    `grid` has a row of times for each member. Each interval whose ends have different level indices is bisected.
    """
    duration = grid[0, -1] - grid[0, 0]
    grid_members = np.repeat(np.arange(len(grid)), grid.shape[1])
    level_indices = function.find_level_indices(grid.ravel(), points[grid_members]).reshape(*grid.shape, -1)
    crossing_counts = abs(np.diff(level_indices, axis=1)).max(axis=2)
    has_too_many |= ~(crossing_counts.sum(axis=1) <= max_count)
    members, intervals = np.nonzero((crossing_counts > 0) & ~has_too_many[:, None])
    left_times = grid[members, intervals]
    right_times = grid[members, intervals + 1]
    left_levels = level_indices[members, intervals]
    right_levels = level_indices[members, intervals + 1]
    for _ in range(_MAX_BISECTIONS):
        if not (right_times - left_times > compute_time_margin(right_times, duration) / 4).any():
            break
        middle_times = left_times / 2 + right_times / 2
        middle_levels = function.find_level_indices(middle_times, points[members])
        left_levels = np.vstack([left_levels, middle_levels])
        right_levels = np.vstack([middle_levels, right_levels])
        has_crossing = (left_levels != right_levels).any(axis=1)
        members = np.tile(members, 2)[has_crossing]
        left_times = np.append(left_times, middle_times)[has_crossing]
        right_times = np.append(middle_times, right_times)[has_crossing]
        left_levels = left_levels[has_crossing]
        right_levels = right_levels[has_crossing]
    order = np.argsort(members, kind="stable")
    return members[order], right_times[order]
