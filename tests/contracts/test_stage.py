"""The contract of `Stage`, for every entry of `STAGES` and every hyperparameter rule."""

import numpy as np
import pytest
from scipy import ndimage
from support import make_formula_model, make_gaussian
from support.planning import load_plan, open_run_context

from bayescli.inference.base import Stage
from bayescli.inference.corrections.stage import IntervalStage
from bayescli.inference.planner import STAGES, create_plan
from bayescli.inference.stages.hyperparameters import HyperparameterRule, HyperparameterStage

# The interval stage applies to every task and passes it on unchanged. `tests/integration/modes` tests its corrections.
TRANSFORMING_STAGES = [stage for stage in STAGES if not isinstance(stage, IntervalStage)]
SIZE = 16
STEP = np.repeat([0.0, 1.0], SIZE // 2) + 0.1 * np.random.default_rng(1).normal(size=SIZE)
DENOISING = {"data": STEP, "forward": "identity", "noise": make_gaussian(std=0.1), "estimator": "MAP"}


def build_inexact_blur():
    """Return a deblurring problem whose noise is smoothed, and so is weaker at high frequencies."""
    rng = np.random.default_rng(2)
    psf = np.ones((5, 5)) / 25
    blurred = ndimage.convolve(ndimage.gaussian_filter(rng.normal(size=(96, 96)), 3, mode="wrap"), psf, mode="wrap")
    return {
        "data": blurred + 0.05 * ndimage.gaussian_filter(rng.normal(size=blurred.shape), 0.8, mode="wrap"),
        "forward": {"type": "convolution", "psf": psf, "boundary": "periodic"},
        "noise": make_gaussian(std="auto"),
        "prior": make_gaussian(std=0.1),
        "estimator": {"type": "MAP", "spread": False},
    }


# For each stage or rule, a problem for which it is the innermost that applies.
PROBLEMS = {
    "spectral_noise": build_inexact_blur(),
    "periodic_embedding": DENOISING
    | {
        "unknowns": {"f": {"shape": 2100, "lower": 0}},
        "data": np.sin(np.arange(2100) / 30),
        "noise": make_gaussian(std=0.5),
        "prior": make_gaussian(std=1, kernel={"type": "matern", "nu": 1.5, "length": 3}),
    },
    "sampled_scales": DENOISING
    | {
        "unknowns": {"f": {"shape": SIZE}, "s": {"lower": 0}},
        "prior": {"f": {"type": "total_variation", "scale": "s"}, "s": {"type": "lognormal", "log_std": 1}},
    },
    "sure": DENOISING | {"prior": {"type": "total_variation", "scale": "auto"}},
    "empirical_bayes": DENOISING | {"forward": make_formula_model("sinh(f)"), "prior": make_gaussian(std="auto")},
}


def list_applicable_stages(plan):
    """Return the transforming stages that apply to `plan`."""
    return [stage for stage in TRANSFORMING_STAGES if stage.is_applicable(plan.task, plan.method)]


def test_every_stage_and_rule_has_a_problem(workspace):
    stages = set()
    rules = set()
    for spec in PROBLEMS.values():
        plan = load_plan(workspace, spec)
        stage = list_applicable_stages(plan)[-1]
        stages.add(stage)
        if isinstance(stage, HyperparameterStage):
            rules.add(stage.select_rule(plan.task))
    assert stages == set(TRANSFORMING_STAGES)
    assert {type(stage) for stage in STAGES} == set(Stage.__subclasses__())
    assert rules == set(HyperparameterRule)


@pytest.mark.parametrize("method", ["auto", "gauss_newton", "gauss_newton_cg"])
def test_no_stage_applies_without_hyperparameters_or_kernels(workspace, method):
    spec = DENOISING | {"prior": make_gaussian(std=1), "estimator": {"type": "MAP", "method": method}}
    assert not list_applicable_stages(load_plan(workspace, spec))


@pytest.mark.parametrize("name", PROBLEMS)
def test_stage_solves_one_transformed_task_and_restores_the_shapes(workspace, name):
    plan = load_plan(workspace, PROBLEMS[name])
    task = plan.task
    stage = list_applicable_stages(plan)[-1]
    problem = task.posterior.problem
    original_terms = problem.terms
    calls = []

    def solve(inner_task, *, replan=False):
        method = create_plan(inner_task).method if replan else plan.method
        calls.append((inner_task, method))
        return method.run(inner_task)

    with open_run_context(task):
        estimate = stage.run(task, solve)
    ((inner_task, inner_method),) = calls
    assert inner_task.context is task.context
    assert not stage.is_applicable(inner_task, inner_method)
    assert problem.terms == original_terms
    expected_shapes = {name: quantity.node.shape for name, quantity in problem.quantities.items()}
    assert {name: marginal.value.shape for name, marginal in estimate.marginals.items()} == expected_shapes
    assert all(check.passed for check in estimate.checks)
    auto_count = sum(hyperparameter.node is None for _, hyperparameter in task.hyperparameters)
    assert len(task.context.tuned_values) == auto_count
