"""The interfaces that the planner combines: methods, which compute estimates, and stages, which wrap them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

from bayescli.inference.task import Task
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import Unsupported


@dataclass
class CostEstimate:
    """The resources that a method is predicted to need for a task, and the reason why it applies."""

    # A lower-case clause without a full stop, which is shown to the user.
    reason: str
    # The predicted time in nanoseconds. General methods report 0, since they are not compared by time.
    cost_ns: float
    # In addition to the memory that the process holds during planning, such as the loaded inputs.
    memory_bytes: float
    disk_bytes: float = 0


@dataclass(frozen=True)
class Method(ABC):
    """An algorithm that computes an estimate. `name` is its value for the spec key `method`."""

    name: str
    # The values of `estimator.type` that the method computes.
    estimator_types: ClassVar[tuple[str, ...]]
    # A general method needs no linear-Gaussian structure. It is considered only if no earlier method applies.
    is_general: ClassVar[bool] = True
    # Whether the method benefits from the periodic embedding of a large kernel prior.
    uses_periodic_embedding: ClassVar[bool] = False
    # Whether unknown scales must be fixed by empirical Bayes before the method runs.
    requires_fixed_scales: ClassVar[bool] = False

    @abstractmethod
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        """Predict the resources that `task` needs, without solving it or forming a dense matrix.

        `cost_bound` is the lowest cost in nanoseconds among the earlier methods. A cost above it need not be accurate.
        Raise `SpecError` if no other method could compute the estimator either.
        """

    @abstractmethod
    def run(self, task: Task) -> Estimate:
        """Compute the estimate and its checks. Import the implementation here, so that planning stays fast."""


class SolveFunction(Protocol):
    """The remaining stages, followed by the method."""

    def __call__(self, task: Task, *, replan: bool = False) -> Estimate:
        """Solve `task`. With `replan`, select its method again and repeat all stages inside the interval stage."""


class Stage(ABC):
    """A transformation of the problem before a method runs, and of the estimate afterwards."""

    @abstractmethod
    def is_applicable(self, task: Task, method: Method) -> bool:
        """Return whether `task` must pass through this stage before `method` can solve it."""

    @abstractmethod
    def run(self, task: Task, solve: SolveFunction) -> Estimate:
        """Return an estimate of the quantities of `task`, by calling `solve` on it or on a transformed task."""
