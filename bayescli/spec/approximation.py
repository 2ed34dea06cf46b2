"""The `approximation_error` block: an accurate forward model, and the prior over which the two models are compared.

The method is the approximation error approach of Kaipio and Somersalo (2005). This module only builds the graphs;
`inference.approximation_error` draws the errors and adds their mean and covariance to the noise.
"""

from dataclasses import replace

from bayescli.core.arrays import Shape, describe_shape, squeeze_shape
from bayescli.core.errors import KeyPath, SpecError, attach_key, format_list
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node, find_variables
from bayescli.graph.linear import reshape
from bayescli.problem import PendingApproximationError, Problem, Quantity
from bayescli.spec.priors import add_priors
from bayescli.spec.quantities import build_quantity
from bayescli.spec.schema import ObservationSettings
from bayescli.spec.scope import Scope

_BLOCK_KEY = "approximation_error"


def build_accurate_prediction(
    settings: ObservationSettings, cheap_prediction: Quantity, noise: Term, scope: Scope, data_shape: Shape | None
) -> Quantity | None:
    """Return the accurate model's prediction in the shape of `cheap_prediction`, or None if there is no such model."""
    if not settings.approximation_error:
        return None
    if not isinstance(noise, GaussianTerm) or noise.hyperparameters:
        raise SpecError(
            "the approximation error is added to gaussian or lognormal noise of a known size. Use such noise.",
            _BLOCK_KEY,
        )
    shape = cheap_prediction.node.shape
    with attach_key(_BLOCK_KEY, "forward"):
        prediction = build_quantity(settings.approximation_error.forward.build_prediction(scope, data_shape))
        if squeeze_shape(prediction.node.shape) != squeeze_shape(shape):
            raise SpecError(
                f"this model gives {describe_shape(prediction.node.shape)}, not {describe_shape(shape)}. "
                "Make the two agree."
            )
    return replace(prediction, node=reshape(prediction.node, shape))


def build_approximation_error(
    settings: ObservationSettings, difference: Node, key: KeyPath, scope: Scope, problem: Problem
) -> PendingApproximationError:
    """Return the `difference` of the two models with the proper prior over which it is to be sampled.

    That prior is the block's own for the unknowns that it names, and the spec's for the others.
    """
    block = settings.approximation_error
    assert block
    prior_problem = Problem(
        {name: replace(unknown) for name, unknown in problem.unknowns.items()}, [], [], problem.order
    )
    with attach_key(_BLOCK_KEY):
        add_priors(prior_problem, block.prior, scope)
    overridden_names = {name for names, _ in prior_problem.propriety_tests for name in names}
    prior_problem.priors += [prior for prior in problem.priors if overridden_names.isdisjoint(prior.names)]
    prior_problem.propriety_tests += [
        (names, is_proper) for names, is_proper in problem.propriety_tests if overridden_names.isdisjoint(names)
    ]
    prior_problem = prior_problem.extract_prior_subproblem(find_variables(difference))
    _check_drawable(prior_problem)
    return PendingApproximationError(difference, prior_problem, block.draws, (*key, _BLOCK_KEY))


def _check_drawable(prior_problem: Problem) -> None:
    names = [
        name
        for prior in prior_problem.priors
        if any(hyperparameter.node is None for hyperparameter in prior.term.hyperparameters)
        for name in prior.names
    ]
    defect = "auto"
    if not names:
        names = prior_problem.improper_names
        defect = "improper or missing"
    if names:
        raise SpecError(
            f"the models are compared over draws of {format_list(names)}, whose prior is {defect}. "
            "Give this block a `prior` of its own, such as a kernel.",
            _BLOCK_KEY,
        )
