"""Expansion of the `sweep` key into a document and a directory name for each combination of values."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from bayescli.core.errors import SpecError, attach_key, quote_value
from bayescli.core.limits import MAX_SWEEP_RUNS
from bayescli.core.redaction import redact_settings
from bayescli.spec.document import Document

# Characters. It keeps a directory name well within the 255 bytes that file systems allow.
_MAX_NAME_LENGTH = 120
# Hexadecimal digits of the digest that distinguishes names which were shortened or sanitised.
_NAME_DIGEST_LENGTH = 8


def list_combinations(document: Document) -> dict[str, dict[str, Any]]:
    """Return the settings of each run of the sweep, by run name. A key that `--set` overrides is not swept."""
    with document.locate_errors(), attach_key("sweep"):
        value_lists = _get_value_lists(document)
        combinations = [dict(zip(value_lists, values, strict=True)) for values in product(*value_lists.values())]
        names = [_format_run_name(settings) for settings in combinations]
        # Some file systems ignore case.
        if len({name.casefold() for name in names}) < len(names):
            raise SpecError(f"values such as {quote_value(names[-1])} differ only in case or type. Keep one of them.")
    return dict(zip(names, combinations, strict=True))


def apply_combination(document: Document, settings: dict[str, Any]) -> Document:
    """Return the document of the run whose swept keys have the values `settings`."""
    with document.locate_errors(), attach_key("sweep"):
        return document.without_keys("sweep").with_changes(settings, "the sweep of")


def format_setting(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _get_value_lists(document: Document) -> dict[str, list[Any]]:
    """Return the validated list of values of each swept key."""
    sweep = document.values["sweep"]
    if not isinstance(sweep, dict):
        raise SpecError("give a list of values for each key, as in {noise.std: [0.1, 0.2]}.")
    value_lists = {
        key: values for key, values in _iter_dotted_items(sweep) if tuple(key.split(".")) not in document.change_sources
    }
    for key, values in value_lists.items():
        if not isinstance(values, list) or not values or key.partition(".")[0] == "sweep":
            raise SpecError("give a key of the spec, and a list of its values, as in [0.1, 0.2].", key)
    if math.prod(map(len, value_lists.values())) > MAX_SWEEP_RUNS:
        raise SpecError(f"the combinations exceed the limit of {MAX_SWEEP_RUNS:,}. List fewer values, or use `each`.")
    for key, values in value_lists.items():
        if len({json.dumps(value) for value in values}) < len(values):
            raise SpecError("a value is listed twice. Remove one.", key)
    return value_lists


def _iter_dotted_items(mapping: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `mapping` under dotted keys, since `--set sweep.noise.std=...` creates nested mappings."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            for inner_key, leaf in _iter_dotted_items(value):
                yield f"{key}.{inner_key}" if inner_key else key, leaf
        else:
            yield key, value


def _format_run_name(settings: dict[str, Any]) -> str:
    """Return a directory name that depends on `settings` only, so that a longer sweep can resume a shorter one."""
    exact_name = ",".join(f"{key}={format_setting(value)}" for key, value in redact_settings(settings).items()) or "all"
    safe_name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", exact_name)[:_MAX_NAME_LENGTH].strip(".-")
    if safe_name == exact_name:
        return safe_name
    digest = hashlib.sha256(ascii(exact_name).encode()).hexdigest()
    return f"{safe_name}-{digest[:_NAME_DIGEST_LENGTH]}"
