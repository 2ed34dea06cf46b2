"""One call of a `command` model: its temporary directory, its process, and the numbers that it writes."""

import os
import re
import select
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import ModelError, quote_value
from bayescli.core.redaction import find_secrets, redact_text
from bayescli.forward.concurrency import POLL_SECONDS
from bayescli.forward.external import ModelCallError
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.processes import ChildProcess, describe_exit

_PLACEHOLDER = re.compile(r"\{(input|output|spec_dir)\}")
# Only this much of the end of standard output and standard error is retained. It is the capacity of a pipe.
_CAPTURED_BYTES = 2**16
# An error message quotes this much of it.
_QUOTED_CHARACTERS = 1000
_QUOTED_LINES = 5
# This is enough for ten million numbers at full precision.
MAX_OUTPUT_FILE_BYTES = 2**28


@dataclass(frozen=True)
class ProgramRunner:
    """Runs a program once for each point. No process or temporary file outlives a call."""

    # The absolute path of the program, and then its arguments with their placeholders.
    command: list[str]
    spec_directory: Path
    timeout: float

    def run(self, point: Array, cancellation: threading.Event) -> Array:
        """Return the table or vector that the program writes for `point`, or raise `ModelCallError`."""
        with tempfile.TemporaryDirectory(prefix="bayescli-", ignore_cleanup_errors=True) as name:
            directory = Path(name).absolute()
            paths = {
                "input": directory / "input.txt",
                "output": directory / "output.txt",
                "spec_dir": self.spec_directory,
            }
            paths["input"].write_text("".join(f"{value!r}\n" for value in point.tolist()))
            arguments = [_PLACEHOLDER.sub(lambda match: str(paths[match[1]]), item) for item in self.command]
            captured = bytearray()
            try:
                self._execute(arguments, directory, captured, cancellation)
                return self._read_output(paths["output"])
            except ModelCallError as error:
                text = self._redact(captured.decode(errors="replace"))[-_QUOTED_CHARACTERS:]
                lines = text.strip().splitlines()[-_QUOTED_LINES:]
                quotation = f', after printing "{" | ".join(map(str.strip, lines))}"' if lines else ""
                raise ModelCallError(f"{Path(self.command[0]).name} {error}{quotation}") from None

    def run_on_worker(self, file_bundle: FileBundle, point: Array) -> Array:
        """Run the bundled copy of the program, or else the one at the same path, or else the one on the PATH."""
        program, *arguments = self.command
        name = Path(program).name
        for candidate in (file_bundle.resolve_path(program), program, name):
            path = shutil.which(str(candidate))
            if path:
                runner = replace(self, command=[path, *arguments], spec_directory=file_bundle.resolve_path("."))
                return runner.run(point, threading.Event())
        raise ModelError(f"a cluster worker cannot find the program {name}. Install it there.")

    def _execute(
        self, arguments: list[str], directory: Path, captured: bytearray, cancellation: threading.Event
    ) -> None:
        try:
            process = ChildProcess(
                arguments, str(directory), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            # The program exists, so a missing file is the interpreter or the loader that it names.
            cause = "its interpreter does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            raise ModelCallError(f"could not be started ({cause})") from None
        # `Popen.wait` polls when it has a timeout, which would slow a fast program down. A thread enforces it instead.
        monitor = _ProcessMonitor(process, captured, self.timeout, cancellation)
        monitor.start()
        try:
            return_code = process.wait()
        finally:
            process.kill_descendants()
            monitor.has_exited.set()
            monitor.join()
            process.release()
        if monitor.has_timed_out:
            raise ModelCallError(f"timed out after {self.timeout:g} s (see `timeout`)")
        if return_code:
            raise ModelCallError(describe_exit(return_code))

    def _read_output(self, path: Path) -> Array:
        """Return a table if there are several equally long lines of several numbers, and otherwise a vector."""
        if not path.is_file():
            raise ModelCallError("wrote no {output} file")
        if path.stat().st_size > MAX_OUTPUT_FILE_BYTES:
            raise ModelCallError(f"wrote more than the limit of {MAX_OUTPUT_FILE_BYTES:,} bytes to {{output}}")
        lines = path.read_text("utf-8-sig", "replace").splitlines()
        rows = list(filter(None, (re.findall(r"[^\s,;]+", line.partition("#")[0]) for line in lines)))
        numbers = []
        for cell in (cell for row in rows for cell in row):
            try:
                numbers.append(float(cell.lower().replace("d", "e")))
            except ValueError:
                raise ModelCallError(f"wrote {quote_value(self._redact(cell))} instead of a number") from None
        if not numbers:
            raise ModelCallError("left {output} empty")
        is_table = len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1
        return np.reshape(numbers, (len(rows), -1) if is_table else -1)

    def _redact(self, text: str) -> str:
        return redact_text(text, find_secrets(self.command[1:]))


class _ProcessMonitor(threading.Thread):
    """Stores the end of a process's output in `captured`, and kills the process on a timeout or cancellation."""

    def __init__(
        self, process: ChildProcess, captured: bytearray, timeout: float, cancellation: threading.Event
    ) -> None:
        super().__init__(daemon=True)
        self._process = process
        self._captured = captured
        self._end_time = time.monotonic() + timeout
        self._cancellation = cancellation
        self.has_exited = threading.Event()
        self.has_timed_out = False

    @override
    def run(self) -> None:
        assert self._process.stdout
        descriptor = self._process.stdout.fileno()
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        is_open = True
        while is_open or not self.has_exited.wait(POLL_SECONDS):
            # One more read empties the pipe. A daemon that the program started may keep it open indefinitely.
            is_last_read = self.has_exited.is_set()
            if is_open and poller.poll(0 if is_last_read else 1000 * POLL_SECONDS):
                chunk = os.read(descriptor, _CAPTURED_BYTES)
                self._captured += chunk
                del self._captured[:-_CAPTURED_BYTES]
                is_open = bool(chunk)
            if is_last_read:
                return
            if self._process.returncode is None:
                self.has_timed_out = time.monotonic() > self._end_time
                if self.has_timed_out or self._cancellation.is_set():
                    self._process.kill_descendants()
