"""The `radon` forward model, for parallel-beam and fan-beam X-ray tomography."""

from typing import Annotated, NamedTuple, Self, override

import numpy as np
from pydantic import Field, model_validator

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.core.limits import check_shape
from bayescli.forward.base import ForwardOperator
from bayescli.geometry.ray_integrals import RayIntegralOperator
from bayescli.graph import Node
from bayescli.graph.linear import flatten, reshape
from bayescli.settings import ArraySetting, BuildContext, PositiveFloat, PositiveInt, build_validation_error

# Sines and cosines are rounded to this many decimals, so that rays at multiples of 90° are exactly parallel to an axis.
_DIRECTION_DECIMALS = 15


class FanGeometry(NamedTuple):
    """The distances that define a fan beam, in the units of the image's extent."""

    source_to_centre: float
    centre_to_detector: float


class RadonModel(ForwardOperator):
    """h is the sinogram, with shape (angles, detectors), of a parallel or fan beam that rotates about the centre of
    the image.

    With x to the right and y upward (row 0 is the top), the detector array at angle b runs along (cos b, sin b), and
    the source lies in the direction (sin b, -cos b). The path length of a ray in each cell is exact. If the image is
    not declared, its width and height equal the number of detectors.
    """

    angles: ArraySetting
    """The projection angles, in degrees."""
    detectors: PositiveInt | None = None
    """The number of detectors. The default is the number of columns of the data."""
    spacing: PositiveFloat | None = None
    """The distance between adjacent detectors, measured at the detector array. The default is the size of one cell."""
    source_to_centre: PositiveFloat | None = None
    """The distance from the source to the centre of the image. With `centre_to_detector`, it selects a fan beam."""
    centre_to_detector: Annotated[float, Field(ge=0)] | None = None
    """The distance from the centre of the image to the detector array, for a fan beam."""

    @model_validator(mode="after")
    def _check_fan_distances(self) -> Self:
        if (self.source_to_centre is None) != (self.centre_to_detector is None):
            raise build_validation_error(
                "a fan beam needs both source_to_centre and centre_to_detector. Give both or neither."
            )
        return self

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        side_length = self._get_detector_count(data_shape) or 1
        return side_length, side_length

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        if unknown.ndim != 2:
            raise SpecError(
                f"the radon model needs an image, not {describe_shape(unknown.shape)}. "
                "Give the unknown a shape with 2 axes."
            )
        with attach_key("angles"):
            angles = np.atleast_1d(context.read_array(self.angles))
            if angles.ndim != 1:
                raise SpecError(f"the value is {describe_shape(angles.shape)}. Give a list of angles in degrees.")
        detector_count = self._get_detector_count(data_shape)
        if detector_count is None:
            raise SpecError("this key is required to simulate data. Give the number of detectors.", "detectors")
        check_shape((angles.size, detector_count, 2))
        fan = None
        if self.source_to_centre is not None and self.centre_to_detector is not None:
            fan = FanGeometry(self.source_to_centre, self.centre_to_detector)
        grid = context.get_grid(unknown)
        # Data that are simulated on a finer grid use the detectors of the declared grid.
        spacing = self.spacing or (grid.declared_grid or grid).cell_sizes.min()
        operator = build_projection(unknown.shape, grid.cell_sizes, angles, detector_count, spacing, fan)
        return reshape(operator.apply_to(flatten(unknown)), (angles.size, detector_count))

    def _get_detector_count(self, data_shape: Shape | None) -> int | None:
        if self.detectors:
            return self.detectors
        return data_shape[-1] if data_shape else None


def build_projection(
    shape: Shape,
    cell_sizes: Array,
    angles: Array,
    detector_count: int,
    spacing: float,
    fan: FanGeometry | None = None,
) -> RayIntegralOperator:
    """Return the operator from a flattened image to its flattened sinogram at `angles`, in degrees.

    Rays continue beyond the detector array, so the array may be a virtual one that passes through the image.
    """
    diagonal = float(np.hypot(*(cell_sizes * shape)))
    cosines = np.round(np.cos(np.radians(angles)), _DIRECTION_DECIMALS)[:, None]
    sines = np.round(np.sin(np.radians(angles)), _DIRECTION_DECIMALS)[:, None]
    detector_direction = np.stack([cosines, sines], axis=-1)
    source_direction = np.stack([sines, -cosines], axis=-1)
    detector_offsets = spacing * (np.arange(detector_count) - (detector_count - 1) / 2)
    # The detector positions if the array passed through the centre, with shape (angle, detector, 2).
    central_points = detector_direction * detector_offsets[:, None]
    if fan:
        starts = np.broadcast_to(fan.source_to_centre * source_direction, central_points.shape)
        detector_points = central_points - fan.centre_to_detector * source_direction
        extension = (fan.source_to_centre + diagonal) / (fan.source_to_centre + fan.centre_to_detector)
        ends = starts + extension * (detector_points - starts)
    else:
        starts = central_points + diagonal * source_direction
        ends = central_points - diagonal * source_direction
    starts = starts.reshape(-1, 2)
    ends = ends.reshape(-1, 2)

    def to_cell_coordinates(points: Array) -> Array:
        """Convert (x, y) about the centre to (row, column) from the top left corner."""
        return points[:, ::-1] * [-1, 1] / cell_sizes + np.divide(shape, 2)

    return RayIntegralOperator(
        shape, to_cell_coordinates(starts), to_cell_coordinates(ends), np.linalg.norm(ends - starts, axis=1)
    )
