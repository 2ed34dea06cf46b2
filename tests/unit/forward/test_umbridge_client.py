"""What the `timeout` of a UM-Bridge model covers. The mock server advances the client's clock, so no test races."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import make_gaussian, wait_until
from support.umbridge_server import serve_model

from bayescli.core.errors import ModelError
from bayescli.forward import umbridge_client
from bayescli.forward.external import ModelCallError
from bayescli.forward.umbridge_client import UmBridgeClient
from bayescli.parallel.workers import ProcessPool, get_concurrent_task_count, run_concurrent_task

TIMEOUT_SECONDS = 10
CLIENT_POLL_SECONDS = 0.002
# A wait of this length means that the test has failed.
HANG_SECONDS = 60


class FakeClock:
    """A replacement for the client's `time` module."""

    def __init__(self):
        self.seconds = 0

    def monotonic(self):  # naming: allow (it replaces `time.monotonic`)
        """Return the current fake time."""
        return self.seconds

    def advance(self, seconds):
        """Advance the time, and let the client poll it."""
        self.seconds += seconds
        time.sleep(10 * CLIENT_POLL_SECONDS)


@pytest.fixture
def clock(monkeypatch):
    """The client's clock, which only the test advances."""
    clock = FakeClock()
    monkeypatch.setattr(umbridge_client, "time", clock)
    monkeypatch.setattr(umbridge_client, "POLL_SECONDS", CLIENT_POLL_SECONDS)
    return clock


def evaluate_model(client, value):
    """Return the server's output for the scalar `value`."""
    return client.request("Evaluate", {"input": [[value]]})["output"][0][0]


def test_timeout_applies_to_the_size_queries(workspace, clock):
    def advance_clock_for_metadata(endpoint, request):
        if endpoint != "Evaluate":
            clock.advance(500)

    spec = {"data": [3], "unknowns": {"x": {"start": 1}}, "noise": make_gaussian(std=0.1), "estimator": "ML"}
    with serve_model(advance_clock_for_metadata) as url:
        assert workspace.solve(spec | {"forward": {"type": "umbridge", "url": url}})["x_ML"] == pytest.approx(3)


def test_timeout_excludes_the_wait_for_earlier_requests(clock):
    request_count = 4
    arrival_barrier = threading.Barrier(request_count)
    outputs = []

    def wait_for_earlier_responses(endpoint, request):
        index = request["input"][0][0]
        arrival_barrier.wait(HANG_SECONDS)
        wait_until(lambda: len(outputs) == index)
        clock.advance(TIMEOUT_SECONDS - 1)

    with serve_model(wait_for_earlier_responses) as url, ThreadPoolExecutor(request_count) as pool:
        client = UmBridgeClient(url, TIMEOUT_SECONDS, {})
        list(pool.map(lambda index: outputs.append(evaluate_model(client, index)), range(request_count)))
    assert outputs == [0, 1, 2, 3]


def test_timeout_allows_for_the_requests_of_concurrent_runs(clock):
    with closing(ProcessPool(3)) as pool:
        task_count = pool.submit(get_concurrent_task_count).result()
    with serve_model(lambda *_: clock.advance(3 * (TIMEOUT_SECONDS - 1))) as url:
        client = run_concurrent_task(task_count, UmBridgeClient, url, TIMEOUT_SECONDS, {})
        assert evaluate_model(client, 5) == 5


@pytest.mark.parametrize(
    ("probe_seconds", "error_type"), [(50, ModelCallError), (101, ModelError)], ids=["server_recovers", "server_hangs"]
)
def test_client_probes_the_server_after_a_timeout(clock, probe_seconds, error_type):
    inputs = []
    is_finished = threading.Event()
    # The second request times out. The third is the probe, which has ten times the timeout.
    durations = [0, TIMEOUT_SECONDS + 1, probe_seconds]
    timeouts = [TIMEOUT_SECONDS, TIMEOUT_SECONDS, 10 * TIMEOUT_SECONDS]

    def advance_clock_for_request(endpoint, request):
        index = len(inputs)
        inputs.append(request["input"][0][0])
        clock.advance(durations[index])
        if durations[index] > timeouts[index]:
            is_finished.wait(HANG_SECONDS)

    with serve_model(advance_clock_for_request) as url:
        client = UmBridgeClient(url, TIMEOUT_SECONDS, {})
        assert evaluate_model(client, 1) == 1
        with pytest.raises(error_type, match="timed out after 10 s"):
            evaluate_model(client, 2)
        is_finished.set()
    assert inputs == [1, 2, 1]
