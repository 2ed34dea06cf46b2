"""The files of a checkpoint, which are replaced atomically so that a run can resume after any interruption.

They are in `.checkpoint` within the output directory:

- `state.npz` holds the state of the chains: a tree as JSON, with its arrays beside it.
- `draws.bin` holds all draws, as little-endian float64, once they no longer fit in memory.
- `partial.npz` holds the other work of a run that `max_time` ended, in the same container as `state.npz`.
- `done` marks a run whose result has been written, which a new run may replace without `--force`.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from bayescli.checkpoint.serialisation import Tree, decode
from bayescli.core.arrays import Array
from bayescli.core.deadline import pause_deadline
from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import attach_file_name

FORMAT_VERSION = 2
# The interval between saves is at least this, and long enough that saving takes at most this fraction of the time.
SAVE_INTERVAL_SECONDS = 5.0
MAX_SAVE_TIME_FRACTION = 0.03
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile)
_DAMAGED_MESSAGE = "its checkpoint is damaged. Start again with --force."


class Checkpoint:
    """The checkpoint of one run. Nothing is written, and no lock is taken, until there is something to store.

    `identity` returns a digest for each file, and for each spec key in backquotes, that determines the draws.
    `digest_file` returns the digest of a file that the stored run read, and that this run has not read yet.
    """

    def __init__(
        self,
        output_directory: Path,
        identity: Callable[[], dict[str, str]] = dict,
        digest_file: Callable[[str], str | None] = lambda _: None,
    ) -> None:
        self.is_resuming = False
        self.resumed_state: Tree = None
        # The `auto` values that the chains sample: those of this run, and those of `resumed_state`.
        self._sampled_keys: list[str] = []
        self._resumed_sampled_keys: list[str] = []
        self._output_directory = output_directory
        self._get_identity = identity
        self._digest_file = digest_file
        self._directory = output_directory / ".checkpoint"
        self._state_path = self._directory / "state.npz"
        self._partial_path = self._directory / "partial.npz"
        self._done_path = self._directory / "done"
        self._saved_draws_path = self._directory / "draws.bin"
        # A new run's draws go here until its first save, so that a failed write destroys no earlier state.
        self._new_draws_path = self._directory / "draws.new"
        self._draws_path = self._new_draws_path
        self._lock = FileLock(self._directory / "lock", timeout=0)
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        self._is_writing = False
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def prepare_run(self, resume: bool, force: bool) -> None:
        """Load any stored state if `resume` is set. Unless `force` is set, refuse to discard an unfinished run."""
        self.is_resuming = resume
        if not self._state_path.exists():
            return
        self._acquire_lock()
        may_discard = force or self._done_path.exists()
        if resume:
            try:
                self.resumed_state = self._load_state()
            except SpecError:
                # A finished run already has its result, so it starts again if the spec has changed.
                if not may_discard:
                    raise
        elif not may_discard:
            raise self._create_error("it holds an unfinished run. Continue with --resume, or start again with --force.")

    def set_sampled_keys(self, keys: list[str]) -> None:
        """Record the dotted keys of the `auto` values over which the chains of this run integrate."""
        self._sampled_keys = keys

    def decode_resumed(self) -> Any:
        """Return the record from which `--resume` continues, or None.

        Chains that were conditional on an `auto` value that this run samples have another posterior, so they restart.
        """
        if self._resumed_sampled_keys != self._sampled_keys:
            self._resumed_sampled_keys = self._sampled_keys
            self.resumed_state = None
            self._draws_path = self._new_draws_path
        try:
            return decode(self.resumed_state)
        except KeyError, TypeError:
            raise self._create_error(_DAMAGED_MESSAGE) from None

    def _load_state(self) -> Tree:
        """Validate and return the stored state, and drop any draws on disk that are newer than it."""
        try:
            stored = _read_tree(self._state_path)
            version = stored["format"]
            if version > FORMAT_VERSION:
                raise self._create_error(
                    "its checkpoint is from a later version of bayescli. Upgrade, or start again with --force."
                )
            identity = stored["identity"]
            draws_size = stored["draws_bytes"]
            state = stored["state"]
            self._resumed_sampled_keys = stored.get("sampled_keys", [])
            if version == 1:
                from bayescli.checkpoint.migration import upgrade_chain_state

                state = upgrade_chain_state(state)
        except _READ_ERRORS:
            raise self._create_error(_DAMAGED_MESSAGE) from None
        changes = self._list_changes(identity)
        if changes:
            raise self._create_error(
                f"{', '.join(changes)} changed since this run began, so it cannot be resumed. "
                "Undo the change, or start again with --force."
            )
        if draws_size > self._get_saved_draws_size():
            raise self._create_error("draws are missing from its checkpoint. Start again with --force.")
        if self._saved_draws_path.exists():
            os.truncate(self._saved_draws_path, draws_size)
        self._draws_path = self._saved_draws_path
        return state

    def _list_changes(self, stored_identity: dict[str, str]) -> list[str]:
        """Return the files and keys that differ from `stored_identity`. A file that it lacks cannot be compared."""
        identity = self._get_identity()
        new_keys = [name for name in identity if name.startswith("`") and name not in stored_identity]
        return new_keys + [
            name
            for name, digest in stored_identity.items()
            if (identity[name] if name in identity else self._digest_file(name)) != digest
        ]

    def _get_saved_draws_size(self) -> int:
        return self._saved_draws_path.stat().st_size if self._saved_draws_path.exists() else 0

    @cached_property
    def partial_work(self) -> dict[str, Tree]:
        """The progress of each stage other than the chains. It is stored only if `max_time` ends the run.

        Under `--resume` it starts as the stored work. A stage can always start again, so work that is damaged, or
        belongs to another spec, is ignored.
        """
        if not self.is_resuming:
            return {}
        with suppress(*_READ_ERRORS), pause_deadline():
            stored = _read_tree(self._partial_path)
            if stored["format"] > FORMAT_VERSION or self._list_changes(stored["identity"]):
                return {}
            if stored["format"] == 1:
                from bayescli.checkpoint.migration import upgrade_partial_work

                return upgrade_partial_work(stored["work"])
            return stored["work"]
        return {}

    @property
    def is_due(self) -> bool:
        """Whether it is time for the next save."""
        return time.monotonic() > self._next_save_time

    @pause_deadline()
    def save(self, state: Tree, has_ended: bool = False) -> None:
        """Flush the draws on disk, and then replace the stored state. `has_ended` means that sampling is complete."""
        start_time = time.monotonic()
        self._start_writing()
        draws_size = 0
        if self._draws_path.exists():
            with attach_file_name(self._draws_path), self._draws_path.open("ab") as stream:
                os.fsync(stream.fileno())
                draws_size = stream.tell()
        tree = {"format": FORMAT_VERSION, "identity": self._get_identity(), "draws_bytes": draws_size, "state": state}
        tree["sampled_keys"] = self._sampled_keys
        _write_tree(self._state_path, tree, before_replacing=self._discard_earlier_run)
        self._has_ended = has_ended
        interval = max(SAVE_INTERVAL_SECONDS, (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = time.monotonic() + interval

    def get_free_bytes(self) -> int:
        """Return the free space on the disk of the result, plus that of any draws that this run would take over."""
        directory = self._directory.absolute()
        existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
        return shutil.disk_usage(existing_directory).free + self._get_saved_draws_size()

    def append_draws(self, values: Array) -> None:
        """Append `values`, shaped (draw, chain, element), to the draws on disk."""
        self._start_writing()
        with attach_file_name(self._draws_path), self._draws_path.open("ab") as stream:
            stream.write(np.ascontiguousarray(values, "<f8").data)

    def map_draws(self, shape: tuple[int, ...]) -> Array:
        """Return a read-only memory map of the draws on disk, whose `shape` is (draw, chain, element)."""
        return np.memmap(self._draws_path, "<f8", "r", shape=shape)

    def finish(self) -> None:
        """Clean up once the result is written. The state of finished chains stays, so that they can be extended."""
        self._partial_path.unlink(missing_ok=True)
        if self._has_ended:
            self._done_path.touch()
        elif self._directory.exists():
            self._acquire_lock()
            for path in (
                self._state_path,
                self._state_path.with_suffix(".new"),
                self._saved_draws_path,
                self._new_draws_path,
                self._done_path,
            ):
                path.unlink(missing_ok=True)

    def finish_after_timeout(self) -> None:
        """Keep all state for `--resume`, once the result of a run that `max_time` ended is written."""
        if self.partial_work:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._acquire_lock()
            tree = {"format": FORMAT_VERSION, "identity": self._get_identity(), "work": self.partial_work}
            _write_tree(self._partial_path, tree)
        if self._is_writing and self._draws_path == self._saved_draws_path:
            self._done_path.touch()

    def close(self) -> None:
        """Delete any draws that no saved state refers to, and release the lock."""
        if self._is_writing:
            self._new_draws_path.unlink(missing_ok=True)
        self._lock.release(force=True)

    def _start_writing(self) -> None:
        if not self._is_writing:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._acquire_lock()
            self._new_draws_path.unlink(missing_ok=True)
            self._is_writing = True

    def _discard_earlier_run(self) -> None:
        """Delete an earlier run's state, now that the state which replaces it is on the disk."""
        self._done_path.unlink(missing_ok=True)
        if self._draws_path == self._saved_draws_path:
            return
        self._state_path.unlink(missing_ok=True)
        self._saved_draws_path.unlink(missing_ok=True)
        if self._new_draws_path.exists():
            self._new_draws_path.replace(self._saved_draws_path)
        self._draws_path = self._saved_draws_path

    def _acquire_lock(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise self._create_error(
                "another run is sampling into it. Wait for that run to end, or choose another directory with -o."
            ) from None

    def _create_error(self, message: str) -> SpecError:
        return SpecError(message, location=str(self._output_directory))


@contextmanager
def open_temporary_checkpoint() -> Iterator[Checkpoint]:
    """Open a checkpoint in a temporary directory, for a solve that cannot be resumed but may spill draws to disk."""
    with TemporaryDirectory(prefix="bayescli-") as directory, Checkpoint(Path(directory)) as checkpoint:
        yield checkpoint


def _read_tree(path: Path) -> Tree:
    with np.load(path) as archive:
        text = archive["tree"].tobytes()
        return json.loads(text, object_hook=lambda item: archive[item["@"]] if "@" in item else item)


def _write_tree(path: Path, tree: Tree, before_replacing: Callable[[], None] = lambda: None) -> None:
    """Replace `path` atomically with an archive of `tree` as JSON and of the arrays that it refers to."""
    arrays: dict[str, Any] = {}

    def encode_array(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        name = f"a{len(arrays)}"
        arrays[name] = value
        return {"@": name}

    text = json.dumps(tree, default=encode_array)
    temporary_path = path.with_suffix(".new")
    try:
        with attach_file_name(path), temporary_path.open("wb") as stream:
            np.savez(stream, tree=np.frombuffer(text.encode(), np.uint8), **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        before_replacing()
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
