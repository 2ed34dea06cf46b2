"""The thinned copies of the data that views.npz stores, so that a report needs only the result directory."""

from collections.abc import Mapping, Sequence

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.limits import MAX_PLOT_ELEMENTS


def build_data_views(
    observed_data: Sequence[Array], axes: Mapping[str, Array], problem_axis_count: int = 0
) -> dict[str, Array]:
    """Return the views of each observation `i`, whose first `problem_axis_count` axes index problems.

    `data_i` contains at most `MAX_PLOT_ELEMENTS` of the data, taken with the stride `step_i` along each axis. For one-
    or two-dimensional data, `axis_i` is the first of `axes` that has the length of their longest axis, thinned in the
    same way, and `axis_name_i` is its name.
    """
    views = {}
    for index, data in enumerate(observed_data):
        strides = _select_strides(data.shape)
        views[f"data_{index}"] = data[tuple(slice(None, None, stride) for stride in strides)]
        views[f"step_{index}"] = strides
        shape = data.shape[problem_axis_count:]
        if len(shape) not in (1, 2):
            continue
        axis_name = next((name for name, axis in axes.items() if axis.size == max(shape)), None)
        if axis_name is not None:
            stride = strides[problem_axis_count + np.argmax(shape)]
            views[f"axis_{index}"] = axes[axis_name][::stride]
            views[f"axis_name_{index}"] = np.array(axis_name)
    return views


def _select_strides(shape: Shape) -> Array:
    """Increase the stride of the longest thinned axis until at most `MAX_PLOT_ELEMENTS` elements remain."""
    strides = np.ones(len(shape), int)
    thinned_shape = np.array(shape)
    while np.prod(thinned_shape) > MAX_PLOT_ELEMENTS:
        strides[thinned_shape.argmax()] += 1
        thinned_shape = (np.array(shape) + strides - 1) // strides
    return strides
