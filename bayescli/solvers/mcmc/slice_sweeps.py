"""Gibbs kernels for bounded targets: slice steps along lines, on each of which the conditional energy is a parabola."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.solvers.mcmc.gaussian_sweeps import ChainScaling, ConditionalSweep, measure_bandwidth
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS

# The directions of the lines: single elements, and the first and second differences, which a blur hardly constrains.
STENCILS = [1], [1, -1], [1, -2, 1]
# Newton's method for the barrier problem ends at this squared decrement. A step goes at most this fraction of the way
# to a bound.
MAX_NEWTON_ITERATIONS = 200
NEWTON_TOLERANCE = 0.01
MAX_BOUNDARY_FRACTION = 0.7


def _draw_slice(slope: Array, curvature: Array, scaling: ChainScaling, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the interval of t in which slope * t + curvature * t**2 / 2 is below an exponential variate.

    Chains are on the last axis, and the mean of that variate is the temperature of each.
    """
    twice_height = 2 * scaling.temperatures[:, 0] * rng.standard_exponential(slope.shape)
    # This form of the quadratic formula has no cancellation.
    stable_sum = np.copysign(np.sqrt(slope * slope + curvature * twice_height), slope) + slope
    uphill = twice_height / stable_sum
    downhill = -stable_sum / curvature
    return np.minimum(uphill, downhill), np.maximum(uphill, downhill)


def _draw_moves(lower: Array, upper: Array, step: int, rng: np.random.Generator) -> Array:
    """Draw uniformly from each slice on even steps, and reflect the point in it on odd steps (Neal, 2003)."""
    if step % 2:
        return lower + upper
    return lower + (upper - lower) * rng.random(lower.shape)


@dataclass
class _LineGroup:
    """Shifts of one stencil that are conditionally independent. Each array has a row for each direction d."""

    stencil: list[int]
    # For each coefficient of the stencil, the elements that it multiplies.
    spans: list[slice]
    # These are d @ precision, d @ rhs, d @ precision @ d and matrix @ d.
    precision_products: Array
    rhs_products: Array
    curvatures: Array
    argument_changes: Array


@serialisable("stencil_sweep")
@dataclass
class StencilSweep(ConditionalSweep):
    """Slice steps along every shift of each of `STENCILS`."""

    @cached_property
    def _line_groups(self) -> list[_LineGroup]:
        conditional = self.conditional
        size = conditional.size
        bandwidth = measure_bandwidth(conditional.precision)
        if conditional.weight_count:
            bandwidth = max(bandwidth, conditional.diagonal_offsets.max())
        groups = []
        for stencil in STENCILS:
            stride = bandwidth + len(stencil)
            shift_count = size - len(stencil) + 1
            for first in range(min(stride, shift_count)):
                spans = [slice(first + index, shift_count + index, stride) for index in range(len(stencil))]
                terms = (coefficient * np.eye(size)[span] for coefficient, span in zip(stencil, spans, strict=True))
                directions = np.asarray(sum(terms))
                products, curvatures, argument_changes = self._project_energy(directions)
                rhs_products = directions @ conditional.rhs[:, None]
                groups.append(_LineGroup(stencil, spans, products, rhs_products, curvatures[:, None], argument_changes))
        return groups

    def _project_energy(self, directions: Array) -> tuple[Array, Array, Array]:
        """Return d @ precision, d @ precision @ d and matrix @ d for each row d of `directions`."""
        conditional = self.conditional
        products = directions @ conditional.precision
        argument_changes = directions @ conditional.matrix.T if conditional.weight_count else directions[:, :0]
        return products, np.maximum(np.vecdot(products, directions), 1e-300), argument_changes

    @cached_property
    def _finite_bounds(self) -> list[tuple[Array, int]]:
        """Each side that bounds any element, as a column, with the sign 1 for the lower and -1 for the upper."""
        sides = (self.target.lower, 1), (self.target.upper, -1)
        return [(bound[:, None], sign) for bound, sign in sides if np.isfinite(bound).any()]

    @property
    def has_finite_slices(self) -> bool:
        """Whether curvature, a slope or a bound ends the slice of every element on both sides."""
        conditional = self.conditional
        curvatures = conditional.precision.diagonal()
        if conditional.weight_count:
            curvatures = curvatures + abs(conditional.matrix).sum(axis=0)
        ends_below = np.isfinite(self.target.lower) | (conditional.rhs > 0)
        ends_above = np.isfinite(self.target.upper) | (conditional.rhs < 0)
        return bool(np.all((curvatures > 0) | (ends_below & ends_above)))

    @override
    def update_points(
        self,
        points: Array,
        arguments: Array,
        weights: Array,
        step: int,
        rng: np.random.Generator,
        scaling: ChainScaling,
    ) -> Array:
        # Chains are on the last axis here.
        columns = points.T.copy()
        arguments = arguments.T.copy()
        weights = weights.T
        for group in self._line_groups:
            slopes = group.precision_products @ columns - group.rhs_products
            curvatures = group.curvatures
            if weights.size:
                slopes = slopes + group.argument_changes @ (weights * arguments)
                curvatures = curvatures + group.argument_changes**2 @ weights
            if scaling.rhs_changes is not None:
                for coefficient, span in zip(group.stencil, group.spans, strict=True):
                    slopes -= coefficient * scaling.rhs_changes.T[span]
            lower, upper = _draw_slice(slopes, curvatures, scaling, rng)
            for coefficient, span in zip(group.stencil, group.spans, strict=True):
                for bound, sign in self._finite_bounds:
                    distances: Array = bound[span] - columns[span]
                    if coefficient != 1:
                        distances /= coefficient
                    if sign * coefficient > 0:
                        np.maximum(lower, distances, out=lower)
                    else:
                        np.minimum(upper, distances, out=upper)
            moves = _draw_moves(lower, upper, step, rng)
            for coefficient, span in zip(group.stencil, group.spans, strict=True):
                columns[span] += moves if coefficient == 1 else coefficient * moves
            if weights.size:
                arguments += group.argument_changes.T @ moves
        return np.clip(columns.T, self.target.lower, self.target.upper)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        size = self.target.size
        weight_count = self.conditional.weight_count
        group_ns = 30 * NUMPY_CALL_NS + chain_count * (size / 4 + 3 * weight_count)
        line_ns = 30 + (size + 3 * weight_count) / 15
        return len(self._line_groups) * group_ns + chain_count * 3 * size * line_ns


