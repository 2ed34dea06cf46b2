"""The samplers and parameterisations that suit the structure of a problem, the most promising first."""

import numpy as np

from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, has_heavy_tails
from bayescli.graph import find_variables
from bayescli.inference.applicability import MAX_MULTISTART_SIZE, is_nonsmooth
from bayescli.inference.sampling.parameterisation import Parameterisation
from bayescli.inference.sampling.scaled_mixture import find_scaled_mixture
from bayescli.inference.task import Task
from bayescli.posterior.collapsed import find_linear_unknowns
from bayescli.posterior.latent_gaussian import find_hyperparameters, has_unknown_length
from bayescli.problem import Prior, Problem
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.solvers.mcmc.gibbs import select_conditional_sweep

# The name of a sampler, and the coordinates in which it runs.
type SamplerCandidate = tuple[str, Parameterisation]

# The linear unknowns are integrated out only if at most this many elements remain, and if the factorisation at each
# point takes fewer than this many operations.
MAX_UNCOLLAPSED_SIZE = 15
MAX_COLLAPSE_OPERATIONS = 3e7
# Parallel tempering is not tried automatically for more elements than this.
MAX_TEMPERING_SIZE = 30
# Above this many elements, the data usually determine the scale of a prior well enough that it forms no funnel.
MIN_FIELD_SIZE = 100
# The sweep for a latent Gaussian model factorises a dense matrix in each step. It is tried for up to the first number
# of elements, and before the others up to the second, or if an unknown length makes them factorise one too.
MAX_LATENT_SIZE = 500
MAX_PREFERRED_LATENT_SIZE = 64


def list_candidates(task: Task, method_name: str) -> list[SamplerCandidate]:
    """Return the candidates for `method_name`, which is a sampler, or `sampling` for an automatic choice."""
    if task.proposal:
        return [("metropolis", "declared")]
    if method_name not in SAMPLERS:
        return list(dict.fromkeys(_list_automatic_candidates(task)))
    sampler = SAMPLERS[method_name]
    if sampler.reflects_at_bounds or (method_name == "gibbs" and _has_conditional_sweep(task)):
        return [(method_name, "declared")]
    problem = task.posterior.problem
    if method_name == "gibbs" and _count_collapsible_elements(problem):
        return [(method_name, "collapsed")]
    parameterisations = _list_parameterisations(problem)
    if not sampler.compares_parameterisations:
        parameterisations = parameterisations[:1]
    return [(method_name, parameterisation) for parameterisation in parameterisations]


def _list_automatic_candidates(task: Task) -> list[SamplerCandidate]:
    """Return the candidates in order of priority. One that appears twice has the rank of its first appearance."""
    problem = task.posterior.problem
    parameterisations = _list_parameterisations(problem)
    preferred = parameterisations[0]
    is_small = problem.size <= MAX_LOW_DIMENSIONAL_SIZE
    is_large = problem.size > MAX_MULTISTART_SIZE
    is_hierarchical = _is_hierarchical(problem)
    is_smooth = not is_nonsmooth(task)
    is_heavy_tailed = has_heavy_tails(task.posterior.terms)
    has_many_bounds = _count_bounded_elements(problem) > MAX_LOW_DIMENSIONAL_SIZE
    collapsible_count = _count_collapsible_elements(problem)
    can_collapse = collapsible_count > 0
    can_sweep = not (is_small and is_heavy_tailed) and _has_conditional_sweep(task)
    uses_gradients = not is_small or problem.has_derivatives
    # Plain leapfrog steps that reflect cope with nonsmooth points, and with bounds on a field.
    suits_leapfrog = not is_small and (has_many_bounds or not is_smooth)
    suits_nuts = uses_gradients and not (suits_leapfrog and (is_large or not is_hierarchical))
    suits_latent_sweep = is_hierarchical and not can_collapse and _has_latent_sweep(task)
    prefers_latent_sweep = has_unknown_length(problem) or problem.size <= MAX_PREFERRED_LATENT_SIZE
    rules: list[tuple[str, Parameterisation, bool]] = [
        ("metropolis", "collapsed", can_collapse and (is_hierarchical or collapsible_count >= problem.data_count)),
        ("gibbs", "whitened", suits_latent_sweep and prefers_latent_sweep),
        ("metropolis", preferred, is_small),
        # Gradients serve Student's t well, so its sweeps have priority only if another term is nonsmooth.
        ("gibbs", "declared", can_sweep and not (is_smooth and is_heavy_tailed)),
        ("leapfrog", "declared", suits_leapfrog and (is_large or not is_smooth)),
        ("metropolis", "collapsed", can_collapse and is_small),
        ("hmc", preferred, not is_small and (is_smooth or not is_large)),
        ("gibbs", "whitened", suits_latent_sweep),
        ("billiards", "declared", suits_leapfrog and has_many_bounds and not (is_large or is_hierarchical)),
        ("leapfrog", "declared", suits_leapfrog),
        ("gibbs", "declared", can_sweep),
        ("metropolis", "collapsed", can_collapse),
        *(("nuts", parameterisation, suits_nuts) for parameterisation in parameterisations),
        ("tempering", preferred, problem.size <= MAX_TEMPERING_SIZE),
    ]
    return [(name, parameterisation) for name, parameterisation, applies in rules if applies]


