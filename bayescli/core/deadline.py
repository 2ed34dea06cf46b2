"""The mechanism that enforces `max_time`.

A deadline acts in two steps. When `max_time` has passed, `should_stop` becomes true, so that an iterative solver can
return its current iterate. After a grace period, `DeadlineExceeded` is raised in whatever code still runs, much as
Ctrl-C raises `KeyboardInterrupt`. A solver therefore needs no check of its own, and pays nothing before the deadline.

The exception is raised from a `sys.monitoring` callback, in every thread that shares the context of the deadline. If
the main thread is blocked in a system call, a signal raises it there. One call of native code is never interrupted.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType

# The grace period is the greater of these. It lets a stopped solver compute its std and its checks.
MIN_GRACE_SECONDS = 0.5
GRACE_FRACTION = 0.1
# How often the watchdog thread reads the clock, which bounds the delay of an interruption.
POLL_SECONDS = 0.05
# CPython reserves the `sys.monitoring` identifiers 0, 1, 2 and 5 for debuggers, coverage, profilers and optimisers.
MONITORING_TOOL_ID = 4
_IMPORT_FILENAME = "<frozen importlib._bootstrap>"
_MONITORED_EVENTS = (sys.monitoring.events.PY_START, sys.monitoring.events.JUMP)


class DeadlineExceeded(BaseException):
    """The grace period after `max_time` has ended.

    It is not an `Exception`, so no handler mistakes it for a failed model call or for zero density.
    """


@dataclass(eq=False)
class Deadline:
    """The time limit of one block of code. Times are values of `time.monotonic`."""

    stop_time: float = math.inf
    interrupt_time: float = math.inf
    parent: Deadline | None = None
    # Whether `should_stop` told a solver to stop before it had finished.
    has_stopped_solver: bool = False
    # The time spent in imports and in `pause_deadline`.
    paused_seconds: float = 0.0

    def extend_grace_period(self, seconds: float) -> None:
        """Delay the interruption by `seconds`, here and in the enclosing deadlines."""
        self.interrupt_time += seconds
        self.paused_seconds += seconds
        if self.parent:
            self.parent.extend_grace_period(seconds)


_NO_DEADLINE = Deadline()
_current_deadline = ContextVar("current_deadline", default=_NO_DEADLINE)
_overdue_deadlines: set[Deadline] = set()
_overdue_lock = threading.Lock()


@contextmanager
def enforce_deadline(seconds: float | None) -> Iterator[Deadline]:
    """Limit the block to `seconds`, or to what remains of an enclosing deadline. `None` adds no limit."""
    parent = _current_deadline.get()
    deadline = Deadline(parent.stop_time, parent.interrupt_time, parent=parent)
    if seconds is not None:
        stop_time = time.monotonic() + seconds
        grace_seconds = max(MIN_GRACE_SECONDS, GRACE_FRACTION * seconds)
        deadline.stop_time = min(stop_time, parent.stop_time)
        deadline.interrupt_time = min(stop_time + grace_seconds, parent.interrupt_time)
    token = _current_deadline.set(deadline)
    try:
        if seconds is None:
            yield deadline
        else:
            with _run_watchdog(deadline):
                yield deadline
    finally:
        _current_deadline.reset(token)


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Let a short block finish, so that the state that it changes stays consistent."""
    token = _current_deadline.set(Deadline(_current_deadline.get().stop_time))
    try:
        yield
    finally:
        _current_deadline.reset(token)


@contextmanager
def pause_deadline() -> Iterator[None]:
    """Let a block of bounded length finish, and delay the interruption by its duration."""
    deadline = _current_deadline.get()
    start_time = time.monotonic()
    with defer_interrupt():
        try:
            yield
        finally:
            deadline.extend_grace_period(time.monotonic() - start_time)


def should_stop() -> bool:
    """Return whether `max_time` has passed. Call it only if work remains: true marks the result as unfinished."""
    deadline = _current_deadline.get()
    if time.monotonic() <= deadline.stop_time:
        return False
    deadline.has_stopped_solver = True
    return True


def has_stopped_solver() -> bool:
    """Return whether `should_stop` has ended a solver early under the current deadline."""
    return _current_deadline.get().has_stopped_solver


def get_remaining_seconds() -> float:
    """Return the seconds until the interruption, as the timeout of a blocking call. Without a deadline it is `inf`."""
    return max(_current_deadline.get().interrupt_time - time.monotonic(), 0.0)


