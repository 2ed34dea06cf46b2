"""The worker pool on a Dask cluster. Dask reruns a task if its worker is lost."""

import logging
import pickle
import pkgutil
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, override

from bayescli import __version__
from bayescli.core.errors import ModelError, SpecError
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.workers import WorkerPool, run_concurrent_task, run_on_one_core

try:
    from distributed import Client, KilledWorker, Variable
except ImportError:
    raise SpecError("this option needs Dask. Run pip install 'bayescli[cluster]'.", location="--cluster") from None

# The time allowed for opening or closing the connection to the scheduler.
_CONNECT_TIMEOUT_SECONDS = 10.0
# A scheduler can be busy for many seconds with large files. One that does not respond for this long counts as lost.
SCHEDULER_TIMEOUT_SECONDS = 60.0
# Dask's nanny restarts a worker within seconds. Tasks fail if the last worker is absent for this long.
WORKER_TIMEOUT_SECONDS = 30.0
# A batch queue may take hours to start the first worker, so that wait has no limit, but its message is repeated.
_REMINDER_SECONDS = 300.0
# The interval at which the scheduler is asked for its number of workers.
POLL_SECONDS = 1.0
# The worker count assumed while there are no workers, so that an adaptive cluster sees enough tasks to start some.
_DEFAULT_WORKER_COUNT = 16
# A worker caches this many broadcast values.
_MAX_CACHED_VALUES = 8
_INSTALL_HINT = f"Install bayescli[cluster] {__version__} on every machine."
_RESUME_HINT = "Use --resume to keep the runs that have finished."

_logger = logging.getLogger("bayescli")
# A worker runs one task at a time, because tasks change the process's BLAS threads and output, and often hold the GIL.
_task_lock = threading.Lock()


@dataclass(frozen=True)
class _ValueHandle:
    """The name of a value that the scheduler stores.

    If the value were a Dask future, data locality would schedule every task on the worker that has it.
    """

    name: str


