"""Support for comments in formulas that span several lines of YAML.

YAML joins the lines of a folded, quoted or plain scalar with spaces, which would extend a comment to the formula's end.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from bayescli.spec import yaml12

# The keys of the settings of type `Formula`, and of mappings of such settings.
FORMULA_KEYS = {"formula", "energy", "then", "coefficient", "conductivity", "rate", "initial", "add", "derived"}
# A line with its terminator, by YAML's definition of a line break.
_LINE = re.compile(r".*?(?:\r\n|[\n\r\x85\u2028\u2029])|.+", re.DOTALL)


def load_preserving_comments(text: str, dotted_key: str = "") -> Any:
    """Return the value of the YAML `text`, keeping the line break after each comment inside a formula.

    `dotted_key` is the key of the spec that `text` is the value of, or empty for an entire spec.
    """
    root = yaml12.compose(text)
    values = yaml12.construct_value(root, key=dotted_key.strip())
    folded_lines = set(_find_folded_lines(root, _is_formula_key(dotted_key))) if "#" in text else set()
    if not folded_lines:
        return values
    # YAML reads an empty line inside any scalar as a line break. In double quotes a final backslash continues the line.
    lines = (
        f"{line}\n" if index in folded_lines and "#" in line and not line.rstrip().endswith("\\") else line
        for index, line in enumerate(_LINE.findall(text))
    )
    return yaml12.construct_value(yaml12.compose("".join(lines)), key=dotted_key.strip())


def _is_formula_key(dotted_key: str) -> bool:
    return not FORMULA_KEYS.isdisjoint(dotted_key.split("."))


def _find_folded_lines(node: yaml.Node | None, is_formula: bool) -> Iterator[int]:
    """Yield the index of each line whose line break is inside a formula that has a comment."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _find_folded_lines(value, is_formula or _is_formula_key(key.value))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _find_folded_lines(item, is_formula)
    elif isinstance(node, yaml.ScalarNode) and is_formula and node.style != "|" and "#" in node.value:
        yield from range(node.start_mark.line, node.end_mark.line)
