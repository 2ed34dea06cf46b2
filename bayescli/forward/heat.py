"""The `heat` forward model, for the backward heat problem."""

from typing import Literal, override

import numpy as np

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.core.limits import check_shape
from bayescli.forward.base import ForwardOperator
from bayescli.geometry.grid import Grid
from bayescli.graph import Node
from bayescli.graph.linear import flatten, reshape
from bayescli.linalg.bases import Basis, CosineBasis, FourierBasis, HalfCellSineBasis, SpectralBasis
from bayescli.linalg.operators import LinearOperator
from bayescli.settings import ArraySetting, BuildContext, PositiveFloat

# The eigenbasis of the Laplacian for each boundary condition.
_EIGENBASES: dict[str, type[SpectralBasis]] = {
    "insulated": CosineBasis,
    "zero": HalfCellSineBasis,
    "periodic": FourierBasis,
}


class HeatModel(ForwardOperator):
    """h is the temperature u at later `times`, where ∂u/∂t = diffusivity ∇²u and f is the initial condition."""

    times: ArraySetting
    """The measurement times, which must not be negative. For a list, h has shape (times, …)."""
    diffusivity: PositiveFloat = 1.0
    """The thermal diffusivity, in the units of `times` and of the unknown's `extent`."""
    boundary: Literal["insulated", "zero", "periodic"] = "insulated"
    """The boundary condition: no heat flux (`insulated`, Neumann), u = 0 (`zero`, Dirichlet), or `periodic`."""

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        has_time_axis = self._read_times(context).size > 1
        return data_shape[1:] if has_time_axis else data_shape

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        times = self._read_times(context)
        if not unknown.ndim:
            raise SpecError("the heat model needs an unknown that is an array. Give its shape.")
        check_shape((times.size, unknown.size))
        eigenbasis = _EIGENBASES[self.boundary](unknown.shape)
        propagator = HeatPropagator(context.get_grid(unknown), eigenbasis, self.diffusivity * times.ravel())
        return reshape(propagator.apply_to(flatten(unknown)), times.shape + unknown.shape)

    def _read_times(self, context: BuildContext) -> Array:
        with attach_key("times"):
            times = context.read_array(self.times)
            if times.ndim > 1 or (times < 0).any():
                raise SpecError(
                    f"the value is {describe_shape(times.shape)} with minimum {times.min():g}. "
                    "Give a list of non-negative times."
                )
            return times


class HeatPropagator(LinearOperator):
    """The linear map from an initial temperature on `grid` to the temperatures at several times, concatenated.

    The mode of `eigenbasis` with wave vector k is multiplied by exp(-|k|² D t), so there is no time-stepping error.
    `scaled_times` is the vector of products D t of the diffusivity and each time.
    """

    def __init__(self, grid: Grid, eigenbasis: SpectralBasis, scaled_times: Array) -> None:
        squared_wave_numbers = [
            (eigenbasis.get_frequencies(length) / cell_size) ** 2
            for length, cell_size in zip(grid.shape, grid.cell_sizes, strict=True)
        ]
        self._grid = grid
        self._eigenbasis = eigenbasis
        self._scaled_times = scaled_times
        # The shape is (time, mode).
        self._decay_factors = np.exp(-np.outer(scaled_times, eigenbasis.compute_outer_sum(squared_wave_numbers)))
        self.shape = (self._decay_factors.size, eigenbasis.size)
        self.cost_ns = (1 + len(scaled_times)) * eigenbasis.cost_ns

    @override
    def matvec(self, x: Array) -> Array:
        coefficients = self._eigenbasis.analyse(x)[..., None, :] * self._decay_factors
        return self._eigenbasis.synthesise(coefficients).reshape(*x.shape[:-1], -1)

    @override
    def rmatvec(self, y: Array) -> Array:
        coefficients = self._eigenbasis.analyse(y.reshape(y.shape[:-1] + self._decay_factors.shape))
        return self._eigenbasis.synthesise((coefficients * self._decay_factors).sum(axis=-2))

    @override
    def restrict_to_grid(self, shape: Shape) -> LinearOperator | None:
        return HeatPropagator(self._grid.crop(shape), type(self._eigenbasis)(shape), self._scaled_times)

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        is_eigenbasis = type(basis) is type(self._eigenbasis) and basis.shape == self._eigenbasis.shape
        return (self._decay_factors**2).sum(axis=0) if is_eigenbasis else None
