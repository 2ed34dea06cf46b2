"""The one- and two-dimensional slices through an array that are plotted as curves and images."""

from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array, Shape, squeeze_shape
from bayescli.report.abscissas import Abscissa

# A matrix with at most this many rows or columns is plotted as one curve for each, instead of as an image.
_MAX_CURVE_COUNT = 4


@dataclass(frozen=True)
class ArraySlice:
    """A line or a plane through the array called `name`, which `index` selects."""

    name: str
    index: tuple[int | slice, ...]
    shape: Shape
    axis_labels: list[str]
    # Shape (len(shape), 2): the outer edges of the first and the last cell along each axis.
    edges: Array
    # Which cells of the slice are inside the domain, or None if all are.
    inside_mask: Array | None
    # The stride with which each axis of the array was thinned, by which `label` scales the indices.
    strides: Array | int = 1
    # The coordinates of the elements of a line, if they are not the centres of equal cells.
    positions: Array | None = None

    @property
    def label(self) -> str:
        """The name of the array, with the index in NumPy's notation unless the slice is the entire array."""
        if len(self.index) == len(self.shape):
            return self.name
        strides = np.broadcast_to(self.strides, len(self.index))
        subscripts = [
            ":" if isinstance(axis_index, slice) else str(axis_index * stride)
            for axis_index, stride in zip(self.index, strides, strict=True)
        ]
        return f"{self.name}[{', '.join(subscripts)}]"

    @property
    def is_image(self) -> bool:
        """Whether the slice is two-dimensional."""
        return len(self.shape) == 2

    @property
    def coordinates(self) -> Array:
        """The horizontal coordinate of each element of a line."""
        if self.positions is not None:
            return self.positions
        return np.linspace(self.edges[0, 0], self.edges[0, 1], 2 * self.shape[0] + 1)[1::2]

    def with_abscissa(self, abscissa: Abscissa | None) -> ArraySlice:
        """Return the slice with `abscissa` as its axis if it is a line of the same length, and otherwise unchanged."""
        if abscissa is None or abscissa.values.shape != self.shape:
            return self
        return replace(self, axis_labels=[abscissa.name], positions=abscissa.values)

    def extract(self, values: Array) -> Array:
        """Return the slice of `values`, with NaN outside the domain. Any leading batch axes are preserved."""
        selected = values[..., *self.index]
        return selected if self.inside_mask is None else np.where(self.inside_mask, selected, np.nan)


def build_slices(
    name: str, shape: Shape, extent: Array | None = None, inside_mask: Array | None = None, is_y_up: bool = False
) -> list[ArraySlice]:
    """Return the slices to plot: an entire vector or image, each curve of a thin matrix, or central planes.

    `extent`, of shape (len(shape), 2), gives the coordinate range of each axis. If `is_y_up`, row 0 of an image is at
    the upper end of that range.
    """
    edges = build_index_edges(shape) if extent is None else extent.copy()
    axis_label = "index" if extent is None else "position"
    axis_labels = [f"{axis_label} on axis {axis}" for axis in range(len(shape))] if len(shape) > 1 else [axis_label]
    if is_y_up and extent is not None and len(shape) == 2:
        edges[0] = extent[0, ::-1]
        axis_labels = ["y", "x"]
    slices = []
    for index in _select_indices(shape):
        free_axes = [axis for axis, axis_index in enumerate(index) if isinstance(axis_index, slice)]
        slices.append(
            ArraySlice(
                name=name,
                index=index,
                shape=tuple(shape[axis] for axis in free_axes),
                axis_labels=[axis_labels[axis] for axis in free_axes],
                edges=edges[free_axes],
                inside_mask=None if inside_mask is None else inside_mask[index],
            )
        )
    return slices


def build_index_edges(shape: Shape) -> Array:
    """Return the edges, of shape (len(shape), 2), that centre each cell on its index."""
    return np.array([[-0.5, length - 0.5] for length in shape])


def _select_indices(shape: Shape) -> list[tuple[int | slice, ...]]:
    """Return the index of each slice to plot. An axis that is neither plotted nor enumerated is cut at its centre."""

    def build_index(free_axes: list[int], fixed_indices: dict[int, int]) -> tuple[int | slice, ...]:
        return tuple(
            slice(None) if axis in free_axes else fixed_indices.get(axis, length // 2)
            for axis, length in enumerate(shape)
        )

    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if not long_axes:
        return [build_index([0], {})]
    axes_by_length = sorted(long_axes, key=shape.__getitem__)
    shortest_axis = axes_by_length[0]
    if len(long_axes) == 2 and shape[shortest_axis] <= _MAX_CURVE_COUNT < max(squeeze_shape(shape)):
        return [build_index(axes_by_length[1:], {shortest_axis: curve}) for curve in range(shape[shortest_axis])]
    if len(long_axes) <= 2:
        return [build_index(long_axes, {})]
    first, second, third = sorted(axes_by_length[-3:])
    planes = [[second, third], [first, third], [first, second]]
    wide_planes = [plane for plane in planes if min(shape[axis] for axis in plane) > _MAX_CURVE_COUNT]
    return [build_index(plane, {}) for plane in (wide_planes if wide_planes else planes)]
