"""The deadline interrupts any Python code, in any thread, and restores the state of the process."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from bayescli.core import deadline
from bayescli.core.deadline import DeadlineExceeded, defer_interrupt, enforce_deadline, pause_deadline, should_stop
from bayescli.parallel.threads import map_in_threads, override_core_count

# A test that is not interrupted ends after this time, and fails.
HANG_SECONDS = 30


@pytest.fixture(autouse=True)
def short_grace_period(monkeypatch):
    """Shorten the grace period and the polling interval."""
    monkeypatch.setattr(deadline, "MIN_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(deadline, "POLL_SECONDS", 0.005)


def run_busy_loop(_=None):
    """Run Python bytecode for `HANG_SECONDS`."""
    end_time = time.monotonic() + HANG_SECONDS
    while time.monotonic() < end_time:
        pass


def suppress_first_interrupt():
    """Catch the first interruption, and continue to run."""
    with suppress(BaseException):
        run_busy_loop()
    run_busy_loop()


def run_busy_threads():
    """Run the loop in two pool threads."""
    with override_core_count(2):
        map_in_threads(run_busy_loop, range(2))


def run_with_deadline(function):
    """Call `function` under a very short deadline."""
    with enforce_deadline(0.01):
        function()


@pytest.mark.parametrize(
    "function",
    [
        run_busy_loop,
        suppress_first_interrupt,
        run_busy_threads,
        lambda: time.sleep(HANG_SECONDS),
        lambda: threading.Event().wait(HANG_SECONDS),
    ],
)
def test_running_and_blocked_code_is_interrupted(function):
    handler = signal.getsignal(signal.SIGURG)
    with pytest.raises(DeadlineExceeded):
        run_with_deadline(function)
    assert signal.getsignal(signal.SIGURG) == handler
    assert sys.monitoring.get_tool(deadline.MONITORING_TOOL_ID) is None
    assert not should_stop()


def test_deadline_in_another_thread_interrupts_only_that_thread():
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_with_deadline, run_busy_loop)
        while not future.done():
            assert not should_stop()
    assert isinstance(future.exception(), DeadlineExceeded)


def test_cleanup_and_deferred_blocks_finish():
    steps = []

    def record_step(name):
        time.sleep(0.15)
        steps.append(name)

    def run_steps():
        with pause_deadline():
            record_step("paused")
        with defer_interrupt():
            record_step("deferred")
        try:
            run_busy_loop()
        finally:
            record_step("cleanup")

    with pytest.raises(DeadlineExceeded), enforce_deadline(0.1):
        run_steps()
    assert steps == ["paused", "deferred", "cleanup"]


def test_import_is_not_interrupted(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time\nfor _ in range(10): time.sleep(0.03)\nLOADED = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeadlineExceeded), enforce_deadline(0.1):
        run_busy_loop(__import__("slow_module"))
    assert sys.modules.pop("slow_module").LOADED


def test_inner_deadline_cannot_exceed_the_outer():
    with pytest.raises(DeadlineExceeded), enforce_deadline(0.01), enforce_deadline(10 * HANG_SECONDS):
        run_busy_loop()
