"""The JSON Schema of a spec, for editors. It describes keys and types, but no rule that relates two keys.

Pydantic's own schema would not constrain a field with a `PlainValidator`, and would reject the short forms.
"""

import re
from collections.abc import Callable, Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, TypeAdapter
from pydantic.fields import FieldInfo

from bayescli.distributions import NOISE_TYPES, PRIOR_TYPES
from bayescli.forward import FORWARD_MODELS
from bayescli.inference.options import Estimator
from bayescli.settings import ArraySetting, ArraySource, Settings
from bayescli.spec.descriptions import SettingsByType, get_description, get_estimator_types, import_types
from bayescli.spec.schema import ApproximationError, ForwardSetting, NoiseSetting, PriorSetting, Simulated, Spec

type Schema = dict[str, Any]

# The JSON Schema keyword for each of Pydantic's numeric constraints.
_BOUND_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
# The suffix of the keywords that constrain the length of each type, as in minItems.
_LENGTH_SUFFIXES = {"object": "Properties", "string": "Length"}
_MARKDOWN_LINK = re.compile(r"\[([^][]+)\]\(([\w./#-]+)\)")


def build_json_schema() -> Schema:
    """Return the JSON Schema (draft 2020-12) of a spec."""
    builder = _SchemaBuilder()
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A bayescli spec"}
    return header | builder.convert_settings(Spec) | {"$defs": builder.definitions}


