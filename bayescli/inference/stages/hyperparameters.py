"""The stage that selects hyperparameters which the method cannot treat itself, and passes them on as numbers."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import override

from bayescli.inference.applicability import has_auto_hyperparameters, needs_sampled_scales, requires_sure
from bayescli.inference.base import Method, SolveFunction, Stage
from bayescli.inference.task import Task
from bayescli.result import Estimate


class HyperparameterRule(Enum):
    """A criterion for selecting hyperparameters."""

    # An `auto` noise level is read from the data at the frequencies that a blur suppresses, if it varies among them.
    SPECTRAL_NOISE = auto()
    # The unknown scales of a nonsmooth MAP problem are set to the marginal mode of their MCMC draws.
    SAMPLED_SCALES = auto()
    # Stein's unbiased risk estimate is minimised, where a potential leaves no marginal likelihood to compute.
    SURE = auto()
    # The marginal likelihood of the problem linearised at its mode is maximised.
    EMPIRICAL_BAYES = auto()


@dataclass(frozen=True)
class HyperparameterStage(Stage):
    """Apply the first of `rules` that suits the task."""

    rules: tuple[HyperparameterRule, ...]

    def select_rule(self, task: Task) -> HyperparameterRule | None:
        """Return the first of `rules` whose conditions the posterior and the estimator of `task` meet."""
        return next((rule for rule in self.rules if _suits_task(rule, task)), None)

    @override
    def is_applicable(self, task: Task, method: Method) -> bool:
        rule = self.select_rule(task)
        if rule in (HyperparameterRule.SURE, HyperparameterRule.EMPIRICAL_BAYES):
            return _needs_tuning(task, method)
        return rule is not None

    @override
    def run(self, task: Task, solve: SolveFunction) -> Estimate:
        rule = self.select_rule(task)
        if rule is HyperparameterRule.SPECTRAL_NOISE:
            from bayescli.inference.stages import spectral_noise

            return spectral_noise.solve_with_spectral_noise(task, solve)
        if rule is HyperparameterRule.SAMPLED_SCALES:
            from bayescli.inference.stages import sampled_scales

            return sampled_scales.solve_with_sampled_scales(task, solve)
        from bayescli.inference.stages.tuning import solve_with_tuned_hyperparameters

        if rule is HyperparameterRule.SURE:
            from bayescli.inference.stages.sure import tune_by_sure

            return solve_with_tuned_hyperparameters(task, solve, tune_by_sure)
        from bayescli.inference.stages.empirical_bayes import tune_by_marginal_likelihood

        return solve_with_tuned_hyperparameters(task, solve, tune_by_marginal_likelihood)


def _suits_task(rule: HyperparameterRule, task: Task) -> bool:
    match rule:
        case HyperparameterRule.SPECTRAL_NOISE:
            return task.estimator.type != "ML" and has_auto_hyperparameters(task)
        case HyperparameterRule.SAMPLED_SCALES:
            return needs_sampled_scales(task)
        case HyperparameterRule.SURE:
            return requires_sure(task)
        case HyperparameterRule.EMPIRICAL_BAYES:
            return not requires_sure(task)


def _needs_tuning(task: Task, method: Method) -> bool:
    """Return whether `task` has hyperparameters that `method` can only accept as numbers."""
    # The closed-form methods maximise the exact marginal likelihood themselves.
    if not method.is_general:
        return False
    if has_auto_hyperparameters(task) and not task.uses_residual_noise:
        return True
    return method.requires_fixed_scales and task.posterior.scale_coordinates.x.size > 0
