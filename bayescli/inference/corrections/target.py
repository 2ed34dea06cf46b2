"""The exact posterior of a MAP problem with few unknowns, and the first proposal for it."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.inference.applicability import has_auto_hyperparameters
from bayescli.inference.corrections.proposal import Component, MixtureProposal
from bayescli.inference.summaries.intervals import ModeFit
from bayescli.inference.task import Task
from bayescli.result import Estimate
from bayescli.solvers.gaussian.dense import DensePosterior
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE
from bayescli.solvers.optimize.mode import Mode, RefinedModes

# A mode is ignored if its mass, times its squared distance in stds, is below this fraction of the best mode's mass.
MIN_MODE_INFLUENCE = 1e-4
# With more modes than this, the search has probably missed some, and chains are needed.
MAX_MODE_COUNT = 4
# Each mode gets draws in proportion to the square root of its mass, plus this fraction of the largest allocation.
_MIN_DRAW_FRACTION = 0.1


@dataclass(frozen=True)
class ImportanceTarget:
    """The joint posterior of `task`, whose coordinates include any noise scales that MAP has fixed."""

    task: Task
    # Its first component is at the reported mode.
    proposal: MixtureProposal
    # Whether that component is the Gaussian that the estimate reports.
    has_gaussian: bool
    # The coordinates that MAP has fixed.
    fixed_mask: Array


def build_importance_target(task: Task, estimate: Estimate, fit: ModeFit) -> ImportanceTarget | None:
    """Return the target for the original `task`, or None if importance sampling would be blind to part of its mass."""
    search = fit.search
    if search.modes is None or not search.modes.is_complete:
        return None
    problem = task.posterior.problem
    fitted_unknowns = fit.task.posterior.problem.unknowns
    fixed_names = [name for name in problem.hyperparameter_names if not fitted_unknowns[name].has_free_elements]
    has_fixed_scales = bool(fixed_names) or has_auto_hyperparameters(task)
    modes = _select_modes(search.modes.modes, problem.data_count if has_fixed_scales else None)
    if len(modes) > (1 if has_fixed_scales else MAX_MODE_COUNT) or not all(map(_has_finite_widths, modes)):
        return None
    components = [Component(mode.point, mode.covariance_factor) for mode in modes]
    gaussian = search.laplace.uncertainty.gaussian if search.laplace and not search.no_std_note else None
    has_gaussian = False
    if isinstance(gaussian, DensePosterior) and gaussian.rank == search.point.size:
        has_gaussian = True
        components[0] = Component(search.point, gaussian.covariance_factor)
    if has_fixed_scales:
        return _add_noise_scales(task, estimate, fit, components[0], has_gaussian, fixed_names)
    log_masses = np.array([mode.log_mass for mode in modes])
    fractions = np.exp((log_masses - log_masses.max()) / 2) + _MIN_DRAW_FRACTION
    proposal = MixtureProposal(fit.task.posterior.objective, components, fractions / fractions.sum())
    return ImportanceTarget(fit.task, proposal, has_gaussian, np.zeros(search.point.size, bool))


def has_secondary_modes(modes: RefinedModes) -> bool:
    """Return whether any mode but the best may change a std or an interval."""
    return not modes.is_complete or len(_select_modes(modes.modes, None)) > 1


def _select_modes(modes: list[Mode], data_count: int | None) -> list[Mode]:
    """Return the best mode and those that may change its std. `data_count` is given if a noise level is uncertain."""
    best, *others = modes
    if not (others and _has_finite_widths(best)):
        return [best]
    best_component = Component(best.point, best.covariance_factor)
    selected = [best]
    for mode in others:
        height = mode.value - best.value
        # A worse fit implies more noise, so its energy grows only as that of Student's t distribution.
        if data_count:
            height = max(data_count - best.point.size, 1) / 2 * np.log1p(2 * height / data_count)
        log_mass_ratio = (mode.log_mass + mode.value) - (best.log_mass + best.value) - height
        log_influence = log_mass_ratio + np.log1p(best_component.compute_squared_distances(mode.point))
        if _has_finite_widths(mode):
            is_significant = (
                log_influence > np.log(MIN_MODE_INFLUENCE) and log_mass_ratio > -NEGLIGIBLE_ENERGY_DIFFERENCE
            )
        else:
            is_significant = height < NEGLIGIBLE_ENERGY_DIFFERENCE
        if is_significant:
            selected.append(mode)
    return selected


def _has_finite_widths(mode: Mode) -> bool:
    return bool(np.isfinite(mode.width_ratios).all() and np.isfinite(mode.log_mass))


def _add_noise_scales(
    task: Task, estimate: Estimate, fit: ModeFit, conditional: Component, has_gaussian: bool, fixed_names: list[str]
) -> ImportanceTarget | None:
    """Return the target whose proposal is `conditional` times a distribution of the hyperparameters."""
    problem = task.posterior.problem
    # The scale of a prior, or of noise that the model can fit exactly, forms a funnel with the other unknowns.
    has_funnel = problem.data_count <= conditional.mean.size or any(
        prior.term.hyperparameters or prior.term.scale_nodes for prior in problem.priors
    )
    # So does a noise level that is tuned to 0.
    tuned = task.cache.get("tuned")
    if has_funnel or (tuned and tuned.supremum):
        return None
    if any(observation.has_inflated_noise for observation in fit.task.posterior.problem.observations):
        return None
    if has_auto_hyperparameters(task):
        from bayescli.inference.hyperpriors import promote_auto_hyperparameters

        task = promote_auto_hyperparameters(task, task.context.tuned_values)
    task = task.with_joint_posterior()
    posterior = task.posterior
    promoted_names = [name for name in posterior.problem.unknowns if name not in problem.unknowns]
    fixed_mask = posterior.coordinates.get_mask([*fixed_names, *promoted_names])
    point = posterior.coordinates.start.copy()
    point[~fixed_mask] = conditional.mean
    for name in fixed_names:
        values = estimate.marginals[name].value.ravel()[problem.unknowns[name].free_mask]
        point[posterior.coordinates.get_mask([name])] = values
    scale_objective = posterior.objective.condition_on(~fixed_mask, point)
    curvatures = scale_objective.compute_hessians(point[None, fixed_mask], exact=True)[0].diagonal()
    if not np.all((curvatures > 0) & np.isfinite(curvatures)):
        return None
    root = np.zeros((point.size, point.size))
    root[np.ix_(~fixed_mask, ~fixed_mask)] = conditional.root
    root[fixed_mask, fixed_mask] = curvatures**-0.5
    proposal = MixtureProposal(posterior.objective, [Component(point, root)], np.ones(1))
    return ImportanceTarget(task, proposal, has_gaussian, fixed_mask)
