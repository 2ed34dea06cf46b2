"""The `rays` forward model, for straight-ray tomography with an arbitrary geometry."""

from typing import override

import numpy as np
from pydantic import Field

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.forward.base import ForwardOperator
from bayescli.geometry.ray_integrals import RayIntegralOperator
from bayescli.graph import Node
from bayescli.graph.linear import flatten
from bayescli.settings import ArraySetting, ArraySource, BuildContext


class RayModel(ForwardOperator):
    """h is the line integral of f along each straight ray, in 2 or 3 dimensions. The path length of a ray in each cell
    is exact.
    """

    start: ArraySetting = Field(alias="from")
    """The start points: a row of coordinates, in axis order, for each ray, or one row for all rays."""
    to: ArraySetting
    """The end points, in the same form as `from`."""

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        if unknown.ndim not in (2, 3):
            raise SpecError(
                f"the rays model needs an unknown with 2 or 3 axes, not {describe_shape(unknown.shape)}. "
                "Give its shape."
            )
        starts = _read_points(context, "from", self.start, unknown.ndim)
        ends = _read_points(context, "to", self.to, unknown.ndim)
        if len(starts) != len(ends) and 1 not in (len(starts), len(ends)):
            raise SpecError(
                f"`to` has {len(ends)} rows, but `from` has {len(starts)}. Give one row for each ray.", "to"
            )
        starts, ends = np.broadcast_arrays(starts, ends)
        grid = context.get_grid(unknown)
        origin = grid.extent[:, 0]
        lengths = np.linalg.norm(ends - starts, axis=1)
        operator = RayIntegralOperator(
            unknown.shape, (starts - origin) / grid.cell_sizes, (ends - origin) / grid.cell_sizes, lengths
        )
        if not operator.matvec(np.ones(unknown.size)).any():
            raise SpecError("no ray crosses the domain of the unknown. Give its `extent` in the units of the rays.")
        return operator.apply_to(flatten(unknown))


def _read_points(context: BuildContext, key: str, source: ArraySource, axis_count: int) -> Array:
    """Return the coordinates in the setting `key`, with shape (point count, `axis_count`)."""
    with attach_key(key):
        points = np.atleast_2d(context.read_array(source, squeeze=False))
        if points.shape[1:] != (axis_count,):
            raise SpecError(
                f"the value is {describe_shape(points.shape)}. Give a row of {axis_count} coordinates for each ray."
            )
        return points
