"""An invalid spec is rejected with its file, line and key, and a hint."""

import pytest
from support import make_formula_model, make_gaussian
from support.workflow_specs import LINE_FIT_YAML


@pytest.mark.parametrize(
    ("original", "replacement", "line_number", "expected_text"),
    [
        ("std: 0.5", "sdt: 0.5", 12, "noise.sdt: unknown key 'sdt'. Did you mean 'std'?"),
        ("std: 0.5", "std: 0.5\n  std: 1", 13, "given twice, first on line 12"),
        ("std: 0.5", "std: 0", 12, "noise.std: the value is 0. Give a value above 0"),
        ("std: 0.5", "std: 0,5", 12, "as in 0.5"),
        ("std: 0.5", "std:", 12, "no value"),
        ("std: 0.5", "std: true", 12, "expected a number"),
        ("std: 0.5", "std: [1, 2]", 12, "does not fit a vector of 3"),
        ("std: 0.5", "std: [1, NA, 2]", 12, "missing value"),
        ("std: 0.5", "std: 0.1 * t", 12, "{formula:"),
        ("std: 0.5", "std: 0.5\n  variance: 1", 13, "both specify"),
        ("std: 0.5", "covariance: [[1, 1, 0], [1, 1, 0], [0, 0, 1]]", 12, "singular"),
        ("std: 0.5", "covariance: [[1, 2, 0], [2, 1, 0], [0, 0, 1]]", 12, "not positive definite"),
        ("std: 0.5", "precision: [[2e-30, 1e-30, 0], [0, 2e-30, 0], [0, 0, 1]]", 12, "not symmetric"),
        ("std: 0.5", "covariance: [[1, 0], [0, 1]]", 12, "must be 3 x 3"),
        ("  std: 0.5", "\tstd: 0.5", 12, "tabs"),
        ("type: gaussian\n", "type: gausian\n", 11, "'gaussian'"),
        ("type: gaussian\n  std: 0.5", "type: energy\n  energy: r**2", 12, "sum("),
        ("type: gaussian\n  std: 0.5", "type: energy\n  energy: sum(r**2) / a", 12, "normalising"),
        ("std: 10", "std:10", 13, "space after the colon"),
        ("std: 10", "std: 1,5", 13, "decimals with a point"),
        ("{type: gaussian, std: 10}", "{std: 10}", 13, "with a type"),
        ("{type: gaussian, std: 10}", "{a: flat}", 13, "needs a prior for b"),
        ("{type: gaussian, std: 10}", "{a: flat, bb: flat}", 13, "Did you mean 'b'?"),
        ("{type: gaussian, std: 10}", '{a: flat, "a, b": flat}', 13, "named twice"),
        (
            "{type: gaussian, std: 10}",
            "{a: [flat, {type: uniform}], b: flat}",
            13,
            "prior.a.1.lower: this key is missing",
        ),
        ("{type: gaussian, std: 10}", "{type: uniform, lower: 2, upper: 3}", 4, "outside the range"),
        ("a + b * t", "a + b * T", 9, "forward.formula: the formula uses 'T'"),
        ("a + b * t", "a + t", 5, "'b' is not used"),
        ("a + b * t", "a + b / t", 7, "not finite"),
        ("a + b * t", "a + b", 6, "never broadcast"),
        ("a + b * t", "a + 1j * b * t", 6, "complex"),
        ("[0, 1, 2]", "[0, NA, 2]", 7, "index [1], which is not missing"),
        ("[0, 1, 2]", "{formula: 'log(arange(3) - 1)'}", 2, "gives NaN at index [0]"),
        ("[0, 1, 2]", "{formula: 'u'}\n  u: 1", 2, "not defined"),
        ("[0, 1, 2]", "[0 1 2]", 2, "commas"),
        ("[0, 1, 2]", "[[0, 1], [2]]", 2, "different lengths"),
        ("[0, 1, 2]", "[]", 2, "empty"),
        ("[0, 1, 2]", "!!python/name:os.getcwd", 2, "tag"),
        ("[0, 1, 2]", "&t [*t]", 2, "own anchor"),
        ("[0, 1, 2]", "[" * 40 + "]" * 40, 2, "limit"),
        ("[1, 3, 5]", "[1, inf, 5]", 6, "infinite"),
        ("[1, 3, 5]", "[NA, NA, NA]", 6, "every value is missing"),
        ("[1, 3, 5]", "spec.yml", 6, "Did you mean 'spec.yaml'?"),
        ("[1, 3, 5]", "simulated", 6, "true a, b"),
        ("b: {}", "t: {}", 5, "already an input"),
        ("b: {}", "b: {lower: 2, upper: 1}", 5, "no value lies between"),
        ("b: {}", "b: {start: [1, 2]}", 5, "shape: 2"),
        ("b: {}", "b: {shape: [1e6, 1e6]}", 5, "limit"),
        ("b: {}", "b: {shape: 0}", 5, "greater than or equal to 1"),
        ("b: {}", "b: {}\nderived: {predict: a}", 6, "reserved"),
        ("b: {}", "b: {}\ntruth: {c: 1}", 6, "not an unknown or a derived"),
        ("b: {}", "b: {}\nseed: 1.5", 6, "an integer"),
        ("level: 0.9", "level: 90", 14, "estimator.1.level: the value is 90. Make it less than 1"),
        ("level: 0.9", "level: .nan", 14, "finite"),
        ("level: 0.9", "ess: 10, draws: 10", 14, "Keep one"),
        ("level: 0.9", "method: metropolys", 14, "'metropolis'"),
        ("level: 0.9", "method: diagonal", 14, "couples"),
        ("level: 0.9", "proposal: {type: random_walk, std: -1}", 14, "proposal.std"),
        ("[MAP,", "[MCMC,", 14, "same estimate"),
        ("[MAP,", "[mapp,", 14, "'MAP'"),
        ("estimator:", "---\nestimator:", 14, "second YAML document"),
        ("b: {}", "b: {}\nsweep: {seed: []}", 6, "sweep.seed"),
        ("b: {}", "b: {}\nflatten: G", 6, "Make it 'C' or 'F'"),
        ("estimator:", "estimators:", 14, "'estimator'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_error_has_file_line_key_and_hint(workspace, original, replacement, line_number, expected_text):
    assert original in LINE_FIT_YAML
    message = workspace.get_spec_error(LINE_FIT_YAML.replace(original, replacement))
    assert message.startswith(f"error: spec.yaml:{line_number}: ")
    assert expected_text in message


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [
        ("noise.sdt=1", "--set noise.sdt"),
        ("noise.std", "KEY=VALUE"),
        ("estimator.level=0.5", "Give an index"),
        ("data=[1,", "YAML"),
    ],
)
def test_invalid_override_is_attributed_to_the_command_line(workspace, override, expected_text):
    assert expected_text in workspace.get_spec_error(LINE_FIT_YAML, "--set", override)


def test_alias_expansion_is_limited(workspace):
    lines = ["a0: &a0 [1, 1]"]
    for level in range(20):
        aliases = ", ".join([f"*a{level}"] * 9)
        lines.append(f"a{level + 1}: &a{level + 1} [{aliases}]")
    assert "limit" in workspace.get_spec_error("\n".join(lines))


def test_problem_that_exceeds_memory_is_rejected_before_allocation(workspace):
    spec = {
        "data": {"formula": "ones(1e6)"},
        "forward": make_formula_model("cumsum(f**3)"),
        "unknowns": {"f": {"shape": 10**6}},
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    assert "TB" in workspace.get_spec_error(spec, "--set", "estimator={type: ML, method: gauss_newton}")
