"""The `unknowns` block: the variable, grid, bounds and start of each unknown."""

import math

import numpy as np

from bayescli.core.arrays import Array, Shape, describe_first_index, flatten_array
from bayescli.core.errors import KeyPath, SpecError, attach_key
from bayescli.core.limits import (
    BYTES_PER_ELEMENT,
    WORK_VECTOR_COUNT,
    check_shape,
    describe_memory_shortage,
    fits_in_memory,
)
from bayescli.forward.base import ForwardOperator
from bayescli.geometry.grid import Grid
from bayescli.graph import make_variable
from bayescli.problem import Problem, Unknown
from bayescli.spec.schema import Spec, UnknownSettings
from bayescli.spec.scope import Scope


def build_unknowns(spec: Spec, scope: Scope, all_data: list[Array | None]) -> dict[str, Unknown]:
    """Add the variable and the grid of each unknown to `scope`, and return the unknowns.

    `all_data` has the data of each observation, or None where they are simulated. If the spec declares no unknown, the
    first observation determines the shape of the default unknown `f`.
    """
    settings_by_name = spec.unknowns
    if not settings_by_name:
        default_shape = _infer_default_shape(spec, scope, all_data)
        settings_by_name = {"f": UnknownSettings.model_construct(shape=list(default_shape))}
    for name, settings in settings_by_name.items():
        with attach_key("unknowns", name):
            _add_variable(name, settings, scope)
    # A forward operator supplies the extent of its operand, unless the spec gives one.
    for key, operator in _list_operators(spec):
        with attach_key(*key, "forward"):
            extent = operator.compute_domain_extent(scope)
            if extent is None:
                continue
            operand = operator.get_operand(scope)
            if operand.ndim == len(extent):
                scope.grids.setdefault(operand, Grid(operand.shape, extent))
    return {name: _build_unknown(name, settings, scope) for name, settings in settings_by_name.items()}


def check_starts(problem: Problem) -> None:
    """Raise `SpecError` if the start of an element that is not fixed lies outside its bounds."""
    for name, unknown in problem.unknowns.items():
        if unknown.start is None:
            continue
        is_outside = (unknown.start < unknown.lower) | (unknown.start > unknown.upper)
        invalid_indices = np.flatnonzero(is_outside & (unknown.lower < unknown.upper))
        if invalid_indices.size:
            index = invalid_indices[0]
            message = (
                f"{unknown.start[index]:g} is outside the range from {unknown.lower[index]:g} to "
                f"{unknown.upper[index]:g}. Move it inside the bounds, or remove it."
            )
            raise SpecError(message, "unknowns", name, "start")


def add_coordinate_arrays(problem: Problem, spec: Spec, scope: Scope) -> None:
    """Record for plots the extent of each unknown on a grid, and the mask of its cells inside the model's domain."""
    for name, unknown in problem.unknowns.items():
        if unknown.node not in scope.grids:
            continue
        grid = scope.grids[unknown.node]
        problem.coordinate_arrays[f"{name}_extent"] = grid.extent
        for _, operator in _list_operators(spec):
            if operator.get_operand(scope) is not unknown.node:
                continue
            domain_mask = operator.compute_domain_mask(scope, grid)
            if domain_mask is not None:
                problem.coordinate_arrays[f"{name}_inside"] = domain_mask


def _list_operators(spec: Spec) -> list[tuple[KeyPath, ForwardOperator]]:
    return [
        (key, settings.forward)
        for key, settings in spec.keyed_observations
        if isinstance(settings.forward, ForwardOperator)
    ]


def _infer_default_shape(spec: Spec, scope: Scope, all_data: list[Array | None]) -> Shape:
    if not all_data:
        raise SpecError("with no data, the unknowns must be declared, as in `unknowns: {f: {shape: 2}}`.", "unknowns")
    with attach_key("inputs", "f"):
        scope.check_new_name("f")
    if all_data[0] is None:
        if "f" not in spec.truth:
            raise SpecError("simulated data need the true f, as in `truth: {f: f.npy}`.", "truth")
        with attach_key("truth", "f"):
            return scope.read_array(spec.truth["f"]).shape
    key, settings = spec.keyed_observations[0]
    with attach_key(*key, "forward"):
        return settings.forward.infer_unknown_shape(scope, all_data[0].shape)


def _add_variable(name: str, settings: UnknownSettings, scope: Scope) -> None:
    shape = tuple(settings.shape)
    scope.check_new_name(name)
    check_shape(shape)
    _check_memory(math.prod(shape))
    node = make_variable(shape)
    scope.unknowns[name] = node
    if settings.extent is not None:
        with attach_key("extent"):
            scope.grids[node] = _build_grid(shape, scope.read_array(settings.extent))


def _check_memory(element_count: int) -> None:
    """Raise `SpecError` if the work vectors that every method needs do not fit in memory."""
    required_bytes = BYTES_PER_ELEMENT * WORK_VECTOR_COUNT * element_count
    if not fits_in_memory(required_bytes):
        raise SpecError(
            f"{element_count:,} elements need, by any method, {describe_memory_shortage(required_bytes)}. "
            "Use a coarser grid, or solve the problem in parts."
        )


def _build_grid(shape: Shape, extent: Array) -> Grid:
    axis_count = len(shape)
    if not axis_count or extent.shape not in ((2,), (axis_count, 2)) or (np.diff(extent) <= 0).any():
        raise SpecError(f"give [low, high], with low below high, for each of the {axis_count} axes in `shape`.")
    return Grid(shape, np.broadcast_to(extent, (axis_count, 2)))


def _build_unknown(name: str, settings: UnknownSettings, scope: Scope) -> Unknown:
    node = scope.unknowns[name]

    def read_setting(key: str) -> Array | None:
        source = getattr(settings, key)
        if source is None:
            return None
        with attach_key("unknowns", name, key):
            if not settings.shape and isinstance(source, list) and len(source) > 1:
                raise SpecError(f"'{name}' is a scalar. To make it an array, add `shape: {len(source)}`.")
            return flatten_array(scope.read_broadcast_array(source, node.shape, allow_infinite=key != "start"))

    lower = read_setting("lower")
    if lower is None:
        lower = np.broadcast_to(-np.inf, node.size)
    upper = read_setting("upper")
    if upper is None:
        upper = np.broadcast_to(np.inf, node.size)
    is_infeasible = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
    if is_infeasible.any():
        location = describe_first_index(is_infeasible.reshape(node.shape))
        raise SpecError(f"no value lies between lower and upper{location}. Put lower below upper.", "unknowns", name)
    return Unknown(name, node, lower, upper, read_setting("start"))