@serialisable("axis_sweep")
@dataclass
class AxisSweep(StencilSweep):
    """Adds slice steps along the rows of `axes`, which approximately whiten the posterior.

    They serve a forward operator whose kernel is much wider than a blur.
    """

    axes: Annotated[Array, Stored("axes")]

    @classmethod
    def from_draws(cls, sweep: StencilSweep, points: Array) -> AxisSweep:
        """Fit the axes to the Hessian at the minimum of the energy plus a log barrier at each bound.

        That gives the right width both to an element that is free and to one that is pressed against its bound.
        """
        conditional = sweep.conditional
        precision = conditional.precision
        rhs = conditional.rhs
        if conditional.weight_count:
            weights = 1 / abs(conditional.compute_arguments(points)).mean(axis=0)
            precision = precision + (conditional.matrix.T.multiply(weights) @ conditional.matrix).toarray()
            rhs = conditional.compute_conditional_rhs(weights[None])[0]
        bounds = np.array([sweep.target.lower, sweep.target.upper])
        point = points.mean(axis=0)
        for _ in range(MAX_NEWTON_ITERATIONS):
            barrier_forces = 1 / (point - bounds)
            hessian = precision + np.diag((barrier_forces**2).sum(axis=0))
            gradient = precision @ point - rhs - barrier_forces.sum(axis=0)
            step = -np.linalg.solve(hessian, gradient)
            if not -gradient @ step > NEWTON_TOLERANCE:
                break
            point = point + step / max((-barrier_forces * step).max() / MAX_BOUNDARY_FRACTION, 1)
        # The symmetric square root ties each axis to one element, so that few bounds obstruct it.
        stds = np.sqrt(abs(np.linalg.inv(hessian).diagonal()))
        eigenvalues, eigenvectors = np.linalg.eigh(hessian * np.outer(stds, stds))
        return cls(sweep.target, eigenvectors / np.sqrt(abs(eigenvalues)) @ eigenvectors.T * stds)

    @cached_property
    def _axis_projections(self) -> tuple[Array, Array, Array]:
        return self._project_energy(self.axes)

    @override
    def update_points(
        self,
        points: Array,
        arguments: Array,
        weights: Array,
        step: int,
        rng: np.random.Generator,
        scaling: ChainScaling,
    ) -> Array:
        columns = super().update_points(points, arguments, weights, step, rng, scaling).T.copy()
        arguments = self.conditional.compute_arguments(columns.T)
        for axis, precision_product, curvature, argument_change in zip(self.axes, *self._axis_projections, strict=True):
            slopes = precision_product @ columns - axis @ self.conditional.rhs
            if argument_change.size:
                slopes = slopes + weights * arguments @ argument_change
                curvature = curvature + weights @ argument_change**2
            if scaling.rhs_changes is not None:
                slopes -= scaling.rhs_changes @ axis
            lower, upper = _draw_slice(slopes, curvature, scaling, rng)
            for bound, sign in self._finite_bounds:
                inverse_distances = sign * axis[:, None] / (abs(columns - bound) + 1e-300)
                lower = np.maximum(lower, -1 / inverse_distances.max(axis=0, initial=1e-300))
                upper = np.minimum(upper, -1 / inverse_distances.min(axis=0, initial=-1e-300))
            moves = _draw_moves(lower, upper, step, rng)
            columns += axis[:, None] * moves
            if argument_change.size:
                arguments += moves[:, None] * argument_change
        return np.clip(columns.T, self.target.lower, self.target.upper)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        size = self.target.size
        axis_ns = 35 * NUMPY_CALL_NS + chain_count * (6 * size + 4 * self.conditional.weight_count)
        return super().estimate_step_cost(chain_count) + size * axis_ns
