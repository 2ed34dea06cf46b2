"""The `WorkerPool` interface for independent tasks, with its serial and multiprocess implementations."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from pathlib import Path
from typing import Any, override

from bayescli.core.errors import ModelError
from bayescli.parallel.threads import get_core_count, override_core_count, set_core_count, use_single_scipy_thread

# The environment variables that limit every common BLAS in a child process to one thread.
ONE_THREAD_ENVIRONMENT = {f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "OMP", "MKL")}
# At most this many tasks per worker are pending, so that memory does not grow with the total number of tasks.
_MAX_PENDING_TASKS_PER_WORKER = 4
# A worker process checks at this interval whether its parent is still alive.
_PARENT_POLL_SECONDS = 0.2
# The time that each of loky's queue feeder threads is given to finish when a pool closes.
_FEEDER_JOIN_SECONDS = 0.05

_is_on_one_core = ContextVar("is_on_one_core", default=False)
_concurrent_task_count = ContextVar("concurrent_task_count", default=1)


class WorkerPool:
    """A pool that runs independent tasks, each on one core. This base class runs them serially, in this process."""

    worker_count = 1
    # Whether tasks run in other processes, so that their arguments are pickled.
    is_out_of_process = False
    # Whether those processes may be on other machines, without access to this file system.
    is_remote = False

    def broadcast(self, value: Any) -> Any:
        """Return a task argument that a task receives as `value`. A cluster sends it to each worker only once."""
        return value

    def send_files(self, spec_directory: Path, spec_values: Any) -> Any:
        """Return a task argument that a task receives as the spec's `FileBundle`, or as None on a shared disk."""
        return None

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Schedule `function(*arguments)`, and return its future."""
        future = Future[T]()
        try:
            future.set_result(run_on_one_core(function, *arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def iter_completed[T](
        self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Future[T]]]:
        """Run `function(*task)` for each of `tasks`, and yield each task's index and future as it completes."""
        pending_indices: dict[Future[T], int] = {}
        for index, arguments in enumerate(tasks):
            pending_indices[self.submit(function, *arguments)] = index
            is_full = len(pending_indices) > _MAX_PENDING_TASKS_PER_WORKER * self.worker_count
            if is_full or any(future.done() for future in pending_indices):
                completed = next(as_completed(pending_indices))
                yield pending_indices.pop(completed), completed
        for completed in as_completed(pending_indices):
            yield pending_indices[completed], completed

    def close(self) -> None:
        """Stop any task that is still running, and release the workers."""


class ProcessPool(WorkerPool):
    """A pool of local processes. Each has a separate executor, so a crash fails only the task that caused it."""

    is_out_of_process = True

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        # Each thread sends tasks to one process, and waits for their results.
        self._threads = ThreadPoolExecutor(worker_count)
        self._executors_by_thread: dict[int, Any] = {}

    @override
    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(self._run_in_process, function, arguments)

    @override
    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for executor in list(self._executors_by_thread.values()):
            executor.shutdown(kill_workers=True)
        # These threads release a semaphore as they finish. If the interpreter exits first, loky warns of a leak.
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(_FEEDER_JOIN_SECONDS)

    def _run_in_process[T](self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        thread_id = threading.get_ident()
        if thread_id not in self._executors_by_thread:
            self._executors_by_thread[thread_id] = create_executor()
        try:
            executor = self._executors_by_thread[thread_id]
            return executor.submit(run_concurrent_task, self.worker_count, function, *arguments).result()
        except BrokenExecutor:
            self._executors_by_thread.pop(thread_id).shutdown()
            raise ModelError("the worker process died, possibly from a lack of memory.") from None


def run_on_one_core[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed with a single thread.

    The rounding errors of BLAS depend on its thread count, but results must not depend on the number of workers.
    """
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1" and get_core_count() == 1:
        return function(*arguments)
    with override_core_count(1), use_single_scipy_thread(), _is_on_one_core.set(True):
        return function(*arguments)


def is_on_one_core() -> bool:
    """Return whether `run_on_one_core` has set a thread limit, which a child process would not inherit."""
    return _is_on_one_core.get()


def run_concurrent_task[T](task_count: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` as one of up to `task_count` tasks that run concurrently in separate processes."""
    with _concurrent_task_count.set(task_count):
        return function(*arguments)


def get_concurrent_task_count() -> int:
    """Return how many tasks of this command may be running concurrently, including the current one."""
    return _concurrent_task_count.get()


def create_executor() -> Any:
    """Return an executor with one worker process, which uses one core and exits when this process does."""
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, initializer=_initialise_worker, initargs=(os.getpid(),), env=ONE_THREAD_ENVIRONMENT)


def _initialise_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    # The parent handles Ctrl-C. A no-op handler is used because a program that a model starts would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Tasks run in the thread that runs this function, so they see the context variable.
    set_core_count(1)
