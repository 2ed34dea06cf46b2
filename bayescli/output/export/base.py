"""The interface of an export format."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, ClassVar

from bayescli.output.stored_result import Results


class Exporter(ABC):
    """A writer of results in one file format. The file must record whether the result is trusted."""

    # The stems of the NPZ archives that `write_results` reads. The others are not loaded.
    required_archives: ClassVar[tuple[str, ...]]

    @abstractmethod
    def write_results(self, stream: IO[bytes], results: Results) -> list[str]:
        """Write `results` to the seekable `stream`, and return notes on what was renamed or omitted."""

    @abstractmethod
    def is_generated(self, path: Path) -> bool:
        """Return whether the existing file at `path` is an export, which may be overwritten without `--force`."""
