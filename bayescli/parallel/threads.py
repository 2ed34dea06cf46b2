"""The number of cores to use, and multithreading for array operations, during which NumPy releases the GIL."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

from bayescli.core.resources import get_cpu_count

# `map_in_threads` uses at most this many threads, whatever the number of cores.
_MAX_THREAD_COUNT = 8

# The value of `--jobs`, or None for all cores. `map_in_threads` copies the context into its threads. Other thread pools
# do not, so code that runs in them must not read this variable.
_requested_core_count = ContextVar[int | None]("requested_core_count", default=None)


def set_core_count(core_count: int | None) -> None:
    """Use `core_count` cores from now on in this context, or all available cores if it is None."""
    _requested_core_count.set(core_count)


@contextmanager
def override_core_count(core_count: int | None) -> Iterator[None]:
    """Use `core_count` cores inside the block. None keeps the current number."""
    with _requested_core_count.set(core_count or _requested_core_count.get()):
        yield


def get_core_count() -> int:
    """Return the requested number of cores, which defaults to the number that this process may use."""
    return _requested_core_count.get() or get_cpu_count()


def use_single_blas_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, until the returned context manager exits.

    BLAS threads do not speed up small factorisations, and they wait for one another when the cores are busy.
    """
    return _get_threadpool_controller("scipy.linalg" in sys.modules).limit(limits=1)


def use_single_scipy_thread() -> AbstractContextManager[Any]:
    """Limit the BLAS of both NumPy and SciPy to one thread. SciPy is imported, since only a loaded BLAS is limited."""
    import scipy.linalg  # noqa: F401

    return use_single_blas_thread()


@cache
def _get_threadpool_controller(is_scipy_loaded: bool) -> Any:
    """Return the controller of the loaded BLAS libraries. The argument is a cache key, as SciPy loads another BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each of `items`, in order.

    Each call runs in a copy of the caller's context, which includes its deadline and its `numpy.errstate`.
    """
    items = list(items)
    if len(items) < 2 or get_core_count() < 2:
        return [function(item) for item in items]
    contexts = [copy_context() for _ in items]
    # Threads that each call a multithreaded BLAS wait for one another, which is three times slower than no threading.
    with use_single_blas_thread(), ThreadPoolExecutor(min(get_core_count(), _MAX_THREAD_COUNT)) as pool:
        return list(pool.map(lambda context, item: context.run(function, item), contexts, items))
