"""The check `unique` runs for every method of MAP and ML, also with bounds, nonsmooth terms and `spread: false`."""

import numpy as np
import pytest
from support import make_energy, make_formula_model, make_gaussian

from bayescli.inference.summaries import identifiability

SIZE = 60
TOTAL_VARIATION = {"type": "total_variation", "scale": 0.3}
DATA = np.sin(np.arange(SIZE) / 5) + 0.5

# For each problem: the spec that has a flat direction, and a change that removes it.
PROBLEMS = {
    "unobserved_elements": (
        {"forward": make_formula_model("f[:2]"), "data": [-0.01, 2.0]},
        {"forward": "identity", "data": DATA},
    ),
    "sum_of_two": (
        {
            "forward": make_formula_model("concatenate([f[:-2], [f[-2] + f[-1], 2 * f[-2] + 2 * f[-1]]])"),
            "data": DATA[::-1],
        },
        {"forward": "identity"},
    ),
    "differences": (
        {
            "forward": make_formula_model("diff(f)"),
            "data": np.diff(DATA),
            "unknowns": {"f": {"shape": SIZE, "lower": -100, "start": 3}},
            "prior": {"type": "smoothness", "std": 1},
            "estimator": "MAP",
        },
        {"prior": make_gaussian(std=1)},
    ),
    "ignored_prior": (
        {"forward": make_formula_model("f[1:]"), "data": DATA[1:] + 1, "prior": make_gaussian(std=1)},
        {"estimator": "MAP"},
    ),
    "second_unknown": (
        {
            "forward": make_formula_model("f + b[0] - b[1]"),
            "unknowns": {"f": {"shape": SIZE, "lower": 0}, "b": {"shape": 2}},
            "prior": {"f": make_gaussian(std=1), "b": "flat"},
            "estimator": "MAP",
        },
        {"prior": {"f": make_gaussian(std=1), "b": make_gaussian(std=1)}},
    ),
}


def build_spec(changes, method):
    """Return a bounded ML problem with `changes`, which `method` solves without a std."""
    spec = {"unknowns": {"f": {"shape": SIZE, "lower": 0}}, "data": DATA, "noise": make_gaussian(std=0.1)} | changes
    return spec | {"estimator": {"type": spec.get("estimator", "ML"), "method": method, "spread": False}}


@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "iterative"])
@pytest.mark.parametrize("method", ["gauss_newton_cg", "splitting"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_flat_direction_is_found_with_bounds(workspace, monkeypatch, name, method, is_dense):
    if not is_dense:
        monkeypatch.setattr(identifiability, "MAX_DENSE_DIRECTION_COUNT", 10)
    unidentifiable, correction = PROBLEMS[name]
    assert "unique" in workspace.solve(build_spec(unidentifiable, method), exit_code=3).failed_checks
    checks = workspace.solve(build_spec(unidentifiable | correction, method)).summary["checks"]
    assert "unique" in {check["name"] for check in checks}


def test_flat_direction_is_found_under_total_variation(workspace):
    changes = {
        "forward": make_formula_model("f + b[0] * t + b[1] * (2 * t)"),
        "inputs": {"t": np.linspace(-1, 1, SIZE)},
        "unknowns": {"f": {"shape": SIZE}, "b": {"shape": 2}},
        "prior": {"f": TOTAL_VARIATION, "b": "flat"},
        "estimator": "MAP",
    }
    result = workspace.solve(build_spec(changes, "splitting"), exit_code=3)
    assert "1 of 62 directions" in result.stderr
    assert "equally good for all of b." in " ".join(result.stderr.split())


def test_flat_direction_is_found_under_an_energy_that_couples_elements(workspace):
    changes = {
        "forward": make_formula_model("tanh(diff(f))"),
        "data": np.diff(DATA),
        "unknowns": {"f": {"shape": SIZE}},
        "prior": make_energy("sum(cosh(diff(f)))"),
        "estimator": {"type": "MAP", "method": "gauss_newton_cg"},
    }
    assert "unique" in workspace.solve({"noise": make_gaussian(std=0.1)} | changes, exit_code=3).failed_checks
