"""Transfer of the files that a spec refers to, for a worker that does not share a file system with the client."""

import os
import re
import stat
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self, override

# For each mesh format that can be split over several files, the pattern that captures the names of the other files.
_MESH_PART_PATTERNS = {
    **dict.fromkeys((".xdmf", ".xmf"), rb"""Format=["'](?:HDF|Binary)["'][^>]*>([^<:]+)"""),
    ".inp": rb'(?im)^\*INCLUDE\s*,\s*INPUT\s*=[ "]*([^"\n]+)',
}
# A worker keeps this many unpacked bundles. The directory of an older one is deleted.
_MAX_UNPACKED_BUNDLES = 64

_unpacking_lock = threading.Lock()


class _BundledFile(NamedTuple):
    content: bytes
    # The owner's permission bits.
    mode: int


@dataclass(frozen=True)
class FileBundle:
    """Files by their paths on the client. A worker unpacks them into a temporary copy of the client's directories."""

    spec_directory: Path
    home_directory: Path
    files: dict[Path, _BundledFile]
    id: str

    @classmethod
    def from_spec_values(cls, spec_directory: Path, spec_values: Any) -> Self:
        """Bundle every readable file that a string in `spec_values` names.

        A Python file is accompanied by the modules that it imports from its directory, and a mesh by its parts.
        """
        bundle = cls(spec_directory.resolve(), Path.home(), {}, uuid.uuid4().hex)
        paths = [bundle._to_client_path(name) for text in _iter_strings(spec_values) for name in _list_file_names(text)]
        # The list grows during the loop, as dependencies are found.
        for path in paths:
            if path in bundle.files or not os.path.isfile(path) or not os.access(path, os.R_OK):
                continue
            file = _BundledFile(path.read_bytes(), path.stat().st_mode & stat.S_IRWXU)
            bundle.files[path] = file
            bundle.files[path.resolve()] = file
            if path.suffix == ".py":
                paths.extend(_list_import_candidates(path.resolve(), file.content))
            paths.extend(_list_mesh_parts(path, file.content))
        return bundle

    @override
    def __hash__(self) -> int:
        return hash(self.id)

    def resolve_path(self, name: str) -> Path:
        """Return the path on this machine for `name`, which is a path in the spec or an absolute path on the client."""
        with _unpacking_lock:
            return _to_unpacked_path(_unpack_bundle(self), self._to_client_path(name))

    def _to_client_path(self, name: str) -> Path:
        if name.startswith("~/"):
            return self.home_directory / name.removeprefix("~/")
        return self.spec_directory / name


def _to_unpacked_path(root: TemporaryDirectory[str], client_path: Path) -> Path:
    return Path(root.name, *Path(os.path.abspath(client_path)).parts[1:])


@lru_cache(maxsize=_MAX_UNPACKED_BUNDLES)
def _unpack_bundle(bundle: FileBundle) -> TemporaryDirectory[str]:
    root = TemporaryDirectory(prefix="bayescli-")
    _to_unpacked_path(root, bundle.spec_directory).mkdir(parents=True, exist_ok=True)
    for client_path, file in bundle.files.items():
        path = _to_unpacked_path(root, client_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
        path.chmod(file.mode | stat.S_IRUSR | stat.S_IWUSR)
    return root


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield every string value in a spec, except its `title`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key != "title":
                yield from _iter_strings(item)


def _list_file_names(text: str) -> set[str]:
    """Return the files that `text` may name, as in `a.csv`, `model.py:predict` or `--mesh={spec_dir}/a.msh`."""
    name = text.rpartition("{spec_dir}/")[2]
    names = {name, name.rpartition(":")[0]} - {""}
    return names | {name.replace("\\", "/") for name in names}


def _list_mesh_parts(path: Path, content: bytes) -> list[Path]:
    """Return the files that an XDMF or Abaqus mesh refers to."""
    pattern = _MESH_PART_PATTERNS.get(path.suffix.lower())
    if pattern is None:
        return []
    return [path.parent / os.fsdecode(name.strip()) for name in re.findall(pattern, content)]


def _list_import_candidates(path: Path, source: bytes) -> list[Path]:
    """Return the module and package files beside `path` that any word of an import statement in `source` may denote."""
    statements = re.findall(r"^\s*(?:import|from) (.*)", source.decode("latin-1"), re.MULTILINE)
    candidates = []
    for name in set(re.findall(r"\w+", " ".join(statements))):
        candidates.append(path.with_name(f"{name}.py"))
        candidates.extend((path.parent / name).rglob("*.py"))
    return candidates
