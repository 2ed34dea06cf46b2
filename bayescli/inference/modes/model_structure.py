"""What the search for modes learns from the roles of an objective's terms: likelihoods, priors and their inputs."""

from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.distributions.terms import Term, build_residuals, get_argument, has_residual
from bayescli.graph import Node, Program, make_constant, substitute
from bayescli.inference.summaries.checks import is_poor_fit
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.input_starts import InputScales

# Starts are drawn from the inputs for up to this many elements, if measuring their powers costs less than this time.
_MAX_INPUT_SCALE_SIZE = 64
_MAX_INPUT_SCALE_COST_NS = 1e8
# Residuals show a poor fit if their lag-1 autocorrelation exceeds this many standard errors.
_MAX_AUTOCORRELATION_SCORE = 3.0


class ModelStructure:
    """The parts of `objective`, which is the posterior of `task` or a conditional or marginal density of it."""

    def __init__(self, task: Task, objective: Objective) -> None:
        self._posterior = task.posterior
        self._objective = objective
        self._likelihood_keys = {observation.term.key for observation in task.posterior.problem.observations}

    def _select_likelihoods(self, terms: list[Term]) -> list[Term]:
        return [term for term in terms if term.key in self._likelihood_keys and has_residual(term)]

    @cached_property
    def outputs(self) -> list[Node]:
        """The argument of each likelihood, as a graph of the objective's coordinates."""
        posterior = self._posterior
        if self._objective.x is not posterior.scale_coordinates.x:
            return list(map(get_argument, self._select_likelihoods(list(self._objective.terms))))
        # The linear unknowns are integrated out, which hides the formulas from the objective.
        arguments = list(map(get_argument, self._select_likelihoods(posterior.likelihood)))
        return substitute(arguments, {posterior.x: make_constant(np.ones(posterior.size))})

    @cached_property
    def input_scales(self) -> InputScales:
        """The values at which the likelihoods respond to each element."""
        objective = self._objective
        cost_ns = 2 * objective.size * objective.program.cost_ns
        is_affordable = objective.size <= _MAX_INPUT_SCALE_SIZE and cost_ns <= _MAX_INPUT_SCALE_COST_NS
        return InputScales(self.outputs if is_affordable else [], objective.x)

    def build_prior(self) -> Objective:
        """Return the objective of the priors that the spec declares."""
        objective = self._objective
        terms = [term for term in objective.terms if term.key and term.key not in self._likelihood_keys]
        return Objective(terms, objective.x, objective.lower, objective.upper)

    def list_domain_sizes(self) -> Array:
        """Return for each element the size of the unknown that it belongs to."""
        sizes = [domain.size for domain in self._posterior.coordinates.get_domains(self._objective.size)]
        return np.repeat(sizes, sizes)

    def has_poor_fit(self, point: Array) -> bool:
        """Return whether the residuals at `point` are too large, or are autocorrelated at any noise level."""
        for residuals in self._residual_program(point):
            misfit = residuals @ residuals
            score = np.sqrt(residuals.size) * (residuals[1:] @ residuals[:-1]) / misfit
            if is_poor_fit(misfit, residuals.size) or (score > _MAX_AUTOCORRELATION_SCORE and misfit > 1):
                return True
        return False

    @cached_property
    def _residual_program(self) -> Program:
        terms = self._select_likelihoods(list(self._objective.terms))
        return Program([self._objective.x], [build_residuals([term]) for term in terms])
