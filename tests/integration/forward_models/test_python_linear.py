"""`python` models that are declared linear, with large offsets or with saturation."""

import numpy as np
import pytest
from support import make_gaussian

import bayescli

pytestmark = pytest.mark.filterwarnings("ignore::bayescli.UntrustedWarning")

MAX_COUNT = 65535
TIMES = np.linspace(0, 10, 20)
MODEL_SOURCE = f"""
import numpy as np

def compute_gravity(mass, radius):
    return np.append(9.8 + 6.674e-11 * mass / radius**2, mass)

def compute_counts(offset, slope, t):
    return np.minimum(offset + slope * t, {MAX_COUNT})
"""


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """The path of the model file."""
    path = tmp_path_factory.mktemp("python_linear") / "models.py"
    path.write_text(MODEL_SOURCE)
    return path


def make_saturating_spec(model_path, slopes):
    """Return the spec of a straight-line fit to counts that saturate, with a row of data for each of `slopes`."""
    return {
        "inputs": {"t": TIMES},
        "data": np.minimum(100 + np.multiply.outer(slopes, TIMES), MAX_COUNT),
        "unknowns": ["offset", "slope"],
        "forward": {"type": "python", "function": f"{model_path}:compute_counts", "linear": True},
        "noise": make_gaussian(std=10),
        "estimator": "ML",
    }


@pytest.mark.parametrize(("distance", "mass"), [(6.4e6, 6e24), (1.5e11, 2e30)])
def test_tiny_matrix_column_is_not_lost_in_the_offset(model_path, distance, mass):
    radius = distance * np.linspace(1, 2, 10)
    column = 6.674e-11 / radius**2
    spec = {
        "inputs": {"radius": radius},
        "data": np.append(9.8 + column * mass, np.nan),
        "unknowns": ["mass"],
        "forward": {"type": "python", "function": f"{model_path}:compute_gravity", "linear": True},
        "noise": make_gaussian(std=1e-6),
        "estimator": "ML",
    }
    result = bayescli.solve(spec)
    assert result.trusted
    assert result["mass_ML"] == pytest.approx(mass, rel=1e-10)
    assert result["mass_ML_std"] == pytest.approx(1e-6 / np.linalg.norm(column), rel=1e-10)


@pytest.mark.parametrize(("slope", "is_linear"), [(900, True), (9000, False)])
def test_saturation_at_the_estimate_is_untrusted(model_path, slope, is_linear):
    assert bayescli.solve(make_saturating_spec(model_path, slope)).trusted == is_linear


def test_each_marks_only_the_saturated_problem_as_untrusted(model_path):
    slopes = np.array([100, 200, 9000, 300, 400])
    result = bayescli.solve(make_saturating_spec(model_path, slopes) | {"each": ["data"]}, jobs=1)
    np.testing.assert_array_equal(result["trusted"], slopes < 9000)
