"""Detection of the files on which a `python` model depends. This code runs in the model's process."""

import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

# Libraries read these for their own purposes, and they change while a model stays the same.
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/share")


class SourceRecorder:
    """Records each file that Python code opens, through an audit hook."""

    def __init__(self) -> None:
        # For each opened file that has not been collected yet, by absolute path: whether it was opened for writing.
        self._is_written: dict[str, bool] = {}
        self._collected_names: set[str] = set()
        self._module_count = 0
        sys.addaudithook(self._record_event)

    def start(self) -> None:
        """Forget the files of the previous model, and record those of the next."""
        self._is_written = {}
        self._collected_names = set()
        self._module_count = 0

    def collect_files(self, model_path: Path) -> list[Path]:
        """Return the modules imported and the files opened read-only since the last call, except installed software."""
        if not self._is_written and len(sys.modules) == self._module_count:
            return []
        is_written = self._is_written
        self._is_written = {}
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            module_files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
            is_written |= {name: False for name in module_files if isinstance(name, str) and os.path.isabs(name)}
        excluded_prefixes = _list_excluded_prefixes(model_path.parent)
        names = {name for name in is_written.keys() - self._collected_names if not name.startswith(excluded_prefixes)}
        names = set(filter(os.path.isfile, names))
        self._collected_names |= names
        paths = [Path(name) for name in sorted(names) if not is_written[name]]
        return [path for path in paths if not _is_cache_or_hidden(path, model_path.parent)]

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            name = os.path.abspath(os.fsdecode(arguments[0]))
            if name not in self._collected_names:
                is_writing = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
                self._is_written[name] = is_writing or self._is_written.get(name, False)


@cache
def _list_excluded_prefixes(model_directory: Path) -> tuple[str, ...]:
    directories = _list_installation_directories()
    return tuple(
        os.path.join(directory, "") for directory in directories if not model_directory.is_relative_to(directory)
    )


def _list_installation_directories() -> list[str]:
    python_directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*python_directories, str(Path(__file__).parent.parent), *_SYSTEM_DIRECTORIES]


def _is_cache_or_hidden(path: Path, model_directory: Path) -> bool:
    """Return whether `path` is hidden or in a cache. Ancestors of `model_directory` are ignored, and may be hidden."""
    names = [part.name for part in (path, *path.parents) if not model_directory.is_relative_to(part)]
    return any(name.startswith(".") or name in ("__pycache__", "site-packages", "Caches") for name in names)
