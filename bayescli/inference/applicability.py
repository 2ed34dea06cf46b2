"""Properties of a task that decide which methods and stages apply. Nothing here solves or forms a dense matrix."""

import math

from bayescli.core.errors import SpecError
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Normaliser, has_nonsmooth_potential, list_potentials
from bayescli.graph import Program, find_variables
from bayescli.graph.derivatives import compute_degrees
from bayescli.inference.options import MeanEstimator
from bayescli.inference.task import Task
from bayescli.problem import Prior, Problem

# Elements. A larger problem gets a single descent instead of a multistart search, and no dense linear algebra.
MAX_MULTISTART_SIZE = 1000
# Elements. A larger kernel prior is embedded in a periodic one instead of being factorised.
MAX_FACTORISED_KERNEL_SIZE = 2000
# Elements. Importance weights degenerate with the dimension, so a larger MAP gets another test of its intervals.
MAX_IMPORTANCE_SAMPLING_SIZE = 30
# The number of chains that is assumed where the spec does not set `chains`.
DEFAULT_CHAIN_COUNT = 4

# Elements. The cost of the Jacobian is ignored up to this size.
_MAX_ALWAYS_DENSE_SIZE = 100
# Nanoseconds. A more expensive full Jacobian selects matrix-free steps.
_MAX_DENSE_JACOBIAN_NS = 4e7
# Elements. Dense steps within bounds are expensive, so a larger log-concave problem takes matrix-free steps.
_MAX_DENSE_CONVEX_SIZE = 200
# Elements. A bounded field with a smooth prior takes dense steps up to this size, and splitting beyond it.
_MAX_DENSE_SMOOTH_SIZE = 2000
# The number of unknown scales that the closed-form methods integrate over by quadrature.
_MAX_INTEGRATED_SCALE_COUNT = 3
# The ratio of the periodic field's size to the original's, from which factorising the kernel is preferred.
_MAX_EMBEDDING_SIZE_RATIO = 40
# The fewest independent draws in each chain, whatever the requested ESS.
_MIN_INDEPENDENT_DRAWS_PER_CHAIN = 100

_COUPLED_SCALES_REASON = "a scale varies between elements or depends on the other unknowns"


