"""The complete electrode model against a Fourier series solution for the disc, and against physical laws."""

from functools import cache

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay
from support import POINT_MAP, ROOT, assert_close, assert_moments, build_model_evaluator, make_gaussian
from support.forward_models import predict_data

ELECTRODE_COUNT = 6
ELECTRODE_WIDTH = 1.1
RADIUS = 3.0
ELECTRODES = {"count": ELECTRODE_COUNT, "width": ELECTRODE_WIDTH, "first": 70, "direction": "clockwise"}
ELECTRODE_ANGLES = 70 - 60 * np.arange(ELECTRODE_COUNT)
ADJACENT_PAIRS = np.eye(ELECTRODE_COUNT) - np.roll(np.eye(ELECTRODE_COUNT), 1, axis=0)
CONTACT_IMPEDANCES = np.array([0.3, 0.2, 0.5, 0.25, 0.4, 0.15])
DATA_SHAPE = (ELECTRODE_COUNT, ELECTRODE_COUNT)
# The element size of the coarsest mesh, for tests in which the discretisation error does not matter.
COARSE_SIZE = 3
HARMONIC_COUNT = 300


def make_eit_model(**changes):
    """Return the settings of a circular tank with `changes`. None removes a key."""
    settings = {
        "type": "eit",
        "radius": RADIUS,
        "electrodes": ELECTRODES,
        "contact_impedance": CONTACT_IMPEDANCES,
        "currents": ADJACENT_PAIRS,
    }
    return {key: value for key, value in (settings | changes).items() if value is not None}


def compute_voltages(workspace, conductivity, **changes):
    """Return the prediction of `make_eit_model(**changes)` for the image or number `conductivity`."""
    return predict_data(workspace, make_eit_model(**changes), conductivity, DATA_SHAPE)


@cache
def compute_series_voltages(conductivity, core_conductivity=None, core_radius_fraction=0.5):
    """Return the electrode potentials by Galerkin's method in the harmonics of a disc with a concentric core."""
    if core_conductivity is None:
        core_conductivity = conductivity
    orders = np.arange(1, HARMONIC_COUNT + 1)
    nodes, weights = np.polynomial.legendre.leggauss(200)
    contrast = (conductivity - core_conductivity) / (conductivity + core_conductivity)
    reflections = contrast * core_radius_fraction ** (2 * orders)
    stiffness = np.pi * conductivity * orders * (1 - reflections) / (1 + reflections)
    matrix = np.diag(np.concatenate([stiffness, stiffness, np.zeros(ELECTRODE_COUNT)]))
    for index, contact_impedance in enumerate(CONTACT_IMPEDANCES):
        phases = np.outer(np.radians(ELECTRODE_ANGLES[index]) + nodes * ELECTRODE_WIDTH / 2 / RADIUS, orders)
        electrode_columns = np.tile(np.eye(ELECTRODE_COUNT)[index], (nodes.size, 1))
        voltage_drops = np.hstack([np.cos(phases), np.sin(phases), -electrode_columns])
        matrix += voltage_drops.T * weights * ELECTRODE_WIDTH / 2 / contact_impedance @ voltage_drops
    loads = np.vstack([np.zeros((2 * HARMONIC_COUNT, ELECTRODE_COUNT)), ADJACENT_PAIRS])
    potentials = np.linalg.solve(matrix, loads)[-ELECTRODE_COUNT:]
    return potentials - potentials.mean(axis=0)


def test_refinement_converges_to_the_series(workspace):
    expected = compute_series_voltages(1.7)
    errors = [
        abs(compute_voltages(workspace, 1.7, element_size=size) - expected).max() / expected.max()
        for size in (2.4, 0.6, 0.15)
    ]
    assert errors[0] > 5 * errors[1] > 25 * errors[2]
    assert errors[1] < 1e-3


def test_concentric_inclusion_matches_the_series(workspace):
    x = (np.arange(200) - 99.5) / 100
    image = np.where(np.hypot(x, x[:, None]) < 0.6, 4, 1.7)
    change = compute_voltages(workspace, image, element_size=0.3) - compute_voltages(workspace, 1.7, element_size=0.3)
    assert_close(change, compute_series_voltages(1.7, 4, 0.6) - compute_series_voltages(1.7), 0.02)


def test_transfer_matrix_satisfies_reciprocity(workspace, rng):
    conductivity = rng.lognormal(0, 1, (7, 9))
    transfer = compute_voltages(workspace, conductivity, measurements=ADJACENT_PAIRS, element_size=COARSE_SIZE)
    assert_close(transfer, transfer.T)


