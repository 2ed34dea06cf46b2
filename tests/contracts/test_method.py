"""The contract of `Method`, for every entry of `METHODS`."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, make_formula_model, make_gaussian
from support.planning import load_plan, open_run_context

from bayescli.inference.base import CostEstimate, Method
from bayescli.inference.methods import METHODS
from bayescli.solvers.gaussian.base import Unsupported

DATA = np.array([1.0, -2.0, 4.0, 0.5, 2.5, -1.0])
NOISE_STD = 0.5
PRIOR_MEAN = 0.7
PRIOR_STD = 2.0
EXPECTED_STD = np.full(DATA.size, (NOISE_STD**-2 + PRIOR_STD**-2) ** -0.5)
EXPECTED_MEAN = EXPECTED_STD**2 * (DATA / NOISE_STD**2 + PRIOR_MEAN / PRIOR_STD**2)
DENOISING = {
    "data": DATA,
    "forward": "identity",
    "noise": make_gaussian(std=NOISE_STD),
    "prior": make_gaussian(mean=PRIOR_MEAN, std=PRIOR_STD),
}
# These have the same posterior, since the kernel is a delta function and the bound is far from the data.
EQUIVALENT_PROBLEMS = (
    DENOISING,
    DENOISING | {"forward": {"type": "convolution", "psf": [0, 1, 0], "boundary": "periodic"}},
    DENOISING | {"unknowns": {"f": {"shape": DATA.size, "lower": -50}}},
)
MODE_METHODS = [method for method in METHODS if "MAP" in method.estimator_types]
GENERAL_MODE_METHODS = [method for method in MODE_METHODS if method.is_general]


def get_name(method):
    """Return the test id of `method`."""
    return method.name


def make_estimator(method):
    """Return an estimator that `method` computes quickly."""
    if method in MODE_METHODS:
        return {"type": "MAP"}
    return {"type": "CM", "draws": 150, "warmup": 60}


def load_supported_task(workspace, method):
    """Return a task for the first of `EQUIVALENT_PROBLEMS` that `method` supports."""
    for problem in EQUIVALENT_PROBLEMS:
        task = load_requesting_task(workspace, problem, make_estimator(method), method)
        if isinstance(method.estimate_cost(task, math.inf), CostEstimate):
            return task
    pytest.fail(f"{method.name} supports none of EQUIVALENT_PROBLEMS. Add one that it does.")


def load_requesting_task(workspace, problem, estimator, method):
    """Return a task that requests `method`, even if the planner would reject that request."""
    task = load_plan(workspace, problem | {"estimator": estimator}).task
    return replace(task, estimator=task.estimator.model_copy(update={"method": method.name}))


def test_every_subclass_is_registered_under_a_unique_name():
    assert {type(method) for method in METHODS} == set(Method.__subclasses__())
    assert len({method.name for method in METHODS}) == len(METHODS)


def test_general_methods_follow_the_closed_form_methods():
    is_general = [method.is_general for method in METHODS]
    assert is_general == sorted(is_general)


@pytest.mark.parametrize("method", METHODS, ids=get_name)
def test_supported_task_has_a_cost_and_the_exact_posterior(workspace, method):
    task = load_supported_task(workspace, method)
    cost = method.estimate_cost(task, math.inf)
    assert cost.reason
    assert not cost.reason.endswith(".")
    assert 0 <= cost.cost_ns < math.inf
    assert 0 < cost.memory_bytes < math.inf
    assert cost.disk_bytes == 0
    assert task.context.partial_result.point is None
    with open_run_context(task):
        estimate = method.run(task)
    marginal = estimate.marginals["f"]
    assert [prediction.shape for prediction in estimate.predictions] == [DATA.shape]
    assert np.all((marginal.lower < marginal.value) & (marginal.value < marginal.upper))
    check_names = {check.name for check in estimate.checks}
    if marginal.mcse is None:
        assert "unique" in check_names
        assert all(check.passed for check in estimate.checks)
        assert_close(marginal.value, EXPECTED_MEAN, 1e-4)
        assert_close(marginal.std, EXPECTED_STD, 1e-4)
    else:
        assert {"rhat", "ess", "tails"} <= check_names
        assert np.all(abs(marginal.value - EXPECTED_MEAN) < 5 * marginal.mcse)
        assert np.all(abs(marginal.std - EXPECTED_STD) < 5 * marginal.std_mcse)


@pytest.mark.parametrize("method", METHODS, ids=get_name)
def test_cost_estimate_of_a_nonlinear_nonsmooth_task_does_not_raise(workspace, method):
    problem = DENOISING | {"forward": make_formula_model("sinh(f)"), "prior": {"type": "total_variation", "scale": 1}}
    cost = method.estimate_cost(load_requesting_task(workspace, problem, make_estimator(method), method), math.inf)
    assert isinstance(cost, Unsupported) or method.is_general
    assert cost.reason[0].islower()


@pytest.mark.parametrize("method", GENERAL_MODE_METHODS, ids=get_name)
def test_mode_on_a_bound_has_all_checks_and_notes(workspace, method):
    """The least-squares level is positive, so the upper bound is active and no std can be given."""
    problem = {
        "unknowns": {"level": {"upper": 0}},
        "data": DATA,
        "forward": make_formula_model(f"level * ones({DATA.size})"),
        "noise": make_gaussian(std="auto"),
    }
    task = load_requesting_task(workspace, problem, {"type": "ML", "resolution": True}, method)
    with open_run_context(task):
        estimate = method.run(task)
    assert [check.name for check in estimate.checks] == ["converged", "unique", "noise_level"]
    assert {note.code for note in estimate.notes} == {"no_std", "no_resolution"}
    expected_noise_std = np.linalg.norm(DATA) / np.sqrt(DATA.size - 1)
    assert task.context.tuned_values == {"noise.std": pytest.approx(expected_noise_std)}