def choose_independent_draw_counts(options: MeanEstimator) -> tuple[int, int]:
    """Return the number of chains and of draws in each, for a sampler whose draws are independent.

    The total is 1.5 times `options.ess`, so that a noisy estimate of the ESS also reaches that target.
    """
    chain_count = options.chains or DEFAULT_CHAIN_COUNT
    if options.draws:
        return chain_count, options.draws
    draws_per_chain = -(-3 * (options.ess or 0) // (2 * chain_count))
    return chain_count, max(draws_per_chain, _MIN_INDEPENDENT_DRAWS_PER_CHAIN)


def explain_missing_closed_form(task: Task) -> str | None:
    """Return the reason why the posterior has no closed form, or None if it has one."""
    posterior = task.posterior
    if not posterior.is_linear:
        return "the residual is nonlinear in the unknowns"
    if not posterior.is_gaussian:
        return "the noise or the prior is not Gaussian"
    if posterior.is_bounded:
        return "the unknowns are bounded"
    if _has_coupled_scales(task):
        return _COUPLED_SCALES_REASON
    if posterior.scale_coordinates.x.size > _MAX_INTEGRATED_SCALE_COUNT and task.estimator.type != "MAP":
        return f"more than {_MAX_INTEGRATED_SCALE_COUNT} scales are unknown"
    return None


def explain_unsupported_splitting(task: Task) -> str | None:
    """Return the reason why the objective cannot be split into potentials of known structure, or None if it can."""
    energy_terms = [term for term in task.posterior.terms if isinstance(term, EnergyTerm)]
    if task.posterior.scale_unknowns or any(term.scale_nodes for term in energy_terms):
        return "a scale is an unknown"
    if any(not (term.potential or term.is_separable or isinstance(term, Normaliser)) for term in energy_terms):
        return "an energy is written as a formula"
    return explain_unsplittable_potential(task)


def explain_unsplittable_potential(task: Task) -> str | None:
    """Return the reason why splitting cannot treat one of the potentials, or None if it can treat all of them."""
    if all(
        potential.has_conjugate_prox or potential.has_curvature for potential in list_potentials(task.posterior.terms)
    ):
        return None
    return "a distribution provides neither a proximal map nor a curvature"


def is_large(task: Task) -> bool:
    """Return whether a full Jacobian or Hessian is too expensive to compute at every step."""
    posterior = task.posterior
    if posterior.size <= _MAX_ALWAYS_DENSE_SIZE:
        return posterior.size > MAX_MULTISTART_SIZE
    if _has_bounded_smooth_prior(task):
        return False
    if posterior.size > MAX_MULTISTART_SIZE:
        return True
    if posterior.size > _MAX_DENSE_CONVEX_SIZE and _is_bounded_and_log_concave(task):
        return True
    outputs = [posterior.x, *(prediction.node for prediction in posterior.predictions)]
    forward_program = Program([posterior.x, posterior.scale_coordinates.x], outputs)
    return posterior.size * forward_program.cost_ns > _MAX_DENSE_JACOBIAN_NS


def _has_bounded_smooth_prior(task: Task) -> bool:
    """Return whether a bounded unknown of moderate size has a nearly singular prior, which projected steps violate."""
    posterior = task.posterior
    if not posterior.is_bounded or posterior.size > _MAX_DENSE_SMOOTH_SIZE:
        return False
    problem = posterior.problem
    return any(
        isinstance(term, GaussianTerm)
        and any(problem.unknowns[name].is_bounded for name in problem.get_prior_names(term))
        and term.covariance.is_ill_conditioned
        for term in posterior.priors
    )


def _is_bounded_and_log_concave(task: Task) -> bool:
    """Return whether MAP has bounds, a linear model, Gaussian or Poisson noise, and Gaussian priors on all unknowns."""
    posterior = task.posterior
    problem = posterior.problem
    if task.estimator.type != "MAP" or not posterior.is_bounded or posterior.scale_unknowns:
        return False
    names_with_prior = {name for prior in problem.priors for name in prior.names}
    return names_with_prior == problem.unknowns.keys() and posterior.objective.is_smooth_convex


def _has_coupled_scales(task: Task) -> bool:
    """Return whether there are unknown scales that cannot be separated from the other unknowns."""
    return bool(task.posterior.scale_unknowns and not task.posterior.scale_coordinates.declared)


def list_nonlinear_derived_names(task: Task) -> list[str]:
    """Return the derived quantities that depend on the coordinates, and are not linear in them and the scales."""
    posterior = task.posterior
    nodes = {name: posterior.quantities[name].node for name in posterior.problem.derived}
    degrees = compute_degrees(list(nodes.values()), [posterior.x, posterior.scale_coordinates.x])
    return [
        name
        for (name, node), degree in zip(nodes.items(), degrees, strict=True)
        if degree > 1 and posterior.x in find_variables(node)
    ]


def is_nonsmooth(task: Task) -> bool:
    """Return whether the posterior has a total variation or Laplace term."""
    return has_nonsmooth_potential(task.posterior.terms)


def has_auto_hyperparameters(task: Task) -> bool:
    """Return whether the spec sets any scale or length of the posterior to `auto`."""
    return any(hyperparameter.node is None for _, hyperparameter in task.hyperparameters)


def needs_sampled_scales(task: Task) -> bool:
    """Return whether MAP needs MCMC to find the marginal mode of its unknown scales."""
    problem = task.posterior.problem
    return (
        task.estimator.type == "MAP"
        and is_nonsmooth(task)
        and 0 < len(problem.hyperparameter_names) < len(problem.unknowns)
    )


def requires_sure(task: Task) -> bool:
    """Return whether `auto` must be selected by SURE, because the marginal likelihood cannot be approximated."""
    return is_nonsmooth(task) or any(isinstance(term, EnergyTerm) and term.auto_scale for term in task.posterior.terms)


def validate_auto_hyperparameters(task: Task) -> None:
    """Raise `SpecError` if `task` has an `auto` hyperparameter that no rule can select for a general method."""
    if not has_auto_hyperparameters(task) or task.uses_residual_noise:
        return
    unsupported_reason = None
    if requires_sure(task):
        unsupported_reason = explain_unsupported_splitting(task)
        if not all(potential.supports_sure for potential in list_potentials(task.posterior.likelihood)):
            unsupported_reason = "the noise distribution provides no risk estimate"
    elif _has_coupled_scales(task):
        unsupported_reason = _COUPLED_SCALES_REASON
    if unsupported_reason is None and not task.posterior.likelihood:
        unsupported_reason = "there are no data"
    if unsupported_reason is None:
        return
    term, hyperparameter = next(pair for pair in task.hyperparameters if pair[1].node is None)
    message = f"auto cannot be used, because {unsupported_reason}. Make it an unknown with a prior, or give a number."
    raise SpecError(message, *term.key, *hyperparameter.key)


def list_embeddable_priors(task: Task) -> list[Prior]:
    """Return the kernel priors that MAP must invert and that can be embedded in periodic ones instead."""
    estimator = task.estimator
    problem = task.posterior.problem
    if not any(term.covariance.whitening_element_count for term in task.posterior.gaussian_terms):
        return []
    if estimator.type != "MAP" or estimator.covariance or estimator.resolution or problem.hyperparameter_names:
        return []
    is_nonsmooth = has_nonsmooth_potential(problem.terms)
    return [
        prior
        for prior in problem.priors
        if _is_large_stationary_kernel(prior, problem) and (is_nonsmooth or problem.unknowns[prior.names[0]].is_bounded)
    ]


def _is_large_stationary_kernel(prior: Prior, problem: Problem) -> bool:
    """Return whether `prior` is a large kernel with known settings and a constant mean, on the grid of one unknown."""
    from bayescli.covariance.kernels import KernelCovariance
    from bayescli.covariance.periodic import compute_periodic_shape

    term = prior.term
    if not (isinstance(term, GaussianTerm) and isinstance(term.covariance, KernelCovariance)):
        return False
    kernel = term.covariance
    unknown = problem.unknowns[prior.names[0]]
    if kernel.size <= MAX_FACTORISED_KERNEL_SIZE or len(prior.names) > 1:
        return False
    if not kernel.restrict_to_grid(unknown.node.shape) or not (unknown.lower < unknown.upper).all():
        return False
    if term.scale_nodes or term.length_hyperparameter or term.mean_node or term.mean.min() != term.mean.max():
        return False
    return math.prod(compute_periodic_shape(kernel)) < _MAX_EMBEDDING_SIZE_RATIO * kernel.size
