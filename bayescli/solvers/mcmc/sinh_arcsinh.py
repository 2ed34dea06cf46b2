"""An elementwise change of coordinates that shortens a long tail, which steps of a fixed size would explore slowly."""

from dataclasses import dataclass
from itertools import product
from typing import Annotated

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array

# The grid of parameters that is searched for each element.
SKEW_GRID = np.linspace(-1.2, 1.2, 13)
POWER_GRID = (1.0, 0.8, 0.6)
# In nats per draw, for a unit departure from the identity. It keeps noise from selecting a transform.
DEPARTURE_PENALTY = 0.005


@serialisable("sinh_arcsinh")
@dataclass
class SinhArcsinhTransform:
    """The sinh-arcsinh transform of Jones and Pewsey (2009), scaled to keep `centre` fixed with a derivative of 1.

    Up to that affine scaling, it maps x to sinh(power * arcsinh((x - centre) / width) - skew).
    """

    centre: Annotated[Array, Stored("centre")]
    width: Annotated[Array, Stored("width")]
    skew: Annotated[Array, Stored("skew")]
    power: Annotated[Array, Stored("power")]

    @property
    def _gain(self) -> Array:
        return self.width / (self.power * np.cosh(self.skew))

    def apply(self, points: Array) -> Array:
        """Transform `points`, whose last axis holds the elements."""
        angles = self.power * np.arcsinh((points - self.centre) / self.width) - self.skew
        return self.centre + self._gain * (np.sinh(angles) + np.sinh(self.skew))

    def invert(self, transformed: Array) -> tuple[Array, Array, Array]:
        """Return the points x, and dx/dy and d(log dx/dy)/dy at y = `transformed`."""
        gain = self._gain
        sines = (transformed - self.centre) / gain - np.sinh(self.skew)
        angles = (np.arcsinh(sines) + self.skew) / self.power
        cosines = np.sqrt(1 + sines**2)
        angle_derivatives = 1 / (self.power * gain * cosines)
        points = self.centre + self.width * np.sinh(angles)
        derivatives = self.width * np.cosh(angles) * angle_derivatives
        return points, derivatives, angle_derivatives * (np.tanh(angles) - self.power * sines / cosines)


def fit_sinh_arcsinh(points: Array) -> SinhArcsinhTransform:
    """Choose the transform that makes each column of `points` most nearly Gaussian, by penalised likelihood."""
    centre = np.median(points, axis=0)
    width = 2 * points.std(axis=0) + 1e-300
    parameters = np.array(list(product(SKEW_GRID, POWER_GRID)))
    losses = []
    for skew, power in parameters:
        transform = SinhArcsinhTransform(centre, width, skew, power)
        transformed = transform.apply(points)
        log_jacobians = np.log(transform.invert(transformed)[1]).mean(axis=0)
        penalty = DEPARTURE_PENALTY * (abs(skew) + 1 - power)
        losses.append(np.log(transformed.std(axis=0)) + log_jacobians + penalty)
    skews, powers = parameters[np.nan_to_num(losses, nan=np.inf).argmin(axis=0)].T
    return SinhArcsinhTransform(centre, width, skews, powers)
