"""The search for further basins where the dense multistart does not run."""

import numpy as np
import pytest
from support import make_formula_model, make_gaussian

import bayescli
from bayescli.inference.modes import matrix_free

SIZE = 24


def make_squares_spec(prior, estimator, size=SIZE):
    """Each element has modes near -2 and 2, and starts in the positive one."""
    return {
        "data": np.full(size, 4.0),
        "unknowns": {"x": {"shape": size, "start": 1}},
        "forward": make_formula_model("x**2"),
        "noise": make_gaussian(std=0.2),
        "prior": prior,
        "estimator": estimator,
    }


def make_map_estimator(method="gauss_newton_cg"):
    return {"type": "MAP", "method": method, "spread": False}


def list_note_codes(result):
    return [note["code"] for note in result.summary["note_details"]]


@pytest.mark.parametrize("method", ["gauss_newton_cg", "splitting"])
@pytest.mark.parametrize("seed", range(2))
def test_each_element_takes_its_better_basin(method, seed):
    means = np.random.default_rng(seed).choice([-0.5, 0.5], SIZE)
    prior = (
        {"type": "laplace", "mean": means, "scale": 2} if method == "splitting" else make_gaussian(mean=means, std=2)
    )
    result = bayescli.solve(make_squares_spec(prior, make_map_estimator(method)))
    np.testing.assert_allclose(result["x_MAP"], 4 * means, atol=0.02)
    assert "secondary_mode" in list_note_codes(result)


def test_negligible_basins_get_no_note():
    result = bayescli.solve(make_squares_spec(make_gaussian(mean=-2, std=0.3), make_map_estimator()))
    np.testing.assert_allclose(result["x_MAP"], -2, atol=0.02)
    assert "secondary_mode" not in list_note_codes(result)


def test_second_mode_rejects_the_laplace_approximation(monkeypatch):
    monkeypatch.setattr("bayescli.inference.corrections.chains.predict_chain_cost", lambda *_: np.inf)
    prior = make_gaussian(std=2, kernel={"type": "squared_exponential", "length": 8})
    result = bayescli.solve(make_squares_spec(prior, {"type": "MAP", "method": "gauss_newton_cg"}))
    assert result["x_MAP"].min() > 0
    assert "x_MAP_std" not in result


def test_expensive_descents_begin_only_beyond_a_barrier(monkeypatch):
    monkeypatch.setattr("bayescli.inference.modes.basin_search._UNSCREENED_BUDGET_NS", 0)
    starts = []
    descend_once = matrix_free._descend_once

    def record_start(task, objective, start, tolerance):
        starts.append(start)
        return descend_once(task, objective, start, tolerance)

    monkeypatch.setattr(matrix_free, "_descend_once", record_start)
    spec = make_squares_spec(make_gaussian(mean=-0.1, std=1), make_map_estimator())
    assert bayescli.solve(spec)["x_MAP"].max() < 0
    starts.clear()
    bayescli.solve(spec | {"forward": make_formula_model("exp(x)")})
    assert len(starts) == 1


@pytest.mark.filterwarnings("ignore::bayescli.UntrustedWarning")
def test_unsaturated_search_fails_the_check_modes():
    spec = make_squares_spec(make_gaussian(std=5), make_map_estimator())
    changes = {"forward": make_formula_model("8 * sin(3 * x)"), "unknowns": {"x": {"shape": SIZE, "start": 9}}}
    result = bayescli.solve(spec | changes)
    assert [check["code"] for check in result.summary["checks"] if not check["passed"]] == ["modes_unlisted"]


@pytest.mark.parametrize("prior", [{"type": "laplace", "scale": 2}, make_gaussian(std=2)], ids=["splitting", "newton"])
def test_chains_cover_both_signs(monkeypatch, prior):
    for module in ("sampling.candidates", "sampling.initialisation"):
        monkeypatch.setattr(f"bayescli.inference.{module}.MAX_MULTISTART_SIZE", 12)
    result = bayescli.solve(make_squares_spec(prior, {"type": "CM", "ess": 200}, size=13))
    assert np.max(abs(result["x_CM"]) / result["x_CM_mcse"]) < 4.5
    np.testing.assert_allclose(result["x_CM_std"], 2, atol=0.05)
