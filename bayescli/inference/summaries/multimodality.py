"""The separate modes that Markov chains have visited, and the checks on whether those modes can be weighed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.result import Check, Estimate, Note, NoteCode

# The draws are thinned to about this many. At most this many numbers, from the first elements, are examined.
_MAX_DRAW_COUNT = 20_000
_MAX_NUMBER_COUNT = 2_000_000
# The distinct values of an element are divided into up to this many cells of equal probability, each of at least this
# many values. A peak spans this many cells.
_MAX_CELL_COUNT = 300
_MIN_CELL_SIZE = 12
_PEAK_CELL_COUNT = 3
# Two peaks are separate modes if the density between them is below this fraction of the lower one's.
_MAX_VALLEY_RATIO = 0.15
# Combinations of the elements' modes that have less than the first probability are attributed to the nearest other
# one, if the others have the second in total. They are then the tails of a mode that cross a valley.
_MIN_MODE_MASS = 0.01
_MIN_MAJOR_MASS = 0.8
# The chains must cross the valleys of each element this many times in all.
_MIN_CROSSING_COUNT = 20
# Tempering must carry this many points from its reference distribution to the posterior.
_MIN_ROUND_TRIP_COUNT = 200
# The numbers of modes and of elements in the diagnostics, and in the note.
_MAX_REPORTED_MODES = 32
_MAX_REPORTED_ELEMENTS = 32
_MAX_SHOWN_MODES = 4
_MAX_SHOWN_ELEMENTS = 4


def report_separate_modes(
    estimate: Estimate, draws: Array, origin: Array, indices: Array, format_name: Callable[[int], str]
) -> None:
    """Add a note, the diagnostics `mode_summary` and the check `modes`, if the draws form separate modes.

    `draws` is shaped (chain, draw, element) and is relative to `origin`. The elements `indices` are examined.
    """
    draws = draws[:, :: max(draws.shape[0] * draws.shape[1] // _MAX_DRAW_COUNT, 1)]
    indices = indices[: _MAX_NUMBER_COUNT // (draws.shape[0] * draws.shape[1])]
    valleys = {index: _find_valleys(draws[..., index]) for index in indices.tolist()}
    split_indices = [index for index, positions in valleys.items() if positions.size]
    if not split_indices:
        return
    labels = np.stack([np.searchsorted(valleys[index], draws[..., index]) for index in split_indices], axis=-1)
    crossing_counts = np.count_nonzero(np.diff(labels, axis=1), axis=(0, 1))
    slowest_name = format_name(split_indices[crossing_counts.argmin()])
    estimate.checks.append(_check_crossings(int(crossing_counts.min()), slowest_name))

    assignments = _assign_modes(labels.reshape(-1, len(split_indices)))
    masses = np.bincount(assignments) / assignments.size
    reported_indices = split_indices[:_MAX_REPORTED_ELEMENTS]
    names = [format_name(index) for index in reported_indices]
    values = (draws[..., reported_indices] + origin[..., reported_indices]).reshape(assignments.size, -1)
    modes = [
        {
            "mass": float(masses[mode]),
            "mean": dict(zip(names, values[assignments == mode].mean(axis=0).tolist(), strict=True)),
            "std": dict(zip(names, values[assignments == mode].std(axis=0).tolist(), strict=True)),
        }
        for mode in np.argsort(-masses, kind="stable")[:_MAX_REPORTED_MODES]
    ]
    estimate.diagnostics["mode_summary"] = {"count": masses.size, "modes": modes}
    estimate.notes.append(_create_note(modes, masses.size))


def _find_valleys(draws: Array) -> Array:
    """Return the positions at which the density of `draws` is far below that of a peak on each side."""
    # The repeated values of rejected proposals would look like peaks.
    values = np.unique(draws[np.isfinite(draws)])
    cell_count = min(values.size // _MIN_CELL_SIZE, _MAX_CELL_COUNT)
    if cell_count <= 2 * _PEAK_CELL_COUNT:
        return np.zeros(0)
    edge_indices = np.linspace(0, values.size - 1, cell_count + 1).astype(int)
    edges = values[edge_indices]
    widths = np.diff(edges)
    peak_widths = (edges[_PEAK_CELL_COUNT:] - edges[:-_PEAK_CELL_COUNT]) / _PEAK_CELL_COUNT
    valleys = []
    segments = [(0, cell_count)]
    while segments:
        first, end = segments.pop()
        cells = np.arange(first + _PEAK_CELL_COUNT, end - _PEAK_CELL_COUNT)
        if not cells.size:
            continue
        left_widths = np.minimum.accumulate(peak_widths[cells - _PEAK_CELL_COUNT])
        right_widths = np.minimum.accumulate(peak_widths[cells + 1][::-1])[::-1]
        ratios = np.maximum(left_widths, right_widths) / widths[cells]
        if ratios.min() < _MAX_VALLEY_RATIO:
            cell = cells[ratios.argmin()]
            members = values[edge_indices[cell] : edge_indices[cell + 1] + 1]
            gap = np.diff(members).argmax()
            valleys.append(members[gap : gap + 2].mean())
            segments += [(first, cell), (cell + 1, end)]
    return np.sort(valleys)


def _assign_modes(labels: Array) -> Array:
    """Return the index of each draw's mode, from `labels`, which holds the mode of each of its elements."""
    combinations, assignments, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    is_major = counts >= _MIN_MODE_MASS * len(labels)
    if labels.shape[1] == 1 or counts[is_major].sum() < _MIN_MAJOR_MASS * len(labels):
        return assignments
    distances = np.array([(combinations != major).sum(axis=1) for major in combinations[is_major]])
    return distances.argmin(axis=0)[assignments]


