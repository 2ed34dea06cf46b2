"""The reader for arrays that a JSON file stores as nested lists."""

import json
from pathlib import Path
from typing import Any, override

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, format_list
from bayescli.files.conversion import convert_nested_lists
from bayescli.files.keys import check_unique, resolve_key
from bayescli.files.selection import select_part
from bayescli.files.text import decode_text
from bayescli.settings import FileArray


class _JsonObject(dict[str, Any]):
    """A JSON object that raises SpecError on the lookup of a duplicated name."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self._names = [name for name, _ in pairs]

    @override
    def __getitem__(self, name: str) -> Any:
        check_unique(name, self._names)
        return super().__getitem__(name)


def read_json(path: Path, source: FileArray) -> Array:
    """Return the nested lists that `source` selects, as an array."""
    try:
        content = json.loads(decode_text(path.read_bytes()), object_pairs_hook=_JsonObject)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.doc[error.pos] == "{":
            raise SpecError("each line contains a record (JSON Lines). Save the records as .csv.") from None
        raise
    return select_part(source, convert_nested_lists(resolve_key(content, source.key, _get_object_fields)))


def _get_object_fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise SpecError(
            f"there is a list of records, with the fields {format_list(value[0])}. "
            "Save one list of numbers for each field, or save the records as .csv."
        )
    return value if isinstance(value, dict) else None
