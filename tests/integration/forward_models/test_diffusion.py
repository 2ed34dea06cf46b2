"""The `diffusion` model against closed forms and scikit-fem."""

import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from support import (
    UNCORRECTED_MAP,
    assert_close,
    assert_moments,
    build_model_evaluator,
    make_formula_model,
    make_gaussian,
)

EXTENT = [[1.0, 4.0], [-1.0, 1.0]]


def solve_with_scikit_fem(coefficient, source, points, element_counts):
    """Return u at `points`, with u = 2 on the first side, a flux of 0.7 on the last, and a well of rate -3."""
    node_coordinates = [np.linspace(*bounds, count + 1) for bounds, count in zip(EXTENT, element_counts, strict=True)]
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(*node_coordinates), skfem.ElementQuad1())

    def look_up_cells(values, x):
        return values[((x[0] - 1) / 3 * values.shape[0]).astype(int), ((x[1] + 1) / 2 * values.shape[1]).astype(int)]

    stiffness = skfem.BilinearForm(lambda u, v, w: look_up_cells(coefficient, w.x) * dot(grad(u), grad(v)))
    load = skfem.LinearForm(lambda v, w: look_up_cells(source, w.x) * v).assemble(basis)
    load += skfem.LinearForm(lambda v, w: 0.7 * v).assemble(basis.boundary(lambda x: x[1] == 1))
    load -= 3 * basis.point_source(np.array([2.2, 0.3]))
    dirichlet_dofs = basis.get_dofs(lambda x: x[0] == 1)
    system = skfem.condense(stiffness.assemble(basis), load, x=np.full(basis.N, 2.0), D=dirichlet_dofs)
    return basis.probes(points.T) @ skfem.solve(*system)


@pytest.mark.parametrize("element_counts", [[12, 6], [4, 18]])
def test_values_and_derivatives_match_scikit_fem(workspace, rng, element_counts):
    coefficient = rng.lognormal(size=(4, 3))
    source = rng.normal(size=(2, 6))
    points = rng.uniform(*np.transpose(EXTENT), (9, 2))
    forward = {
        "type": "diffusion",
        "points": points,
        "source": source,
        "mesh": element_counts,
        "boundary": [[2, "insulated"], ["insulated", {"flux": 0.7}]],
        "wells": {"points": [2.2, 0.3], "rates": -3},
    }
    spec = {"unknowns": {"a": {"shape": [4, 3], "extent": EXTENT}}, "forward": forward, "data": np.ones(9)}
    step = 1e-6 * coefficient * rng.normal(size=coefficient.shape)
    expected, plus, minus = (
        solve_with_scikit_fem(coefficient + sign * step, source, points, element_counts) for sign in (0, 1, -1)
    )
    for adjoint in (False, True):
        (values,), (jacobian,) = build_model_evaluator(workspace, spec, adjoint)(coefficient.reshape(1, -1))
        assert_close(values, expected, 1e-11)
        assert_close(jacobian @ step.ravel(), (plus - minus) / 2, 1e-6)


def test_non_positive_coefficient_gives_nan(workspace):
    forward = {"type": "diffusion", "points": [0.3], "source": 2}
    spec = {"unknowns": {"a": {"shape": 2, "extent": [0, 1]}}, "forward": forward, "data": [1]}
    values = build_model_evaluator(workspace, spec)(np.array([[4.0, 4], [4, -1], [0, 4]]))[0][:, 0]
    assert values[0] == pytest.approx(0.3 * 0.7 / 4, rel=1e-3)
    assert np.isnan(values[1:]).all()


SERIES_SPEC = {"data": [2.9, 4.1, 7.7], "noise": make_gaussian(std=0.3)}
SERIES_MODEL = {"type": "diffusion", "coefficient": "exp(f)", "points": [2, 4, 6], "mesh": 6}
SERIES_UNKNOWN = {"shape": 3, "extent": [0, 6]}


def test_map_and_cm_match_resistors_in_series(workspace):
    spec = SERIES_SPEC | {
        "unknowns": {"f": SERIES_UNKNOWN, "inflow": {"start": 1}},
        "prior": {"f": make_gaussian(mean=0.3, std=0.4), "inflow": make_gaussian(mean=1.5, std=0.1)},
    }
    formula = make_formula_model("1 + inflow * cumsum(2 * exp(-f))")
    expected = workspace.solve(
        spec | {"forward": formula, "estimator": [UNCORRECTED_MAP, {"type": "CM", "ess": 50_000}]}
    )
    forward = SERIES_MODEL | {"boundary": [1, {"flux": "inflow"}]}
    result = workspace.solve(spec | {"forward": forward, "estimator": [UNCORRECTED_MAP, "CM"]})
    assert_close(result["f_MAP"], expected["f_MAP"], 1e-8)
    assert_close(result["MAP_covariance"], expected["MAP_covariance"], 1e-7)
    assert_moments(result, "f", expected["f_CM"], expected["f_CM_std"])


def test_ml_matches_resistors_in_series(workspace):
    forward = SERIES_MODEL | {"boundary": [1, {"flux": 1.5}]}
    result = workspace.solve(SERIES_SPEC | {"unknowns": {"f": SERIES_UNKNOWN}, "forward": forward, "estimator": "ML"})
    assert_close(result["f_ML"], np.log(3 / np.diff([1, 2.9, 4.1, 7.7])), 1e-8)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"points": [[0.5, 4.5]]}, "lies outside the extent"),
        ({"points": [1, 2, 3]}, "a row of 2 coordinates"),
        ({"mesh": 10}, "multiples of the coefficient's shape [4, 4]"),
        ({"mesh": 400_000}, "Use a coarser mesh"),
        ({"boundary": "insulated"}, "determined only up to a constant"),
        ({"boundary": [0, 1]}, "for each of the 2 axes"),
        ({"coefficient": "sum(a)"}, "with 1 or 2 axes"),
    ],
)
def test_invalid_settings_are_rejected(workspace, settings, expected):
    spec = {"unknowns": {"a": {"shape": [4, 4]}}, "data": [1], "noise": make_gaussian(std=1), "estimator": "ML"}
    forward = {"type": "diffusion", "points": [[1, 2]]} | settings
    assert expected in workspace.get_spec_error(spec | {"forward": forward})
