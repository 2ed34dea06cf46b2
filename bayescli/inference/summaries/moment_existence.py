"""What the bounds, the priors and the formulas show of the reported quantities, without any draw.

A bounded likelihood cannot make tails heavier, so an unknown has every moment if its prior has. An unknown noise
scale makes the likelihood unbounded only at a scale of 0, which the check `proper` covers.
"""

from collections.abc import Iterable

import numpy as np

from bayescli.core.arrays import Array
from bayescli.diagnostics.precision import ElementProperties
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node
from bayescli.graph.ranges import Range, RangeAnalysis, TailWeight, is_piecewise
from bayescli.problem import Problem, Quantity


class QuantityAnalysis:
    """The properties of the quantities of `problem`. With `is_gaussian`, its posterior is known to be Gaussian."""

    def __init__(self, problem: Problem, is_gaussian: bool) -> None:
        self._problem = problem
        self._is_gaussian = is_gaussian
        self._unknowns = {unknown.node: unknown for unknown in problem.unknowns.values()}
        self._ranges = RangeAnalysis(self._describe_unknown)

    def describe_elements(self, names: Iterable[str]) -> ElementProperties:
        """Return the properties of the flattened and concatenated quantities `names`."""
        quantities = self._problem.quantities
        columns = zip(*(self._describe_quantity(quantities[name]) for name in names), strict=True)
        return ElementProperties(*map(np.concatenate, columns))

    def _describe_quantity(self, quantity: Quantity) -> list[Array]:
        """Return the fields of `ElementProperties` for one quantity."""
        node = quantity.node
        bounds = self._ranges.analyse(node)
        has_all_moments = bounds.is_finite | (bounds.weight < TailWeight.UNKNOWN)
        noise = quantity.noise
        if noise:
            is_additive_gaussian = noise.sampler.is_gaussian and not noise.sampler.is_multiplicative
            has_all_moments &= is_additive_gaussian and self._ranges.analyse(noise.scale).weight < TailWeight.UNKNOWN
        has_steps = is_piecewise(node)
        with np.errstate(invalid="ignore"):
            step_sizes = np.where(has_steps & bounds.is_finite, bounds.upper - bounds.lower, 0.0)
        if quantity.missing_mask is not None:
            step_sizes = np.where(quantity.missing_mask, 0.0, step_sizes)
        fields = (node.size, has_all_moments, has_steps, step_sizes)
        return [np.broadcast_to(field, node.shape).ravel(self._problem.order) for field in fields]

    def _describe_unknown(self, variable: Node) -> Range:
        unknown = self._unknowns.get(variable)
        if unknown is None:
            return Range(np.array(-np.inf), np.array(np.inf), TailWeight.UNKNOWN)
        weight = TailWeight.GAUSSIAN
        if not self._is_gaussian:
            terms = [prior.term for prior in self._problem.priors if unknown.name in prior.names]
            weight = min(map(self._bound_prior_tails, terms), default=TailWeight.UNKNOWN)
        return Range(unknown.lower.reshape(variable.shape), unknown.upper.reshape(variable.shape), weight)

    def _bound_prior_tails(self, term: Term) -> TailWeight:
        if not isinstance(term, GaussianTerm):
            has_known_settings = not (term.has_unknown_settings or term.scale_nodes or term.auto_scale)
            return TailWeight.ALL_MOMENTS if term.has_all_moments and has_known_settings else TailWeight.UNKNOWN
        scale = term.scale_hyperparameter
        if (scale and not scale.node) or not term.covariance.is_proper:
            return TailWeight.UNKNOWN
        weight = TailWeight.GAUSSIAN
        if term.mean_node:
            weight = max(weight, self._ranges.analyse(term.mean_node).weight)
        scale_weight = self._ranges.analyse(scale.node).weight if scale and scale.node else TailWeight.BOUNDED
        return weight if scale_weight == TailWeight.BOUNDED else max(weight, scale_weight, TailWeight.ALL_MOMENTS)
