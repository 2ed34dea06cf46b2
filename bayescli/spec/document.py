"""A spec as plain values before validation, with any overrides and the source location of each key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from bayescli.core.arrays import Array
from bayescli.core.errors import KeyPath, SpecError, format_key_path, quote_value
from bayescli.core.limits import MAX_SPEC_BYTES, MAX_SPEC_DEPTH
from bayescli.files.text import decode_text
from bayescli.settings import FileArray
from bayescli.spec import yaml12
from bayescli.spec.comments import load_preserving_comments
from bayescli.spec.python_values import to_plain_value

# Editors and web pages substitute a no-break space for a space, and a minus sign for a hyphen.
_TYPOGRAPHIC_REPLACEMENTS = str.maketrans({"\xa0": " ", "\u2212": "-"})


@dataclass(frozen=True)
class Document:
    """The unvalidated values of a spec. The methods that modify it return a copy."""

    # The spec file. Paths in the spec are relative to its directory.
    path: Path
    values: dict[str, Any]
    # The YAML source, in which errors are located. It is empty for a spec that was passed as a mapping.
    text: str = ""
    # Arrays that `values` refers to by name, as if they were files.
    in_memory_arrays: dict[str, Array] = field(default_factory=dict)
    # For each overridden key, the description of the override that an error shows instead of a line number.
    change_sources: dict[KeyPath, str] = field(default_factory=dict)

    @staticmethod
    def read(path: Path, overrides: Sequence[str] = ()) -> Document:
        """Read the spec file at `path`, and apply `overrides`, each of which has the form KEY=VALUE."""
        text = _read_text(path).translate(_TYPOGRAPHIC_REPLACEMENTS)
        try:
            values = load_preserving_comments(text)
        except yaml.YAMLError as error:
            raise _convert_yaml_error(error, text, str(path)) from None
        if not isinstance(values, dict):
            message = "a spec must be a mapping of keys such as data and prior. See `bayes new`."
            raise SpecError(message, location=f"{path}:1")
        document = Document(path, values, text)
        for override in overrides:
            document = document._with_override(override)
        return document

    @staticmethod
    def from_mapping(values: Mapping[str, Any]) -> Document:
        """Create a document from Python objects. Its paths are relative to the working directory."""
        specified_values = {str(key): value for key, value in values.items() if value is not None}
        return Document(Path("spec"), {}).with_changes(specified_values)

    def with_changes(self, changes: Mapping[str, Any], source: str = "") -> Document:
        """Return a copy with the value of each dotted key in `changes` replaced.

        None removes a key, and a value may be or contain an array. `source` names the origin of the changes in errors.
        """
        values = self.values
        arrays = dict(self.in_memory_arrays)
        change_sources: dict[KeyPath, str] = {}
        for dotted_key, value in changes.items():
            key = tuple(part.strip() for part in dotted_key.split("."))
            if not all(key) or len(key) > MAX_SPEC_DEPTH:
                raise SpecError(
                    f"{quote_value(format_key_path(key))} is not a valid key. Join its parts by dots, as in noise.std."
                )
            values = _replace_nested(values, list(key), to_plain_value(value, key, arrays))
            if source:
                change_sources[key] = f" with {source} {format_key_path(key)}"
        return replace(
            self, values=values, in_memory_arrays=arrays, change_sources=change_sources | self.change_sources
        )

    def without_keys(self, *keys: str) -> Document:
        """Return a copy without the top-level `keys`."""
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def find_required_inputs(self, *values: Any) -> dict[str, Any]:
        """Return the entries of `inputs` that `values` may use, directly or through other inputs."""
        inputs = self.values.get("inputs", {})
        words = _find_words(values)
        for name in reversed(inputs):
            if name in words:
                words |= _find_words(inputs[name])
        return {name: source for name, source in inputs.items() if name in words}

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the file and line of its key to any `SpecError` that is raised in the context without a location."""
        try:
            yield
        except SpecError as error:
            if not error.location:
                error.location = self._locate_key(error.key)
            raise

    def _locate_key(self, key: KeyPath) -> str:
        """Return the override that set `key`, or else the file and line of its longest prefix in the text."""
        for changed_key, description in self.change_sources.items():
            if tuple(map(str, key[: len(changed_key)])) == changed_key:
                return f"{self.path}{description}"
        if not self.text:
            return ""
        node = yaml12.compose(self.text)
        line_index = 0
        for part in key:
            entries = yaml12.get_entries(node) if isinstance(node, yaml.MappingNode) else {}
            if part in entries:
                key_node, node = entries[str(part)]
                line_index = key_node.start_mark.line
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line_index = node.start_mark.line
            else:
                break
        return f"{self.path}:{line_index + 1}"

    def _with_override(self, override: str) -> Document:
        dotted_key, separator, text = override.partition("=")
        # The value of a forward model's setting may be a credential, so an error does not repeat it.
        may_be_secret = re.search("forward|observations", dotted_key)
        location = f"--set {quote_value(dotted_key if may_be_secret else override)}"
        if not separator:
            raise SpecError("write KEY=VALUE, as in noise.std=0.1.", location=location)
        try:
            return self.with_changes({dotted_key: load_preserving_comments(text, dotted_key)}, "--set")
        except yaml.YAMLError as error:
            raise SpecError(_convert_yaml_error(error, text, "").message, location=location) from None
        except SpecError as error:
            raise SpecError(error.message, location=location) from None


