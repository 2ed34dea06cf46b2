"""Solutions and sensitivities of ODE systems, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg
from support import assert_close, build_model_evaluator, make_gaussian
from support.graphs import ODE_TIMES as TIMES
from support.graphs import estimate_transposed_jacobian, make_ode_model

from bayescli.graph import Program
from bayescli.graph.linear import flatten
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun


def compute_dose_response(rate, *doses):
    """Return the solution of c' = -rate * c for impulses that are (time, amount) pairs."""
    return sum(amount * (time < TIMES) * np.exp(-rate * (TIMES - time)) for time, amount in doses)


def compute_infusion_response(rate, start, end):
    """Return the solution of c' = u - rate * c, where u is 1 from `start` to `end` and 0 otherwise."""
    return (np.exp(-rate * np.clip(TIMES - end, 0, None)) - np.exp(-rate * np.clip(TIMES - start, 0, None))) / rate


# Each case is a model of the vector p, and its closed-form solution as a function of k = p[0] and a = p[1].
CASES = {
    "decay": (make_ode_model({"c": ("-p[0] * c", "p[1]")}), lambda k, a: a * np.exp(-k * TIMES)),
    "logistic": (
        make_ode_model({"c": ("p[0] * c * (1 - c / 9)", "p[1]")}),
        lambda k, a: 9 / (1 + (9 / a - 1) * np.exp(-k * TIMES)),
    ),
    "nonzero start time": (
        make_ode_model({"c": ("-p[0] * t * c", "p[1]")}, start_time=0.5),
        lambda k, a: a * np.exp(-k * (TIMES**2 - 0.25) / 2),
    ),
    "doses": (
        make_ode_model(
            {"c": ("-p[0] * c", "0")}, events=[{"times": [0, 2, 3, 99], "add": {"c": "p[1] * [1, 2, 5, 7]"}}]
        ),
        lambda k, a: compute_dose_response(k, (0, a), (2, 2 * a), (3, 5 * a)),
    ),
    "dilution": (
        make_ode_model({"c": ("-p[0] * c", "1")}, events={"times": 2.5, "add": {"c": "(p[1] - 1) * c"}}),
        lambda k, a: np.exp(-k * TIMES) * np.where(TIMES > 2.5, a, 1),
    ),
    "short pulse": (
        make_ode_model({"c": ("1e6 * p[1] * (abs(t - 1.5) < 1e-6) - p[0] * c", "0")}),
        lambda k, a: 1e6 * a * compute_infusion_response(k, 1.5 - 1e-6, 1.5 + 1e-6),
    ),
    "periodic pulses": (
        make_ode_model({"c": ("where(t % 3 < 0.001, p[1], 0) - p[0] * c", "0")}),
        lambda k, a: a * sum(compute_infusion_response(k, start, start + 0.001) for start in (0, 3, 6)),
    ),
    "pulses at the maxima of a cosine": (
        make_ode_model({"c": ("p[1] * (cos(t - 1.3) > cos(0.0002)) - p[0] * c", "0")}),
        lambda k, a: a * sum(compute_infusion_response(k, peak - 2e-4, peak + 2e-4) for peak in (1.3, 1.3 + 2 * np.pi)),
    ),
    "unknown lag": (
        make_ode_model({"c": ("(t > p[1]) - p[0] * c", "0")}),
        lambda k, a: compute_infusion_response(k, a, 9),
    ),
    "piecewise linear pulse": (
        make_ode_model({"c": ("p[1] * interp(t, [0, 2.7, 2.7001, 2.7002, 9], [0, 0, 1e4, 0, 0]) - p[0] * c", "0")}),
        lambda k, a: compute_dose_response(k, (2.7001, a)),
    ),
    "Gaussian pulse": (
        make_ode_model({"c": ("p[1] * exp(-((t - 2.7) / 1e-4)**2) * 1e4 / sqrt(pi) - p[0] * c", "0")}),
        lambda k, a: compute_dose_response(k, (2.7, a)),
    ),
    "state threshold": (
        make_ode_model({"a": ("p[0]", "0"), "c": ("p[1] * (a > 1)", "0")}),
        lambda k, a: a * np.maximum(TIMES - 1 / k, 0),
    ),
    "stiff": (
        make_ode_model({"fast": ("-1e6 * (fast - p[1] * exp(-p[0] * t))", "0"), "c": ("0", "0")}, observe="fast"),
        lambda k, a: a * np.exp(-k * TIMES) / (1 - k / 1e6),
    ),
    "stiff with a dose": (
        make_ode_model(
            {"a": ("-1e7 * a", "1"), "c": ("1e7 * a - p[0] * c", "0")}, events={"times": 2, "add": {"a": "p[1]"}}
        ),
        lambda k, a: compute_dose_response(k, (0, 1), (2, a)) / (1 - k / 1e7),
    ),
    "dose at an unknown time": (
        make_ode_model({"c": ("-p[0] * c", "0")}, events={"times": {"formula": "p[1] + [0, 3]"}, "add": {"c": 1}}),
        lambda k, a: compute_dose_response(k, (a, 1), (a + 3, 1)),
    ),
    "regrowth": (
        make_ode_model({"c": ("20 * p[0] * sign(t - 4) * c", "p[1]")}),
        lambda k, a: a * np.exp(20 * k * (abs(TIMES - 4) - 4)),
    ),
    "integrator chain from zero": (
        make_ode_model({"y": ("concatenate([[p[0]], p[1] * y[:-1]])", "zeros(7)")}, observe="y", then="h[:, 6]"),
        lambda k, a: k * a**6 * TIMES**7 / 5040,
    ),
}


