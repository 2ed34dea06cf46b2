"""The log of the mass that a location-scale density has between two bounds, up to a constant.

Each function takes arrays `lower` and `upper`, whose elements may be infinite, and graphs of the location and the
scale. Each keeps its relative precision when the location is far outside the bounds.
"""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.graph import Node
from bayescli.graph.elementwise import NAMED_FUNCTIONS, arctan2, exp, greater, log, log_ndtr, where

_EXPM1 = next(function for function in NAMED_FUNCTIONS if function.name == "expm1")
# These standardised distances replace an infinite bound. The tail beyond each underflows to 0.
_NORMAL_INFINITY = 40
_LAPLACE_INFINITY = 800
# Beyond this many standard deviations, the ratio of a normal density to its tail mass is rounding error.
_NORMAL_MAX_DISTANCE = 1e5
# A density is nearly uniform between its bounds at a scale of this multiple of the distance to the farthest one.
_UNIFORM_SCALE_FACTOR = 2


def build_unknown_mass_error(*key: str | int) -> SpecError:
    """Return the error for the setting `key`, on which the mass of a truncated prior depends in no closed form."""
    return SpecError(
        "this setting cannot depend on an unknown, because the bounds truncate the prior and its normalising constant "
        "then has no closed form. Give a number.",
        *key,
    )


def compute_max_scale(lower: Array, upper: Array, location: Array) -> float:
    """Return the scale beyond which a density is nearly uniform between the bounds. It is inf if any bound is."""
    return float(_UNIFORM_SCALE_FACTOR * np.maximum(upper - location, location - lower).max())


def compute_normal_log_mass(lower: Array, upper: Array, mean: Node, std: Node) -> Node:
    """Return the log mass of a normal density, computed from the tail that is nearer to the interval."""
    low = _standardise_bound(lower, mean, std, _NORMAL_INFINITY)
    high = _standardise_bound(upper, mean, std, _NORMAL_INFINITY)
    is_mirrored = where(np.isinf(upper), 1, where(np.isinf(lower), 0, greater(low + high, 0)))
    nearest = where(is_mirrored, -low, high)
    near_tail = log_ndtr(nearest) + log(greater(nearest, -_NORMAL_MAX_DISTANCE))
    far_tail = log_ndtr(where(is_mirrored, -high, low))
    return near_tail + where(np.isinf(lower) | np.isinf(upper), 0, log(1 - exp(far_tail - near_tail)))


def compute_laplace_log_mass(lower: Array, upper: Array, mean: Node, scale: Node) -> Node:
    """Return the log mass of a Laplace density, from the lengths of the interval on each side of `mean`."""
    low = _standardise_bound(lower, mean, scale, _LAPLACE_INFINITY)
    high = _standardise_bound(upper, mean, scale, _LAPLACE_INFINITY)
    width = _standardise_bound(upper - lower, 0.0, scale, _LAPLACE_INFINITY)
    is_below = greater(low, 0)
    is_above = greater(0, high)
    distance = where(is_below, low, where(is_above, -high, 0))
    left_length = where(is_below, 0, where(is_above, width, -low))
    right_length = where(is_above, 0, where(is_below, width, high))
    return log(-_EXPM1(-left_length) - _EXPM1(-right_length)) - distance


def compute_cauchy_log_mass(lower: Array, upper: Array, location: Node, scale: Node) -> Node:
    """Return the log mass of a Cauchy density: the angle between the vectors (scale, bound - location)."""
    has_lower = np.isfinite(lower)
    has_upper = np.isfinite(upper)
    has_both = has_lower & has_upper
    # The vector of an infinite bound is (0, -1) or (0, 1).
    low = where(has_lower, np.where(has_lower, lower, 0) - location, -1)
    high = where(has_upper, np.where(has_upper, upper, 0) - location, 1)
    cross_product = scale * np.where(has_both, upper - lower, has_lower | has_upper)
    dot_product = where(has_both, scale**2, 0) + low * high
    return log(arctan2(cross_product, dot_product))


def _standardise_bound(bound: Array, location: Node | float, scale: Node, infinity: float) -> Node:
    is_infinite = np.isinf(bound)
    return where(is_infinite, infinity * np.sign(bound), (np.where(is_infinite, 0, bound) - location) / scale)
