"""Access to the data files that a spec names.

`Files` is the entry point: it resolves paths, caches arrays and records the digest of every file that a result
depends on. `reader` selects a reader by file extension from the subpackages `arrays`, `images` and `tables`.
"""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from pathlib import Path

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.deadline import pause_deadline
from bayescli.core.errors import SpecError, suggest_name
from bayescli.core.hashing import hash_arrays, hash_file
from bayescli.core.limits import MAX_PLOT_ELEMENTS
from bayescli.files.reader import ArrayReader, can_read_part
from bayescli.parallel.file_bundle import FileBundle
from bayescli.settings import FileArray

# SHA-256 takes about a second for this many bytes. Of a larger file, only the parts that are read are hashed.
LARGE_FILE_BYTES = 2**28


class FileStore:
    """The data files of one spec, with paths relative to its directory.

    Every file that is read is also hashed, on a background thread. An in-memory array is read by its name, as if it
    were a file. On a cluster worker, paths are resolved in the file bundle that the client sent.
    """

    def __init__(
        self, directory: Path, in_memory_arrays: Mapping[str, Array] = {}, bundle: FileBundle | None = None
    ) -> None:
        self.in_memory_arrays = dict(in_memory_arrays)
        # The keys are `FileArray` settings, serialised as JSON.
        self.cached_arrays: dict[str, Array] = {}
        self._max_cached_size: float = MAX_PLOT_ELEMENTS
        self._directory = directory
        self._bundle = bundle
        self._digests: dict[str, Future[str]] = {}
        self._hash_executor = ThreadPoolExecutor(1)
        self._reader = ArrayReader()
        self._meshes: dict[str, tuple[Array, Array]] = {}

    def with_arrays(self, additional_arrays: Mapping[str, Array]) -> FileStore:
        """Return a store for another problem, which has `additional_arrays` and shares this store's caches.

        It caches arrays of any size, since later problems are likely to read them again.
        """
        store = copy(self)
        store.in_memory_arrays = self.in_memory_arrays | dict(additional_arrays)
        store._max_cached_size = np.inf
        return store

    def resolve_path(self, name: str) -> Path:
        """Return the path for `name`. If no such file exists, backslashes are treated as Windows path separators."""
        literal_path = self._locate(name)
        portable_path = self._locate(name.replace("\\", "/"))
        return literal_path if os.path.exists(literal_path) else portable_path

    def track_file(self, name: str) -> Path:
        """Record that the result depends on the file `name`, start hashing it, and return its path."""
        path = self._find_file(name)
        if name not in self._digests:
            self._digests[name] = self._hash_executor.submit(hash_file, path)
        return path

    def read_array(self, source: FileArray) -> Array:
        """Return the array that `source` selects. The time spent reading does not count towards `max_time`."""
        if source.file in self.in_memory_arrays:
            return self.in_memory_arrays[source.file]
        source_json = source.model_dump_json(exclude_none=True)
        if source_json in self.cached_arrays:
            return self.cached_arrays[source_json]
        with pause_deadline():
            array = self._read_and_hash(source, source_json)
        if array.size <= self._max_cached_size:
            self.cached_arrays[source_json] = array
        return array

    def read_triangles(self, name: str) -> tuple[Array, Array]:
        """Return the node coordinates, of shape (nodes, 2), and the triangles, of shape (triangles, 3), of a mesh."""
        from bayescli.files.meshes.triangulation import read_triangulation

        mesh_directory = os.path.dirname(name.replace("\\", "/"))

        def track_included_file(included_name: str) -> Path:
            return self.track_file(os.path.join(mesh_directory, included_name))

        if name not in self._meshes:
            with pause_deadline():
                self._meshes[name] = read_triangulation(self.track_file(name), track_included_file)
        return self._meshes[name]

    def hash_entry(self, entry: str) -> str | None:
        """Track `entry`, which an earlier run recorded, and return its digest, or None if it cannot be read."""
        source = parse_entry(entry)
        try:
            if source.file == entry:
                self.track_file(entry)
            else:
                self._read_and_hash(source, entry)
        except SpecError:
            return None
        return self._digests[entry].result()

    def list_entries(self) -> list[str]:
        """Return the entries of the tracked files, without those of the in-memory arrays."""
        return list(self._digests)

    def get_digests(self) -> dict[str, str]:
        """Return the digest of every entry, waiting for those that are still being computed.

        An entry is the name of a file or of an in-memory array or, for a part of a large file, its settings as JSON.
        """
        file_digests = {entry: future.result() for entry, future in self._digests.items()}
        return file_digests | {name: hash_arrays(array) for name, array in self.in_memory_arrays.items()}

    def _locate(self, name: str) -> Path:
        if self._bundle:
            return self._bundle.resolve_path(name)
        return self._directory / os.path.expanduser(name)

    def _find_file(self, name: str) -> Path:
        """Return the path for `name`, or raise SpecError if it is not a regular file."""
        path = self.resolve_path(name)
        if not os.path.isfile(path):
            raise SpecError(_describe_missing_file(name, path))
        return path

    def _read_and_hash(self, source: FileArray, source_json: str) -> Array:
        path = self._find_file(source.file)
        if not can_read_part(path, source) or path.stat().st_size <= LARGE_FILE_BYTES:
            return self._reader.read_array(self.track_file(source.file), source)
        array = self._reader.read_array(path, source)
        self._digests[source_json] = self._hash_executor.submit(hash_arrays, array)
        return array


def parse_entry(entry: str) -> FileArray:
    """Return the file, or the part of a large file, that a key of the summary's `files` identifies."""
    if entry.startswith('{"file":'):
        return FileArray.model_validate_json(entry)
    return FileArray.model_construct(file=entry)


def _describe_missing_file(name: str, path: Path) -> str:
    if os.path.exists(path):
        return f"'{name}' is not a regular file. Give the path of the file itself."
    if not name.isprintable():
        return (
            f"there is no file {name!r}. In double quotes, a backslash begins an escape sequence. "
            "Use single quotes, or write / instead."
        )
    sibling_names = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    hint = suggest_name(path.name, sibling_names, "Paths are relative to the spec's directory.")
    return f"there is no file '{name}'. {hint}"
