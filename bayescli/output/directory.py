"""The result directory. A new result replaces the old one only once it is complete, and no other file is deleted.

A result is first written to the staging directory `.incoming`. Renaming that directory commits the result. Its name
then records which step of the installation comes next:

1. `.complete`: delete the old contents of `previous`.
2. `.retiring`: move the current result to `previous`.
3. `.installing`: move the staged files into the result directory.

Every step is idempotent, so the next command finishes an installation that was interrupted.
"""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Thread
from typing import IO, Any

from filelock import FileLock

from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import attach_file_name
from bayescli.core.hashing import EmbeddedChecksum, hash_file
from bayescli.output.atomic_write import Writer, write_and_hash, write_atomically

SUMMARY_FILE_NAME = "summary.json"
REPORT_FILE_NAME = "report.html"
PREVIOUS_DIRECTORY_NAME = "previous"
_ARCHIVE_FILE_NAMES = ("estimates.npz", "samples.npz", "views.npz")
_LOCK_FILE_NAME = ".lock"
_UNCOMMITTED_NAME = ".incoming"
_COMMITTED_NAME = ".complete"
# While `previous` is being cleared, its summary is stored in the staging directory under this name.
_OUTGOING_SUMMARY_NAME = "outgoing.json"
# The report is written after the summary, which therefore cannot list its digest. Its last line contains it instead.
_REPORT_CHECKSUM = EmbeddedChecksum(b"<!-- bayescli report %s -->\n")


