"""Generation of docs/reference.md from the declarations of the settings. `make docs` runs this module."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo

from bayescli.distributions import NOISE_TYPES, PRIOR_TYPES
from bayescli.distributions.distribution import Distribution
from bayescli.distributions.smoothness import Spacing
from bayescli.forward import FORWARD_MODELS
from bayescli.forward.base import ForwardModel
from bayescli.inference.options import Estimator
from bayescli.settings import ArraySetting, ArraySource, FileArray, Formula, FormulaArray, Settings
from bayescli.spec.descriptions import SettingsByType, get_description, get_estimator_types, import_types
from bayescli.spec.schema import NoiseSetting, PriorSetting, Spec

_INTRODUCTION = """\
<!-- `make docs` generates this page from the docstrings of the settings. Edit those docstrings, not this page. -->

# Spec reference

This page lists every key of a spec, and [the guide to the spec](spec.md) explains how the keys fit together. The key
`type` selects a forward model, a distribution or an estimator. A type that has no required setting may be given by its
name only, as in `forward: identity`. Any key that is not marked as required may be omitted. In the type column,
[x, …] is a list of x, and name → x is a mapping from names to x.
"""
_ARRAY_INTRODUCTION = (
    "An array is a number, a nested list, the name of an input, the path of a [data file](files.md), "
    "or one of the following mappings."
)
_ARRAY_LINK = "[array](#arrays)"
# The text that the type column shows for each annotation that is not described by its structure.
_TYPE_LABELS = [
    (ArraySetting, _ARRAY_LINK),
    (Spacing, f"{_ARRAY_LINK}, or a list of arrays"),
    (Formula, "[formula](formulas.md)"),
    (NoiseSetting, "[noise](#distributions)"),
    (PriorSetting, "[prior](#distributions)"),
    (ForwardModel, "[model](#forward-models)"),
    (Estimator, "[estimator](#estimators)"),
    (str, "string"),
    (int, "integer"),
    (float, "number"),
    (bool, "`true`, `false`"),
    (Any, "any value"),
]
_BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render_reference() -> str:
    """Return the Markdown text of docs/reference.md."""
    renderer = _ReferenceRenderer()
    distribution_types = {"noise": import_types(NOISE_TYPES), "prior": import_types(PRIOR_TYPES)}
    paragraphs = [_INTRODUCTION, *renderer.render_section(2, "Top level", Spec)]
    paragraphs += renderer.render_types("Forward models", ForwardModel, {"": import_types(FORWARD_MODELS)})
    paragraphs += renderer.render_types("Distributions", Distribution, distribution_types)
    paragraphs += renderer.render_types("Estimators", Estimator, {"": get_estimator_types()})
    paragraphs += ["## Arrays", _ARRAY_INTRODUCTION]
    for settings in (FileArray, FormulaArray):
        paragraphs += renderer.render_section(3, _format_title(settings), settings)
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph) + "\n"


class _ReferenceRenderer:
    """Renders sections, and gives each nested settings class a subsection where it is first linked to."""

    def __init__(self) -> None:
        self._linked_settings: list[type[Settings]] = []

    def render_types(self, title: str, base: type[Settings], roles: dict[str, SettingsByType]) -> Iterator[str]:
        """Yield the settings that all subclasses of `base` share, followed by a section for each subclass.

        `roles` maps each role, such as "noise" or "prior", to its types. A heading lists the names and roles.
        """
        headings = {
            settings: _format_type_heading(settings, roles) for types in roles.values() for settings in types.values()
        }
        yield f"## {title}"
        yield " · ".join(map(_format_link, headings.values()))
        common_names = [name for name in base.model_fields if name != "type"]
        if common_names:
            yield "Every type accepts these keys:"
            yield self._render_table(base, common_names)
        for settings, heading in headings.items():
            yield from self.render_section(3, heading, settings, *base.model_fields)

    def render_section(self, level: int, heading: str, settings: type[Settings], *omitted_names: str) -> Iterator[str]:
        """Yield the section of `settings`, followed by a subsection for each class that first appears in it."""
        earlier_link_count = len(self._linked_settings)
        names = [name for name in settings.model_fields if name not in omitted_names]
        yield f"{'#' * level} {heading}"
        yield get_description(settings)
        if names:
            yield self._render_table(settings, names)
        for nested_settings in self._linked_settings[earlier_link_count:]:
            yield from self.render_section(level + 1, _format_title(nested_settings), nested_settings)

    def _render_table(self, settings: type[Settings], names: Iterable[str]) -> str:
        """Return the table of the fields `names`, with required fields first and inherited fields last."""
        annotations = get_type_hints(settings, include_extras=True)
        fields = settings.model_fields
        rows = ["| key | type | default | description |", "|---|---|---|---|"]
        for name in sorted(names, key=lambda key: (not fields[key].is_required(), key not in settings.__annotations__)):
            cells = [
                f"`{fields[name].alias or name}`",
                self._format_type(annotations[name]),
                _format_default(fields[name]),
                get_description(settings, name),
            ]
            rows.append(f"| {' | '.join(cell.replace('|', r'\|') for cell in cells)} |")
        return "\n".join(rows)

    def _format_type(self, annotation: Any) -> str:
        for labelled_annotation, label in _TYPE_LABELS:
            if annotation == labelled_annotation:
                return label
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin is Annotated:
            if arguments[:2] == get_args(Formula):
                return self._format_type(Formula)
            return f"{self._format_type(arguments[0])} {_format_bounds(arguments[1:])}".strip()
        if origin in (Union, UnionType):
            return self._format_union([member for member in arguments if member is not NoneType])
        if origin is list:
            return "list" if arguments[0] is Any else f"[{self._format_type(arguments[0])}, …]"
        if origin is dict:
            return f"name → {self._format_type(arguments[1])}"
        if origin is Literal:
            return ", ".join(map(_format_value, arguments))
        if not (isinstance(annotation, type) and issubclass(annotation, Settings)):
            raise TypeError(f"The reference has no label for the type {annotation}. Add one to _TYPE_LABELS.")
        if annotation not in self._linked_settings:
            self._linked_settings.append(annotation)
        return _format_link(_format_title(annotation)).lower()

    def _format_union(self, members: list[Any]) -> str:
        """Join the labels of `members`. If they include every form of an array, those forms become one label."""
        array_forms = get_args(ArraySource) if set(members) >= set(get_args(ArraySource)) else ()
        labels = (_ARRAY_LINK if member in array_forms else self._format_type(member) for member in members)
        return " or ".join(dict.fromkeys(labels))


def _format_type_heading(settings: type[Settings], roles: dict[str, SettingsByType]) -> str:
    type_names = dict.fromkeys(f"`{name}`" for types in roles.values() for name in types if types[name] is settings)
    role_names = [role for role, types in roles.items() if settings in types.values()]
    return f"{' and '.join(type_names)} {' or '.join(role_names)}".strip()


def _format_bounds(metadata: Iterable[Any]) -> str:
    constraints = [constraint for item in metadata if isinstance(item, FieldInfo) for constraint in item.metadata]
    bounds = {
        symbol: getattr(constraint, attribute)
        for constraint in constraints
        for attribute, symbol in _BOUND_SYMBOLS.items()
        if hasattr(constraint, attribute)
    }
    return " and ".join(f"{symbol} {bound:,}" for symbol, bound in bounds.items())


def _format_title(settings: type[Settings]) -> str:
    """Return the class name as words. The manual links to the anchor that this title generates."""
    return re.sub(r"(?<=.)([A-Z])", r" \1", settings.__name__.removesuffix("Settings")).capitalize()


def _format_link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{heading}](#{anchor})"


def _format_value(value: object) -> str:
    return f"`{value if isinstance(value, str) and value.isidentifier() else json.dumps(value)}`"


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, [], {}) else _format_value(field.default)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render_reference(), "utf-8")