def _create_note(modes: list[dict[str, Any]], mode_count: int) -> Note:
    descriptions = []
    for mode in modes[:_MAX_SHOWN_MODES]:
        assignments = [f"{name} = {_format_location(mean, mode['std'][name])}" for name, mean in mode["mean"].items()]
        descriptions.append(f"{mode['mass']:.1%} of the mass at {format_list(assignments, _MAX_SHOWN_ELEMENTS)}")
    if mode_count > _MAX_SHOWN_MODES:
        descriptions.append(f"the rest in {mode_count - _MAX_SHOWN_MODES:,} more")
    message = (
        f"the mean and std average {mode_count:,} separate modes, so the mean may be an improbable value: "
        f"{'; '.join(descriptions)}. To describe one mode, set bounds that contain only that mode."
    )
    return Note(NoteCode.MULTIPLE_MODES, message)


def _format_location(mean: float, std: float) -> str:
    """Return `mean` to the first two digits of `std`."""
    digit_count = np.ceil(np.log10(max(abs(mean) / std, 1))) + 2 if std else 6
    return f"{mean:.{int(digit_count)}g}"


def _check_crossings(crossing_count: int, name: str) -> Check:
    figures = {"crossings": crossing_count}
    if crossing_count >= _MIN_CROSSING_COUNT:
        return Check("modes", True, f"the chains moved between the modes at least {crossing_count:,} times", figures)
    message = (
        f"the chains are in separate modes of {name}, and moved between them only {crossing_count} times, so the "
        "masses of those modes are unknown. Set bounds that contain one mode, or use `method: tempering`."
    )
    return Check("modes", False, message, figures, "modes_not_crossed")


def check_unlisted_modes(round_trip_count: int | None) -> Check:
    """Return the check `modes` for a search that did not list all modes. `round_trip_count` is tempering's, if used."""
    cause = "the posterior has more modes than the search could list"
    hint = "Narrow the bounds or the priors so that they contain fewer modes"
    if round_trip_count is None:
        message = f"{cause}, and this sampler cannot weigh them. {hint}, or use `method: tempering`."
        return Check("modes", False, message, code="modes_unlisted")
    figures = {"round_trips": round_trip_count}
    if round_trip_count >= _MIN_ROUND_TRIP_COUNT:
        return Check("modes", True, f"tempering weighed the modes in {round_trip_count:,} round trips", figures)
    message = (
        f"{cause}, and tempering made {round_trip_count} round trips where {_MIN_ROUND_TRIP_COUNT} are needed to weigh "
        f"them. {hint}, or increase `ess`."
    )
    return Check("modes", False, message, figures, "modes_unlisted")


def create_unsearched_check(names: str) -> Check:
    """Return the failed check `modes`, for the elements `names` along which the basins could not all be searched."""
    message = (
        f"the density has too many local maxima along {names} to find or weigh them all, as for a frequency or a phase "
        "with a very wide or flat prior. Give narrower bounds or priors."
    )
    return Check("modes", False, message, code="modes_unsearched")
