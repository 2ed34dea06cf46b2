"""The JSON Schema for editors accepts what the command accepts, and rejects typos."""

import json
import re

import pytest
from jsonschema import Draft202012Validator
from support import ROOT
from support.workflow_specs import parse_yaml

from bayescli.core.errors import SpecError
from bayescli.spec.json_schema import build_json_schema
from bayescli.spec.schema import validate_spec

BASE_SPEC = {"data": [1], "forward": "identity", "noise": {"type": "gaussian", "std": 1}, "estimator": "MAP"}


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(json.loads(json.dumps(build_json_schema(), allow_nan=False)))


def test_every_example_validates(validator):
    Draft202012Validator.check_schema(validator.schema)
    examples = [path.read_text("utf-8") for path in sorted((ROOT / "specs").rglob("*.yaml"))]
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        examples += re.findall(r"```yaml\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
    assert len(examples) > 50
    for text in examples:
        validator.validate(parse_yaml(text))


@pytest.mark.parametrize(
    "change",
    [
        "estimator: [map, {type: Mcmc, draws: 1e3, proposal: {type: random_walk, std: 1}}]",
        "{title: 2024, flatten: f, each: data, derived: {two: 2}}",
        "unknowns: [a, b]",
        "unknowns: {a: , b: {shape: 3, lower: -inf}}",
        "prior: {a: flat, 'b, c': [flat, {type: Laplace, scale: auto}]}",
        'data: {file: g.xlsx, sheet: 1, column: [y, 2], separator: "\\t"}',
        "data: {simulated: {then: null, acts_on: f}}",
        "forward: {type: command, command: [run, 3], acts_on: a}",
        "forward: {type: rays, from: a.npy, to: {formula: 2 * a}}",
        "forward: {type: ode, times: t, states: {u: {rate: 1, initial: [1, a]}}, events: {times: 1, add: {u: 2}}}",
    ],
)
def test_short_form_is_accepted_by_both_validators(validator, change):
    spec = BASE_SPEC | parse_yaml(change)
    validate_spec(spec)
    validator.validate(spec)


@pytest.mark.parametrize(
    "change",
    [
        "priors: flat",
        "seed: one",
        "seed: -1",
        "seed:",
        "flatten: G",
        "forward: identiy",
        "forward: matrix",
        "forward: {matrix: K.npy}",
        "forward: {type: matrix, matrix: K.npy, psf: 1}",
        "forward: {type: convolution, psf: {type: gaussian, sd: 1}}",
        "forward: {type: convolution, psf: [1], boundary: wrap}",
        "forward: {type: ode, times: t, states: {}}",
        "noise: {type: gausian, std: 1}",
        "noise: {type: Gaussian, sdt: 1}",
        "noise: {type: gaussian, std: true}",
        "noise: {type: smoothness, std: 1}",
        "prior: {type: poisson}",
        "prior: {typ: gaussian, std: 1}",
        "prior: {a: [{type: gaussian, kernel: {type: matern, lenght: 1}}]}",
        "data: {file: g.csv, colum: y}",
        "data: {simulated: {mseh: 64}}",
        "unknowns: {a: {shape: 1.5}}",
        "unknowns: {a: {strat: 1}}",
        "estimator: MPA",
        "estimator: {type: MAP, chains: 4}",
        "estimator: [{type: CM, level: 95}]",
        "observations: [{data: 1, forward: identity}]",
    ],
)
def test_typo_is_rejected_by_both_validators(validator, change):
    spec = BASE_SPEC | parse_yaml(change)
    with pytest.raises(SpecError):
        validate_spec(spec)
    assert not validator.is_valid(spec)
