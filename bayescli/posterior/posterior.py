"""A problem in the coordinates that are solved for, with the structure that selects its method."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.distributions.terms import GaussianTerm, Term, split_normalisers
from bayescli.graph import Node, compute_max_degree, find_variables
from bayescli.graph.linear import concatenate, flatten
from bayescli.posterior.coordinates import Coordinates, PriorParameterisation, is_shifted
from bayescli.posterior.normalisation import expand_hyperparameters
from bayescli.posterior.objective import Objective, linearise_terms
from bayescli.posterior.quadratic import convert_to_gaussian
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.problem import Prior, Problem, substitute_quantities


class Posterior:
    """The terms and quantities of `problem` as graphs of the coordinates `x` and `scale_coordinates.x`.

    By default, the unknowns that only set a scale or a length become `scale_coordinates`, as the linear-Gaussian
    solvers require. Optimisers and samplers pass `is_joint`. Then only the unknowns in `separate_nodes` become
    `scale_coordinates`, and the normalising constants of Gaussians are explicit terms. Without `with_prior`, the
    density is the likelihood.
    """

    def __init__(
        self,
        problem: Problem,
        with_prior: bool,
        is_joint: bool = False,
        parameterisation: PriorParameterisation = "none",
        separate_nodes: Collection[Node] = (),
    ) -> None:
        self.problem = problem
        self.parameterisation = parameterisation
        priors = problem.priors if with_prior else []
        terms = [*(observation.term for observation in problem.observations), *(prior.term for prior in priors)]
        # The variables of the unknowns that the scale or the length of a Gaussian depends on.
        self.scale_unknowns = find_variables(*_list_gaussian_scale_nodes(terms))
        if with_prior and not is_joint:
            separate_nodes = self.scale_unknowns if _are_separable(problem, terms, self.scale_unknowns) else ()
        separate_unknowns = [unknown for unknown in problem.unknowns.values() if unknown.node in separate_nodes]
        main_unknowns = [unknown for unknown in problem.unknowns.values() if unknown.node not in separate_nodes]
        self.scale_coordinates = Coordinates(separate_unknowns, [], problem.order)
        self.coordinates = Coordinates(
            main_unknowns, priors, problem.order, parameterisation, self.scale_coordinates.declared
        )
        # The unknowns whose coordinates are their deviations from an unknown mean.
        self.shifted_names: list[str] = []
        if parameterisation == "shifted":
            self.shifted_names = [name for prior in priors if is_shifted(prior) for name in prior.names]
        self.x = self.coordinates.x
        self.size = self.x.size
        self.lower = self.coordinates.lower
        self.upper = self.coordinates.upper
        if not self.size:
            raise SpecError("every element is fixed, because lower equals upper. Leave at least one free.", "unknowns")

        replacements = self.coordinates.declared | self.scale_coordinates.declared
        likelihood = [observation.term.substitute(replacements) for observation in problem.observations]
        self.likelihood = split_normalisers(likelihood)
        # The hyperpriors are the priors that depend only on `scale_coordinates`.
        self.priors, self.hyperpriors = self._substitute_priors(priors, replacements)
        if is_joint or not (self.scale_coordinates.declared and self.is_gaussian and not self.is_bounded):
            _check_prior_products(problem, priors, include_auto=is_joint)
        if is_joint:
            self.likelihood = expand_hyperparameters(self.likelihood)
            self.priors = expand_hyperparameters(self.priors)
            self.hyperpriors = expand_hyperparameters(self.hyperpriors)

        predictions = [observation.prediction for observation in problem.observations]
        quantities = substitute_quantities([*problem.quantities.values(), *predictions], replacements)
        self.quantities = dict(zip(problem.quantities, quantities, strict=False))
        self.predictions = quantities[len(self.quantities) :]

    def _substitute_priors(
        self, priors: Sequence[Prior], replacements: dict[Node, Node]
    ) -> tuple[list[Term], list[Term]]:
        """Return the prior terms of the coordinates and the hyperprior terms, with their normalisers split off."""
        prior_terms = [term.substitute(replacements) for term in self.coordinates.latent_terms]
        hyperprior_terms: list[Term] = []
        for prior in priors:
            term = prior.term.substitute(replacements)
            if find_variables(*term.nodes) == {self.scale_coordinates.x}:
                hyperprior_terms += split_normalisers([term])
            elif prior.term not in self.coordinates.noncentred_terms:
                term, *normalisers = split_normalisers([term])
                if find_variables(term.node) == {self.x}:
                    term = convert_to_gaussian(term, self.x) or term
                prior_terms += [term, *normalisers]
        return prior_terms, hyperprior_terms

    @property
    def terms(self) -> list[Term]:
        """The terms of the likelihood, followed by those of the priors. The hyperpriors are not included."""
        return [*self.likelihood, *self.priors]

    @property
    def gaussian_terms(self) -> list[GaussianTerm]:
        """The Gaussian ones among `terms`."""
        return [term for term in self.terms if isinstance(term, GaussianTerm)]

    @cached_property
    def unknown_vector(self) -> Node:
        """The graph of all unknowns as one vector, in the order of their declaration."""
        order = self.problem.order
        return concatenate([flatten(self.quantities[name].node, order) for name in self.problem.unknowns])

    @cached_property
    def is_bounded(self) -> bool:
        """Whether any coordinate has a finite bound."""
        return bool(self.lower.max() > -np.inf or self.upper.min() < np.inf)

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether every term is Gaussian, possibly in a nonlinear function of the coordinates."""
        return len(self.gaussian_terms) == len(self.terms)

    @cached_property
    def is_linear(self) -> bool:
        """Whether every Gaussian term is in an affine function of the coordinates."""
        return compute_max_degree([term.node for term in self.gaussian_terms], [self.x]) <= 1

    @cached_property
    def linear_system(self) -> LinearGaussianSystem:
        """The Gaussian terms linearised at 0, which is exact if `is_linear`."""
        return self.linearise(np.broadcast_to(0.0, self.size))

    def linearise(self, point: Array) -> LinearGaussianSystem:
        """Return the system of the Gaussian terms for the step from `point`."""
        likelihood = linearise_terms(self.likelihood, self.x, point)
        priors = linearise_terms(self.priors, self.x, point)
        return LinearGaussianSystem(likelihood, priors, self.size, self.coordinates.domains)

    @cached_property
    def objective(self) -> Objective:
        """The energy of `terms` as a function of `x`."""
        return Objective(self.terms, self.x, self.lower, self.upper)