class ResultDirectory:
    """The directory at `path` for the result of the spec at `spec_path`.

    With `force`, the result of another spec, an incomplete result or an edited report may be replaced.
    """

    def __init__(self, path: Path, spec_path: Path, force: bool) -> None:
        self.path = path
        self._spec_path = spec_path
        self._force = force
        self._previous = path / PREVIOUS_DIRECTORY_NAME
        # The keys are (inode, size, change time).
        self._digest_cache: dict[tuple[int, int, int], str] = {}
        # Each name of the staging directory, in order, with the step that it calls for.
        self._steps = {
            _COMMITTED_NAME: self._clear_previous,
            ".retiring": self._move_current_to_previous,
            ".installing": self._install_staged_files,
        }

    def check_writable(self) -> None:
        """Raise SpecError if a result cannot or must not be written here. Call this before the solve starts."""
        ancestor = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
            raise self._create_error(f"'{ancestor}' is not a writable directory. Choose another with -o.")
        if os.path.lexists(self._previous) and (self._previous.is_symlink() or not self._previous.is_dir()):
            raise self._create_error(
                "'previous' is a file or a link, but that name is needed for the directory of the earlier result. "
                "Move it."
            )
        if (self.path / _LOCK_FILE_NAME).exists():
            with self._lock():
                self._run_pending_steps()
                self._check_replaceable()
        else:
            self._check_replaceable()
        # A file is deleted only if its digest matches, and the hashing can overlap with the solve.
        Thread(target=self._hash_previous_files, daemon=True).start()

    def publish(self, archives: Mapping[str, Writer], summary: dict[str, Any]) -> dict[str, Any]:
        """Write `archives`, keyed by file name, and the summary, and install them as the current result.

        Return the summary as written, with the keys `spec_file` and `outputs` added.
        """
        staging_directory = self.path / _UNCOMMITTED_NAME
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock(), attach_file_name(self.path):
            self._run_pending_steps()
            self._check_replaceable()
            shutil.rmtree(staging_directory, ignore_errors=True)
            try:
                staging_directory.mkdir()
                digests = {name: write_and_hash(staging_directory / name, writer) for name, writer in archives.items()}
                summary = summary | {"spec_file": self._get_relative_spec_path(), "outputs": digests}
                summary_bytes = format_json(summary).encode()
                write_and_hash(staging_directory / SUMMARY_FILE_NAME, lambda stream: stream.write(summary_bytes))
                staging_directory.rename(self.path / _COMMITTED_NAME)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
                self._run_pending_steps()
        return summary

    def finish_interrupted_commit(self) -> None:
        """Finish installing a result that was committed by a process which was then killed."""
        if any((self.path / name).exists() for name in self._steps):
            with self._lock():
                self._run_pending_steps()

    def add_report(self, html: str, archive_digests: dict[str, str]) -> Path:
        """Write the report and return its path, provided that the current result still has `archive_digests`."""

        def write_report(stream: IO[bytes]) -> None:
            stream.write(f"{html}\n".encode())
            _REPORT_CHECKSUM.write_to(stream)

        path = self.path / REPORT_FILE_NAME
        with self._lock():
            summary = read_summary(self.path / SUMMARY_FILE_NAME)
            if summary is None or summary["outputs"] != archive_digests:
                raise self._create_error("its result was replaced while the report was being made. Try again.")
            if os.path.lexists(path) and not _REPORT_CHECKSUM.matches_file(path) and not self._force:
                raise self._create_error(
                    f"its {REPORT_FILE_NAME} was edited, or was not written by bayescli. Move it, or use --force."
                )
            write_atomically(path, write_report)
        return path

    def _lock(self) -> FileLock:
        return FileLock(self.path / _LOCK_FILE_NAME)

    def _create_error(self, message: str) -> SpecError:
        return SpecError(message, location=str(self.path))

    def _hash_previous_files(self) -> None:
        with suppress(OSError):
            for name in _list_result_files(self._previous):
                path = self._previous / name
                if path.is_file():
                    self._get_digest(path)

    def _get_digest(self, path: Path) -> str:
        status = path.stat()
        key = (status.st_ino, status.st_size, status.st_ctime_ns)
        if key not in self._digest_cache:
            self._digest_cache[key] = hash_file(path)
        return self._digest_cache[key]

    def _get_relative_spec_path(self) -> str:
        """Return the spec's relative path, so that a project can be moved and a result discloses no absolute path."""
        spec_path = self._spec_path.resolve()
        directory = self.path.resolve()
        if spec_path.anchor != directory.anchor:
            return spec_path.as_posix()
        return Path(os.path.relpath(spec_path, directory)).as_posix()

    def _check_replaceable(self) -> None:
        """Raise SpecError if the directory contains another spec's result, or result files that no summary lists."""
        if self._force:
            return
        summary = read_summary(self.path / SUMMARY_FILE_NAME)
        if summary and summary["spec_file"] != self._get_relative_spec_path():
            other_spec = os.path.normpath(self.path / summary["spec_file"])
            raise self._create_error(
                f"it contains the result of another spec, {other_spec}. "
                "Choose another directory with -o, or use --force."
            )
        listed_names = [SUMMARY_FILE_NAME, *summary["outputs"]] if summary else []
        for name in _list_result_files(self.path):
            if name not in listed_names:
                raise self._create_error(
                    f"it contains a file {name} that is not part of a complete result. "
                    "Choose another directory with -o, or use --force to move the file into 'previous'."
                )

    def _run_pending_steps(self) -> None:
        """Run the remaining steps of the installation, if there is one. The caller must hold the lock."""
        names = list(self._steps)
        for name, next_name in zip(names, [*names[1:], None], strict=True):
            staging_directory = self.path / name
            if not staging_directory.exists():
                continue
            self._steps[name](staging_directory)
            if next_name is None:
                staging_directory.rmdir()
            else:
                staging_directory.rename(self.path / next_name)

    def _clear_previous(self, staging_directory: Path) -> None:
        """Delete the files in `previous` that match their recorded digests, and rename any other that is in the way."""
        if not _list_result_files(self.path):
            return
        if _REPORT_CHECKSUM.matches_file(self._previous / REPORT_FILE_NAME):
            (self._previous / REPORT_FILE_NAME).unlink()
        outgoing_summary_path = staging_directory / _OUTGOING_SUMMARY_NAME
        if read_summary(self._previous / SUMMARY_FILE_NAME):
            (self._previous / SUMMARY_FILE_NAME).replace(outgoing_summary_path)
        outgoing_summary = read_summary(outgoing_summary_path)
        recorded_digests = outgoing_summary["outputs"] if outgoing_summary else {}
        for name in _list_result_files(self._previous):
            path = self._previous / name
            if path.is_file() and recorded_digests.get(name) == self._get_digest(path):
                path.unlink()
            else:
                path.rename(_find_unused_path(path))

    def _move_current_to_previous(self, _staging_directory: Path) -> None:
        """Link the archives into `previous` and then move the summary, so that one of the two is always complete."""
        report_path = self.path / REPORT_FILE_NAME
        if _REPORT_CHECKSUM.matches_file(report_path):
            self._previous.mkdir(exist_ok=True)
            report_path.rename(_find_unused_path(self._previous / REPORT_FILE_NAME))
        for name in _list_result_files(self.path):
            self._previous.mkdir(exist_ok=True)
            if name == SUMMARY_FILE_NAME:
                (self.path / name).replace(self._previous / name)
            else:
                _link_or_copy(self.path / name, self._previous / name)

    def _install_staged_files(self, staging_directory: Path) -> None:
        (staging_directory / _OUTGOING_SUMMARY_NAME).unlink(missing_ok=True)
        summary = read_summary(staging_directory / SUMMARY_FILE_NAME)
        if summary:
            for name in set(_ARCHIVE_FILE_NAMES) - set(summary["outputs"]):
                (self.path / name).unlink(missing_ok=True)
        for name in _list_result_files(staging_directory):
            (staging_directory / name).replace(self.path / name)


def format_json(summary: dict[str, Any]) -> str:
    """Return `summary` as strict JSON text, which ends with a line break."""
    return json.dumps(summary, indent=1, allow_nan=False) + "\n"


def read_summary(path: Path) -> dict[str, Any] | None:
    """Return the summary at `path`, or None if the file is missing or was not written by bayescli."""
    try:
        summary = json.loads(path.read_bytes())
    except OSError, ValueError:
        return None
    if not isinstance(summary, dict):
        return None
    is_valid = isinstance(summary.get("spec_file"), str) and isinstance(summary.get("outputs"), dict)
    return summary if is_valid else None


def _list_result_files(directory: Path) -> list[str]:
    """Return the names of the result files that exist. The summary comes last, because it marks a complete result."""
    return [name for name in (*_ARCHIVE_FILE_NAMES, SUMMARY_FILE_NAME) if os.path.lexists(directory / name)]


def _find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, and otherwise the first unused variant with `.kept-N` before the suffix."""
    candidates = (path.with_stem(f"{path.stem}.kept-{number}") if number else path for number in count())
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:
        # FAT and some network file systems do not support hard links.
        shutil.copy2(source, destination)
