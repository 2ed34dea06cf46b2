"""Minimisation of an objective with nonsmooth operations (abs, minimum, maximum) by progressively less smoothing."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.graph import Program, make_constant, substitute
from bayescli.graph.transforms import smooth_nonsmooth_ops
from bayescli.posterior.objective import Objective, build_energy
from bayescli.solvers.optimize.basins import select_distinct_basins
from bayescli.solvers.optimize.levenberg_marquardt import LevenbergMarquardt

# The initial smoothing widths are multiplied by these factors in turn.
_WIDTH_FACTORS = 10.0 ** -np.arange(9)
# The descent at each factor has this tolerance times the factor, and this iteration limit.
_RELATIVE_TOLERANCE = 1e-4
_MAX_ITERATIONS = 200
# Smoothing has no effect unless it changes the energy by more than this multiple of the rounding error.
_MIN_WIDTH_TO_ERROR = 30
# The widths grow with the objective at the first point. If it was this far above the minimum, they are chosen again.
_MAX_VALUE_RATIO = 1e3
_MAX_PASSES = 4
# The initial width is the first of these that changes the energy by 1 plus this fraction of it.
_TRIAL_WIDTHS = 10.0 ** np.arange(-60, 60.1, 0.5)
_RELATIVE_ENERGY_CHANGE = 1e-3
# If none does, it is this fraction of the point's largest element.
_DEFAULT_RELATIVE_WIDTH = 1e-3
# A point is nonsmooth if widths that are larger by this factor change a curvature by this fraction.
_COMPARISON_WIDTH_RATIO = 30
_MIN_CURVATURE_CHANGE = 0.1


class SmoothingHomotopy:
    """Smoothed versions of `objective`, with one width for each nonsmooth operation."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._nodes, self._width_variables = smooth_nonsmooth_ops([term.node for term in objective.terms], objective.x)

    @property
    def is_needed(self) -> bool:
        """Whether the objective has any nonsmooth operation."""
        return bool(self._width_variables)

    def descend(self, points: Array) -> tuple[Array, Objective | None]:
        """Return the minima that are reached from `points`, the first of which determines the initial widths.

        If the best minimum is a nonsmooth point, also return the last smoothed objective, on which its convergence
        must be checked.
        """
        for _ in range(_MAX_PASSES):
            first_value = self._objective.evaluate(points[:1])[0]
            points, smoothed = self._descend_once(points)
            values = self._objective.evaluate(points)
            if not first_value > _MAX_VALUE_RATIO * (abs(values.min()) + 1):
                break
            points = points[np.argsort(values, kind="stable")]
        return points, smoothed

    def smooth(self, point: Array, width_factor: float = 1) -> Objective:
        """Return the objective smoothed with `width_factor` times the widths that change it by about 1 at `point`."""
        return self._build_objective(width_factor * self._choose_initial_widths(point))

    def _descend_once(self, points: Array) -> tuple[Array, Objective | None]:
        widths = self._choose_initial_widths(points[0])
        for factor in _WIDTH_FACTORS:
            smoothed = self._build_objective(widths * factor)
            tolerance = _RELATIVE_TOLERANCE * factor
            descent = LevenbergMarquardt(smoothed, points, use_exact_hessian=False, tolerance=tolerance)
            points = select_distinct_basins(smoothed, descent.run(_MAX_ITERATIONS).points, len(points))
            if factor < _MIN_WIDTH_TO_ERROR * self._objective.estimate_rounding_error(points).min():
                break
        best = points[self._objective.evaluate(points).argmin()]
        # At a nonsmooth point the smoothing determines the curvature. Elsewhere it no longer affects it.
        fine = self._compute_curvatures(best, widths * factor)
        coarse = self._compute_curvatures(best, widths * (_COMPARISON_WIDTH_RATIO * factor))
        has_changed = abs(fine - coarse) > _MIN_CURVATURE_CHANGE * abs(fine)
        # At a smooth point, an element with no other curvature has one that grows as the square of the width.
        is_subquadratic = abs(coarse) < _COMPARISON_WIDTH_RATIO**2 / 2 * abs(fine)
        return points, smoothed if np.any(has_changed & is_subquadratic) else None

    def _compute_curvatures(self, point: Array, widths: Array) -> Array:
        return self._build_objective(widths).compute_hessians(point[None], exact=True)[0].diagonal()

    def _build_objective(self, widths: Array) -> Objective:
        constants = dict(zip(self._width_variables, map(make_constant, widths), strict=True))
        return self._objective.with_nodes(substitute(self._nodes, constants))

    def _choose_initial_widths(self, point: Array) -> Array:
        """Return for each operation the width that changes the objective by about 1, which is free of units."""
        terms = [replace(term, node=node) for term, node in zip(self._objective.terms, self._nodes, strict=True)]
        energy = build_energy(terms)
        value = self._objective.evaluate(point[None])[0]
        widths = []
        for variable in self._width_variables:
            constants = {other: make_constant(0.0) for other in self._width_variables if other is not variable}
            constants[self._objective.x] = make_constant(point)
            program = Program([variable], substitute([energy], constants))
            blocks = iter_blocks(_TRIAL_WIDTHS.size, program.max_array_size)
            trial_values = np.concatenate([program(_TRIAL_WIDTHS[block])[0] for block in blocks])
            has_effect = abs(trial_values - value) > 1 + _RELATIVE_ENERGY_CHANGE * abs(value)
            if has_effect.any():
                widths.append(_TRIAL_WIDTHS[has_effect.argmax()])
            else:
                magnitude = abs(point).max()
                widths.append(_DEFAULT_RELATIVE_WIDTH * magnitude if magnitude else _DEFAULT_RELATIVE_WIDTH)
        return np.array(widths)
