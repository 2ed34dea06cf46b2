"""The child processes in which `python` models run.

A user's code never runs in the solver's process. It therefore cannot terminate that process, write to its standard
output, or change its working directory, descriptors, signal handlers, environment or modules.
"""

import atexit
import os
import pickle
import select
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from bayescli.core.deadline import check_deadline, pause_deadline
from bayescli.forward.concurrency import POLL_SECONDS
from bayescli.forward.user_function import ArgumentBinding, ModelCrashError, serve_requests, write_message
from bayescli.parallel.processes import ChildProcess, build_python_command, describe_exit
from bayescli.parallel.workers import ONE_THREAD_ENVIRONMENT

# A process that is shutting down has this long to flush its files and run its exit handlers.
_EXIT_TIMEOUT_SECONDS = 5.0


class ProcessDiedError(ModelCrashError):
    """The process of a model ended during a request."""


@dataclass(frozen=True)
class ModelInstance:
    """One execution of the model file `path`. Each problem has its own instance, with separate module variables."""

    path: Path
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_time: float = field(default_factory=time.time)


class ModelProcess:
    """A `user_function.ModelServer` in a child process, which is started on demand and restarted after it dies."""

    def __init__(self, is_single_threaded: bool) -> None:
        self._environment = ONE_THREAD_ENVIRONMENT if is_single_threaded else {}
        self._child: ChildProcess | None = None
        # The roles of the functions that the child has bound, for each model that is still in use.
        self._roles = WeakKeyDictionary[ModelInstance, set[str]]()
        # Solvers call from several threads, but the user's code need not be thread-safe.
        self._lock = threading.RLock()

    def call(
        self,
        model: ModelInstance,
        role: str,
        binding: ArgumentBinding,
        message: tuple[Any, ...],
        cancellation: threading.Event | None,
    ) -> tuple[Any, list[Path]]:
        """Return the result of `ModelServer.call` for `message`: a `BoundFunction` method name and its arguments."""
        with self._lock:
            if role not in self._roles.setdefault(model, set()):
                live_ids = [instance.id for instance in self._roles]
                self.request(("bind", model.id, role, binding, live_ids), cancellation)
                self._roles[model].add(role)
            return self.request(("call", model.id, role, *message), cancellation)

    def request(self, message: tuple[Any, ...], cancellation: threading.Event | None = None) -> Any:
        """Return the result of `message`, which is the name of a `ModelServer` method and its arguments."""
        with self._lock:
            try:
                child = self._child or self._start()
                assert child.stdin
                write_message(child.stdin, message)
                reply = self._read_reply(child, cancellation)
            except EOFError, BrokenPipeError, pickle.UnpicklingError:
                raise ProcessDiedError(f"the model's process died: it {describe_exit(self.stop())}") from None
            except BaseException:
                self.stop(timeout=0)
                raise
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self, timeout: float = _EXIT_TIMEOUT_SECONDS) -> int:
        """Stop the child, killing it after `timeout` seconds, and return its return code."""
        with self._lock:
            child = self._child
            self._child = None
            self._roles.clear()
            if not child:
                return 0
            try:
                if timeout and child.stdin:
                    with suppress(OSError):
                        child.stdin.close()
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(timeout)
            finally:
                child.kill_descendants()
                child.release()
            return child.returncode or 0

    def _start(self) -> ChildProcess:
        with pause_deadline():
            self._child = ChildProcess(
                build_python_command(serve_requests),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | self._environment,
            )
            self._read_reply(self._child, None)
        return self._child

    @staticmethod
    def _read_reply(child: ChildProcess, cancellation: threading.Event | None) -> Any:
        assert child.stdout
        if hasattr(select, "poll"):
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            while not poller.poll(1000 * POLL_SECONDS):
                check_deadline()
                if cancellation and cancellation.is_set():
                    raise CancelledError
        return pickle.load(child.stdout)


@dataclass
class _FileProcesses:
    """The processes of one model file. The next problem reuses them, which saves importing libraries again."""

    # The working directory, environment and import path that they inherited from this process.
    inherited_state: object = None
    # The identifier of the problem that last loaded the file.
    owner: object = None
    # None is the key of the process with the default number of threads. The numbered ones have one thread each.
    by_index: dict[int | None, ModelProcess] = field(default_factory=dict)


_processes: dict[Path, _FileProcesses] = {}


def create_model(path: Path, owner: object) -> ModelInstance:
    """Return a new instance of the model in `path`, for the problem that the value `owner` identifies."""
    inherited_state = (os.getcwd(), dict(os.environ), list(sys.path))
    if path not in _processes or _processes[path].inherited_state != inherited_state:
        # A batch of many model files would otherwise keep a process for each.
        for other_path, processes in list(_processes.items()):
            if other_path == path or processes.owner != owner:
                _stop_processes(other_path)
    _processes.setdefault(path, _FileProcesses(inherited_state)).owner = owner
    return ModelInstance(path)


def get_process(model: ModelInstance, index: int | None) -> ModelProcess:
    """Return the single-threaded process `index` of a model's file, or the multithreaded one if `index` is None."""
    by_index = _processes.setdefault(model.path, _FileProcesses()).by_index
    if index not in by_index:
        by_index.setdefault(index, ModelProcess(is_single_threaded=index is not None))
    return by_index[index]


def _stop_processes(path: Path) -> None:
    for process in _processes.pop(path, _FileProcesses()).by_index.values():
        process.stop()


@atexit.register
def _stop_all_processes() -> None:
    for path in list(_processes):
        _stop_processes(path)


if hasattr(os, "register_at_fork"):
    # A fork of a script that has solved a problem must not share its pipes.
    os.register_at_fork(after_in_child=_processes.clear)
