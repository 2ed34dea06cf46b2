"""The `umbridge` model on a server from the UM-Bridge library, against the same model as a formula."""

import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import assert_moments, make_gaussian
from support.forward_models import integrate_decay_rate_moments, make_decay_spec, solve_decay_by_formula
from support.umbridge_server import serve_model

TIME_COUNT = 6
SPEC = make_decay_spec(TIME_COUNT) | {"unknowns": {"a": {"start": 1}, "k": {"start": 1, "lower": 0}}}
# It listens on the socket whose descriptor is its argument. A file records which models were differentiated.
SERVER_SOURCE = """
import socket, sys, time
import aiohttp.web, numpy as np, umbridge

t = np.linspace(0, 4, 6)

class Decay(umbridge.Model):
    def get_input_sizes(self, config): return [1, 1]
    def get_output_sizes(self, config): return [2, 4]
    def supports_evaluate(self): return True
    def supports_gradient(self): return self.name in ("gradient", "wrong")
    def supports_apply_jacobian(self): return self.name == "jacobian"

    def __call__(self, parameters, config):
        (a,), (k,) = parameters
        time.sleep(config.get("sleep", 0))
        values = a * np.exp(-k * t) / config.get("divisor", 1) * (np.nan if k > 5 else 1)
        return [values[:2].tolist(), values[2:].tolist()]

    def compute_jacobian_block(self, output_index, input_index, parameters):
        open("derivative of " + self.name, "w").close()
        (a,), (k,) = parameters
        factors = [1, -a * t * (1.1 if self.name == "wrong" else 1)]
        return np.split(np.exp(-k * t) * factors[input_index], [2])[output_index]

    def gradient(self, output_index, input_index, parameters, weights, config):
        return [float(self.compute_jacobian_block(output_index, input_index, parameters) @ weights)]

    def apply_jacobian(self, output_index, input_index, parameters, direction, config):
        return (self.compute_jacobian_block(output_index, input_index, parameters) * direction).tolist()

run_app = aiohttp.web.run_app
aiohttp.web.run_app = lambda app, port: run_app(app, sock=socket.socket(fileno=int(sys.argv[1])))
umbridge.serve_models([Decay(name) for name in ("plain", "gradient", "jacobian", "wrong")], 0, 4)
"""


class Server(NamedTuple):
    """The working directory of the server, and the `forward` settings of its model without derivatives."""

    directory: Path
    forward: dict


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server process on a loopback port."""
    directory = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        command = [sys.executable, "-c", SERVER_SOURCE, str(listener.fileno())]
        process = subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL, pass_fds=[listener.fileno()])
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}Info", timeout=120).close()
        yield Server(directory, {"type": "umbridge", "url": url, "model": "plain"})
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("model", ["plain", "gradient", "jacobian"])
def test_modes_match_the_formula_with_any_supported_derivative(workspace, server, model):
    expected = solve_decay_by_formula(TIME_COUNT)
    result = workspace.solve(SPEC | {"forward": server.forward | {"model": model}, "estimator": ["ML", "MAP"]})
    for key in ("a_ML", "k_MAP", "ML_covariance", "MAP_covariance"):
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-5)
    assert (server.directory / f"derivative of {model}").exists() == (model != "plain")


def test_conditional_mean_matches_quadrature(workspace, server):
    result = workspace.solve(SPEC | {"forward": server.forward, "estimator": "CM"})
    assert_moments(result, "k", *integrate_decay_rate_moments(TIME_COUNT))
    assert result.diagnostics["failed_calls"] == 0


@pytest.mark.parametrize(
    ("settings", "spec_changes", "exit_code", "expected"),
    [
        ({"model": "plane"}, {}, 2, "Did you mean 'plain'"),
        ({"model": "wrong"}, {}, 2, "Gradient is wrong: for k"),
        ({}, {"unknowns": ["a", "k", "c"]}, 2, "takes 2 numbers, but the unknowns (a, k, c) have 3"),
        ({}, {"data": [1, 2]}, 2, "returns 6 numbers, but the data are a vector of 2"),
        ({"config": {"sleep": 60}, "timeout": 0.5}, {}, 1, "timed out after 0.5 s"),
        ({"config": {"divisor": "text"}}, {}, 1, "responded to Evaluate with status 500"),
        ({"url": "localhost:4242"}, {}, 2, "not a valid server address"),
        ({"url": "http://me:secret@127.0.0.1"}, {}, 2, "cannot contain a user name or password"),
    ],
)
def test_invalid_settings_and_server_errors_are_explained(
    workspace, server, settings, spec_changes, exit_code, expected
):
    spec = SPEC | {"forward": server.forward | settings} | spec_changes
    assert expected in workspace.solve(spec, exit_code=exit_code).stderr


def test_unreachable_server_is_reported(workspace):
    # The socket reserves a port, but does not listen on it.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        forward = {"type": "umbridge", "url": f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"}
        assert "no UM-Bridge server responds at" in workspace.solve(SPEC | {"forward": forward}, exit_code=1).stderr


def test_max_time_cancels_a_hanging_request(workspace):
    is_finished = threading.Event()

    def hang_near_the_solution(endpoint, request):
        if endpoint == "Evaluate" and request["input"][0][0] > 2:
            is_finished.wait(600)

    with serve_model(hang_near_the_solution) as url:
        spec = {
            "data": [3],
            "unknowns": {"x": {"start": 1}},
            "forward": {"type": "umbridge", "url": url},
            "noise": make_gaussian(std=0.1),
            "estimator": {"type": "ML", "max_time": 0.2},
        }
        try:
            assert workspace.solve(spec, exit_code=3).summary["status"] == "untrusted"
        finally:
            is_finished.set()