def build_solver(workspace, forward, parameter_shape=(), data_shape=TIMES.shape):
    """Return a function from a batch of values of the unknown p to the outputs of `forward`, without sensitivities."""
    spec = {
        "unknowns": {"p": {"shape": list(parameter_shape)}},
        "data": np.ones(data_shape),
        "forward": forward,
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    document = Document.read(workspace.directory / workspace.write_file(spec))
    posterior = ProblemRun(document).plans[0].task.posterior
    program = Program([posterior.x], [flatten(posterior.predictions[0].node)])

    @np.errstate(all="ignore")
    def solve(points):
        return program(np.array(points, float))[0]

    return solve


@pytest.mark.parametrize("name", CASES)
def test_values_and_sensitivities_match_the_closed_form(workspace, name):
    forward, compute_expected = CASES[name]
    spec = {"unknowns": {"p": {"shape": 2}}, "forward": forward, "data": TIMES}
    points = np.array([[0.7, 1.7], [0.3, 2.4], [1.1, 0.6]])
    values, jacobians = build_model_evaluator(workspace, spec)(points)
    for point, value, jacobian in zip(points, values, jacobians, strict=True):
        assert_close(value, compute_expected(*point), 2e-7)
        expected = estimate_transposed_jacobian(lambda parameters: compute_expected(*parameters), point, 1e-5 * point)
        assert_close(jacobian, expected.T, 1e-4)


def test_solution_of_a_member_is_independent_of_its_batch(workspace):
    times = np.linspace(0, 8, 500)
    forward = make_ode_model({"x": ("v", "1"), "v": ("-p**2 * x", "0")}, times, observe="x")
    solve = build_solver(workspace, forward, data_shape=times.shape)
    frequencies = np.geomspace(0.01, 10, 150)[:, None]
    batched = solve(frequencies)
    assert_close(batched, np.cos(frequencies * times), 3e-7)
    assert_close(solve(frequencies[:1]), batched[:1], 1e-14)


def test_linear_system_matches_the_matrix_exponential(workspace):
    times = [2, 0, 0.3, 2]
    forward = make_ode_model({"y": ("p @ y", "[1, -2, 0.5]")}, times, observe="y")
    solve = build_solver(workspace, forward, (3, 3), (4, 3))

    @settings(max_examples=15)
    @given(st.lists(st.floats(-2, 2), min_size=9, max_size=9))
    def check_matrix(entries):
        expected = [linalg.expm(time * np.reshape(entries, (3, 3))) @ [1, -2, 0.5] for time in times]
        assert_close(solve([entries])[0], np.ravel(expected), 1e-7)

    check_matrix()


def test_decaying_state_keeps_its_relative_accuracy(workspace):
    solve = build_solver(workspace, make_ode_model({"c": ("-p * c", "1")}))
    np.testing.assert_allclose(solve([[7]])[0], np.exp(-7 * TIMES), rtol=1e-6)


def test_state_that_decays_to_rounding_error_keeps_its_absolute_accuracy(workspace):
    forward = make_ode_model({"x": ("c", "0"), "c": ("p**2 * (0.3 - x) - 2 * p * c", "0")})
    assert_close(build_solver(workspace, forward)([[9]])[0], 24.3 * TIMES * np.exp(-9 * TIMES), 1e-7)


def test_only_the_member_with_a_finite_time_singularity_is_undefined(workspace):
    values = build_solver(workspace, make_ode_model({"c": ("p * c**2", "1")}))([[0.1], [0.2]])
    assert_close(values[0], 1 / (1 - 0.1 * TIMES), 1e-7)
    assert np.isnan(values[1]).all()