class _SchemaBuilder:
    """Converts type annotations to schemas, and collects the shared ones in `definitions`."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._model_types = import_types(FORWARD_MODELS)
        # The annotations whose schema is defined once. Each entry may be used to build the later ones.
        self._shared_schemas: list[tuple[Any, Schema]] = []
        self._shared_schemas.append((ArraySetting, self._define("array", self._convert_annotation(ArraySource))))
        prior_factors = _allow_list(self._define_type_choice("prior", import_types(PRIOR_TYPES)))
        priors_by_name = {"type": "object", "not": {"required": ["type"]}, "additionalProperties": prior_factors}
        self._shared_schemas += [
            (ForwardSetting, self._define_type_choice("forward", self._model_types)),
            (NoiseSetting, self._define_type_choice("noise", import_types(NOISE_TYPES))),
            (PriorSetting, _join_alternatives([prior_factors, priors_by_name])),
            (Estimator, self._define_type_choice("estimator", get_estimator_types())),
        ]

    def convert_settings(self, settings: type[Settings]) -> Schema:
        """Return the schema of a mapping with the fields of `settings`."""
        annotations = get_type_hints(settings, include_extras=True)
        properties = {}
        required_keys = []
        for name, field in settings.model_fields.items():
            schema = self._convert_annotation(annotations[name])
            if settings in (Simulated, ApproximationError) and annotations[name] == ForwardSetting:
                schema = _join_alternatives([schema, self._build_model_changes_schema()])
            if field.is_required():
                required_keys.append(field.alias or name)
            elif field.default not in (None, [], {}):
                schema = schema | {"default": field.default}
            properties[field.alias or name] = schema | _build_description(settings, name)
        mapping = {"type": "object", "properties": properties, "required": required_keys, "additionalProperties": False}
        return _build_description(settings) | mapping

    def _define(self, name: str, schema: Schema) -> Schema:
        """Add `schema` to the definitions, and return a reference to it."""
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _build_model_changes_schema(self) -> Schema:
        """Return the schema of a second model without a `type`, which changes or removes settings of the first."""
        keys = {
            field.alias or name for model in self._model_types.values() for name, field in model.model_fields.items()
        }
        return {"type": "object", "propertyNames": {"enum": sorted(keys - {"type"})}}

    def _define_type_choice(self, name: str, settings_by_type: SettingsByType) -> Schema:
        """Define the schema of a block whose key `type` selects one of `settings_by_type`.

        It uses `if` and `then`, so that an editor reports the one invalid key instead of a mismatch with every type.
        """
        type_names = []
        short_forms = []
        conditions = []
        for type_name, settings in settings_by_type.items():
            name_schema = _build_description(settings) | _match_any_case(type_name)
            type_names.append(name_schema)
            block = self.convert_settings(settings)
            block["properties"]["type"] = _build_description(settings)
            selector = {"properties": {"type": _match_any_case(type_name)}, "required": ["type"]}
            conditions.append({"if": selector, "then": block})
            if block["required"] == ["type"]:
                short_forms.append(name_schema)
        mapping = {
            "type": "object",
            "required": ["type"],
            "properties": {"type": _join_alternatives(type_names)},
            "allOf": conditions,
        }
        return self._define(name, _join_alternatives([*short_forms, mapping]))

    def _convert_annotation(self, annotation: Any) -> Schema:
        for shared_annotation, schema in self._shared_schemas:
            if annotation == shared_annotation:
                return schema
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin is Annotated:
            base_type, *metadata = arguments
            schema = self._convert_annotation(base_type)
            schema = schema | _convert_constraints(metadata, schema)
            validators = [item for item in metadata if isinstance(item, BeforeValidator)]
            short_forms = [form for validator in validators for form in _probe_short_forms(validator.func, schema)]
            return _join_alternatives([schema, *short_forms])
        if origin in (Union, UnionType):
            # None stands for a key that is omitted.
            return _join_alternatives(self._convert_annotation(item) for item in arguments if item is not NoneType)
        if origin is list:
            return {"type": "array", "items": self._convert_annotation(arguments[0])}
        if origin is dict:
            return {"type": "object", "additionalProperties": self._convert_annotation(arguments[1])}
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin is None and isinstance(annotation, type) and issubclass(annotation, Settings):
            name = f"{annotation.__module__.removeprefix('bayescli.')}.{annotation.__name__}"
            return self._define(name, self.convert_settings(annotation))
        return TypeAdapter(annotation).json_schema()


def _build_description(settings: type[Settings], field_name: str | None = None) -> Schema:
    """Return the `description` keyword. An editor cannot follow links into the manual, so the pages are listed last."""
    markdown = get_description(settings, field_name)
    if not markdown:
        return {}
    description = _MARKDOWN_LINK.sub(r"\1", markdown)
    pages = [f"docs/{page}" for _, page in _MARKDOWN_LINK.findall(markdown)]
    if pages:
        description += f" See {' and '.join(pages)}."
    return {"description": description}


def _join_alternatives(schemas: Iterable[Schema]) -> Schema:
    """Return the `anyOf` of `schemas`, without nesting."""
    alternatives: list[Schema] = []
    for schema in schemas:
        alternatives += schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}


def _allow_list(schema: Schema) -> Schema:
    return _join_alternatives([schema, {"type": "array", "items": schema, "minItems": 1}])


def _match_any_case(word: str) -> Schema:
    """Return a schema that matches `word` in any case. The redundant `const` lets an editor complete the word."""
    pattern = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in word)
    return {"anyOf": [{"const": word}, {"type": "string", "pattern": f"^{pattern}$"}]}


def _convert_constraints(metadata: Iterable[Any], schema: Schema) -> Schema:
    """Return the keywords for the bounds and length constraints in the `metadata` of an annotation."""
    suffix = _LENGTH_SUFFIXES.get(schema.get("type", ""), "Items")
    keywords = _BOUND_KEYWORDS | {"min_length": f"min{suffix}", "max_length": f"max{suffix}"}
    constraints = [constraint for item in metadata if isinstance(item, FieldInfo) for constraint in item.metadata]
    return {
        keyword: getattr(constraint, attribute)
        for constraint in constraints
        for attribute, keyword in keywords.items()
        if hasattr(constraint, attribute)
    }


def _probe_short_forms(expand: Callable[..., Any], schema: Schema) -> list[Schema]:
    """Return the schemas of the values that `expand` converts to `schema`, found by calling it on example values."""

    def try_expand(raw_value: Any) -> Any:
        try:
            return expand(raw_value)
        except ValueError:
            return None

    forms: list[Schema] = []
    if "enum" in schema:
        allowed = schema["enum"]
        candidates = ["\t", " ", *(str(word).swapcase() for word in allowed)]
        forms += [{"const": word} for word in candidates if word not in allowed and try_expand(word) in allowed]
    elif schema.get("type") == "array":
        if any(try_expand(item) == [item] for item in (1, "a", {"a": 1})):
            forms.append(schema["items"])
        if try_expand([1]) == ["1"]:
            forms.append({"type": "array", "items": {"type": ["string", "number"]}})
    elif schema.get("type") == "object":
        if isinstance(try_expand(["a"]), dict):
            forms.append({"type": "array", "items": {"type": "string"}, "uniqueItems": True})
        if try_expand({"a": None}) == {"a": {}}:
            nullable_value = _join_alternatives([schema["additionalProperties"], {"type": "null"}])
            forms.append(schema | {"additionalProperties": nullable_value})
    else:
        examples = {"number": 1.5, "array": [1]}
        forms += [{"type": name} for name, example in examples.items() if isinstance(try_expand(example), str)]
    return forms