def test_first_row_of_an_image_is_its_top(workspace):
    # The first two electrodes are at 70 and 10 degrees, so the top right quadrant lies between them.
    image = np.ones((4, 4))
    image[:2, 2:] = 10
    settings = {"measurements": ADJACENT_PAIRS, "element_size": COARSE_SIZE}
    change = compute_voltages(workspace, np.ones((4, 4)), **settings) - compute_voltages(workspace, image, **settings)
    assert np.argmax(change.diagonal()) == 0


@pytest.mark.parametrize("element_size", [COARSE_SIZE, 0.8], ids=["banded", "sparse"])
def test_jacobian_matches_finite_differences(workspace, rng, element_size):
    forward = make_eit_model(
        conductivity="exp(f)", contact_impedance="z", element_size=element_size, currents=ADJACENT_PAIRS[:, :4]
    )
    spec = {
        "unknowns": {"f": {"shape": [2, 3]}, "z": {"shape": ELECTRODE_COUNT}},
        "data": np.zeros((ELECTRODE_COUNT, 4)),
        "forward": forward,
    }
    evaluate_forward = build_model_evaluator(workspace, spec)
    evaluate_adjoint = build_model_evaluator(workspace, spec, adjoint=True)
    point = np.append(rng.normal(size=6), CONTACT_IMPEDANCES)
    steps = 1e-5 * np.eye(point.size)
    expected = (evaluate_forward(point + steps)[0] - evaluate_forward(point - steps)[0]) / 2e-5
    assert_close(evaluate_forward(point[None])[1][0].T, expected, 1e-6)
    assert_close(evaluate_adjoint(point[None])[1][0].T, expected, 1e-6)


def test_laplace_std_and_draws_match_quadrature(workspace):
    data = 1.3 * compute_voltages(workspace, 1.2, element_size=COARSE_SIZE)
    spec = {"unknowns": ["f"], "data": data, "forward": make_eit_model(conductivity="exp(f)", element_size=COARSE_SIZE)}
    grid, step = np.linspace(-1.5, 2, 701, retstep=True)
    predictions = build_model_evaluator(workspace, spec)(grid[:, None])[0]
    energies = ((predictions - data.ravel()) ** 2).sum(axis=1) / (2 * 0.5**2) + (grid - 0.5) ** 2 / (2 * 0.2**2)
    distributions = {"noise": make_gaussian(std=0.5), "prior": make_gaussian(mean=0.5, std=0.2)}
    result = workspace.solve(spec | distributions | {"estimator": ["MAP", "CM"]})
    curvature = np.interp(result["f_MAP"], grid[1:-1], np.diff(energies, 2) / step**2)
    assert result["f_MAP_std"] == pytest.approx(curvature**-0.5, rel=1e-3)
    weights = np.exp(energies.min() - energies)
    mean = np.average(grid, weights=weights)
    assert_moments(result, "f", mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)


@pytest.mark.parametrize(
    ("suffix", "file_format", "electrodes"),
    [("msh", "gmsh22", ELECTRODES), ("vtu", "vtu", {"width": ELECTRODE_WIDTH, "angles": ELECTRODE_ANGLES.tolist()})],
    ids=["msh_with_count", "vtu_with_angles"],
)
def test_mesh_file_of_an_offset_disc_matches_the_series(workspace, suffix, file_format, electrodes):
    rings = [
        fraction * RADIUS * np.exp(2j * np.pi * np.arange(count) / count)
        for fraction, count in ((1, 150), (0.8, 40), (0.4, 12), (0, 1))
    ]
    points = (np.concatenate(rings) + (10 - 4j)).view(float).reshape(-1, 2)
    cells = [("line", [[0, 1]]), ("triangle", Delaunay(points).simplices)]
    # The padding adds a z coordinate and an unused node.
    meshio.write_points_cells(f"disc.{suffix}", np.pad(points, [(0, 1), (0, 1)]), cells, file_format=file_format)
    actual = compute_voltages(
        workspace, np.full((5, 5), 1.7), radius=None, mesh=f"disc.{suffix}", electrodes=electrodes
    )
    assert_close(actual, compute_series_voltages(1.7), 2e-3)


def test_bar_of_quadrilaterals_has_the_analytic_resistance(workspace):
    points = np.array([[0, 0, 0], [2, 0, 0], [4, 0, 0], [0, 1, 0], [2, 1, 0], [4, 1, 0]], float)
    meshio.write_points_cells("bar.vtu", points, [("quad", [[0, 1, 4, 3], [1, 2, 5, 4]])])
    forward = {
        "type": "eit",
        "mesh": "bar.vtu",
        "element_size": 1,
        "electrodes": {"angles": [0, 180], "width": 1},
        "contact_impedance": 0.25,
        "currents": [3, -3],
        "measurements": [1, -1],
    }
    spec = {"unknowns": {"f": {"start": 1}}, "data": [7.5], "forward": forward, "noise": make_gaussian(std=0.1)}
    assert workspace.solve(spec | {"estimator": "ML"})["f_ML"] == pytest.approx(2, rel=1e-4)


