"""The descriptions of the spec types and their keys, from which the JSON Schema and the reference are generated.

A description is the docstring of a class or a field. Python discards the docstring of a field, so it is parsed from the
source on demand. Pydantic's `use_attribute_docstrings` would parse it at import time, which slows down every solve.
"""

import ast
import inspect
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pkgutil import resolve_name
from textwrap import dedent
from typing import get_args

from bayescli.inference.options import Estimator, parse_estimator
from bayescli.settings import Settings

# The settings class for each value of the key `type`.
type SettingsByType = Mapping[str, type[Settings]]


def import_types(registry: Mapping[str, str]) -> SettingsByType:
    """Import every class of a `registry`, which maps each type name to "module:Class"."""
    return {type_name: resolve_name(reference) for type_name, reference in registry.items()}


def get_estimator_types() -> SettingsByType:
    """Return the settings class of each estimator."""
    return {name: type(parse_estimator(name)) for name in get_args(Estimator.model_fields["type"].annotation)}


def get_description(settings: type[Settings], field_name: str | None = None) -> str:
    """Return the description of `settings`, or of one of its fields, or an empty string if there is none.

    It is one line of Markdown, whose links are relative to docs/.
    """
    if field_name is None:
        docstring = settings.__doc__ or ""
    else:
        declaring_class = next(base for base in settings.__mro__ if field_name in inspect.get_annotations(base))
        docstring = _parse_field_docstrings(declaring_class).get(field_name, "")
    return " ".join(docstring.split())


@cache
def _parse_field_docstrings(settings: type) -> dict[str, str]:
    (declaration,) = ast.parse(dedent(inspect.getsource(settings))).body
    assert isinstance(declaration, ast.ClassDef)
    docstrings = {}
    for statements in pairwise(declaration.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = text
    return docstrings
