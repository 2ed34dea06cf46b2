"""Every registered spec type is documented, is in the JSON Schema, and validates."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from bayescli.core.errors import SpecError
from bayescli.distributions import NOISE_TYPES, PRIOR_TYPES
from bayescli.forward import FORWARD_MODELS
from bayescli.forward.base import ForwardModel
from bayescli.settings import PositiveInt
from bayescli.spec.descriptions import get_description, get_estimator_types, import_types
from bayescli.spec.json_schema import build_json_schema
from bayescli.spec.reference import render_reference
from bayescli.spec.schema import dump_with_defaults, validate_spec

BASE_SPEC = {"data": [1], "forward": "identity", "noise": {"type": "gaussian", "std": 1}, "estimator": "MAP"}
TYPES_BY_KEY = {
    "forward": import_types(FORWARD_MODELS),
    "noise": import_types(NOISE_TYPES),
    "prior": import_types(PRIOR_TYPES),
    "estimator": get_estimator_types(),
}
# Valid settings for each type that needs more than the value 1 for each of its required keys.
EXAMPLE_SETTINGS = {
    "gaussian": {"std": 1},
    "python": {"function": "model.py:predict"},
    "command": {"command": ["model", "{input}", "{output}"]},
    "umbridge": {"url": "http://localhost:4242"},
    "ode": {"states": {"u": {"rate": 1, "initial": 1}}},
    "eit": {"radius": 1, "electrodes": {"width": 0.1, "count": 8, "first": 0, "direction": "clockwise"}},
}

for_every_type = pytest.mark.parametrize(
    ("key", "type_name"), [(key, type_name) for key, types in TYPES_BY_KEY.items() for type_name in types]
)


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(build_json_schema())


@pytest.fixture(scope="module")
def reference():
    return render_reference()


def build_example_block(key, type_name):
    """Return a minimal valid block of the type `type_name`. Validation reads no file and opens no connection."""
    fields = TYPES_BY_KEY[key][type_name].model_fields
    block = {field.alias or name: 1 for name, field in fields.items() if field.is_required()}
    return block | {"type": type_name} | EXAMPLE_SETTINGS.get(type_name, {})


def iter_settings_schemas(schema):
    """Yield the schema of each block of settings inside `schema`."""
    if isinstance(schema, dict):
        if schema.get("additionalProperties") is False:
            yield schema
        schema = list(schema.values())
    if isinstance(schema, list):
        for item in schema:
            yield from iter_settings_schemas(item)


@for_every_type
def test_type_is_documented(reference, key, type_name):
    settings = TYPES_BY_KEY[key][type_name]
    assert get_description(settings)
    assert get_description(settings) in reference
    assert re.search(f"^### .*`{type_name}`", reference, re.MULTILINE)
    assert [name for name in settings.model_fields if name != "type" and not get_description(settings, name)] == []


@for_every_type
def test_example_validates_and_survives_a_round_trip(validator, key, type_name):
    values = BASE_SPEC | {key: build_example_block(key, type_name)}
    validator.validate(values)
    spec = validate_spec(values)
    assert type(getattr(spec, key)) is TYPES_BY_KEY[key][type_name]
    stored_values = json.loads(json.dumps(dump_with_defaults(spec), allow_nan=False))
    assert dump_with_defaults(validate_spec(stored_values)) == stored_values


@for_every_type
def test_unknown_key_is_rejected(validator, key, type_name):
    values = BASE_SPEC | {key: build_example_block(key, type_name) | {"no_such_key": 1}}
    assert not validator.is_valid(values)
    with pytest.raises(SpecError) as error:
        validate_spec(values)
    assert error.value.key == (key, "no_such_key")


def test_every_block_and_key_has_a_description_and_a_row_in_the_reference(validator, reference):
    blocks = list(iter_settings_schemas(validator.schema))
    assert len(blocks) > 45
    assert [list(block["properties"]) for block in blocks if not block.get("description")] == []
    properties = [item for block in blocks for item in block["properties"].items()]
    assert [key for key, schema in properties if not schema.get("description")] == []
    assert [key for key, _ in properties if f"\n| `{key}` |" not in reference] == []


class Echo(ForwardModel):
    """h(f) = f, repeated several times."""

    repeats: PositiveInt = 2
    """How often, as in [a formula](formulas.md#functions):
    a | b.
    """


def test_new_model_needs_only_a_registry_entry(monkeypatch):
    monkeypatch.setitem(FORWARD_MODELS, "echo", f"{__name__}:Echo")
    validator = Draft202012Validator(build_json_schema())
    assert Echo.__doc__ in json.dumps(validator.schema)
    assert validator.is_valid(BASE_SPEC | {"forward": {"type": "echo", "repeats": 3}})
    assert not validator.is_valid(BASE_SPEC | {"forward": {"type": "echo", "repeats": 0}})
    block = next(block for block in iter_settings_schemas(validator.schema) if "repeats" in block["properties"])
    expected_description = "How often, as in a formula: a | b. See docs/formulas.md#functions."
    assert block["properties"]["repeats"]["description"] == expected_description
    section = render_reference().partition("### `echo`\n")[2].partition("\n#")[0]
    assert Echo.__doc__ in section
    assert (
        r"| `repeats` | integer ≥ 1 | `2` | How often, as in [a formula](formulas.md#functions): a \| b. |" in section
    )
