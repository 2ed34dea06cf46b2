"""The maximum of the marginal likelihood of a problem with Gaussian noise whose bounds matter.

That likelihood is the one without bounds, times the probability that the unbounded posterior is within them, over the
mass of each truncated prior.
"""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import make_constant
from bayescli.inference.closed_form.marginal_likelihood import MarginalPosterior
from bayescli.inference.task import Task
from bayescli.linalg.operators import SelectionOperator
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.optimize.finite_difference_newton import HyperparameterMinimum, minimise_by_differences

# Each evaluation takes about 20 factorisations of the covariance of the bounded elements, so their number is limited.
MAX_BOUNDED_COUNT = 100
# A bound that is this many posterior stds from the mean removes a negligible mass.
MIN_HARMLESS_STD_COUNT = 4


def maximise_bounded_evidence(task: Task, marginal: MarginalPosterior) -> HyperparameterMinimum | None:
    """Return the optimum over the logarithms of the `auto` values, starting from the mode of `marginal`.

    `marginal` is that of `task` without its bounds. Return None if that mode is right, or cannot be improved.
    """
    posterior = task.posterior
    model = marginal.model
    indices = np.flatnonzero(np.isfinite(posterior.lower) | np.isfinite(posterior.upper))
    has_gaussian_noise = all(isinstance(term, GaussianTerm) for term in posterior.likelihood)
    is_supported = has_gaussian_noise and model.is_auto.all() and model.is_cheap
    if not (is_supported and 0 < indices.size <= MAX_BOUNDED_COUNT) or marginal.zero_noise_mask.any():
        return None
    selection = SelectionOperator(posterior.size, indices)
    parameters = [parameter for _, parameter in model.hyperparameters]
    max_logs = np.log([parameter.max_value for parameter in parameters])

    def describe_box(gaussian: GaussianPosterior) -> tuple[Array, Array, Array]:
        means = gaussian.mean[indices]
        return (
            gaussian.compute_covariance(selection),
            posterior.lower[indices] - means,
            posterior.upper[indices] - means,
        )

    unbounded = marginal.mode.minimum
    covariance, lower, upper = describe_box(model.solve(np.exp(unbounded.point)).gaussian)
    is_harmless = np.all(np.minimum(-lower, upper) > MIN_HARMLESS_STD_COUNT * np.sqrt(covariance.diagonal()))
    if is_harmless and not any(parameter.build_normaliser for parameter in parameters):
        return None
    from bayescli.diagnostics.box_probability import compute_box_log_probability

    def compute_energy(logs: Array) -> float:
        values = np.exp(np.minimum(logs, max_logs))
        solution, log_marginal = marginal.try_solve(values)
        if solution is None:
            return np.inf
        energy = -log_marginal - compute_box_log_probability(*describe_box(solution.gaussian))
        for parameter, value in zip(parameters, values, strict=True):
            if parameter.build_normaliser:
                energy += float(np.asarray(parameter.build_normaliser(make_constant(value)).value))
        return float(np.nan_to_num(energy, nan=np.inf, posinf=np.inf, neginf=np.inf))

    start = np.where(unbounded.unbounded_directions != 0, marginal.search_start, unbounded.point)
    no_wide_scans = np.zeros(start.size, bool)
    minimum = minimise_by_differences(compute_energy, np.minimum(start, max_logs), no_wide_scans, is_noisy=False)
    minimum.point = np.minimum(minimum.point, max_logs)
    has_optimum = minimum.is_converged or minimum.unbounded_directions.any()
    # A noise level of 0 would leave no uncertainty.
    is_valid = np.isfinite(minimum.value) and not minimum.unbounded_directions[model.noise_mask].any()
    return minimum if has_optimum and is_valid else None
