"""Helpers for tests that start processes."""

import time
from contextlib import suppress

import psutil

POLL_SECONDS = 0.005


def wait_until(predicate, timeout=120):
    """Poll `predicate` until it is true. `timeout`, in seconds, is generous, since it only has to end a hang."""
    end_time = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < end_time, f"the condition was not met within {timeout} s"
        time.sleep(POLL_SECONDS)


def is_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False
