"""The Gaussian smoothness prior, and the `spacing` setting that it shares with total variation."""

from typing import Annotated, Any, Literal, override

import numpy as np
from pydantic import PlainValidator

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.covariance.differences import DifferenceCovariance
from bayescli.distributions.distribution import DistributionTarget
from bayescli.distributions.field import GaussianField, build_hyperparameter
from bayescli.distributions.terms import GaussianTerm
from bayescli.geometry.grid import Grid
from bayescli.settings import (
    ArraySetting,
    BuildContext,
    require_positive,
    require_positive_scalar,
    validate_array_source,
)

# Coordinates are equally spaced if their distances vary by less than this fraction of the mean distance.
_UNIFORM_SPACING_TOLERANCE = 1e-10


def _validate_spacing(value: object) -> Any:
    return [validate_array_source(item) for item in value] if isinstance(value, list) else validate_array_source(value)


Spacing = Annotated[Any, PlainValidator(_validate_spacing)]


class Smoothness(GaussianField):
    """The density exp(-Σ d² / (2 std²)), where d are the [differences](spec.md#differences) of f - `mean` between
    neighbouring elements.
    """

    std: ArraySetting
    """The typical magnitude of a difference: one number, or [`auto`](hyperparameters.md#the-rules-for-auto)."""
    order: Literal[1, 2] = 1
    """The order of the differences: 1 penalises slope, and 2 penalises curvature."""
    boundary: Literal["free", "reflect", "zero", "periodic"] = "free"
    """The boundary condition. `free` assumes nothing, and uses only the differences that fit inside the array."""
    spacing: Spacing = None
    """The step or the coordinates of each axis. With it, the differences approximate derivatives in its units."""

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> GaussianTerm:
        shape = target.node.shape
        if len(target.unknown_shapes) > 1 or max(shape, default=0) <= self.order:
            raise SpecError(
                f"smoothness applies to one unknown with more than {self.order} elements along an axis. "
                "Give that unknown a `shape`, and list this prior under its name only."
            )
        with attach_key("spacing"):
            steps = read_grid_steps(context, target.grid, self.spacing)
        term = self.build_centred_term(context, target, DifferenceCovariance(shape, steps, self.order, self.boundary))
        term.scale_hyperparameter = build_hyperparameter(context, target, self.std, "std")
        if not term.scale_hyperparameter:
            with attach_key("std"):
                term.scale = require_positive_scalar(context.read_array(self.std))
        return self.add_truncation_normaliser(term, target)


def read_grid_steps(context: BuildContext, grid: Grid, spacing: Any) -> list[Array]:
    """Return, for each axis, either one distance between neighbours or all of them.

    Without `spacing`, the distances are the cell widths of `grid` divided by the smallest one.
    """
    if spacing is None:
        return list((grid.cell_sizes / grid.cell_sizes.min())[:, None])
    axis_count = len(grid.shape)
    sources = spacing if isinstance(spacing, list) and len(spacing) == axis_count else [spacing] * axis_count
    axes = zip(sources, grid.shape, strict=True)
    return [_compute_distances(context.read_array(source), length) for source, length in axes]


def _compute_distances(values: Array, length: int) -> Array:
    """Return the distances along an axis of `length` elements, from `values`: a step or the coordinates."""
    if values.size == 1:
        return require_positive(values.reshape(1))
    if values.shape != (length,):
        raise SpecError(
            f"the value is {describe_shape(values.shape)}. For each axis, give a step or the {length} coordinates."
        )
    distances = np.diff(values) * np.sign(values[-1] - values[0])
    if (distances <= 0).any():
        raise SpecError("the coordinates are not strictly increasing or decreasing. Sort them, and remove duplicates.")
    is_uniform = np.ptp(distances) < _UNIFORM_SPACING_TOLERANCE * distances.mean()
    return distances.mean(keepdims=True) if is_uniform else distances
