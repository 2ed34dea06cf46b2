"""A check of the derivatives that a user's model provides, against finite differences of its values."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.black_box import BlackBox

# With more input elements than this, the derivatives are checked along random directions.
_MAX_ELEMENTWISE_SIZE = 30
# The number of random directions, and of random cotangents.
_PROBE_COUNT = 4
# Each element of the test point moves by a random fraction of its displacement, between this value and 1.
_MIN_RANDOM_FRACTION = 0.3
# The displacement is multiplied by these factors in turn, until the model is defined at the test point.
_BACKTRACKING_FACTORS = (1, 0.01, 0)
# A derivative may deviate by this multiple of the expected error of the finite differences.
_SAFETY_FACTOR = 10


@dataclass
class DerivativeMismatch:
    """A derivative that disagrees with finite differences."""

    # The index of the element whose derivative is wrong, or None for a random direction.
    element: int | None
    relative_error: float


def choose_test_point(box: BlackBox, point: Array, fraction: float) -> Array | None:
    """Return a point near `point` at which `box` is defined, or None if none is found.

    `point` itself is often special, such as 0 or a nonsmooth point. Each element moves by up to `fraction` of the
    distance over which the model varies with it.
    """
    random_fractions = np.random.default_rng(0).uniform(_MIN_RANDOM_FRACTION, 1, point.size)
    displacements = _measure_linear_range(box, point) * random_fractions
    candidates = (point + factor * fraction * displacements for factor in _BACKTRACKING_FACTORS)
    return next((candidate for candidate in candidates if np.isfinite(box.evaluate(candidate[None])).any()), None)


def _measure_linear_range(box: BlackBox, point: Array) -> Array:
    """Return for each element a displacement within the bounds, over which the model is approximately linear."""
    displacements = box.compute_feasible_displacements(point)
    if point.size <= _MAX_ELEMENTWISE_SIZE:
        steps = box.estimate_jacobians(point[None])[1][0]
    else:
        steps = box.differentiate_along(box.evaluate, point, displacements[None])[1] * abs(displacements)
    return np.sign(displacements) * np.minimum(abs(displacements), steps / box.relative_error ** (1 / 3))


def find_derivative_mismatch(
    box: BlackBox, point: Array, is_transposed: bool, tolerance: float
) -> DerivativeMismatch | None:
    """Return the first product with the Jacobian, or with its transpose, whose relative error exceeds `tolerance`."""
    rng = np.random.default_rng(0)
    lengths = abs(_measure_linear_range(box, point))
    is_elementwise = point.size <= _MAX_ELEMENTWISE_SIZE
    if is_elementwise:
        directions = np.diag(lengths)
        measured = box.estimate_jacobians(point[None])[0][0] * lengths[:, None]
    else:
        directions = lengths * rng.standard_normal((_PROBE_COUNT, point.size))
        measured = box.estimate_directional_derivatives(box.evaluate, point, directions)
    (values,) = box.evaluate(point[None])
    is_defined = np.isfinite(values)
    absolute_tolerance = _SAFETY_FACTOR * box.relative_error ** (2 / 3) * abs(values[is_defined]).max()
    if is_transposed:
        cotangents = is_defined * rng.standard_normal((_PROBE_COUNT, box.output_size))
        provided = directions @ box.vjp(point, cotangents).T
        measured = measured @ cotangents.T
        absolute_tolerance *= np.sqrt(is_defined.sum())
    else:
        if box.is_matrix_free:
            provided = box.jvp(point, directions)
        else:
            provided = directions @ box.evaluate_jacobians(point[None])[0]
        provided = provided[:, is_defined]
        measured = measured[:, is_defined]
    errors = abs(provided - measured).max(axis=1)
    magnitudes = abs(measured).max(axis=1)
    relative_tolerance = max(tolerance, _SAFETY_FACTOR * box.relative_error**0.5)
    is_wrong = ~(errors <= relative_tolerance * magnitudes + absolute_tolerance) & directions.any(axis=1)
    if not is_wrong.any():
        return None
    row = int(is_wrong.argmax())
    return DerivativeMismatch(row if is_elementwise else None, errors[row] / max(magnitudes[row], *abs(provided[row])))