class DaskCluster(WorkerPool):
    """The workers of the scheduler at `address`. If the cluster fails, all tasks raise `ConnectionError`."""

    is_out_of_process = True
    is_remote = True

    def __init__(self, address: str) -> None:
        self._address = address
        self._variables: list[Any] = []
        self._pending: set[Future[Any]] = set()
        self._failure: str | None = None
        self._is_closed = threading.Event()
        with ExitStack() as stack:
            # Dask logs tracebacks for the faults that this class reports.
            for dask_logger in map(logging.getLogger, ("distributed", "distributed.client")):
                stack.callback(dask_logger.setLevel, dask_logger.level)
                dask_logger.setLevel(logging.CRITICAL + 1)
            self._client = _connect(address)
            stack.callback(self._close_client)
            thread_count = self.count_threads()
            self._check_scheduler()
            self._cleanup = stack.pop_all()
        self._executor: Executor = self._client.get_executor(pure=False)
        self.worker_count = thread_count or _DEFAULT_WORKER_COUNT
        threading.Thread(target=self._poll_workers, args=(thread_count > 0,), daemon=True).start()

    @override
    def broadcast(self, value: Any) -> _ValueHandle:
        variable = Variable(f"bayescli-{uuid.uuid4().hex}", self._client)
        self._variables.append(variable)
        try:
            if not self._failure:
                variable.set(pickle.dumps(value))
        except OSError, RuntimeError:
            self._fail_pending_tasks(self._describe_lost_scheduler())
        return _ValueHandle(variable.name)

    @override
    def send_files(self, spec_directory: Path, spec_values: Any) -> _ValueHandle:
        return self.broadcast(FileBundle.from_spec_values(spec_directory, spec_values))

    @override
    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = Future[T]()
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        if self._client.status != "running":
            self._fail_pending_tasks(self._describe_lost_scheduler())
        if self._failure:
            self._fail_pending_tasks(self._failure)
            return future
        payload = pickle.dumps((run_concurrent_task, (self.worker_count, function, *arguments)))
        # The task is a function of the standard library, so a worker without bayescli can run it and report the error.
        dask_future = self._executor.submit(pickle.loads, pickle.dumps(_DeferredCall(payload)))
        dask_future.add_done_callback(partial(self._propagate_result, future))

        def propagate_cancellation(_: Future[T]) -> None:
            if future.cancelled():
                dask_future.cancel()

        future.add_done_callback(propagate_cancellation)
        return future

    @override
    def close(self) -> None:
        self._is_closed.set()
        self._cleanup.close()

    def _close_client(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                for variable in self._variables:
                    variable.delete()
        with suppress(OSError):
            self._client.close(timeout=_CONNECT_TIMEOUT_SECONDS)

    def _propagate_result(self, future: Future[Any], dask_future: Future[Any]) -> None:
        """Complete `future` from Dask's future, and translate the errors that are failures of the cluster."""
        if future.done():
            return
        error = CancelledError() if dask_future.cancelled() else dask_future.exception()
        if isinstance(error, CancelledError):
            self._fail_pending_tasks(self._describe_lost_scheduler())
        elif isinstance(error, ImportError) or (isinstance(error, AttributeError) and "_run_call" in str(error)):
            # An earlier release has no `_run_call`.
            self._fail_pending_tasks(f"a Dask worker cannot run bayescli ({error}). {_INSTALL_HINT}")
        elif isinstance(error, KilledWorker):
            error = ModelError("every Dask worker that ran this task died, possibly from a lack of memory.")
        with suppress(InvalidStateError):
            if error:
                future.set_exception(error)
            else:
                future.set_result(dask_future.result())

    def _fail_pending_tasks(self, message: str) -> None:
        """Fail every pending task with the first failure of the cluster, which is `message` if none is recorded."""
        if self._failure is None:
            self._failure = message
        for future in self._pending.copy():
            with suppress(InvalidStateError):
                future.set_exception(ConnectionError(self._failure))

    def _describe_lost_scheduler(self) -> str:
        return f"the connection to the Dask scheduler at {self._address} was lost. Restart it. {_RESUME_HINT}"

    def count_threads(self) -> int:
        """Return the number of threads of all workers, or raise `ConnectionError` if the scheduler does not respond."""
        try:
            counts = self._client.sync(self._client.scheduler.ncores, callback_timeout=SCHEDULER_TIMEOUT_SECONDS)
        except Exception:
            # The exception type depends on how far the client's shutdown has progressed.
            raise ConnectionError(self._describe_lost_scheduler()) from None
        return sum(counts.values())

    def _check_scheduler(self) -> None:
        try:
            self._client.run_on_scheduler(pkgutil.resolve_name, "bayescli:__version__")
        except (ImportError, AttributeError) as error:
            raise ConnectionError(f"the Dask scheduler cannot import bayescli ({error}). {_INSTALL_HINT}") from None

    def _poll_workers(self, has_workers: bool) -> None:
        """Report a cluster without workers, and fail the tasks if the scheduler or the last worker is lost."""
        reminder_time = 0.0
        loss_time: float | None = None
        while not self._is_closed.wait(POLL_SECONDS):
            had_workers = has_workers
            try:
                has_workers = self.count_threads() > 0
            except ConnectionError as error:
                self._fail_pending_tasks(str(error))
                return
            now = time.monotonic()
            if has_workers or not self._pending:
                loss_time = None
                reminder_time = now
            elif had_workers:
                loss_time = now
                _logger.warning("The cluster lost its last worker. Waiting %g s for another.", WORKER_TIMEOUT_SECONDS)
            elif loss_time is not None and now > loss_time + WORKER_TIMEOUT_SECONDS:
                self._fail_pending_tasks(
                    f"the Dask cluster lost its last worker. Start one with `dask worker`. {_RESUME_HINT}"
                )
                return
            elif loss_time is None and now >= reminder_time:
                reminder_time = now + _REMINDER_SECONDS
                _logger.warning("The cluster has no workers yet. Waiting for one to be started with `dask worker`.")


def _connect(address: str) -> Any:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        is_tls = address.startswith(("tls://", "wss://"))
        if is_tls and isinstance(error, TypeError | FileNotFoundError):
            raise SpecError(
                "a TLS address needs certificates. Name their files in Dask's configuration, under "
                "distributed.comm.tls: ca-file, client.cert and client.key.",
                location="--cluster",
            ) from None
        if not isinstance(error, OSError):
            raise SpecError(
                f"give the scheduler's address, as in tcp://node1:8786 ({error}).", location="--cluster"
            ) from None
        message = f"no Dask scheduler responds at {address}. Start one with `dask scheduler`."
        raise ModelError(f"{message} Check the TLS certificates too." if is_tls else message) from None


@dataclass(frozen=True)
class _DeferredCall:
    """A pickled function and its arguments. Unpickling this object makes the call, and returns its result."""

    payload: bytes

    @override
    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str, bytes]]:
        return _run_call, (__version__, self.payload)


def _run_call(version: str, payload: bytes) -> Any:
    if version != __version__:
        raise ModelError(f"a worker has bayescli {__version__}, not {version}. Install one version everywhere.")
    function, arguments = pickle.loads(payload)
    with _task_lock:
        values = [_fetch_value(item) if isinstance(item, _ValueHandle) else item for item in arguments]
        return run_on_one_core(function, *values)


@lru_cache(maxsize=_MAX_CACHED_VALUES)
def _fetch_value(handle: _ValueHandle) -> Any:
    return pickle.loads(Variable(handle.name).get(timeout=SCHEDULER_TIMEOUT_SECONDS))
