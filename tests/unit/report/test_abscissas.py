"""Data and predictions are plotted against the time or the input that belongs to them."""

import numpy as np
import pytest
from support import make_formula_model, make_gaussian
from support.reports import ML_SPEC, build_section, get_artists, get_panels, solve_and_load

from bayescli.report.estimates import build_estimates_section
from bayescli.report.fits import build_fit_section

HOURS = [0.5, 1, 2, 3, 5, 8]


def get_abscissa(axes):
    return axes.get_xlabel(), axes.lines[0].get_xdata().tolist()


@pytest.mark.parametrize(("times", "label"), [("hours", "hours"), (HOURS, "time"), ({"formula": "1 * hours"}, "time")])
def test_ode_states_are_plotted_against_time(workspace, times, label):
    # The model is linear in its only unknown, so that the solve is short.
    states = {"a": {"rate": "k", "initial": 1}, "b": {"rate": "2 * k", "initial": 0}}
    spec = {"inputs": {"hours": np.array(HOURS)}, "unknowns": {"k": {"start": 1}}, "truth": {"k": 0.4}}
    spec |= {"data": "simulated", "forward": {"type": "ode", "states": states, "times": times}}
    section = build_fit_section(solve_and_load(workspace, ML_SPEC | spec | {"noise": make_gaussian(std=0.01)}))
    assert [get_abscissa(axes) for axes in get_panels(section, "fit-data")[::2]] == [(label, HOURS)] * 2


@pytest.mark.parametrize(
    ("predict", "expected"),
    [
        ({}, ("t", HOURS)),
        ({"gain": 2}, ("t", HOURS)),
        ({"gain": 2, "t": {"formula": "max(t) + arange(20)"}}, ("t", list(range(8, 28)))),
        ({"t": [1, 5, 2, 4, 3]}, ("index", list(range(5)))),
        ({"t": np.arange(10.0, 15)}, ("index", list(range(5)))),
    ],
)
def test_prediction_is_plotted_against_a_monotonic_stored_input(workspace, predict, expected):
    spec = {"inputs": {"gain": 1, "t": np.array(HOURS)}, "unknowns": ["a"], "data": HOURS, "predict": predict}
    results = solve_and_load(workspace, ML_SPEC | spec | {"forward": make_formula_model("gain * a * t")})
    section = build_section(build_estimates_section, results)
    for name in ("predict", "predict_data"):
        label, coordinates = get_abscissa(*get_panels(section, f"estimate-{name}"))
        assert (label, np.round(coordinates, 9).tolist()) == expected
    assert "ML, 95% prediction interval" in get_artists(*get_panels(section, "estimate-predict_data"))


@pytest.mark.parametrize(("varied_keys", "label"), [(["data"], "t"), (["data", "t"], "index")])
def test_problem_is_not_plotted_against_the_input_of_another(workspace, varied_keys, label):
    rows = np.outer([1, 10], HOURS)
    spec = {"inputs": {"t": rows if "t" in varied_keys else rows[0]}, "data": rows, "each": varied_keys}
    results = solve_and_load(workspace, ML_SPEC | spec | {"unknowns": ["a"], "forward": make_formula_model("a * t")})
    assert get_panels(build_fit_section(results), "fit-data of problem 1")[0].get_xlabel() == label
