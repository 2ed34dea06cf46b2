"""The `kernel` setting of a Gaussian distribution."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.covariance.kernels import KernelCovariance, build_matern_correlation, compute_squared_exponential
from bayescli.distributions.distribution import DistributionTarget, build_missing_value_error
from bayescli.geometry.grid import Grid
from bayescli.settings import ArraySetting, BuildContext, Settings, broadcast_to_axes, build_validation_error

# The initial value of an unknown length is the extent of the domain divided by this number.
_INITIAL_LENGTHS_PER_EXTENT = 10


class KernelSettings(Settings):
    """A correlation function k(r), where r is the distance between two elements divided by `length`."""

    type: Literal["exponential", "squared_exponential", "matern"]
    """`exponential` is exp(-r), and `squared_exponential` is exp(-r²/2). `matern` is the Matérn function of the order
    `nu` with the argument √(2 nu) r.
    """
    length: ArraySetting
    """The correlation length: one number, one for each axis, or [`auto`](hyperparameters.md#the-rules-for-auto)."""
    nu: Annotated[float, Field(gt=0, le=100)] | None = None
    """The order of the Matérn function. Only `matern` accepts it, and requires it. A higher order is smoother."""
    points: ArraySetting | None = None
    """One row of coordinates for each element. By default, distances are measured on the grid of the unknown."""

    @model_validator(mode="after")
    def _check_nu(self) -> Self:
        if (self.type == "matern") != (self.nu is not None):
            raise build_validation_error(
                "a matern kernel needs nu, such as 1.5, and the other kernels do not accept it.", "nu"
            )
        return self

    def build_covariance(
        self, context: BuildContext, target: DistributionTarget, std: Array, is_length_known: bool
    ) -> KernelCovariance:
        """Return the covariance of the vector of `target`, whose elements have the standard deviations `std`."""
        # The exponential kernel is the Matérn kernel of order 1/2.
        correlation = (
            compute_squared_exponential
            if self.type == "squared_exponential"
            else build_matern_correlation(self.nu or 0.5)
        )
        geometry = self._read_geometry(context, target)
        with attach_key("length"):
            length = self._read_length(context, geometry, is_length_known)
        role = "noise" if target.is_noise else "prior"
        return KernelCovariance(
            correlation,
            length,
            geometry,
            std,
            target.observed_indices,
            role,
            must_invert=target.shaped_bounds is not None,
        )

    def _read_length(self, context: BuildContext, geometry: Grid | Array, is_length_known: bool) -> Array:
        """Return the correlation length of each axis, or its initial value if it is not known."""
        if isinstance(self.length, list) and any(isinstance(item, str) for item in self.length):
            raise SpecError(
                "a list of lengths must hold numbers. Only one length for all axes can be auto or an unknown."
            )
        points = geometry.extent.T if isinstance(geometry, Grid) else geometry
        axis_count = points.shape[1]
        if is_length_known:
            return broadcast_to_axes(context.read_array(self.length), axis_count)
        extent = np.ptp(points, axis=0).max() or 1
        return np.full(axis_count, extent / _INITIAL_LENGTHS_PER_EXTENT)

    def _read_geometry(self, context: BuildContext, target: DistributionTarget) -> Grid | Array:
        """Return the grid of `target`, or the coordinates of its observed elements, shaped (size, dimension)."""
        if self.points is None:
            if len(target.unknown_shapes) > 1 or not target.node.ndim:
                raise SpecError(
                    "there is no single grid to measure distances on. Give `points`, or one unknown with a shape."
                )
            return target.grid
        size = target.node.size
        with attach_key("points"):
            points = context.read_array(self.points, allow_missing=target.observed_mask is not None)
            if points.ndim not in (1, 2) or len(points) != size:
                raise SpecError(
                    f"the value is {describe_shape(points.shape)}. "
                    f"Give a row of coordinates for each of the {size} elements."
                )
            points = points.reshape(size, -1)
            if target.observed_indices is not None:
                points = points[target.observed_indices]
            if np.isnan(points).any():
                raise build_missing_value_error("the array")
            return points
