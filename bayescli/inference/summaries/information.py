"""Measures of the information in the data: degrees of freedom for signal, std ratios, resolution and evidence."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_blocks
from bayescli.graph import find_variables
from bayescli.inference.options import MAX_DEFAULT_COVARIANCE_SIZE
from bayescli.inference.summaries.uncertainty import compute_jacobian
from bayescli.inference.task import Task
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import SelectionOperator
from bayescli.linalg.triangular import symmetrise_lower
from bayescli.posterior.posterior import Posterior
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.selection import Workload, select_solver

# Nanoseconds. The cost that is accepted for a diagnostic where the manual does not promise its exact value.
_MAX_DIAGNOSTIC_COST_NS = 2e9
# The exact trace is not computed if whitening the noise needs more elements than this.
_MAX_WHITENING_ELEMENTS = 2e7
# The number of random probes for the trace, and the number if one solve takes at least this many nanoseconds.
_PROBE_COUNT = 16
_EXPENSIVE_PROBE_COUNT = 4
_EXPENSIVE_SOLVE_NS = 1e9


def compute_signal_dofs(task: Task, system: LinearGaussianSystem, gaussian: GaussianPosterior) -> dict[str, float]:
    """Return the diagnostics on the degrees of freedom for signal, the trace of the resolution matrix (Rodgers, 2000).

    The trace is exact if that is cheap. Otherwise it is estimated from random probes, and has a standard error.
    """
    if not system.likelihood:
        return {"dofs": 0.0}
    if not task.posterior.priors:
        return {"dofs": float(gaussian.rank)}
    trace = gaussian.compute_signal_dofs()
    if trace is not None:
        return {"dofs": trace}
    is_cheap = system.size <= MAX_DEFAULT_COVARIANCE_SIZE and system.size * gaussian.cost_ns < _MAX_DIAGNOSTIC_COST_NS
    if is_cheap and all(
        block.covariance.whitening_element_count < _MAX_WHITENING_ELEMENTS and block.covariance.can_whiten
        for block in system.likelihood
    ):
        likelihood_precision = symmetrise_lower(replace(system, priors=[]).build_precision())
        return {
            "dofs": float(np.vdot(gaussian.compute_covariance(SelectionOperator(system.size)), likelihood_precision))
        }
    rng = task.create_rng("dofs")
    probe_count = _PROBE_COUNT if gaussian.cost_ns < _EXPENSIVE_SOLVE_NS else _EXPENSIVE_PROBE_COUNT
    spans = iter_blocks(probe_count, system.size)
    samples = np.concatenate([gaussian.sample_signal_dofs(system, rng, span.stop - span.start) for span in spans])
    return {"dofs": float(np.mean(samples)), "dofs_error": float(np.std(samples, ddof=1) / np.sqrt(len(samples)))}


def add_evidence_and_ratios(
    task: Task, system: LinearGaussianSystem, gaussian: GaussianPosterior, is_exact: bool, estimate: Estimate
) -> None:
    """Add the log marginal likelihood and the ratios of posterior to prior std, if the prior is proper.

    The marginal likelihood is omitted unless `is_exact` says that the solver computes it without random probes.
    """
    if not system.likelihood or not system.priors or gaussian.rank < system.size:
        return
    prior = None
    if not _has_explicit_prior(system):
        prior = task.get_or_compute(("prior", *system.scales), lambda: _solve_prior(task, system))
        if not prior:
            return
    posterior = task.posterior
    if is_exact and not posterior.scale_coordinates.declared:
        estimate.log_evidence = gaussian.log_marginal_likelihood - (prior.log_marginal_likelihood if prior else 0)
    marginals = {name: estimate.marginals[name] for name in posterior.problem.unknowns}
    if all(marginal.std is None for marginal in marginals.values()):
        return
    coordinate_stds = np.sqrt(np.asarray(prior.variances) if prior else system.compute_prior_variances())
    origin = np.broadcast_to(0.0, coordinate_stds.shape)
    scales = np.zeros(posterior.scale_coordinates.x.size)
    for name, marginal in marginals.items():
        node = posterior.quantities[name].node
        if marginal.std is not None and posterior.x in find_variables(node) and name not in posterior.shifted_names:
            prior_std = task.evaluate(node, coordinate_stds, scales) - task.evaluate(node, origin, scales)
            marginal.std_ratio = np.where(prior_std > 0, marginal.std / prior_std, 1)


def _has_explicit_prior(system: LinearGaussianSystem) -> bool:
    """Return whether each coordinate has exactly one prior, which is proper and known to be so at little cost."""
    is_rank_known = system.size <= MAX_DEFAULT_COVARIANCE_SIZE or all(
        block.covariance.has_known_rank for block in system.priors
    )
    return is_rank_known and system.has_proper_direct_prior


def _solve_prior(task: Task, system: LinearGaussianSystem) -> GaussianPosterior | None:
    """Return the Gaussian that the priors of `system` define, or None if it is improper or too expensive."""
    prior_system = replace(system, likelihood=[])
    if prior_system.row_count < system.size:
        return None
    if len(system.priors) == 1:
        covariance = system.priors[0].covariance
        if covariance.has_known_rank and not covariance.is_proper:
            return None
    max_cost_ns = np.inf if system.size <= MAX_DEFAULT_COVARIANCE_SIZE else _MAX_DIAGNOSTIC_COST_NS
    choice = select_solver(prior_system, Workload(needs_variances=True), exact_only=True, max_cost_ns=max_cost_ns)
    if not choice:
        return None
    gaussian = choice.load_class()(prior_system, task.create_rng("route")).solve(prior_system.scales)
    return gaussian if gaussian.rank == system.size else None


def compute_resolution_matrix(
    task: Task, gaussian: GaussianPosterior, point: Array, scales: Array | None, system: LinearGaussianSystem | None
) -> Array:
    """Return the requested rows of the resolution matrix over the concatenated unknowns.

    That matrix is the posterior covariance times the likelihood's precision. `system` is the linear system at its final
    scales. If it is None, the forward model is linearised at `point`.
    """
    posterior = task.posterior
    to_unknowns = compute_jacobian(task, posterior.unknown_vector, point, scales)
    system_to_unknowns = to_unknowns
    has_other_coordinates = system is None
    if system is None:
        # The coordinates may be non-centred, and the likelihood's precision is needed in the unknowns themselves.
        likelihood = Posterior(posterior.problem, with_prior=False, is_joint=True)
        _, system_to_unknowns = linearise(likelihood.unknown_vector, likelihood.x, np.zeros(likelihood.size))
        system = likelihood.linearise(system_to_unknowns.rmatvec(task.evaluate(posterior.unknown_vector, point)))
    size = to_unknowns.shape[0]
    requested = task.estimator.resolution
    indices = np.array(requested, int) if isinstance(requested, list) else np.arange(size)
    parts = [np.zeros((0, size))]
    for span in iter_blocks(indices.size, size):
        covariance_rows = gaussian.apply_covariance(to_unknowns.rmatvec(build_identity_rows(indices[span], size)))
        if has_other_coordinates:
            covariance_rows = system_to_unknowns.rmatvec(to_unknowns.matvec(covariance_rows))
        products = (block.apply_precision(covariance_rows) for block in system.likelihood)
        parts.append(system_to_unknowns.matvec(sum(products, 0 * covariance_rows)))
    return np.concatenate(parts)
