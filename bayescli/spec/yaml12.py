"""Conversion of YAML text to plain Python values, by the scalar rules of YAML 1.2 and within the input limits.

PyYAML implements YAML 1.1, in which `1e-3` is a string, `010` is 8, `no` is false and duplicate keys are accepted.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from bayescli.core.errors import quote_value
from bayescli.core.limits import MAX_SPEC_DEPTH, MAX_SPEC_VALUES

_TAG_PREFIX = "tag:yaml.org,2002:"


def _parse_int(text: str) -> int:
    has_base_prefix = text[1:2] in ("o", "x")
    return int(text, 0 if has_base_prefix else 10)


def _parse_float(text: str) -> float:
    is_inf_or_nan = text[-1].isalpha()
    return float(text.replace(".", "") if is_inf_or_nan else text)


# The pattern and the parser of each scalar type. Any other scalar is a string.
_SCALAR_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": (r"[-+]?[0-9]{1,30}|0o[0-7]+|0x[0-9a-fA-F]+", _parse_int),
    "float": (r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.?(inf|Inf|INF))|\.?(nan|NaN|NAN)", _parse_float),
    "merge": (r"<<", str),
}

# An escape that YAML emitters write for a quote, a non-ASCII letter or a continued line.
_DELIBERATE_ESCAPE = re.compile(r"""\\([\\"/ ]|x[89a-fA-F][0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|$)""")
# The text of a double-quoted scalar that begins like a path, or is one word that ends like a file name.
_WINDOWS_PATH = re.compile(r"([A-Za-z]:|\.\.?|~|\{spec_dir\})\\.*|[^\s'(]*\.[A-Za-z]\w*(:\w+)?")
_QUOTED_TEXT = re.compile(r'"((?:[^"\\]|\\.)*)')
_BACKSLASH_MESSAGE = (
    "in double quotes, a backslash begins an escape such as \\t or \\n. Use single quotes, or write the path with /."
)
# The key of a program's argument, in a spec or in a sweep. An argument such as 007 or true is passed as it was typed.
_COMMAND_ARGUMENT_KEY = re.compile(r"\bforward(\.\d+)?\.command(\.\d+)+\Z")


class _Yaml12Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = {
        None: [(_TAG_PREFIX + name, re.compile(rf"(?:{pattern})\Z")) for name, (pattern, _) in _SCALAR_TYPES.items()]
    }


class YamlRuleError(yaml.MarkedYAMLError):
    """An error in the text that this module detects, and whose `problem` is a complete message with a hint."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


def compose(text: str) -> yaml.Node | None:
    """Return the tree of YAML nodes of `text`, which record their line numbers, or None if `text` is empty."""
    _check_events(text)
    return yaml.compose(text, _Yaml12Loader)


def get_entries(node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Return the key node and the value node for each key of a mapping, including those that `<<` merges in."""
    explicit_entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    merged_entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise YamlRuleError("a key must be a plain word. Check the brackets.", key.start_mark)
        if key.value in explicit_entries:
            first_line = explicit_entries[key.value][0].start_mark.line + 1
            message = f"the key '{key.value}' is given twice, first on line {first_line}. Remove one."
            raise YamlRuleError(message, key.start_mark)
        if key.tag != _TAG_PREFIX + "merge":
            explicit_entries[key.value] = (key, value)
            continue
        for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if not isinstance(source, yaml.MappingNode):
                raise YamlRuleError("<< needs a mapping to merge, as in `<<: *anchor`.", key.start_mark)
            merged_entries = get_entries(source) | merged_entries
    return merged_entries | explicit_entries


def construct_value(node: yaml.Node | None, depth: int = 0, key: str = "") -> Any:
    """Return the plain value of `node`, which is located at the dotted `key`. No tag can construct an object."""
    if node is None:
        return None
    if depth > MAX_SPEC_DEPTH:
        message = f"the nesting of aliases exceeds the limit of {MAX_SPEC_DEPTH} levels. Flatten them."
        raise YamlRuleError(message, node.start_mark)
    tag = node.tag.removeprefix(_TAG_PREFIX)
    if tag == "map" and isinstance(node, yaml.MappingNode):
        entries = get_entries(node)
        return {name: construct_value(value, depth + 1, f"{key}.{name}") for name, (_, value) in entries.items()}
    if tag == "seq" and isinstance(node, yaml.SequenceNode):
        item_key = f"{key}.0"
        return [construct_value(item, depth + 1, item_key) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        if tag == "str":
            return node.value
        if tag in _SCALAR_TYPES and re.fullmatch(_SCALAR_TYPES[tag][0], node.value):
            return _construct_scalar(node.value, tag, key)
    short_tag = node.tag.replace(_TAG_PREFIX, "!!")
    raise YamlRuleError(f"the tag {quote_value(short_tag)} is not allowed here. Remove it.", node.start_mark)


def _construct_scalar(text: str, tag: str, key: str) -> Any:
    """Parse `text`, unless it is a program's argument that would not be printed again as it was typed."""
    _, parse = _SCALAR_TYPES[tag]
    value = parse(text)
    if "command" in key and text and _COMMAND_ARGUMENT_KEY.search(key):
        is_round_trip = tag in ("int", "float") and str(value) == text
        return value if is_round_trip else text
    return value


def _check_events(text: str) -> None:
    """Check the depth and the expanded size of `text` on its event stream, which needs no recursion."""
    # For each open collection, the number of values so far and its anchor.
    value_counts = [0]
    open_anchors: list[str | None] = [None]
    anchor_sizes: dict[str | None, int] = {}
    has_ended_document = False
    for event in _iter_events(text):
        if isinstance(event, yaml.CollectionStartEvent):
            value_counts.append(1)
            open_anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            collection_size = value_counts.pop()
            anchor_sizes[open_anchors.pop()] = collection_size
            value_counts[-1] += collection_size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor in open_anchors:
                message = f"the alias *{event.anchor} is inside its own anchor. Remove it."
                raise YamlRuleError(message, event.start_mark)
            value_counts[-1] += anchor_sizes.get(event.anchor, 1)
        elif has_ended_document and isinstance(event, yaml.DocumentStartEvent):
            raise YamlRuleError("a second YAML document begins here. Keep one spec in a file.", event.start_mark)
        else:
            has_ended_document = isinstance(event, yaml.DocumentEndEvent)
            value_counts[-1] += 1
        if len(value_counts) > MAX_SPEC_DEPTH:
            message = f"the nesting exceeds the limit of {MAX_SPEC_DEPTH} levels. Flatten it."
            raise YamlRuleError(message, event.start_mark)
        if value_counts[-1] > MAX_SPEC_VALUES:
            message = f"the spec exceeds the limit of {MAX_SPEC_VALUES:,} values. Put arrays in files."
            raise YamlRuleError(message, event.start_mark)


def _iter_events(text: str) -> Iterator[yaml.Event]:
    """Yield the parser's events. A Windows path in double quotes is rejected, even if its escapes are valid."""
    lines = text.splitlines() if "\\" in text else []
    try:
        for event in yaml.parse(text, _Yaml12Loader):
            if lines and isinstance(event, yaml.ScalarEvent) and event.style == '"':
                _check_backslashes(lines, event.start_mark)
            yield event
    except yaml.scanner.ScannerError as error:
        if _get_text_at(lines, error.context_mark) == '"':
            # The scanner marks an invalid escape at its backslash, or at most two characters later.
            if "\\" in _get_text_at(lines, error.problem_mark, preceding_count=2):
                raise YamlRuleError(_BACKSLASH_MESSAGE, error.problem_mark) from None
            _check_backslashes(lines, error.context_mark)
        raise


def _get_text_at(lines: list[str], mark: Any, preceding_count: int = 0) -> str:
    """Return the character at `mark`, with up to `preceding_count` characters before it on the same line."""
    if mark is None or mark.line >= len(lines):
        return ""
    return lines[mark.line][max(mark.column - preceding_count, 0) : mark.column + 1]


def _check_backslashes(lines: list[str], mark: Any) -> None:
    """Reject the double-quoted scalar at `mark` if it is a path in which a backslash would be read as an escape."""
    scalar = _QUOTED_TEXT.search(lines[mark.line], mark.column)
    if scalar and "\\" in _DELIBERATE_ESCAPE.sub("", scalar[1]) and _WINDOWS_PATH.fullmatch(scalar[1]):
        raise YamlRuleError(_BACKSLASH_MESSAGE, mark)
