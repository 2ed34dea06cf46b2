"""The input of a method: an immutable task, and the mutable context of its run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayescli.checkpoint import Checkpoint
from bayescli.core.arrays import Array, create_random_stream
from bayescli.core.deadline import defer_interrupt
from bayescli.core.errors import KeyPath
from bayescli.core.progress import ProgressCallback, ignore_progress
from bayescli.distributions.terms import GaussianTerm, Hyperparameter, Term
from bayescli.graph import Node, Program, find_variables
from bayescli.inference.options import Estimator, MeanEstimator
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.coordinates import PriorParameterisation
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem
from bayescli.result import Estimate

# The value of each unknown, by its name.
UnknownValues = dict[str, Array]


@dataclass(eq=False)
class SpecifiedProposal:
    """The Gaussian Metropolis-Hastings proposal that the spec defines, over the posterior's coordinates."""

    # None for a random walk.
    mean: Array | None
    # The Cholesky factor of the covariance.
    covariance_factor: LowerTriangular


@dataclass(eq=False)
class PartialResult:
    """The progress of a method, from which an estimate is written if `max_time` interrupts it."""

    # The latest point of a search or a closed form, in the coordinates of `task`.
    point: Array | None = None
    task: Task | None = None
    # The summary of the draws so far.
    estimate: Estimate | None = None

    def get_values(self) -> UnknownValues:
        """Return the value at `point` of each unknown that does not depend on the unknown scales."""
        if self.task is None or self.point is None:
            return {}
        posterior = self.task.posterior
        nodes = {name: posterior.quantities[name].node for name in posterior.problem.unknowns}
        return {
            name: self.task.evaluate(node, self.point)
            for name, node in nodes.items()
            if posterior.scale_coordinates.x not in find_variables(node)
        }


@dataclass(eq=False)
class RunContext:
    """The mutable state of one estimator's run. A task and all tasks derived from it share one context."""

    progress: ProgressCallback = ignore_progress
    # The value of `time.monotonic` at which `max_time` expires.
    deadline: float = np.inf
    # Set by `begin`. A task that is only planned has no checkpoint.
    checkpoint: Checkpoint = None  # type: ignore[assignment]
    # The selected value of each `auto` hyperparameter, by its dotted spec key.
    tuned_values: dict[str, float] = field(default_factory=dict)
    partial_result: PartialResult = field(default_factory=PartialResult)

    def begin(self, progress: ProgressCallback, checkpoint: Checkpoint, deadline: float = np.inf) -> None:
        """Attach the progress callback, the checkpoint and the deadline before the planned method runs."""
        self.progress = progress
        self.checkpoint = checkpoint
        self.deadline = deadline


@dataclass(frozen=True, eq=False)
class Task:
    """An estimator to compute for a posterior. Methods derive variants of a task and never modify one."""

    posterior: Posterior
    estimator: Estimator
    # The location of the estimator in the spec, for error messages.
    key: KeyPath
    seed: int
    proposal: SpecifiedProposal | None = None
    # Intermediate results, which all tasks with the same `posterior` share.
    cache: dict[object, Any] = field(default_factory=dict)
    context: RunContext = field(default_factory=RunContext)
    # The counted cost to which warm-up and sampling are limited, if it is less than their default budget.
    sampling_budget_ns: float | None = None

    @property
    def sampling_options(self) -> MeanEstimator:
        """The options of the estimator, which must be CM or MCMC."""
        assert isinstance(self.estimator, MeanEstimator)
        return self.estimator

    @property
    def hyperparameters(self) -> list[tuple[Term, Hyperparameter]]:
        """Each unknown or `auto` scale or length, with the term that it belongs to."""
        return [(term, hyperparameter) for term in self.posterior.terms for hyperparameter in term.hyperparameters]

    @property
    def uses_residual_noise(self) -> bool:
        """Whether this is ML with Gaussian noise of `std: auto`, which is estimated from the residuals at the mode."""
        return self.estimator.type == "ML" and any(
            isinstance(term, GaussianTerm) and hyperparameter.node is None
            for term, hyperparameter in self.hyperparameters
        )

    @property
    def reported_size(self) -> int:
        """The total number of elements in the unknowns and the derived quantities."""
        return sum(quantity.node.size for quantity in self.posterior.quantities.values())

    def with_joint_posterior(
        self, parameterisation: PriorParameterisation = "smooth", marginalised: frozenset[Node] = frozenset()
    ) -> Task:
        """Return this task for the joint posterior, whose coordinates include the unknown scales.

        The unknowns whose variables are `marginalised` are integrated out. If the spec defines a proposal,
        `parameterisation` is ignored, because that proposal moves the unknowns as they are declared.
        """
        has_prior = self.estimator.type != "ML"
        if self.proposal:
            parameterisation = "none"

        def create_posterior() -> tuple[Posterior, dict[object, Any]]:
            return Posterior(self.posterior.problem, has_prior, True, parameterisation, marginalised), {}

        posterior, cache = self.get_or_compute(
            ("joint posterior", has_prior, parameterisation, marginalised), create_posterior
        )
        return replace(self, posterior=posterior, cache=cache)

    def with_problem(self, problem: Problem) -> Task:
        """Return this task for another problem, with an empty cache."""
        posterior = Posterior(problem, self.estimator.type != "ML", parameterisation=self.posterior.parameterisation)
        return replace(self, posterior=posterior, cache={})

    def get_or_compute[T](self, name: object, compute: Callable[[], T]) -> T:
        """Return the cache entry `name`, and call `compute` if it is missing. MAP and CM share work this way."""
        if name not in self.cache:
            self.cache[name] = compute()
        return self.cache[name]

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return a new generator whose stream depends only on the seed and on `purpose`."""
        return create_random_stream(self.seed, purpose)

    def evaluate(self, node: Node, point: Array, scales: Array | None = None) -> Array:
        """Return the value of `node` at the coordinates `point` and the unknown `scales`. Both may have batch axes."""
        program = self.get_or_compute(
            node, lambda: Program([self.posterior.x, self.posterior.scale_coordinates.x], [node])
        )
        return np.asarray(program(point, np.zeros(0) if scales is None else scales)[0])

    def evaluate_unknowns(self, point: Array) -> UnknownValues:
        """Return the value of each unknown at the coordinates `point` of a joint posterior."""
        posterior = self.posterior
        return {name: self.evaluate(posterior.quantities[name].node, point) for name in posterior.problem.unknowns}

    def record_point(self, point: Array) -> None:
        """Store `point` as the estimate to write if `max_time` interrupts the method.

        A point with only some of the coordinates, as from a conditional search, is ignored.
        """
        if point.size != self.posterior.size:
            return
        partial_result = self.context.partial_result
        with defer_interrupt():
            partial_result.task = self
            partial_result.point = point.copy()
            self.context.checkpoint.partial_work[self._search_key] = partial_result.point

    def get_resumed_point(self) -> Array | None:
        """Return the point at which `max_time` ended the same search in the run that `--resume` continues.

        Return None if there is no such point, or once this run has recorded a point.
        """
        if self.context.partial_result.point is not None:
            return None
        return self.context.checkpoint.partial_work.get(self._search_key)

    @property
    def _search_key(self) -> str:
        return f"{self.estimator.type} {self.posterior.parameterisation} {self.posterior.size}"
