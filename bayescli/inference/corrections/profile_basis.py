"""The confidence region of a single ML estimate, in coordinates in which its Hessian is well conditioned."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import EPSILON, Array, build_identity_rows
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node, make_constant, make_variable
from bayescli.graph.products import matmul
from bayescli.inference.corrections.profile_domain import add_implicit_bounds, relax_zero_counts
from bayescli.inference.corrections.profile_region import ConfidenceRegions
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt
from bayescli.solvers.optimize.smoothing import SmoothingHomotopy

# Below this eigenvalue of the Hessian, scaled to a unit diagonal, a descent with a stiff penalty loses its weak axis.
_MIN_CURVATURE = 1e-7
# A nonsmooth objective is smoothed so that its energy changes by about each of these amounts in turn.
_SMOOTHING_FACTORS = (0.1, 0.005)
# The tolerance in energy and the iteration limit of the descent to the minimum of a relaxed objective.
_RELAXED_TOLERANCE = 1e-9
_MAX_RELAXED_ITERATIONS = 100


@dataclass(frozen=True)
class ProfileBasis:
    """The coordinates z of a region, in which the posterior's coordinates are `origin + z @ matrix`."""

    origin: Array
    matrix: Array
    # The graph of the posterior's coordinates.
    node: Node

    def to_original(self, points: Array) -> Array:
        """Map each row of `points` to the posterior's coordinates."""
        return self.origin + points @ self.matrix

    def from_original(self, points: Array) -> Array:
        """Invert `to_original`."""
        return np.linalg.solve(self.matrix.T, (points - self.origin).T).T


def build_region(
    objective: Objective, point: Array, critical_value: float, is_nonsmooth: bool
) -> tuple[ConfidenceRegions, ProfileBasis | None]:
    """Return the region around the minimum `point`, and its basis unless that is the one of `objective`."""
    relaxed = relax_zero_counts(objective)
    has_zero_counts = relaxed is not objective
    objective = add_implicit_bounds(objective, point, _compute_conditional_stds(relaxed, point))
    if has_zero_counts:
        objective = Objective(relaxed.terms, relaxed.x, objective.lower, objective.upper)
        descent = LevenbergMarquardt(objective, point[None], use_exact_hessian=False, tolerance=_RELAXED_TOLERANCE)
        point = descent.run(_MAX_RELAXED_ITERATIONS).points[0]
    objective, point, axes, basis = _choose_basis(objective, point)
    homotopy = SmoothingHomotopy(objective)
    smoothed = tuple(homotopy.smooth(point, factor) for factor in _SMOOTHING_FACTORS if homotopy.is_needed)
    is_regular = not (is_nonsmooth or find_on_bound(objective, point).any())
    region = ConfidenceRegions(
        objective,
        point[None],
        objective.evaluate(point[None]),
        np.ones(1),
        np.array([critical_value]),
        axes[None],
        np.array([is_regular]),
        smoothed,
    )
    return region, basis


def compute_free_axes(objective: Objective, point: Array) -> Array:
    """Return the axes of the Wald ellipsoid of the coordinates that are not on a bound, shaped (axis, coordinate)."""
    _, _, axes, basis = _choose_basis(objective, point)
    free_axes = axes[: np.count_nonzero(~find_on_bound(objective, point))]
    return free_axes @ basis.matrix if basis else free_axes


def _choose_basis(objective: Objective, point: Array) -> tuple[Objective, Array, Array, ProfileBasis | None]:
    """Return the objective, its minimum and its axes, in a new basis if the Hessian is ill-conditioned."""
    axes, min_curvature = _compute_axes(objective, point)
    if min_curvature >= _MIN_CURVATURE or _find_bounded(objective).all():
        return objective, point, axes, None
    objective, point, basis = _change_basis(objective, point, axes)
    return objective, point, _compute_axes(objective, point)[0], basis


def find_on_bound(objective: Objective, point: Array) -> Array:
    """Return the mask of the coordinates of `point` that are on a bound."""
    return (point <= objective.lower) | (point >= objective.upper)


def _compute_conditional_stds(objective: Objective, point: Array) -> Array:
    """Return the std of each coordinate with the others fixed, or 1 if it has no curvature."""
    curvatures = abs(objective.compute_hessians(point[None], exact=False)[0].diagonal())
    return np.where((curvatures > 0) & np.isfinite(curvatures), curvatures**-0.5, 1)


def _find_bounded(objective: Objective) -> Array:
    return np.isfinite(objective.lower) | np.isfinite(objective.upper)


def _compute_axes(objective: Objective, point: Array) -> tuple[Array, float]:
    """Return the axes of the Wald ellipsoid, shaped (axis, coordinate), and the least scaled eigenvalue of its Hessian.

    A coordinate on a bound has an axis of its own, along which the energy rises by about 1.
    """
    homotopy = SmoothingHomotopy(objective)
    if homotopy.is_needed:
        objective = homotopy.smooth(point)
    is_on_bound = find_on_bound(objective, point)
    # The std of least squares is Gauss-Markov's, and that of any other likelihood is from the observed information.
    is_least_squares = all(isinstance(term, GaussianTerm) for term in objective.terms)
    hessian = objective.compute_hessians(point[None], exact=not is_least_squares)[0]
    hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
    gradient = np.nan_to_num(objective.evaluate_with_gradients(point[None])[1][0], posinf=0, neginf=0)
    scales = np.sqrt(abs(hessian.diagonal())) + np.where(is_on_bound, abs(gradient), 0)
    scales = np.where(scales > 0, scales, 1 / np.where(point == 0, 1, abs(point)))
    free = np.flatnonzero(~is_on_bound)
    curvatures, eigenvectors = np.linalg.eigh((hessian / scales / scales[:, None])[np.ix_(free, free)])
    curvatures = np.maximum(abs(curvatures), EPSILON)
    free_axes = np.zeros((free.size, point.size))
    free_axes[:, free] = eigenvectors.T / np.sqrt(curvatures)[:, None]
    axes = np.vstack([free_axes, build_identity_rows(np.flatnonzero(is_on_bound), point.size)]) / scales
    return axes, float(curvatures.min(initial=1))


def _change_basis(objective: Objective, point: Array, axes: Array) -> tuple[Objective, Array, ProfileBasis]:
    """Return the objective and its minimum in a basis that whitens the unbounded coordinates and keeps the others."""
    is_bounded = _find_bounded(objective)
    order = np.argsort(~is_bounded, kind="stable")
    bounded_count = int(is_bounded.sum())
    # In this triangular factor of the covariance, only the first rows move the bounded coordinates.
    factor = np.linalg.qr(axes[:, order], mode="r")
    factor[:bounded_count] = np.linalg.solve(factor[:bounded_count, :bounded_count], factor[:bounded_count])
    factor[:bounded_count, :bounded_count] = np.eye(bounded_count)
    matrix = np.empty(factor.shape)
    matrix[np.ix_(order, order)] = factor
    new_point = np.where(is_bounded, point, 0)
    origin = point - new_point @ matrix
    z = make_variable(point.shape)
    basis = ProfileBasis(origin, matrix, matmul(make_constant(matrix.T), z) + origin)
    terms = [term.substitute({objective.x: basis.node}) for term in objective.terms]
    return Objective(terms, z, objective.lower, objective.upper), new_point, basis