def _list_parameterisations(problem: Problem) -> list[Parameterisation]:
    """Return the parameterisations of the joint posterior that are worth trying, the preferred one first."""
    if _is_hierarchical(problem):
        # A kernel with an unknown length is non-centred in both.
        return ["whitened"] if has_unknown_length(problem) else ["whitened", "declared"]
    covariances = [prior.term.covariance for prior in problem.priors if isinstance(prior.term, GaussianTerm)]
    is_correlated = not all(isinstance(covariance, DiagonalCovariance) for covariance in covariances)
    return ["whitened"] if is_correlated and problem.size > MAX_MULTISTART_SIZE else ["declared"]


def _is_hierarchical(problem: Problem) -> bool:
    return any(prior.term.scale_nodes and not _is_centred_auto_field(prior, problem) for prior in problem.priors)


def _is_centred_auto_field(prior: Prior, problem: Problem) -> bool:
    """Return whether `prior` describes a field without a non-centred form, and only `auto` values scale it.

    The samplers that suit such a field at a known scale suit it then too, and racing others takes several times longer.
    """
    term = prior.term
    unknowns = [problem.unknowns[name] for name in prior.names]
    promoted_nodes = {problem.unknowns[name].node for name in problem.promoted_names}
    is_centred = any(unknown.is_bounded for unknown in unknowns) or not (
        isinstance(term, GaussianTerm) or term.location_scale
    )
    is_field = sum(unknown.node.size for unknown in unknowns) > MIN_FIELD_SIZE
    return is_field and is_centred and find_variables(*term.scale_nodes) <= promoted_nodes


def _count_bounded_elements(problem: Problem) -> int:
    masks = (np.isfinite(unknown.lower) | np.isfinite(unknown.upper) for unknown in problem.unknowns.values())
    return sum(int(np.count_nonzero(mask)) for mask in masks)


def _count_collapsible_elements(problem: Problem) -> int:
    """Return the number of linear elements if integrating them out is worthwhile, and otherwise 0."""
    linear_nodes = find_linear_unknowns(problem)
    linear_count = sum(node.size for node in linear_nodes)
    free_count = sum(int((unknown.lower < unknown.upper).sum()) for unknown in problem.unknowns.values())
    if not 0 < free_count - linear_count <= MAX_UNCOLLAPSED_SIZE:
        return 0
    if (problem.data_count + linear_count) * linear_count**2 >= MAX_COLLAPSE_OPERATIONS:
        return 0
    # A hierarchy among the remaining elements would keep its funnel, and a black box would be hidden from its checks.
    hierarchical_nodes = {
        problem.unknowns[name].node for prior in problem.priors if prior.term.scale_nodes for name in prior.names
    }
    return linear_count if hierarchical_nodes <= linear_nodes and not problem.has_black_box_model else 0


def _has_latent_sweep(task: Task) -> bool:
    if task.posterior.problem.size > MAX_LATENT_SIZE:
        return False
    return find_hyperparameters(task.with_joint_posterior("whitened").posterior) is not None


def _has_conditional_sweep(task: Task) -> bool:
    posterior = task.posterior
    if posterior.problem.promoted_names:
        scaled = find_scaled_mixture(task.with_joint_posterior())
        if scaled is None or (posterior.is_gaussian and posterior.size > MAX_MULTISTART_SIZE):
            return False
        return select_conditional_sweep(scaled.conditional, scaled.domains) is not None
    if posterior.scale_unknowns or not posterior.objective.is_gaussian_mixture:
        return False
    if posterior.is_gaussian:
        return posterior.size <= MAX_MULTISTART_SIZE
    joint = task.with_joint_posterior().posterior
    return select_conditional_sweep(joint.objective, joint.coordinates.domains) is not None