def check_deadline() -> None:
    """Raise `DeadlineExceeded` if no time remains. Call it after a wait that `get_remaining_seconds` limited."""
    if get_remaining_seconds() == 0:
        raise DeadlineExceeded


@contextmanager
def _run_watchdog(deadline: Deadline) -> Iterator[None]:
    """Run a thread that interrupts the block once `deadline.interrupt_time` has passed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    # SIGURG is ignored by default, and leaves SIGALRM to the user's model.
    previous_handler = signal.signal(signal.SIGURG, _handle_signal) if is_main_thread else None
    finished = threading.Event()
    watchdog = threading.Thread(target=_poll_deadline, args=(deadline, finished, threading.get_ident()), daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()
        if is_main_thread:
            signal.signal(signal.SIGURG, previous_handler or signal.SIG_DFL)


def _poll_deadline(deadline: Deadline, finished: threading.Event, thread_id: int) -> None:
    """Keep the overdue state of `deadline`, which limits the thread `thread_id`, up to date until `finished`."""
    poll_time = time.monotonic()
    while not finished.wait(POLL_SECONDS):
        previous_poll_time = poll_time
        poll_time = time.monotonic()
        # Modules are imported on first use, which does not count as work. Each enclosing deadline has its own watchdog.
        if _IMPORT_FILENAME in _list_filenames(sys._current_frames().get(thread_id)):
            deadline.interrupt_time += poll_time - previous_poll_time
            deadline.paused_seconds += poll_time - previous_poll_time
        is_overdue = poll_time >= deadline.interrupt_time
        # Running code was interrupted during the last poll, so the thread is blocked.
        if is_overdue and deadline in _overdue_deadlines and thread_id == threading.main_thread().ident:
            signal.pthread_kill(thread_id, signal.SIGURG)
        _set_overdue(deadline, is_overdue)
    _set_overdue(deadline, False)


def _set_overdue(deadline: Deadline, is_overdue: bool) -> None:
    """Monitor function calls and loops while any deadline in this process is overdue."""
    monitoring = sys.monitoring
    with _overdue_lock:
        was_monitoring = bool(_overdue_deadlines)
        if is_overdue:
            _overdue_deadlines.add(deadline)
        else:
            _overdue_deadlines.discard(deadline)
        if _overdue_deadlines and not was_monitoring:
            monitoring.use_tool_id(MONITORING_TOOL_ID, "bayescli max_time")
            for event in _MONITORED_EVENTS:
                monitoring.register_callback(MONITORING_TOOL_ID, event, _handle_monitoring_event)
            monitoring.set_events(MONITORING_TOOL_ID, sum(_MONITORED_EVENTS))
        elif was_monitoring and not _overdue_deadlines:
            monitoring.free_tool_id(MONITORING_TOOL_ID)


def _handle_monitoring_event(code: CodeType, *offsets: int) -> None:
    """Interrupt running code, at the start of a function or at a jump."""
    # The locks, executors and context managers of the standard library must stay consistent.
    if code.co_filename != __file__ and not _is_standard_library(code.co_filename):
        _raise_if_overdue(sys._getframe(1))


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    """Interrupt a blocking call in the main thread."""
    _raise_if_overdue(frame)


def _raise_if_overdue(frame: FrameType | None) -> None:
    """Raise `DeadlineExceeded`, except during an import, inside this module, or in the cleanup after an earlier one."""
    if get_remaining_seconds() > 0 or _is_unwinding():
        return
    # An extension module cannot be imported again after an interrupted import.
    if not {__file__, _IMPORT_FILENAME} & _list_filenames(frame):
        raise DeadlineExceeded


def _list_filenames(frame: FrameType | None) -> set[str]:
    """Return the source files of `frame` and of its callers."""
    filenames = set()
    while frame:
        filenames.add(frame.f_code.co_filename)
        frame = frame.f_back
    return filenames


def _is_unwinding() -> bool:
    """Return whether this thread is handling `DeadlineExceeded`, or an error that arose while it did."""
    error = sys.exception()
    while error and not isinstance(error, DeadlineExceeded):
        error = error.__context__
    return error is not None


def _is_standard_library(filename: str) -> bool:
    is_installed_package = "site-packages" in filename or "dist-packages" in filename
    return filename.startswith(("<frozen ", os.path.dirname(os.__file__))) and not is_installed_package
