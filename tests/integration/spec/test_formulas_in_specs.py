"""Masks, comments, singular derivatives and suggestions in complete specs."""

import re

import numpy as np
import pytest
from support import ROOT, make_formula_model, make_gaussian

import bayescli
from bayescli.core.errors import SpecError
from bayescli.graph import parse_formula
from bayescli.spec.comments import FORMULA_KEYS
from bayescli.spec.document import Document
from bayescli.spec.schema import validate_spec

VALUES = np.array([10.0, 20, 30, 40, 50])
MASK = VALUES > 25
SPEC = {"data": VALUES, "forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}


def test_mask_stays_boolean_in_the_api_and_in_a_sweep():
    spec = SPEC | {"inputs": {"deep": MASK}, "derived": {"u": "mean(f[deep])"}}
    assert bayescli.solve(spec)["u_ML"] == pytest.approx(40)
    results = bayescli.solve(spec | {"sweep": {"inputs.deep": [~MASK, MASK.tolist()]}}, jobs=1)
    assert sorted(float(result["u_ML"]) for result in results.values()) == pytest.approx([15, 40])


@pytest.mark.parametrize(("text", "expected"), [("mean(f[deep])", [40, 15]), ("sum(where(~deep, f, 0))", [30, 120])])
def test_mask_stays_boolean_in_each(workspace, text, expected):
    spec = SPEC | {"inputs": {"deep": np.array([MASK, ~MASK])}, "each": "deep", "derived": {"u": text}}
    assert workspace.solve(spec, "-j", "1")["u_ML"] == pytest.approx(expected)


def test_mask_stays_boolean_in_predict_and_in_a_python_model(workspace):
    (workspace.directory / "model.py").write_text("def predict(a, t, deep):\n    return a * t[deep]\n")
    spec = SPEC | {"inputs": {"t": VALUES, "deep": MASK}, "unknowns": ["a"], "data": 2 * VALUES[MASK]}
    for forward in (make_formula_model("a * t[deep]"), {"type": "python", "function": "model.py:predict"}):
        result = workspace.solve(spec | {"forward": forward, "predict": {"deep": (~MASK).tolist()}}, "-j", "1")
        assert result["predict_ML"] == pytest.approx([20, 40])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("yaml_style", ["|\n    {}", ">\n    {}", ">-\n    {}", '"{}"', "'{}'"])
def test_comment_ends_at_the_line_break(tmp_path, yaml_style, newline):
    formula = yaml_style.format("1  # in m^2\n    # + 100\n    + 2 *\n    3  # last")
    text = f"title: >-\n  run #1\n  again\nderived:\n  u: {formula}\nseed: 1\n"
    (tmp_path / "spec.yaml").write_text(text, newline=newline)
    values = Document.read(tmp_path / "spec.yaml").values
    assert parse_formula(values["derived"]["u"], {}).value == 7
    assert values["title"] == "run #1 again"


def test_every_formula_setting_is_searched_for_comments():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "bayescli").rglob("*.py"))
    assert set(re.findall(r"^    (\w+): .*\bFormula\b", source, re.MULTILINE)) == FORMULA_KEYS


def test_input_at_the_start_of_a_line_counts_as_used():
    assert Document.from_mapping({"inputs": {"b": 1}}).find_required_inputs({"formula": "a +\nb"}) == {"b": 1}


def test_square_root_of_cancelling_terms_can_be_fitted(workspace):
    spec = SPEC | {
        "inputs": {"t": [0, 1]},
        "unknowns": {"a": {"start": 3}},
        "data": [0, 2],
        "forward": make_formula_model("sqrt(a - a * (1 - t))"),
        "noise": make_gaussian(std=0.01),
    }
    result = workspace.solve(spec)
    assert [result["a_ML"], result["a_ML_std"]] == pytest.approx([4, 0.04], rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        ({"prior": "half_normal"}, "`lower: 0`"),
        ({"prior": "LogUniform"}, "sum(log(x))"),
        ({"prior": "logit_normal"}, "Choose from"),
        ({"prior": "inverse_gaussian"}, "Choose from"),
        ({"prior": "gausian"}, "Did you mean 'gaussian'"),
        ({"noise": "generalised_gaussian"}, "Choose from"),
        ({"prior": {"type": "gamma", "scale": 1}}, "1 / scale"),
        ({"prior": {"type": "lognormal", "mean": 1}}, "mean of the logarithm"),
        ({"prior": {"type": "laplace", "std": 1}}, "differs from"),
        ({"forward": "pde"}, "Choose from"),
        ({"estimator": "REML"}, "Choose from"),
    ],
)
def test_term_with_a_different_meaning_is_not_suggested(overrides, hint):
    with pytest.raises(SpecError, match=re.escape(hint)):
        validate_spec(SPEC | {"data": [1]} | overrides)