def test_insulator_is_estimated_on_its_lower_bound(workspace):
    truth = np.ones((3, 3))
    truth[1, 1] = 0
    data = compute_voltages(workspace, truth, element_size=COARSE_SIZE)
    # The data are extrapolated slightly beyond what any non-negative conductivity explains.
    data += 0.1 * (data - compute_voltages(workspace, np.maximum(truth, 0.2), element_size=COARSE_SIZE))
    spec = {
        "unknowns": {"f": {"shape": [3, 3], "lower": 0}},
        "data": data,
        "forward": make_eit_model(element_size=COARSE_SIZE),
        "noise": make_gaussian(std=1e-3),
        "prior": make_gaussian(mean=1, std=1),
        "estimator": POINT_MAP,
    }
    result = workspace.solve(spec)
    assert result["f_MAP"][1, 1] == 0
    assert_close(result["f_MAP"], truth, 0.05)


def test_reference_measurement_cancels_a_contact_impedance_error(workspace):
    truth = np.array([[0.5, 0], [0, -0.3]])
    true_settings = {"contact_impedance": 1.3 * CONTACT_IMPEDANCES, "element_size": COARSE_SIZE}
    spec = {
        "unknowns": {"f": {"shape": [2, 2]}},
        "data": compute_voltages(workspace, 2 * np.exp(truth), **true_settings),
        "forward": make_eit_model(conductivity="2 * exp(f)", element_size=COARSE_SIZE),
        "noise": make_gaussian(std=1e-3),
        "estimator": "ML",
    }
    uncorrected_error = abs(workspace.solve(spec)["f_ML"] - truth).max()
    spec["forward"]["reference"] = {"data": compute_voltages(workspace, 2, **true_settings), "conductivity": 2}
    corrected_error = abs(workspace.solve(spec)["f_ML"] - truth).max()
    assert corrected_error < 0.02
    assert uncorrected_error > 0.1


@pytest.mark.parametrize("prior", ["{type: smoothness, std: 0.3}", "{type: total_variation, scale: 1}"])
def test_reconstruction_locates_the_inclusions_and_has_plot_coordinates(workspace, prior):
    pixel_count = 16
    changes = [
        f"prior={prior}",
        f"unknowns.f.shape=[{pixel_count}, {pixel_count}]",
        "forward.element_size=7",
        "data={simulated: {element_size: 7}}",
    ]
    options = [argument for change in changes for argument in ("--set", change)]
    result = workspace.run_command("solve", ROOT / "specs" / "impedance_tomography.yaml", "-o", "out", *options)
    assert result.exit_code == 0
    assert result["f_extent"].tolist() == [[-14, 14], [-14, 14]]
    pixel_centres = (np.arange(pixel_count) + 0.5) * 28 / pixel_count - 14
    np.testing.assert_array_equal(result["f_inside"], np.hypot(pixel_centres, pixel_centres[:, None]) < 14)
    image = np.where(result["f_inside"], result["f_MAP"], 0)
    for peak, expected_centre in ((image.max(), (6, 2)), (image.min(), (-3, -6))):
        rows, columns = np.nonzero(image / peak > 0.5)
        assert (pixel_centres[columns].mean(), -pixel_centres[rows].mean()) == pytest.approx(expected_centre, abs=0.5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"radius": None}, "radius of a disc or a mesh"),
        ({"electrodes": {"count": 6, "width": 1, "first": 0}}, "electrodes.direction"),
        ({"electrodes": ELECTRODES | {"width": 3.2}}, "electrodes touch"),
        ({"currents": np.eye(ELECTRODE_COUNT)}, "column 0 sums to 1"),
        ({"currents": ADJACENT_PAIRS[:4]}, "a row for each electrode"),
        ({"contact_impedance": -1}, "non-negative"),
        ({"element_size": 1e-3}, "below the limit"),
        ({"radius": 4}, "exceeds the unknown's `extent`"),
        ({"radius": None, "mesh": "invalid.msh"}, "cannot read invalid.msh as a mesh"),
        ({"reference": {"data": [1, 2], "conductivity": 1}}, "reference.data"),
    ],
)
def test_invalid_settings_are_rejected(workspace, changes, expected):
    workspace.write_file("not a mesh", "invalid.msh")
    spec = {
        "unknowns": {"f": {"shape": [3, 3], "extent": [-3, 3]}},
        "data": np.zeros(DATA_SHAPE),
        "forward": make_eit_model(**{"element_size": COARSE_SIZE} | changes),
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    assert expected in workspace.get_spec_error(spec)
