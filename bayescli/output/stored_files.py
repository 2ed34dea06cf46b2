"""A file store that reads the input arrays which were saved with a result, instead of the spec's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import override

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files import FileStore
from bayescli.output.stored_result import Results
from bayescli.settings import FileArray


class ResultFileStore(FileStore):
    """The arrays in the views.npz of `results`, plus `in_memory_arrays`. It never reads from the file system."""

    def __init__(self, results: Results, in_memory_arrays: Mapping[str, Array] = {}) -> None:
        super().__init__(Path(), in_memory_arrays)
        for index, source_json in enumerate(results.views.get("files", ())):
            source = FileArray(**json.loads(source_json))
            self.cached_arrays[source.model_dump_json(exclude_none=True)] = results.views[f"file_{index}"]

    @override
    def _find_file(self, name: str) -> Path:
        raise SpecError(f"it needs {name}, which is not stored with the result.")
