"""Models with extreme scales: narrow pulses in an ODE, a stiff ODE at the deadline, and huge or tiny quantities."""

import numpy as np
import pytest
from scipy.integrate import quad
from support import make_gaussian

import bayescli
from bayescli.core.deadline import DeadlineExceeded
from bayescli.dynamics import stiff


@pytest.mark.parametrize("factor", [1e-200, 1e170])
def test_std_of_a_derived_quantity_whose_square_is_out_of_range(factor):
    spec = {"data": [2.0], "forward": "identity", "noise": make_gaussian(std=0.1), "estimator": "ML"}
    result = bayescli.solve(spec | {"derived": {"scaled": f"f[0] * {factor}"}})
    assert result["scaled_ML_std"] / factor == pytest.approx(0.1)


@pytest.mark.parametrize(
    "pulse",
    [
        "exp(-(t - 123.4) * (t - 123.4) / 0.02)",
        "exp(3000 * (cos(2 * pi * (t - 123.4) / 240) - 1))",
        "1 / (1 + exp(minimum(-50 * (t - 123), 700))) - 1 / (1 + exp(minimum(-50 * (t - 123.5), 700)))",
        "0.5**(100 * (t - 123.4) * (t - 123.4))",
    ],
    ids=["gaussian", "von_mises", "sigmoids", "power"],
)
def test_integrator_does_not_step_over_a_narrow_pulse(pulse):
    functions = {"exp": np.exp, "cos": np.cos, "minimum": np.minimum, "pi": np.pi}
    area = quad(lambda t: eval(pulse, functions, {"t": t}), 113, 133, points=[122, 123.4, 125])[0]
    states = {"x": {"rate": f"1 + 20 * ({pulse})", "initial": "offset"}}
    spec = {
        "data": [240 + 20 * area],
        "unknowns": ["offset"],
        "forward": {"type": "ode", "states": states, "times": [240], "observe": "x"},
        "noise": make_gaussian(std=0.01),
        "estimator": "ML",
    }
    assert bayescli.solve(spec)["offset_ML"] == pytest.approx(0, abs=1e-3)


@pytest.mark.filterwarnings("ignore::bayescli.UntrustedWarning")
def test_deadline_inside_the_stiff_solver_gives_an_untrusted_result(monkeypatch):
    def raise_deadline(*arguments):
        raise DeadlineExceeded

    monkeypatch.setattr(stiff, "copy_into", raise_deadline)
    states = {"x": {"rate": "-1e7 * (x - level * cos(t))", "initial": 0}}
    spec = {
        "data": [0.5],
        "unknowns": {"level": {"start": 1}},
        "forward": {"type": "ode", "states": states, "times": [1], "observe": "x"},
        "noise": make_gaussian(std=0.01),
        "estimator": {"type": "ML", "max_time": 100},
    }
    checks = bayescli.solve(spec).summary["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == ["max_time"]
