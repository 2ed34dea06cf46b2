"""The structure that lets Gibbs sweeps sample a problem together with its promoted `auto` scales."""

import numpy as np

from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import find_variables
from bayescli.inference.hyperpriors import substitute_scales
from bayescli.inference.task import Task
from bayescli.posterior.posterior import Posterior
from bayescli.solvers.mcmc.scale_sweep import ScaledMixture


def find_scaled_mixture(task: Task) -> ScaledMixture | None:
    """Return the structure of the joint posterior of `task`, if it is a scale mixture of Gaussians given its scales.

    Return None unless there are promoted unknowns, each of them is a scale, and the coordinates are centred.
    """
    return task.get_or_compute("scaled mixture", lambda: _build_scaled_mixture(task.posterior))


def _build_scaled_mixture(joint: Posterior) -> ScaledMixture | None:
    problem = joint.problem
    promoted = [problem.unknowns[name] for name in problem.promoted_names]
    has_length = any(isinstance(term, GaussianTerm) and term.length_hyperparameter for term in problem.terms)
    if not promoted or has_length or joint.coordinates.noncentred_terms or joint.scale_coordinates.declared:
        return None
    logs = {unknown.name: np.asarray(unknown.start).reshape(()) for unknown in promoted}
    conditional = Posterior(substitute_scales(problem, logs), with_prior=True, is_joint=True)
    if not conditional.objective.is_gaussian_mixture:
        return None
    keys = [term.key for term in conditional.terms]
    term_indices = [
        keys.index(next(term.key for term in problem.terms if unknown.node in find_variables(*term.scale_nodes)))
        for unknown in promoted
    ]
    return ScaledMixture.from_objectives(
        joint.objective,
        conditional.objective,
        conditional.coordinates.domains,
        np.array([*logs.values()]),
        term_indices,
    )
