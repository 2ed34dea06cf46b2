"""The built-in linear forward models against their analytic definitions."""

import numpy as np
import pytest
from scipy import io, ndimage, sparse
from support import assert_close, make_formula_model, make_gaussian, make_matrix_model


def simulate_data(workspace, forward, truth, extent):
    """Return h(`truth`), as data that are simulated with negligible noise."""
    spec = {
        "unknowns": {"f": {"shape": list(truth.shape), "extent": extent}},
        "truth": {"f": truth},
        "data": "simulated",
        "forward": forward,
        "noise": make_gaussian(std=1e-13),
        "prior": make_gaussian(std=1e-15),
        "estimator": "MAP",
    }
    return workspace.solve(spec)["data"]


@pytest.mark.parametrize(("boundary", "ndimage_mode"), [("reflect", "reflect"), ("periodic", "wrap")])
def test_psf_wider_than_the_array_matches_scipy(workspace, rng, boundary, ndimage_mode):
    image = rng.normal(size=(9, 5))
    forward = {"type": "convolution", "psf": make_gaussian(std=[1.5, 0.4]), "boundary": boundary}
    actual = simulate_data(workspace, forward, image, [[0, 4.5], [1, 2]])
    assert_close(actual, ndimage.gaussian_filter(image, [3, 2], mode=ndimage_mode))


def test_ray_along_a_cell_face_is_divided_between_the_cells(workspace):
    forward = {"type": "rays", "from": [[1, 0], [0.5, 0]], "to": [[1, 4], [0.5, 4]]}
    assert_close(simulate_data(workspace, forward, np.array([[1.0, 2], [10, 20]]), [[0, 2], [0, 4]]), [33, 6])


@pytest.mark.parametrize("is_fan_beam", [False, True])
def test_radon_transform_of_a_disc_gives_chord_lengths(workspace, is_fan_beam):
    """A chord at the distance d from the centre of a unit disc has the length 2 sqrt(1 - d²). Points are complex."""
    x, y = np.meshgrid(np.arange(400) / 100 - 1.995, 1.495 - np.arange(300) / 100)
    centre = 0.5 - 0.3j
    disc = (abs(x + 1j * y - centre) < 1).astype(float)
    angles = np.array([0.0, 50, 90, 215])
    forward = {"type": "radon", "angles": angles, "detectors": 15, "spacing": 0.2}
    source_distance = 7.0 if is_fan_beam else 1e9
    detector_distance = 4.0 if is_fan_beam else 0
    if is_fan_beam:
        forward |= {"source_to_centre": source_distance, "centre_to_detector": detector_distance}
    rotations = np.exp(1j * np.radians(angles))[:, None]
    detectors = rotations * (0.2 * np.arange(-7, 8) + 1j * detector_distance)
    directions = -1j * source_distance * rotations - detectors
    distances = ((centre - detectors) / directions * abs(directions)).imag
    expected = 2 * np.sqrt(np.maximum(1 - distances**2, 0))
    actual = simulate_data(workspace, forward, disc, [[0, 3], [0, 4]])
    assert abs(actual - expected)[expected > 0.8].max() < 0.02


@pytest.mark.parametrize(("boundary", "eigenfunction"), [("insulated", np.cos), ("zero", np.sin), ("periodic", np.sin)])
def test_heat_eigenmode_decays_at_its_analytic_rate(workspace, boundary, eigenfunction):
    x, y = np.meshgrid((np.arange(12) + 0.5) / 6, (np.arange(10) + 0.5) * 0.3, indexing="ij")
    mode = eigenfunction(np.pi * x) * eigenfunction(4 * np.pi * y / 3)
    times = np.array([0.01, 0.2])
    forward = {"type": "heat", "times": times, "diffusivity": 0.3, "boundary": boundary}
    decay_factors = np.exp(-0.3 * times * np.pi**2 * (1 + 16 / 9))
    assert_close(simulate_data(workspace, forward, mode, [[0, 2], [0, 3]]), decay_factors[:, None, None] * mode)


