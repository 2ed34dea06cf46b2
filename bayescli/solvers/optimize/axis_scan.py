"""The local minima of the energy along coordinate axes through a point, with all other elements fixed."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.posterior.objective import Objective

# The signed distances along an axis, in stds. Their ratio of 1.3 separates a second well from the barrier before it.
_DISTANCES = np.geomspace(1, 1e8, 72)
_OFFSETS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
# In energy. A local minimum must be this much below one neighbour, plus this fraction of its energy.
_MIN_DEPTH = 1e-3
_MIN_RELATIVE_DEPTH = 1e-9
# The number of the lowest minima on each axis that are returned.
_MINIMA_PER_AXIS = 3
# Each round of the refinement of a minimum samples its bracket at these fractions, and shrinks it fourfold.
_BRACKET_FRACTIONS = np.linspace(0, 1, 9)
_MAX_REFINEMENT_ROUNDS = 16
# In stds. The refinement ends at this width of the bracket.
_BRACKET_TOLERANCE = 0.01
# The number of elements of all points in one call of the objective.
_BLOCK_ELEMENT_COUNT = 2**20


@dataclass(frozen=True)
class AxisMinima:
    """Local minima, in each of which element `indices[k]` of a point is `positions[k]` and the energy `values[k]`."""

    indices: Array
    positions: Array
    values: Array
    # The number of local minima that were seen along each element, excluding the point itself.
    counts: Array


def count_affordable_axes(objective: Objective, budget_ns: float) -> int:
    """Return the number of elements that `find_axis_minima` can scan within `budget_ns`."""
    return int(budget_ns / (_OFFSETS.size * (objective.program.cost_ns + objective.size)))


def replace_elements(point: Array, indices: Array, positions: Array) -> Array:
    """Return a copy of `point` for each of `indices`, in which that element has its value in `positions`."""
    points = np.tile(point, (len(indices), 1))
    points[np.arange(len(indices)), indices] = positions
    return points


def evaluate_along_axes(objective: Objective, point: Array, indices: Array, positions: Array) -> Array:
    """Return the energy with element `indices[k]` of `point` at each of `positions[k]`, shaped like `positions`."""
    flat_indices = np.repeat(indices, positions.shape[1])
    flat_positions = positions.ravel()
    values = np.empty(positions.size)
    for span in iter_blocks(positions.size, point.size, _BLOCK_ELEMENT_COUNT):
        values[span] = objective.evaluate(replace_elements(point, flat_indices[span], flat_positions[span]))
    return values.reshape(positions.shape)


def find_axis_minima(objective: Objective, point: Array, stds: Array, indices: Array) -> AxisMinima:
    """Scan the elements `indices` from the mode `point`, whose widths are `stds`, and return the lowest minima."""
    positions = point[indices, None] + stds[indices, None] * _OFFSETS
    positions = np.clip(positions, objective.lower[indices, None], objective.upper[indices, None])
    profiles = evaluate_along_axes(objective, point, indices, positions)
    interior = profiles[:, 1:-1]
    neighbours = np.array([profiles[:, :-2], profiles[:, 2:]])
    min_depths = _MIN_DEPTH + _MIN_RELATIVE_DEPTH * abs(interior)
    is_minimum = (interior <= neighbours.min(axis=0)) & (interior < neighbours.max(axis=0) - min_depths)
    # The energy also stops falling where an axis reaches a bound or a plateau. The former is a minimum.
    is_on_bound = (positions[:, 1:-1] == positions[:, :-2]) | (positions[:, 1:-1] == positions[:, 2:])
    is_minimum &= is_on_bound | (interior < neighbours.min(axis=0) - _MIN_RELATIVE_DEPTH * abs(interior))
    is_minimum &= abs(positions[:, 1:-1] - point[indices, None]) > stds[indices, None] * _DISTANCES[1]
    counts = np.zeros(point.size, int)
    counts[indices] = is_minimum.sum(axis=1)
    ranks = np.where(is_minimum, interior, np.inf).argsort(axis=1).argsort(axis=1)
    rows, columns = np.nonzero(is_minimum & (ranks < _MINIMA_PER_AXIS))
    brackets = np.column_stack([positions[rows, columns], positions[rows, columns + 2]])
    return AxisMinima(indices[rows], *_refine_minima(objective, point, stds, indices[rows], brackets), counts)


def _refine_minima(
    objective: Objective, point: Array, stds: Array, indices: Array, brackets: Array
) -> tuple[Array, Array]:
    """Return the position and the energy of a minimum within each of `brackets`, which is shaped (minimum, 2)."""
    rows = np.arange(len(indices))
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        positions = brackets[:, :1] + np.diff(brackets) * _BRACKET_FRACTIONS
        values = evaluate_along_axes(objective, point, indices, positions)
        best = values.argmin(axis=1)
        brackets = np.take_along_axis(positions, np.clip(best[:, None] + [-1, 1], 0, positions.shape[1] - 1), axis=1)
        if np.all(np.diff(brackets)[:, 0] < _BRACKET_TOLERANCE * stds[indices]):
            break
    return positions[rows, best], values[rows, best]
