"""Concurrent model calls, which are cancelled by an error, an interrupt or the deadline."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bayescli.core.deadline import check_deadline, get_remaining_seconds
from bayescli.parallel.threads import get_core_count

# A waiting call checks this often whether it has been cancelled.
POLL_SECONDS = 0.05


def map_concurrently[T](function: Callable[..., T], tasks: Sequence[tuple[Any, ...]]) -> list[T]:
    """Return `function(*task, cancellation)` for each task, using up to `--jobs` threads.

    `cancellation` is a `threading.Event`. Once it is set, `function` must stop and return or raise.
    The threads do not inherit context variables, such as the deadline.
    """
    cancellation = threading.Event()
    with ThreadPoolExecutor(max(min(get_core_count(), len(tasks)), 1)) as pool:
        try:
            futures = [pool.submit(function, *task, cancellation) for task in tasks]
            return [wait_for_result(future) for future in futures]
        except BaseException:
            cancellation.set()
            pool.shutdown(cancel_futures=True)
            raise


def wait_for_result[T](future: Future[T]) -> T:
    """Return the result of `future`, or raise `DeadlineExceeded` when `max_time` expires."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(min(get_remaining_seconds(), threading.TIMEOUT_MAX))
        check_deadline()
    return future.result()
