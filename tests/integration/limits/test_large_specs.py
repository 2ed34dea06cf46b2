"""Specs with many names or large quadratic energies are solved correctly, at a cost that is linear in their size."""

import numpy as np
import pytest
from scipy import linalg
from support import make_energy, make_formula_model, make_gaussian

from bayescli.graph import Node

LINE_FIT_SPEC = {
    "inputs": {"t": [0, 1]},
    "unknowns": ["a", "b"],
    "data": [1, 3],
    "forward": make_formula_model("a * t + b"),
    "noise": make_gaussian(std=0.5),
    "estimator": "ML",
}


def test_chained_derived_quantities_have_linear_cost(workspace, monkeypatch):
    hash_counts = []

    def count_hash(node):
        # Each traversal of a graph hashes its nodes, so this count measures the cost deterministically.
        hash_counts[-1] += 1
        return id(node)

    monkeypatch.setattr(Node, "__hash__", count_hash)
    for length in (40, 160):
        hash_counts.append(0)
        derived = {"d0": "a"} | {f"d{index}": f"d{index - 1} + b" for index in range(1, length + 1)}
        result = workspace.solve(LINE_FIT_SPEC | {"derived": derived, "truth": {"a": 2, "b": 1}}, "-j", "1")
        assert result[f"d{length}_ML"] == pytest.approx(2 + length)
        assert result[f"d{length}_ML_std"] == pytest.approx(0.5 * np.hypot(1, length - 1))
    assert hash_counts[1] < 4.5 * hash_counts[0]


def test_many_unknowns_with_individual_priors(workspace):
    stds = np.linspace(0.5, 2, 70)
    names = [f"u{index}" for index in range(stds.size)]
    spec = LINE_FIT_SPEC | {
        "unknowns": names,
        "data": stds,
        "forward": make_formula_model(f"[{', '.join(names)}]"),
        "estimator": "MAP",
    }
    result = workspace.solve(
        spec | {"prior": {name: make_gaussian(std=std) for name, std in zip(names, stds, strict=True)}}
    )
    assert [result[f"{name}_MAP"] for name in names] == pytest.approx(stds**3 / (stds**2 + 0.25))


@pytest.mark.parametrize(("size", "unit"), [(30, 1e-20), (5200, 1e20)])
@pytest.mark.parametrize(
    "text",
    [
        "sum(diff((f - m) / s)**2) / 2",
        "sum(diff(f / s) * diff(f / s)) / 2 - diff(f / s) @ diff(m / s)",
    ],
)
def test_quadratic_energy_is_gaussian_at_any_size_and_unit(workspace, rng, text, size, unit):
    data, mean = rng.normal(size=(2, size))
    bands = np.array([-np.ones(size), np.r_[2, np.full(size - 2, 3.0), 2]])
    expected_mean = mean + linalg.solveh_banded(bands, data - mean)
    expected_std = linalg.solveh_banded(bands, np.eye(size, 1))[0, 0] ** 0.5
    spec = {"inputs": {"m": mean * unit, "s": unit}, "data": data * unit, "forward": "identity"}
    result = workspace.solve(spec | {"noise": make_gaussian(std=unit), "prior": make_energy(text), "estimator": "CM"})
    assert "f_CM_mcse" not in result
    np.testing.assert_allclose(result["f_CM"] / unit, expected_mean, atol=1e-8)
    assert result["f_CM_std"][0] / unit == pytest.approx(expected_std)


@pytest.mark.parametrize("text", ["sum(((f - 3) / [1e-9, 1e9])**2) / 2", "sum((f / 2 - 3) * f / [1e-18, 1e18])"])
def test_quadratic_energy_in_mixed_units(workspace, text):
    result = workspace.solve({"unknowns": {"f": {"shape": 2}}, "prior": make_energy(text), "estimator": "CM"})
    assert result["f_CM"] == pytest.approx([3, 3])
    assert result["f_CM_std"] / [1e-9, 1e9] == pytest.approx([1, 1])