def _list_gaussian_scale_nodes(terms: Sequence[Term]) -> list[Node]:
    return [node for term in terms if isinstance(term, GaussianTerm) for node in term.scale_nodes]


def _are_separable(problem: Problem, terms: Sequence[Term], scale_unknowns: set[Node]) -> bool:
    """Return whether `scale_unknowns` enter only scalar hyperparameters and hyperpriors, and other unknowns remain."""
    hyperpriors = [
        prior.term
        for prior in problem.priors
        if find_variables(*prior.term.nodes) <= scale_unknowns and not prior.term.hyperparameters
    ]
    other_terms = split_normalisers([term for term in terms if term not in hyperpriors])
    if any(find_variables(term.node) & scale_unknowns for term in other_terms):
        return False
    if any(node.ndim for node in _list_gaussian_scale_nodes(terms)):
        return False
    return any(unknown.has_free_elements for unknown in problem.unknowns.values() if unknown.node not in scale_unknowns)


def _check_prior_products(problem: Problem, priors: Collection[Prior], include_auto: bool) -> None:
    """Reject a product of priors with an unknown scale or length, which only linear-Gaussian solvers can normalise.

    The prior of a promoted unknown already includes the normalising constant.
    """
    promoted_nodes = {problem.unknowns[name].node for name in problem.promoted_names}
    for prior in priors:
        term = prior.term
        if promoted_nodes and find_variables(*term.scale_nodes) & promoted_nodes:
            continue
        has_unknown_scale = bool(term.hyperparameters) and (include_auto or bool(term.scale_nodes))
        if has_unknown_scale and sum(other.names == prior.names for other in priors) > 1:
            message = (
                "a product of priors can have an unknown scale only in a linear-Gaussian problem. Give a number. If "
                "one factor is a likelihood, list it under an unknown whose prior has known settings."
            )
            raise SpecError(message, *term.key, *term.hyperparameters[0].key)
