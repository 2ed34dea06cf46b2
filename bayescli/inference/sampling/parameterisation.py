"""The coordinates in which the chains move, and the map from them to the reported quantities."""

from functools import cached_property
from typing import Literal

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node
from bayescli.inference.summaries.monte_carlo import QuantityEvaluator
from bayescli.inference.task import Task
from bayescli.posterior.collapsed import CollapsedPosterior, find_linear_unknowns
from bayescli.posterior.latent_gaussian import LatentGaussianModel, find_hyperparameters
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform

# `declared` is the centred parameterisation, and `whitened` the non-centred one. `collapsed` integrates out the
# unknowns on which the model depends linearly. Checkpoints store these values.
type Parameterisation = Literal["declared", "whitened", "collapsed"]


class SamplingTarget:
    """The posterior of `task` in one parameterisation, with an optional transform that removes some of its bounds."""

    def __init__(self, task: Task, parameterisation: Parameterisation) -> None:
        problem = task.posterior.problem
        is_collapsed = parameterisation == "collapsed"
        nonlinear_nodes: frozenset[Node] = frozenset()
        if is_collapsed:
            all_nodes = frozenset(unknown.node for unknown in problem.unknowns.values())
            nonlinear_nodes = all_nodes - find_linear_unknowns(problem)
        self.task = task.with_joint_posterior(
            "whitened" if parameterisation == "whitened" else "smooth", nonlinear_nodes
        )
        self.collapsed = CollapsedPosterior(self.task.posterior) if is_collapsed else None
        self.bounded_objective = self.collapsed.objective if self.collapsed else self.task.posterior.objective
        self.transform: UnconstrainingTransform | None = None
        self._transformed_mask = np.zeros(self.bounded_objective.size, bool)

    def unconstrain_elements(self, mask: Array) -> None:
        """Make the elements in `mask` move in the log or the logit of their distance to a bound."""
        self.transform = UnconstrainingTransform(self.bounded_objective, mask) if mask.any() else None
        self._transformed_mask = mask
        vars(self).pop("latent_model", None)

    @property
    def objective(self) -> Objective:
        """The energy in the coordinates of the chains, including the Jacobian of `transform`."""
        return self.transform.objective if self.transform else self.bounded_objective

    @cached_property
    def prior(self) -> Objective | None:
        """The prior's energy in the coordinates of the chains, if it is proper and there is a likelihood beside it."""
        posterior = self.task.posterior
        if self.collapsed or not posterior.likelihood or not posterior.problem.has_proper_prior:
            return None
        prior = Objective(posterior.priors, posterior.x, posterior.lower, posterior.upper)
        return self.transform.transform_objective(prior) if self.transform else prior

    @cached_property
    def latent_model(self) -> LatentGaussianModel | None:
        """The target as hyperparameters and a latent Gaussian vector, if it is whitened and has that structure."""
        posterior = self.task.posterior
        nodes = find_hyperparameters(posterior) if posterior.parameterisation == "whitened" else None
        return LatentGaussianModel(posterior, nodes, self._transformed_mask) if nodes else None

    @cached_property
    def quantity_evaluator(self) -> QuantityEvaluator:
        """The evaluator of all unknowns and derived quantities."""
        return QuantityEvaluator(self.task)

    def to_bounded(self, points: Array) -> Array:
        """Convert `points` from the coordinates of the chains to those of `bounded_objective`."""
        return self.transform.to_declared(points) if self.transform else points

    def from_bounded(self, points: Array) -> Array:
        """Apply the inverse of `to_bounded` to `points`, which are shaped (point, element)."""
        return self.transform.from_declared(points) if self.transform else points

    def evaluate_quantities(self, points: Array, rng: np.random.Generator) -> Array:
        """Return the elements of all reported quantities along the last axis. Collapsed unknowns are drawn exactly."""
        points = self.to_bounded(points)
        if not self.collapsed:
            return self.quantity_evaluator(points, rng)
        rows = points.reshape(-1, points.shape[-1])
        linear_draws = self.collapsed.draw(rows, rng)
        return self.quantity_evaluator(linear_draws, rng, rows).reshape(*points.shape[:-1], -1)