def _find_words(value: Any) -> set[str]:
    """Return the words in `value`. Line breaks and tabs, which `repr` escapes, separate words too."""
    return set(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", repr(value))))


def _replace_nested(container: Any, key: list[str], value: Any) -> Any:
    """Return `container` with `value` at `key`, or without `key` if `value` is None.

    The containers along `key` are copied, because YAML aliases share the originals.
    """
    if not key:
        return value
    head, *tail = key
    if isinstance(container, list):
        if not head.isdecimal() or int(head) >= len(container):
            raise SpecError(
                f"'{head}' is applied to a list. Give an index from 0 to {len(container) - 1} before it, "
                f"as in 0.{head}."
            )
        items = list(container)
        items[int(head)] = _replace_nested(items[int(head)], tail, value)
        return items
    if isinstance(container, str):
        # A string is the short form of {type: ...} or {file: ...}.
        container = {"file" if head in FileArray.model_fields else "type": container}
    elif not isinstance(container, dict):
        container = {}
    if value is None and not tail:
        if head not in container:
            raise SpecError(f"there is no key '{head}' to remove. Give a value after the = sign.")
        return {name: item for name, item in container.items() if name != head}
    return container | {head: _replace_nested(container.get(head), tail, value)}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read the spec: {error.strerror}. Check the path.", location=str(path)) from None
    if len(content) > MAX_SPEC_BYTES:
        message = f"the spec exceeds the limit of {MAX_SPEC_BYTES:,} bytes. Put arrays in files."
        raise SpecError(message, location=str(path))
    return decode_text(content)


def _convert_yaml_error(error: yaml.YAMLError, text: str, file_name: str) -> SpecError:
    """Return a `SpecError` with the line of `error` in `text`, and a hint."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return SpecError("this is not YAML text. Save the spec as plain text in UTF-8.", location=file_name)
    if isinstance(error, yaml12.YamlRuleError):
        return SpecError(str(error.problem), location=f"{file_name}:{error.problem_mark.line + 1}")
    lines = text.splitlines()
    line_index = max(min(error.problem_mark.line, len(lines) - 1), 0)
    if "\t" in lines[line_index]:
        hint = "Use spaces, not tabs."
    else:
        hint = "Check the indentation and brackets, and put formulas and other text in straight quotes."
    context = ""
    if error.context_mark and error.context_mark.line != line_index:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    return SpecError(f"invalid YAML: {error.problem}{context}. {hint}", location=f"{file_name}:{line_index + 1}")
