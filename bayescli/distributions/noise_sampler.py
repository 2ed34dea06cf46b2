"""The interface that draws new measurements, for simulated data and for the posterior predictive distribution."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayescli.core.arrays import Array, Order
from bayescli.graph import Node


class NoiseSampler(ABC):
    """The distribution of a measurement, conditional on its centre and its scale.

    A centre is the mean of the measurement, or its median if the noise is multiplicative or has no mean. MAP and ML
    report it as `predict_data`, so a sampler must not take another parameter, such as a probability, as its centre.

    `centres` has the shape (draw, datum) or (datum,), and `scales` broadcasts to that shape.
    """

    @abstractmethod
    def draw_data(self, centres: Array, scales: Array, rng: np.random.Generator) -> Array:
        """Draw one set of measurements for each row of `centres`."""

    @abstractmethod
    def compute_stds(self, centres: Array, scales: Array) -> Array:
        """Return the standard deviation of each measurement."""

    def build_covariance(self, stds: Array) -> Array:
        """Return the dense covariance of measurements whose standard deviations are the vector `stds`."""
        return np.diag(stds**2)

    @property
    def is_gaussian(self) -> bool:
        """Whether predictive intervals follow from normal quantiles. If not, they are estimated from draws."""
        return False

    @property
    def is_multiplicative(self) -> bool:
        """Whether the noise is added to the logarithm of the centre."""
        return False

    @property
    def is_independent(self) -> bool:
        """Whether the measurements are independent. A sampler that is not Gaussian must have independent ones."""
        return True

    def select_data(self, span: slice) -> Self:
        """Return the sampler of the data in `span`. Override this if the sampler stores a parameter for each datum."""
        return self

    def clip_centres(self, centres: Array) -> Array:
        """Return `centres`, which were drawn from a Gaussian approximation, projected onto their valid range."""
        return centres

    def check_centres(self, centres: Array) -> None:  # noqa: B027
        """Raise a `SpecError` if data cannot be simulated at the true `centres`."""

    def with_length(self, length: float) -> Self:
        """Return the sampler with this correlation length. Only noise with a kernel has one."""
        raise NotImplementedError


@dataclass(eq=False)
class NoiseModel:
    """A noise sampler with the graphs of its parameters, which depend on the unknowns and are flattened in `order`."""

    sampler: NoiseSampler
    # The centre is the prediction plus `shift`, or `shift` itself if `shift_includes_prediction`.
    shift: Node
    scale: Node
    order: Order = "C"
    shift_includes_prediction: bool = False
    # The dotted spec keys of a scale and of a correlation length that are `auto`.
    auto_scale_key: str | None = None
    auto_length_key: str | None = None
    # A correlation length that depends on unknowns.
    length: Node | None = None

    def resolve_auto_values(self, tuned_values: Mapping[str, float]) -> tuple[float, NoiseSampler]:
        """Return the factor that multiplies `scale`, and the sampler, at the values that were found for `auto`."""
        sampler = self.sampler
        if self.auto_length_key:
            sampler = sampler.with_length(tuned_values[self.auto_length_key])
        scale_factor = tuned_values[self.auto_scale_key] if self.auto_scale_key else 1.0
        return scale_factor, sampler
