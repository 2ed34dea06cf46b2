"""Lookup of an array by the `key` setting, in a file that contains several arrays or nested records."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from bayescli.core.errors import SpecError, format_list, suggest_name

# The maximum number of nested levels that are followed. An HDF5 group can contain itself.
MAX_NESTING_DEPTH = 32


def select_name(names: Collection[str], key: str | None) -> str:
    """Return `key` if it is one of `names`. The key may be None if there is only one name."""
    if not names:
        raise SpecError("there is no array. Save the file again.")
    if key is None and len(names) == 1:
        return next(iter(names))
    if key is None:
        raise SpecError(f"there are {len(names)} arrays ({format_list(names)}). Select one with key.")
    if key not in names:
        raise SpecError(f"there is no key '{key}'. {suggest_name(key, names)}", "key")
    return key


def check_unique(name: str, names: list[str]) -> None:
    """Raise SpecError if `name` occurs several times in `names`, since programs disagree on which array to read."""
    if names.count(name) > 1:
        raise SpecError(f"there are {names.count(name)} arrays named '{name}'. Save the file again with only one.")


def split_key(names: Collection[str], key: str | None) -> tuple[str, str | None]:
    """Split `key` into its first component, which is one of `names`, and the remainder, which is None if empty.

    Dots and slashes separate the components. A name may itself contain dots, so the longest matching prefix is used.
    """
    if key is None or key in names:
        return select_name(names, key), None
    key = key.strip("/")
    prefix_lengths = [index for index, character in enumerate(f"{key}.") if character in "./"]
    length = next((length for length in reversed(prefix_lengths) if key[:length] in names), prefix_lengths[0])
    remainder = key[length + 1 :]
    return select_name(names, key[:length]), remainder if remainder else None


def resolve_key(value: Any, key: str | None, get_fields: Callable[[Any], Mapping[str, Any] | None]) -> Any:
    """Return the array that `key` selects in the nested records of `value`.

    `get_fields` returns the fields of a record, or None for an array. A record with one field needs no key.
    """
    for _ in range(MAX_NESTING_DEPTH):
        fields = get_fields(value)
        if fields is None:
            check_no_key(key)
            return value
        name, key = split_key(fields, key)
        value = fields[name]
    raise SpecError(f"the nesting exceeds the limit of {MAX_NESTING_DEPTH} levels. Save the array at a higher level.")


def check_no_key(key: str | None) -> None:
    """Raise SpecError if a part of the key is left over after the array has been found."""
    if key is not None:
        raise SpecError(f"the array has no field '{key}'. Shorten or remove the key.", "key")
