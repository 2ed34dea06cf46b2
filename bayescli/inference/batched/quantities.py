"""The reported quantities of a batch as one vector, evaluated at many points for each problem."""

from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.graph import Node, Program, build_jvp, make_variable
from bayescli.graph.linear import concatenate, flatten
from bayescli.inference.batched.base import evaluate_in_blocks
from bayescli.inference.batched.descent import BatchModes
from bayescli.problem import Quantity


class BatchQuantities:
    """The `quantities`, which are graphs of `point`, each flattened in row-major order and concatenated.

    The last element of `point` is the index of a problem. An element that depends on a missing input is taken as 0.
    """

    def __init__(self, quantities: dict[str, Quantity], point: Node) -> None:
        self.quantities = quantities
        self._point = point
        sizes = [quantity.node.size for quantity in quantities.values()]
        self.spans = dict(zip(quantities, iter_slices(sizes), strict=True))
        self.size = sum(sizes)
        self._vector = concatenate([flatten(quantity.node) for quantity in quantities.values()])
        self._program = Program([point], [self._vector])
        self._missing_mask = np.concatenate([quantity.flat_missing_mask for quantity in quantities.values()])

    def compute_deviations(self, centres: Array, points: Array) -> Array:
        """Return the vector at `points`, shaped (problem, point, coordinate), minus that at each problem's centre.

        The result is shaped (problem, element, point).
        """
        (values,) = evaluate_in_blocks(self._program, points.reshape(-1, points.shape[2]))
        deviations = np.subtract(values.reshape(*points.shape[:2], -1).mT, self.evaluate(centres)[..., None], order="C")
        deviations[:, self._missing_mask] = 0
        return deviations

    def evaluate(self, points: Array) -> Array:
        """Return the vector at each row of `points`."""
        return evaluate_in_blocks(self._program, points)[0]

    def compute_slopes(self, modes: BatchModes) -> Array:
        """Return the derivatives of the vector along the axes of `modes`, shaped (problem, element, axis)."""
        (slopes,) = evaluate_in_blocks(self._jvp_program, modes.points[:, None], modes.padded_axes)
        return np.where(self._missing_mask[:, None], 0, slopes.mT)

    def add_noise(self, deviations: Array, points: Array, rng: np.random.Generator) -> None:
        """Add Gaussian noise to the `deviations` of each prediction of new data, which are at `points`."""
        for name, quantity in self.quantities.items():
            if not quantity.noise:
                continue
            stds = compute_noise_stds(quantity, self._point, points.reshape(-1, points.shape[2]))
            stds = np.where(quantity.flat_missing_mask, 0, stds.reshape(*points.shape[:2], -1))
            deviations[:, self.spans[name]] += stds.mT * rng.standard_normal((quantity.node.size, points.shape[1]))

    @cached_property
    def _jvp_program(self) -> Program:
        direction = make_variable(self._point.shape)
        return Program([self._point, direction], [build_jvp(self._vector, self._point, direction)])


def compute_noise_stds(quantity: Quantity, point: Node, points: Array) -> Array:
    """Return the std of the additive noise of a predicted measurement at `points`, shaped (point, *shape)."""
    assert quantity.noise
    (scales,) = evaluate_in_blocks(Program([point], [flatten(quantity.noise.scale)]), points)
    stds = quantity.noise.sampler.compute_stds(np.ones(quantity.node.size), scales)
    stds = np.broadcast_to(stds, (len(points), quantity.node.size))
    return stds.reshape(-1, *quantity.node.shape, order=quantity.noise.order)