def test_heat_broadens_a_gaussian_like_the_heat_kernel(workspace):
    x = (np.arange(200) - 99.5) / 10
    actual = simulate_data(workspace, {"type": "heat", "times": 0.75}, np.exp(-(x**2) / 2), [-10, 10])
    assert_close(actual, np.exp(-(x**2) / 5) / np.sqrt(2.5), 1e-7)


@pytest.mark.parametrize("method", ["dense", "data_space", "cg"])
def test_linear_formula_with_a_background_has_the_exact_posterior(workspace, rng, method):
    left = rng.normal(size=(3, 4))
    right = rng.normal(size=(5, 2))
    data = rng.normal(size=(3, 2))
    matrix = np.c_[np.kron(left, right.T), np.ones(6)]
    covariance = np.linalg.inv(matrix.T @ matrix / 0.3**2 + np.eye(21) / 2**2)
    mean = covariance @ (matrix.T @ data.ravel() / 0.3**2 + 0.5 / 2**2)
    spec = {
        "inputs": {"A": left, "B": right},
        "unknowns": {"f": {"shape": [4, 5]}, "c": {}},
        "data": data,
        "forward": make_formula_model("A @ f @ B") | {"then": "h + c"},
        "noise": make_gaussian(std=0.3),
        "prior": make_gaussian(mean=0.5, std=2),
        "estimator": {"type": "CM", "method": method},
    }
    result = workspace.solve(spec)
    assert_close(np.append(result["f_CM"], result["c_CM"]), mean, 1e-5)
    assert_close(result["CM_covariance"], covariance, 1e-5)


@pytest.mark.parametrize(
    ("file_name", "write_matrix"),
    [
        ("K.mtx", io.mmwrite),
        ("K.npz", sparse.save_npz),
        ("K.mat", lambda path, matrix: io.savemat(path, {"K": matrix})),
    ],
    ids=["mtx", "npz", "mat"],
)
def test_sparse_matrix_is_never_densified(workspace, rng, file_name, write_matrix):
    size = 40_000
    matrix = sparse.diags_array([rng.uniform(1, 2, size), np.full(size - 1, 0.3)], offsets=[0, 1]).tocsc()
    write_matrix(file_name, matrix)
    truth = rng.normal(size=size)
    spec = {"data": matrix @ truth, "forward": make_matrix_model(file_name), "noise": make_gaussian(std=0.1)}
    result = workspace.solve(spec | {"estimator": "ML"})
    assert_close(result["f_ML"], truth)
    assert result.diagnostics["method"] == "sparse"


@pytest.mark.parametrize(
    ("forward", "shape", "expected"),
    [
        ({"type": "convolution", "psf": [1, 2, 1]}, [4, 4], "Give the PSF 2 axes"),
        ({"type": "convolution", "psf": make_gaussian(std=-1)}, [4, 4], "forward.psf.std: the value is -1"),
        ({"type": "convolution", "psf": make_gaussian(std=1e9)}, [4, 4], "exceeds the limit"),
        ({"type": "convolution", "psf": make_gaussian(std=3), "boundary": "valid"}, [4, 4], "larger than the unknown"),
        ({"type": "radon", "angles": [0, 1, 2, 3]}, [16], "needs an image"),
        ({"type": "radon", "angles": [0], "source_to_centre": 9}, [4, 4], "both"),
        ({"type": "rays", "from": [[9, 9]], "to": [[9, 20]]}, [4, 4], "no ray crosses"),
        ({"type": "heat", "times": -1}, [4, 4], "non-negative times"),
    ],
)
def test_invalid_settings_are_rejected(workspace, forward, shape, expected):
    spec = {"unknowns": {"f": {"shape": shape}}, "data": np.ones((4, 4)), "forward": forward}
    assert expected in workspace.get_spec_error(spec | {"noise": make_gaussian(std=1), "estimator": "ML"})
