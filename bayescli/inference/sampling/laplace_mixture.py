"""The mixture of Laplace approximations at the modes, and the choice of the bounds that the chains transform away."""

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.inference.task import Task
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import ScaleMatrix, factorise_gram
from bayescli.solvers.optimize.mode import Mode

# A mode with less than this fraction of the mass of the heaviest is omitted.
MIN_RELATIVE_MASS = 1e-7
# The fraction of each component that is Cauchy.
CAUCHY_FRACTION = 0.2
# For an expensive black box, a chain that sticks in a moderate tail costs more than proposals that are too wide. Its
# components are almost entirely Student's t, whose degrees of freedom grow from this minimum with the size.
BLACK_BOX_STUDENT_FRACTION = 0.99
MIN_BLACK_BOX_DOF = 4
# In stds. A more distant bound costs less in rejections than a transform would cost in shape.
NEAR_BOUND_DISTANCE = 3.5
# A point that is moved off a bound goes this fraction of the std, or of the width between its bounds.
INTERIOR_MARGIN = 0.1
# A transform is linear over this fraction of a std.
LINEARISATION_STEP = 1e-3

# The coordinates are compared for up to this many elements, at this many draws of a Gaussian that is wider than the
# Laplace approximation by this factor. Each error in the energy counts up to this cap.
MAX_COMPARED_SIZE = 100
COMPARISON_DRAW_COUNT = 64
COMPARISON_WIDTH = 1.3
MAX_COUNTED_ENERGY_ERROR = 10
# The transform must multiply the mean error by less than the first, and reduce it by the second in addition.
MAX_ERROR_RATIO = 0.9
MIN_ERROR_REDUCTION = 0.05


def build_laplace_mixture(modes: list[Mode]) -> Mixture:
    """Return a mixture with a component at each significant mode, weighted by the square root of its mass.

    The masses are approximate, and the chains can correct them only for modes that they visit, so they are evened out.
    """
    log_masses = np.array([mode.log_mass for mode in modes])
    masses = np.exp(np.nan_to_num(log_masses - log_masses.max()))
    indices = np.flatnonzero(masses >= MIN_RELATIVE_MASS)
    weights = np.sqrt(masses[indices])
    means = np.array([modes[index].point for index in indices])
    scale_matrices: list[ScaleMatrix] = [factorise_gram(modes[index].covariance_factor) for index in indices]
    if modes[0].objective.numerical_error.black_boxes:
        dof = MIN_BLACK_BOX_DOF + means.shape[1] / 4
        return Mixture(weights, means, scale_matrices, BLACK_BOX_STUDENT_FRACTION, dof)
    return Mixture(weights, means, scale_matrices, CAUCHY_FRACTION, student_dof=1)


def can_start_chains(mode: Mode) -> bool:
    """Return False for a singularity, as where a noise std tends to 0 at a datum that is fitted exactly."""
    return bool(np.isfinite(mode.value) and np.isfinite(mode.covariance_factor).all())


def move_inside_bounds(mode: Mode, std_fraction: float = INTERIOR_MARGIN) -> Array:
    """Return the point of `mode`, at least `std_fraction` stds or a tenth of the width of its bounds inside them."""
    lower = mode.objective.lower
    upper = mode.objective.upper
    margin = np.minimum(std_fraction * mode.stds, INTERIOR_MARGIN * (upper - lower))
    return np.clip(mode.point, lower + margin, upper - margin)


def find_near_bounds(mode: Mode) -> Array:
    """Return the mask of the elements near a bound. It has all elements if the stds at `mode` are unreliable."""
    if not mode.objective.is_bounded:
        return np.zeros(mode.point.size, bool)
    distances = np.minimum(mode.point - mode.objective.lower, mode.objective.upper - mode.point)
    is_unreliable = np.isinf(mode.width_ratios).any() or not mode.newton_decrement < 1
    return is_unreliable | (distances < NEAR_BOUND_DISTANCE * mode.stds)


def is_more_gaussian_unconstrained(task: Task, mode: Mode, bounded_mask: Array) -> bool:
    """Return whether the density is clearly closer to a Gaussian in logs and logits, as it often is for rates."""
    if not mode.free_mask.all() or mode.point.size > MAX_COMPARED_SIZE:
        return False
    white = COMPARISON_WIDTH * task.create_rng("coordinates").standard_normal((COMPARISON_DRAW_COUNT, mode.point.size))
    offsets = white @ mode.covariance_factor
    transform = UnconstrainingTransform(mode.objective, bounded_mask)
    centre = transform.from_declared(mode.point[None])
    small_offsets = transform.from_declared(mode.point + LINEARISATION_STEP * offsets) - centre
    curved_points = transform.to_declared(centre + 1 / LINEARISATION_STEP * small_offsets)
    energies = mode.objective.evaluate(np.vstack([mode.point + offsets, curved_points])).reshape(2, -1)
    errors = abs(energies - mode.value - compute_squared_norms(white) / 2)
    declared_error, transformed_error = np.minimum(errors, MAX_COUNTED_ENERGY_ERROR).mean(axis=1)
    return bool(transformed_error < MAX_ERROR_RATIO * declared_error - MIN_ERROR_REDUCTION)
