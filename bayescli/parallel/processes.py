"""Child processes that end with this process, however it ends, together with their descendants.

Each child leads a session. A watchdog process reads the list of live sessions from a pipe. When that pipe closes, as it
does on SIGKILL too, the watchdog kills the sessions that remain and deletes their temporary directories.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

# A killed process can remain in uninterruptible I/O, as on an unreachable file server, so the wait has a limit.
_KILL_TIMEOUT_SECONDS = 10.0
# The interval at which killed processes are checked for having exited.
_KILL_POLL_SECONDS = 0.002
# A scan of all processes takes milliseconds. After a shorter run it is made only if the process group has members.
_SCAN_AFTER_SECONDS = 0.1
_HAS_SESSIONS = os.name == "posix"

_watchdog_lock = threading.Lock()


class ChildProcess(subprocess.Popen[bytes]):
    """A child process in a new session. Its owner must call `kill_descendants` and then `release`."""

    def __init__(self, arguments: Sequence[str], temporary_directory: str | None = None, **options: Any) -> None:
        """Start `arguments` in `temporary_directory`, which the watchdog deletes if this process dies first."""
        with _watchdog_lock:
            self._watchdog_pipe = _start_watchdog() if _HAS_SESSIONS else None
        super().__init__(arguments, cwd=temporary_directory, start_new_session=True, **options)
        self._notify_watchdog(True, temporary_directory)
        self._start_time = time.monotonic()

    def kill_descendants(self) -> None:
        """Kill the child and its descendants, and wait until none runs."""
        if not _HAS_SESSIONS:
            self.kill()
        elif time.monotonic() - self._start_time > _SCAN_AFTER_SECONDS or _has_group_members(self.pid):
            _kill_session(self.pid)

    def release(self) -> None:
        """Reap the killed child, close its pipes, and remove it from the watchdog's list."""
        with suppress(subprocess.TimeoutExpired):
            self.wait(_KILL_TIMEOUT_SECONDS)
        for pipe in filter(None, (self.stdin, self.stdout)):
            with suppress(OSError):
                pipe.close()
        self._notify_watchdog(False, None)

    def _notify_watchdog(self, is_running: bool, temporary_directory: str | None) -> None:
        if self._watchdog_pipe is not None:
            line = json.dumps([self.pid, is_running, temporary_directory]) + "\n"
            with suppress(BrokenPipeError):
                os.write(self._watchdog_pipe, line.encode())


def describe_exit(return_code: int) -> str:
    """Return a phrase that says how a process ended, such as "exited with code 1"."""
    if return_code >= 0:
        return f"exited with code {return_code}"
    return f"was terminated by a signal ({signal.strsignal(-return_code)})"


def build_python_command(function: Callable[[], None]) -> list[str]:
    """Return the command that calls `function` in a new interpreter with the import path of this one."""
    name = function.__name__
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {function.__module__} import {name}"
    return [sys.executable, "-P", "-c", f"{code}; {name}()", *map(os.path.abspath, sys.path)]


def _has_group_members(group_id: int) -> bool:
    try:
        os.killpg(group_id, 0)
    except ProcessLookupError, PermissionError:
        return False
    return True


def _kill_session(session_id: int) -> None:
    """Kill each process of a session, and each descendant that has left it, and wait until none runs.

    A signal to the process group would miss the children of `timeout` and `mpirun`, which create new groups.
    """
    import psutil

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    members: set[psutil.Process] = set()
    end_time = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while time.monotonic() < end_time:
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid and os.getsid(pid) == session_id and psutil.Process(pid) not in members:
                    member = psutil.Process(pid)
                    members.add(member)
                    members.update(member.children(recursive=True))
        # Parents come first, so that a shell cannot start its next command when its child dies.
        survivors = sorted(filter(is_alive, members), key=lambda process: (process.pid != session_id, process.pid))
        if not survivors:
            return
        for process in survivors:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_KILL_POLL_SECONDS)


@cache
def _start_watchdog() -> int:
    """Return the descriptor of the pipe to a new watchdog. It stays open until this process ends."""
    read_end, write_end = os.pipe()
    launcher = subprocess.Popen(
        build_python_command(run_watchdog),
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(read_end)
    threading.Thread(target=launcher.wait, daemon=True).start()
    return write_end


def run_watchdog() -> None:
    """Track the sessions listed on standard input, and kill those that remain when it closes."""
    # The watchdog leaves its parent's process tree, since loky kills the entire tree of a worker.
    if os.fork():
        os._exit(0)
    directories: dict[int, str | None] = {}
    for line in sys.stdin:
        session_id, is_running, directory = json.loads(line)
        if is_running:
            directories[session_id] = directory
        else:
            directories.pop(session_id, None)
    for session_id in directories:
        _kill_session(session_id)
    for directory in filter(None, directories.values()):
        shutil.rmtree(directory, ignore_errors=True)
