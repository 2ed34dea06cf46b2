"""The public exception types, and utilities for composing their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import override

# The mapping keys and list indices that lead to a value in a spec, such as ("observations", 0, "noise").
KeyPath = tuple[str | int, ...]

# A message quotes at most this many characters of a value.
_MAX_QUOTED_LENGTH = 70
_TRUNCATION_SUFFIX = " ..."
# A message lists at most this many items by default, and this many valid names.
_DEFAULT_MAX_LISTED_ITEMS = 12
_MAX_LISTED_NAMES = 20
# Only this many characters of an unknown name are compared, which bounds the time of the comparison.
_MAX_COMPARED_LENGTH = 100


class SpecError(Exception):
    """The spec, a data file or an option is invalid.

    `key` is the path to the invalid value in the spec. `location` is its file and line, or the name of the option, once
    that is known. The text of the error is `location: key: message`.
    """

    def __init__(self, message: str, *key: str | int, location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.key: KeyPath = key
        self.location = location

    @override
    def __str__(self) -> str:
        return ": ".join(part for part in (self.location, format_key_path(self.key), self.message) if part)


class ModelError(Exception):
    """The user's forward model, or the process or cluster that runs it, has failed."""


@contextmanager
def attach_key(*key: str | int) -> Iterator[None]:
    """Prepend `key` to the key path of any `SpecError` that the block raises."""
    try:
        yield
    except SpecError as error:
        error.key = (*key, *error.key)
        raise


def format_key_path(key: KeyPath) -> str:
    """Return `key` in dotted form, such as `observations.0.noise`."""
    return ".".join(map(str, key))


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, truncated to a length that suits a message."""
    text = repr(value)
    if len(text) <= _MAX_QUOTED_LENGTH:
        return text
    return text[: _MAX_QUOTED_LENGTH - len(_TRUNCATION_SUFFIX)] + _TRUNCATION_SUFFIX


def format_list(items: Iterable[object], max_count: int = _DEFAULT_MAX_LISTED_ITEMS) -> str:
    """Return the first `max_count` of `items`, separated by commas, and the number of any that are omitted."""
    texts = [str(item) for item in items]
    if len(texts) <= max_count:
        return ", ".join(texts)
    return f"{', '.join(texts[:max_count])} and {len(texts) - max_count} more"


def suggest_name(name: object, choices: Iterable[str], fallback_hint: str | None = None) -> str:
    """Return the hint for a `name` that is not among the user-defined `choices`, such as inputs or columns.

    The hint is the most similar choice if one is close, or else `fallback_hint`, or else the list of choices. For
    built-in terms, use the stricter `suggestions.suggest_term`.
    """
    from difflib import get_close_matches

    choices_by_folded_name = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(str(name).casefold()[:_MAX_COMPARED_LENGTH], choices_by_folded_name, n=1)
    if matches:
        return f"Did you mean '{choices_by_folded_name[matches[0]]}'?"
    if fallback_hint is not None:
        return fallback_hint
    if not choices_by_folded_name:
        return "None are defined."
    return f"Choose from: {format_list(choices_by_folded_name.values(), _MAX_LISTED_NAMES)}."
