"""Selection of the horizontal axis for the data and the predictions, where one is more informative than the index."""

from typing import Any, NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.output.stored_result import Results
from bayescli.report.stored_spec import build_document, build_partial_spec, get_observation_settings


class Abscissa(NamedTuple):
    """The label of a horizontal axis, and the coordinate of each plotted element."""

    name: str
    values: Array


def find_data_abscissa(results: Results, observation_index: int) -> Abscissa | None:
    """Return the forward model's `times`, or else the input that was stored with the data, thinned like the data."""
    spec = results.summary["spec"]
    times = get_observation_settings(spec, observation_index)["forward"].get("times")
    stored_name = _get_stored_axis_name(results, observation_index)
    if times is not None and times != stored_name:
        abscissa = _evaluate_abscissa(results, _get_times_label(results, times), times)
        if abscissa is not None:
            # Time is the first axis of the data of one problem.
            time_axis = 1 if spec.get("each") else 0
            strides = results.views[f"step_{observation_index}"]
            if strides.size <= time_axis:
                return None
            return Abscissa(abscissa.name, abscissa.values[:: strides[time_axis]])
    if stored_name and _is_common_to_all_problems(results, stored_name):
        return Abscissa(stored_name, results.views[f"axis_{observation_index}"])
    return None


def find_prediction_abscissa(results: Results, observation_index: int) -> Abscissa | None:
    """Return the abscissa of the data, or else an input that `predict` replaces. It must be strictly monotonic."""
    document = build_document(results)
    forward = get_observation_settings(document.values, observation_index)["forward"]
    replaced_inputs = document.values["predict"]
    data_source = forward.get("times", _get_stored_axis_name(results, observation_index))
    model_inputs = document.find_required_inputs(forward)
    candidates = [(name, source) for name, source in replaced_inputs.items() if name in model_inputs]
    # The replacement for the abscissa of the data is preferred to any other input.
    candidates.sort(key=lambda candidate: candidate[0] != data_source)
    if data_source is not None and not replaced_inputs.keys() & document.find_required_inputs(data_source):
        candidates.insert(0, (_get_times_label(results, data_source), data_source))
    for name, source in candidates:
        abscissa = _evaluate_abscissa(results, name, source)
        if abscissa is not None and _is_strictly_monotonic(abscissa.values):
            return abscissa
    return None


def _is_strictly_monotonic(values: Array) -> bool:
    differences = np.diff(values)
    return bool((differences > 0).all() or (differences < 0).all())


def _get_stored_axis_name(results: Results, observation_index: int) -> str | None:
    name = results.views.get(f"axis_name_{observation_index}")
    return None if name is None else str(name)


def _get_times_label(results: Results, source: Any) -> str:
    """Return `source` if it is the name of an input, and otherwise "time"."""
    return source if isinstance(source, str) and source in results.summary["spec"].get("inputs", {}) else "time"


def _is_common_to_all_problems(results: Results, source: Any) -> bool:
    """Return whether `source` needs no input that `each` varies. Such an input is stored for only one problem."""
    document = build_document(results)
    return document.find_required_inputs(source).keys().isdisjoint(document.values.get("each", ()))


def _evaluate_abscissa(results: Results, name: str, source: Any) -> Abscissa | None:
    """Evaluate the array setting `source`, or return None if that is impossible or the result is not a vector."""
    if not _is_common_to_all_problems(results, source):
        return None
    try:
        spec, scope = build_partial_spec(results, {"predict": {name: source}})
        assert spec.predict
        values = scope.read_array(spec.predict[name])
    except SpecError:
        return None
    return Abscissa(name, values) if values.ndim == 1 and values.size > 1 else None
