"""With a Student's t term, each feature of the data has one basin as signal and one as an outlier."""

import numpy as np
import pytest
from scipy import special
from support import POINT_MAP, make_gaussian
from support.oracles import convolve

STUDENT = {"type": "student_t", "dof": 4, "scale": 0.002}
LAPLACE = {"type": "laplace", "scale": 0.2}
SPIKE_HEIGHTS = np.array([2, 4, 5, 6, 7, 9, 14])
SPIKE_INDICES = slice(1, 15, 2)
GRID = np.linspace(-5, 19, 120_001)[:, None]


def compute_student_energy(x):
    return 2.5 * np.log1p((x / 0.002) ** 2 / 4)


# The noise and the prior, each as a block and its energy function.
CASES = {
    "student_noise_laplace_prior": ((STUDENT, compute_student_energy), (LAPLACE, lambda x: abs(x) / 0.2)),
    "student_noise_gaussian_prior": ((STUDENT, compute_student_energy), (make_gaussian(std=1), lambda x: x**2 / 2)),
    "gaussian_noise_student_prior": ((make_gaussian(std=1), lambda x: x**2 / 2), (STUDENT, compute_student_energy)),
}


def build_spike_problem(case, size):
    """Return a spec with independent elements, and the energy of each spike on the grid, shaped (node, spike)."""
    (noise, compute_noise_energy), (prior, compute_prior_energy) = CASES[case]
    data = np.zeros(size)
    data[SPIKE_INDICES] = SPIKE_HEIGHTS
    spec = {"data": data, "forward": "identity", "noise": noise, "prior": prior}
    return spec, compute_noise_energy(SPIKE_HEIGHTS - GRID) + compute_prior_energy(GRID)


@pytest.mark.parametrize("size", [20, 120])
@pytest.mark.parametrize("case", CASES)
def test_each_spike_is_in_its_lower_basin(workspace, monkeypatch, case, size):
    # The larger size then uses the matrix-free methods.
    monkeypatch.setattr("bayescli.inference.applicability.MAX_MULTISTART_SIZE", 100)
    spec, energies = build_spike_problem(case, size)
    mode = workspace.solve(spec | {"estimator": POINT_MAP})["f_MAP"]
    np.testing.assert_allclose(mode[SPIKE_INDICES], GRID[energies.argmin(axis=0), 0], atol=0.02)


def test_chains_weight_both_basins_of_each_spike(workspace):
    spec, energies = build_spike_problem("student_noise_laplace_prior", 20)
    expected = np.sum(special.softmax(-energies, axis=0) * GRID, axis=0)
    result = workspace.solve(spec | {"estimator": {"type": "CM", "ess": 400}})
    assert np.all(abs(result["f_CM"][SPIKE_INDICES] - expected) < 4 * result["f_CM_mcse"][SPIKE_INDICES] + 0.002)


def test_blurred_spike_is_recovered_and_an_outlier_is_ignored(workspace, rng):
    psf = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
    truth = 12 * np.eye(200)[50]
    data = convolve(truth, psf, "zero") + 0.002 * rng.standard_t(4, 200) + 5 * np.eye(200)[140]
    spec = {"data": data, "forward": {"type": "convolution", "psf": psf, "boundary": "zero"}, "noise": STUDENT}
    result = workspace.solve(spec | {"prior": LAPLACE, "estimator": POINT_MAP})
    np.testing.assert_allclose(result["f_MAP"], truth, atol=0.15)


def test_uncoupled_neighbours_select_their_basins_independently(workspace):
    data = np.repeat([7.457, 9], 15)
    spec = {"data": data, "forward": "identity", "noise": STUDENT | {"dof": 3, "scale": 0.1}}
    energies = 2 * np.log1p((data - GRID) ** 2 / 0.03) + GRID**2 / 4.5
    result = workspace.solve(spec | {"prior": make_gaussian(std=1.5), "estimator": POINT_MAP})
    np.testing.assert_allclose(result["f_MAP"], GRID[energies.argmin(axis=0), 0], atol=1e-3)
