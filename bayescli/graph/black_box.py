"""Black boxes: vector functions that have no graph, such as external programs, model servers and ODE integrators."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np

from bayescli.core.arrays import EPSILON, Array, build_identity_rows, iter_blocks
from bayescli.graph.finite_differences import BatchFunction, differentiate_adaptively, estimate_noise
from bayescli.graph.length_scales import measure_length_scales

# A function from errors in the outputs to how far they could shift the posterior, in standard deviations.
type ErrorNorm = Callable[[Array], float]

# From this cost of one point in nanoseconds, a black box counts as expensive. It is also the default cost.
EXPENSIVE_COST_NS = 1e5
# The cache of an inexpensive black box is used for batches of up to this many points.
MAX_CACHED_BATCH_SIZE = 256
# A cache that exceeds this number of float64 elements is cut back to its most recent rows.
_MAX_CACHE_ELEMENTS = 2**22
_ROWS_AFTER_EVICTION = 64
# The memory that Python needs for one cache entry beyond its data, in float64 elements.
_CACHE_ENTRY_OVERHEAD = 50
# An element that is smaller than this, in any unit, counts as 0 and does not determine a step size.
_MIN_MAGNITUDE = 1e-100
# A change in the relative error by this factor invalidates the stored step sizes and Jacobians.
_SIGNIFICANT_ERROR_RATIO = 10


class AccuracyTarget(NamedTuple):
    """The accuracy that one stage of inference requires of a black box, and the cost that it tolerates."""

    # How far the numerical errors of the model may shift the posterior, in standard deviations.
    max_error: float
    # The largest cost of a point, as a multiple of the cost at the point where the tolerances were adapted.
    max_cost_ratio: float


SCREENING_ACCURACY = AccuracyTarget(max_error=np.inf, max_cost_ratio=20)
BASIN_SEARCH_ACCURACY = AccuracyTarget(max_error=np.inf, max_cost_ratio=3)
MODE_ACCURACY = AccuracyTarget(max_error=1e-3, max_cost_ratio=10)
SAMPLING_ACCURACY = AccuracyTarget(max_error=0.02, max_cost_ratio=20)


class RowCache:
    """A wrapper of a batch function that caches its result for each recent point."""

    def __init__(self, function: BatchFunction) -> None:
        self._function = function
        self._rows: dict[bytes, Array] = {}

    def __call__(self, points: Array) -> Array:
        keys = [point.tobytes() for point in points]
        misses = {key: index for index, key in enumerate(keys) if key not in self._rows}
        if misses:
            self._rows |= zip(misses, self._function(points[list(misses.values())]), strict=True)
        rows = np.array([self._rows[key] for key in keys])
        if len(self._rows) * (rows[0].size + points.shape[1] + _CACHE_ENTRY_OVERHEAD) > _MAX_CACHE_ELEMENTS:
            self._rows = dict(zip(keys[-_ROWS_AFTER_EVICTION:], rows[-_ROWS_AFTER_EVICTION:].copy(), strict=True))
        return rows

    def store(self, points: Array, rows: Array) -> None:
        """Add the results `rows`, which were computed elsewhere, for `points`."""
        self._rows |= zip((point.tobytes() for point in points), rows, strict=True)


class BlackBox:
    """A function from vectors to vectors that can only be evaluated.

    Points are the rows of an array, and NaN marks an undefined output. A subclass implements `compute_values` and any
    derivatives that it has. This class adds caching, finite differences and an estimate of the numerical noise.
    """

    # The cost of one point in nanoseconds. It is counted, because a measured cost would make draws depend on the clock.
    cost_ns = EXPENSIVE_COST_NS
    # The overhead for a batch of any size, as an equivalent number of NumPy calls.
    call_count = 60.0
    # False for an internal function, such as a Jacobian or a Cholesky factor.
    is_forward_model = True
    # Whether it abandons a point that costs far more than a typical one, and updates `total_cost_ns` itself.
    has_step_limit = False
    # How many step sizes a finite difference may try.
    max_step_trials = 10
    # Whether `compute_jacobians` is more accurate than finite differences.
    has_jacobian = False
    # Whether graphs call `jvp` and `vjp` instead of forming the Jacobian.
    is_matrix_free = False

    def __init__(self, output_size: int, lower: Array, upper: Array) -> None:
        """`lower` and `upper` are the bounds of the input, which finite differences do not cross."""
        self.output_size = output_size
        self.lower = lower
        self.upper = upper
        # The number of points at which the evaluation failed, which does not imply that the function is undefined.
        self.failure_count = 0
        self.last_failure = ""
        # The distance over which the function varies with each element that has a large offset; inf for the others.
        self._length_scales = np.full(lower.size, np.inf)
        # Whether each derivative that the user provides is the transposed Jacobian, by its key in the spec.
        self.user_derivatives: dict[str, bool] = {}
        self.total_cost_ns = 0.0
        self.restore_state({"rounding": EPSILON, "errors": np.zeros(output_size), "origin": None, "steps": None})

    def compute_values(self, points: Array) -> Array:
        """Return the outputs, shaped (point, output), for finite `points`, without using the cache."""
        raise NotImplementedError

    def compute_jacobians(self, points: Array) -> Array:
        """Return the transposed Jacobians, shaped (point, input, output), without using the cache."""
        return self.estimate_jacobians(points)[0]

    def vjp(self, point: Array, cotangents: Array) -> Array:
        """Return each row of `cotangents` times the Jacobian at `point`."""
        raise NotImplementedError

    def jvp(self, point: Array, directions: Array) -> Array:
        """Return the Jacobian at `point` times each row of `directions`."""
        return self.estimate_directional_derivatives(self.evaluate, point, directions)

    def evaluate(self, points: Array) -> Array:
        """Return the outputs, shaped (point, output). They are NaN for a point that is not finite."""
        return self._evaluate_finite_points(self._compute_and_count, self._value_cache, points, (self.output_size,))

    def evaluate_jacobians(self, points: Array) -> Array:
        """Return the transposed Jacobians, shaped (point, input, output), with NaN for a point that is not finite."""
        shape = (self.lower.size, self.output_size)
        return self._evaluate_finite_points(self.compute_jacobians, self._jacobian_cache, points, shape)

    def prefetch(self, points: Array) -> None:
        """Announce that values and Jacobians will be requested at some of `points`, in case one batch is cheaper."""

    def should_cache(self, point_count: int) -> bool:
        """Return whether the cache is worth its overhead for a batch of `point_count` points."""
        return self.cost_ns >= EXPENSIVE_COST_NS or point_count <= MAX_CACHED_BATCH_SIZE

    def _evaluate_finite_points(
        self, function: BatchFunction, cache: RowCache, points: Array, shape: tuple[int, ...]
    ) -> Array:
        values = np.full((len(points), *shape), np.nan)
        is_finite = np.isfinite(points).all(axis=1)
        if is_finite.any():
            evaluate = cache if self.should_cache(len(points)) else function
            values[is_finite] = evaluate(points[is_finite])
        return values

    def _compute_and_count(self, points: Array) -> Array:
        if not self.has_step_limit:
            self.total_cost_ns += len(points) * self.cost_ns
        return self.compute_values(points)

    def record_failure(self, cause: str, count: int = 1) -> None:
        """Record that the evaluation failed at `count` points."""
        self.failure_count += count
        self.last_failure = cause

    @property
    def relative_error(self) -> float:
        """The numerical error of the outputs, relative to the largest output."""
        return self.state["rounding"]

    def estimate_output_errors(self, values: Array) -> Array:
        """Return the approximate absolute error of each output in `values`."""
        return self.state["errors"]

    def restore_state(self, state: dict[str, Any]) -> None:
        """Set the result of `adapt_tolerances`, and clear the caches.

        Checkpoints store `state`, so its keys are part of their format: "rounding" is `relative_error`, "errors" is
        the noise in each output, and "steps" are the finite-difference steps that were adapted at the point "origin".
        """
        self.state = state
        self._value_cache = RowCache(self._compute_and_count)
        self._jacobian_cache = RowCache(self.compute_jacobians)

    def adapt_tolerances(
        self, point: Array, error_norm: ErrorNorm | None = None, accuracy_target: AccuracyTarget = SCREENING_ACCURACY
    ) -> bool:
        """Adapt tolerances and step sizes at `point`. Return whether earlier evaluations may be unreliable."""
        previous_error = self.relative_error
        errors, relative_error = self._measure_noise(point)
        self.state = self.state | {"errors": errors * (relative_error > EPSILON), "rounding": relative_error}
        has_changed = not 1 / _SIGNIFICANT_ERROR_RATIO < relative_error / previous_error < _SIGNIFICANT_ERROR_RATIO
        if has_changed:
            self.state["origin"] = None
            self._jacobian_cache = RowCache(self.compute_jacobians)
        if error_norm and not (self.has_jacobian or self.is_matrix_free):
            self.store_steps(point)
        return has_changed

    def _measure_noise(self, point: Array) -> tuple[Array, float]:
        """Return the noise in each output, and the largest noise relative to the largest output."""
        displacements = self.compute_feasible_displacements(point)
        clipped = np.clip(displacements, -self._length_scales, self._length_scales)
        errors, relative_error = estimate_noise(self.evaluate, point, clipped)
        if relative_error < _SIGNIFICANT_ERROR_RATIO * self.relative_error:
            return errors, relative_error
        # Apparent noise may be true variation of the model along an element that has a large offset.
        lengths = abs(measure_length_scales(self.evaluate, point, displacements))
        is_short = lengths < abs(displacements)
        if not is_short.any():
            return errors, relative_error
        self._length_scales = np.where(is_short, lengths, np.inf)
        return estimate_noise(self.evaluate, point, np.sign(displacements) * lengths)

    def store_steps(self, point: Array) -> None:
        """Adapt the finite-difference steps at `point`, and store them as the initial steps for nearby points."""
        _, steps = self.estimate_jacobians(point[None])
        self.state = self.state | {"steps": steps[0], "origin": point}

    def get_statistics(self) -> dict[str, object]:
        """Return the numerical settings that the summary of a run reports."""
        return {"rounding": self.relative_error}

    def compute_feasible_displacements(self, point: Array) -> Array:
        """Return a displacement of each element towards its farther bound, as large as the element if that fits."""
        farther_bounds = np.where(self.upper - point >= point - self.lower, self.upper, self.lower)
        distances = farther_bounds - point
        return np.sign(distances) * np.minimum(_compute_magnitudes(point), abs(distances))

    def estimate_posterior_error(self, point: Array, error_norm: ErrorNorm) -> tuple[float, str]:
        """Return how far numerical errors at `point` could shift the posterior, in standard deviations, and a hint."""
        signs = np.random.default_rng(0).choice([-1, 1], self.output_size)
        # Rounding errors are independent between outputs, so they act as additional observation noise.
        error = error_norm(signs * self.state["errors"]) / np.sqrt(self.output_size)
        return error, "Make the model return more digits, or tighten the tolerance of a solver inside it."

    def choose_initial_steps(self, points: Array) -> Array:
        """Return finite-difference steps: the stored ones near their origin, else ones proportional to each element."""
        relative_step = self.relative_error ** (1 / 3)
        steps = relative_step * _compute_magnitudes(points)
        origin = self.state["origin"]
        if origin is None:
            return steps
        stored_steps = self.state["steps"]
        return np.where(2 * relative_step * abs(points - origin) <= stored_steps, stored_steps, steps)

    def estimate_jacobians(self, points: Array, steps: Array | None = None) -> tuple[Array, Array]:
        """Return central-difference Jacobians, shaped (point, input, output), and their steps, shaped like `points`.

        The steps are adapted, unless `steps` specifies them.
        """
        trial_count = 1
        if steps is None:
            trial_count = self.max_step_trials
            steps = self.choose_initial_steps(points)
        point_indices, input_indices = np.indices(points.shape).reshape(2, -1)
        centre_values = self.evaluate(points)
        input_size = points.shape[1]
        blocks = [
            differentiate_adaptively(
                self._evaluate_within_bounds,
                points[point_indices[block]],
                build_identity_rows(input_indices[block], input_size),
                centre_values[point_indices[block]],
                steps.flat[block],
                self.relative_error,
                trial_count,
            )
            for block in iter_blocks(point_indices.size, input_size + self.output_size)
        ]
        derivatives, final_steps = map(np.concatenate, zip(*blocks, strict=True))
        return derivatives.reshape(*points.shape, self.output_size), final_steps.reshape(points.shape)

    def _evaluate_within_bounds(self, points: Array) -> Array:
        return self.evaluate(np.where((points >= self.lower) & (points <= self.upper), points, np.nan))

    def estimate_directional_derivatives(self, function: BatchFunction, point: Array, directions: Array) -> Array:
        """Differentiate `function`, which has the same input as this black box, along each row of `directions`."""
        return self.differentiate_along(function, point, directions)[0]

    def differentiate_along(self, function: BatchFunction, point: Array, directions: Array) -> tuple[Array, Array]:
        """Return the derivative of `function` along each row of `directions`, and the step as a multiple of the row."""
        lengths = abs(directions).max(axis=1, keepdims=True)
        divisors = np.where(lengths > 0, lengths, 1)
        unit_directions = directions / divisors
        scales = abs(unit_directions) @ abs(point) / np.maximum(abs(unit_directions).sum(axis=1), 1)
        steps = self.relative_error ** (1 / 3) * np.where(scales > _MIN_MAGNITUDE, scales, 1)
        points = np.repeat(point[None], len(directions), axis=0)
        centre_values = np.repeat(function(point[None]), len(directions), axis=0)
        derivatives, steps = differentiate_adaptively(
            function, points, unit_directions, centre_values, steps, self.relative_error, self.max_step_trials
        )
        return lengths * derivatives, steps / divisors[:, 0]


def _compute_magnitudes(points: Array) -> Array:
    """Return the absolute value of each element, or 1 where that is negligible."""
    return np.where(abs(points) < _MIN_MAGNITUDE, 1, abs(points))


class FunctionBlackBox(BlackBox):
    """A smooth internal function that is simpler to compute directly than to write as a graph."""

    is_forward_model = False

    def __init__(self, function: BatchFunction, input_size: int, output_size: int, cost_ns: float) -> None:
        self._function = function
        self.cost_ns = cost_ns
        super().__init__(output_size, np.full(input_size, -np.inf), np.full(input_size, np.inf))

    @override
    def compute_values(self, points: Array) -> Array:
        return self._function(points)

    @override
    def should_cache(self, point_count: int) -> bool:
        return False
