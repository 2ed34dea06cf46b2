"""Unconstrained coordinates for samplers: the log of the distance to one bound, or the logit between two bounds."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import Node, Program, make_constant, make_variable
from bayescli.graph.elementwise import exp, less, logaddexp, where
from bayescli.graph.linear import concatenate, reduce_sum, take
from bayescli.posterior.objective import Objective

# The distance from its bound to which a point is moved: absolute for one bound, and a fraction of the span for two.
_ONE_SIDED_MARGIN = 1e-3
_TWO_SIDED_MARGIN = 1e-9


class UnconstrainingTransform:
    """A change of variables x(u) that removes the bounds of `declared` from the elements in `transformed_mask`.

    `objective` is the energy of u. It includes the log Jacobian, so its modes are not those of x.
    """

    def __init__(self, declared: Objective, transformed_mask: Array) -> None:
        has_lower = transformed_mask & np.isfinite(declared.lower)
        has_upper = transformed_mask & np.isfinite(declared.upper)
        self._declared = declared
        self._unchanged_indices = np.flatnonzero(~(has_lower | has_upper))
        self._one_sided_indices = np.flatnonzero(has_lower ^ has_upper)
        self._two_sided_indices = np.flatnonzero(has_lower & has_upper)
        # Each element is origin + span * t, where t is positive, and less than 1 if there are two bounds.
        self._origins = np.where(has_lower, declared.lower, declared.upper)
        self._spans = np.where(has_upper, np.where(has_lower, declared.upper - declared.lower, -1), 1)
        self._lower = np.where(transformed_mask, -np.inf, declared.lower)
        self._upper = np.where(transformed_mask, np.inf, declared.upper)
        self._u = make_variable(declared.x.shape)
        self._x, log_jacobian = self._build_graphs()
        self._x_program = Program([self._u], [self._x])
        self._log_jacobian_program = Program([self._u], [log_jacobian])
        self._jacobian_term = EnergyTerm(-log_jacobian)
        self.objective = self.transform_objective(declared)

    def _build_graphs(self) -> tuple[Node, Node]:
        """Return x(u), and the log of its Jacobian determinant up to a constant."""
        unchanged = self._unchanged_indices
        one_sided = self._one_sided_indices
        two_sided = self._two_sided_indices
        parts = [take(self._u, unchanged)] if unchanged.size else []
        log_jacobian = make_constant(0.0)
        if one_sided.size:
            log_distances = take(self._u, one_sided)
            parts.append(self._origins[one_sided] + self._spans[one_sided] * exp(log_distances))
            log_jacobian += reduce_sum(log_distances)
        if two_sided.size:
            logits = take(self._u, two_sided)
            log_fractions = -logaddexp(0, -logits)
            # Each point is measured from its nearer bound, so that a distant bound costs it no precision.
            from_lower = self._declared.lower[two_sided] + self._spans[two_sided] * exp(log_fractions)
            from_upper = self._declared.upper[two_sided] - self._spans[two_sided] * exp(log_fractions - logits)
            parts.append(where(less(logits, 0), from_lower, from_upper))
            log_jacobian += reduce_sum(2 * log_fractions - logits)
        permutation = np.argsort(np.concatenate([unchanged, one_sided, two_sided]))
        return take(concatenate(parts), permutation), log_jacobian

    def compute_log_jacobian(self, point: Array) -> float:
        """Return the log Jacobian determinant of x(u) at u = `point`, without the constant factors of the spans."""
        return float(self._log_jacobian_program(point)[0])

    def transform_objective(self, declared: Objective) -> Objective:
        """Return another objective of the same variable x in the coordinates u."""
        terms = [term.substitute({self._declared.x: self._x}) for term in declared.terms]
        return Objective([*terms, self._jacobian_term], self._u, self._lower, self._upper)

    def to_declared(self, points: Array) -> Array:
        """Return x(u) for each row u of `points`."""
        return np.clip(self._x_program(points)[0], self._declared.lower, self._declared.upper)

    def from_declared(self, points: Array) -> Array:
        """Return the coordinates u of `points`, shaped (point, element). A point on a bound is moved inside."""
        one_sided = self._one_sided_indices
        two_sided = self._two_sided_indices
        transformed = points.copy()
        distances = (points - self._origins) / self._spans
        transformed[:, one_sided] = np.log(np.where(distances > 0, distances, _ONE_SIDED_MARGIN)[:, one_sided])
        fractions = np.array([distances, (self._declared.upper - points) / self._spans])[..., two_sided]
        log_lower_fractions, log_upper_fractions = np.log(np.where(fractions > 0, fractions, _TWO_SIDED_MARGIN))
        transformed[:, two_sided] = log_lower_fractions - log_upper_fractions
        return transformed
