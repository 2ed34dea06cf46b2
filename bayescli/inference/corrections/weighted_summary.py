"""The std, interval and covariance of each quantity, from weighted draws of the posterior."""

import numpy as np

from bayescli.core.arrays import Array, iter_blocks, iter_slices
from bayescli.core.limits import MAX_PLOT_ELEMENTS
from bayescli.diagnostics.importance import WeightedSummary, summarise_weighted_values
from bayescli.inference.corrections.gaussian_test import BLOCK_SIZE, MAX_UNDEFINED_WEIGHT
from bayescli.inference.summaries.quantity_map import QuantityMap
from bayescli.inference.summaries.uncertainty import requires_derived_covariance
from bayescli.inference.task import Task
from bayescli.result import Estimate, Marginal

# The number of draws that are resampled for plots, if their elements are few enough.
_MAX_PLOTTED_DRAW_COUNT = 1000


class WeightedQuantities:
    """The quantities `names` of `task` at `points` with `weights`. Any unknowns come first in `names`."""

    def __init__(self, task: Task, names: list[str], points: Array, weights: Array) -> None:
        self._task = task
        self._order = task.posterior.problem.order
        self._quantities = {name: task.posterior.quantities[name] for name in names}
        spans = iter_slices(quantity.node.size for quantity in self._quantities.values())
        self._spans = dict(zip(names, spans, strict=True))
        self._weights = weights[weights > 0]
        # Shaped (element, draw).
        self._values = QuantityMap(task, names)(points[weights > 0], task.create_rng("new noise")).T.copy()
        blocks = iter_blocks(len(self._values), self._weights.size, BLOCK_SIZE)
        self._summary = WeightedSummary(*np.hstack([self._summarise_block(self._values[block]) for block in blocks]))

    def get_errors(self, name: str) -> tuple[float, float]:
        """Return the largest Monte Carlo errors of the intervals and of the stds of `name`, relative to the limits."""
        span = self._spans[name]
        return float(self._summary.interval_error[span].max()), float(self._summary.std_error[span].max())

    def create_estimate(self, names: list[str]) -> Estimate:
        """Return the uncertainty of `names`, which include all unknowns or none. The values are placeholders."""
        task = self._task
        summary = self._summary
        estimate = Estimate({})
        for name in names:
            std, lower, upper = (self._extract(name, part) for part in (summary.std, summary.lower, summary.upper))
            estimate.marginals[name] = Marginal(np.zeros(0), std, lower, upper)
            if requires_derived_covariance(task, name):
                covariance = self._compute_covariance(self._spans[name])
                quantity = self._quantities[name]
                estimate.marginals[name].covariance = quantity.mask_missing_covariance(covariance, self._order)
        unknown_names = [name for name in names if name in task.posterior.problem.unknowns]
        if unknown_names:
            size = self._spans[unknown_names[-1]].stop
            if task.estimator.requires_covariance(size):
                estimate.covariance = self._compute_covariance(slice(size))
            count = min(_MAX_PLOTTED_DRAW_COUNT, MAX_PLOT_ELEMENTS // size)
            indices = task.create_rng("plots").choice(self._weights.size, count, p=self._weights)
            draws = self._values[:size, indices].T[None]
            estimate.draws = {name: self._extract(name, draws) for name in unknown_names}
        return estimate

    def _summarise_block(self, values: Array) -> Array:
        """Return the fields of a `WeightedSummary` as rows. Negligible undefined `values` are replaced in place."""
        is_undefined = ~np.isfinite(values)
        is_invalid = is_undefined @ self._weights > MAX_UNDEFINED_WEIGHT
        typical_indices = np.where(is_undefined, 0, self._weights).argmax(axis=1, keepdims=True)
        origins = np.nan_to_num(np.take_along_axis(values, typical_indices, axis=1))
        np.copyto(values, origins, where=is_undefined)
        # The deviations have units of their own, so that their squares neither overflow nor lose digits.
        deviations = values - origins
        units = abs(deviations) @ self._weights
        units[units == 0] = 1
        scores = deviations / units[:, None]
        summary = summarise_weighted_values(scores, self._weights, self._task.estimator.level)
        # Each limit is exactly a draw, since a rounding error could cross a bound or exclude a value of an indicator.
        limits = [
            values[np.arange(len(values)), (scores == limit[:, None]).argmax(axis=1)]
            for limit in (summary.lower, summary.upper)
        ]
        rows = np.vstack([units * summary.std, *limits])
        errors = [summary.interval_error, summary.std_error]
        return np.vstack([np.where(is_invalid, np.nan, rows), np.where(is_invalid, 0, errors)])

    def _compute_covariance(self, span: slice) -> Array:
        deviations = self._values[span] - self._values[span, self._weights.argmax(), None]
        deviations -= (deviations @ self._weights)[:, None]
        deviations *= np.sqrt(self._weights)
        return deviations @ deviations.T

    def _extract(self, name: str, values: Array) -> Array:
        """Return the part of the last axis of `values` that belongs to the quantity `name`, in its shape."""
        quantity = self._quantities[name]
        shape = values.shape[:-1] + quantity.node.shape
        return quantity.mask_missing(values[..., self._spans[name]].reshape(shape, order=self._order))
