"""The contract of `GaussianSolver` and `GaussianPosterior`: every registered solver agrees with dense algebra."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from scipy import stats
from support import assert_close
from support.implementations import find_implementations
from support.oracles import compute_kriging_posterior

from bayescli.covariance.base import DiagonalCovariance
from bayescli.covariance.differences import DifferenceCovariance
from bayescli.geometry.grid import Grid
from bayescli.linalg.operators import DenseOperator, SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianSolver, Unsupported
from bayescli.solvers.gaussian.selection import GAUSSIAN_SOLVERS, Workload, select_solver

SHAPE = (6, 5)
SIZE = 30
# The scales of the noise and of the prior.
SCALES = [0.4, 1.7]
DRAW_COUNT = 4000


@dataclass
class Reference:
    """A posterior that was computed by dense algebra."""

    mean: np.ndarray
    covariance: np.ndarray
    misfit: float
    data_misfit: float
    signal_dofs: float
    log_marginal_likelihood: float


def build_systems():
    """Return systems by name, with unequal stds and nonzero prior means wherever their structure allows."""
    rng = np.random.default_rng(11)
    identity = SelectionOperator(SIZE)
    smoothness = DifferenceCovariance(SHAPE, [np.ones(1)] * 2, 1, "zero")

    def draw_diagonal(size):
        return DiagonalCovariance(rng.uniform(0.5, 2, size))

    def build_system(matrix, noise, prior):
        likelihood = ResidualBlock(matrix, rng.normal(3, 1, matrix.shape[0]), noise)
        prior_block = ResidualBlock(identity, rng.normal(1, 1, SIZE), prior)
        return LinearGaussianSystem([likelihood], [prior_block], SIZE, [Grid.with_unit_cells(SHAPE)])

    return {
        "independent": build_system(identity, draw_diagonal(SIZE), draw_diagonal(SIZE)),
        "stationary": build_system(identity, DiagonalCovariance(np.full(SIZE, 0.7)), smoothness),
        "underdetermined": build_system(DenseOperator(rng.normal(size=(12, SIZE))), draw_diagonal(12), smoothness),
    }


SYSTEMS = build_systems()
SUPPORTED_PAIRS = [
    (solver_name, system_name)
    for solver_name, entry in GAUSSIAN_SOLVERS.items()
    for system_name, system in SYSTEMS.items()
    if not isinstance(entry.estimate_cost(system, Workload(), np.inf), Unsupported)
]


@cache
def compute_reference(system_name, noise_scale, prior_scale):
    likelihood, prior = SYSTEMS[system_name].terms
    matrix = likelihood.matrix.to_dense()
    data = likelihood.target
    noise_covariance = noise_scale**2 * likelihood.covariance.matvec(np.eye(data.size))
    prior_covariance = prior_scale**2 * prior.covariance.matvec(np.eye(SIZE))
    mean, covariance = compute_kriging_posterior(matrix, data, noise_covariance, prior_covariance, prior.target)
    data_covariance = matrix @ prior_covariance @ matrix.T + noise_covariance
    innovation = data - matrix @ prior.target
    residual = data - matrix @ mean
    return Reference(
        mean,
        covariance,
        misfit=innovation @ np.linalg.solve(data_covariance, innovation),
        data_misfit=residual @ np.linalg.solve(noise_covariance, residual),
        signal_dofs=np.trace(covariance @ matrix.T @ np.linalg.solve(noise_covariance, matrix)),
        log_marginal_likelihood=stats.multivariate_normal.logpdf(innovation, cov=data_covariance),
    )


@pytest.fixture(params=SUPPORTED_PAIRS, ids="-".join)
def pair(request):
    return request.param


@pytest.fixture
def solver(pair, rng):
    solver_name, system_name = pair
    return GAUSSIAN_SOLVERS[solver_name].load_class()(SYSTEMS[system_name], rng)


@pytest.fixture
def expected(pair):
    return compute_reference(pair[1], *SCALES)


@pytest.fixture
def tolerance(pair):
    solver_name, system_name = pair
    cost = GAUSSIAN_SOLVERS[solver_name].estimate_cost(SYSTEMS[system_name], Workload(), np.inf)
    return 1e-9 if cost.is_exact else 1e-5


def assert_standard_normal(draws, expected):
    whitened = np.linalg.solve(np.linalg.cholesky(expected.covariance), (draws - expected.mean).T)
    assert abs(whitened.mean(axis=1)).max() < 4.5 / len(draws) ** 0.5
    assert abs(np.cov(whitened) - np.eye(SIZE)).max() < 6 / len(draws) ** 0.5


def test_every_solver_is_registered_and_supports_an_example():
    assert {entry.load_class() for entry in GAUSSIAN_SOLVERS.values()} == find_implementations(GaussianSolver)
    assert {solver_name for solver_name, _ in SUPPORTED_PAIRS} == set(GAUSSIAN_SOLVERS)


def test_registry_imports_no_implementation():
    code = "import sys, bayescli.solvers.gaussian.selection; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {entry.load_class().__module__ for entry in GAUSSIAN_SOLVERS.values()} & set(imported)


def test_selection_returns_the_cheapest_solver_within_the_cost_bound():
    system = SYSTEMS["underdetermined"]
    workload = Workload(needs_variances=True)
    choice = select_solver(system, workload)
    costs = [entry.estimate_cost(system, workload, np.inf) for entry in GAUSSIAN_SOLVERS.values()]
    min_cost_ns = min(cost.penalised_cost_ns for cost in costs if not isinstance(cost, Unsupported))
    assert choice.cost.penalised_cost_ns == min_cost_ns
    assert select_solver(system, workload, exact_only=True).cost.is_exact
    assert select_solver(system, workload, max_cost_ns=min_cost_ns) is None


def test_moments_match_dense_algebra(solver, expected, tolerance, rng):
    posterior = solver.solve(SCALES)
    rows = rng.normal(size=(4, SIZE))
    row_covariance = rows @ expected.covariance @ rows.T
    assert_close(posterior.mean, expected.mean, tolerance)
    assert_close(posterior.apply_covariance(rows), rows @ expected.covariance, tolerance)
    assert_close(posterior.compute_variances(rows), row_covariance.diagonal(), tolerance)
    assert_close(posterior.compute_covariance(DenseOperator(rows)), row_covariance, tolerance)
    if posterior.variances is not None:
        assert_close(posterior.variances, expected.covariance.diagonal(), tolerance)
    assert posterior.rank == SIZE
    assert not posterior.undetermined_mask.any()
    assert not posterior.find_undetermined(rows).any()
    assert all(check.passed for check in posterior.get_checks())


def test_fit_statistics_match_dense_algebra(solver, expected, tolerance, rng):
    posterior = solver.solve(SCALES)
    system = solver.system.with_scales(SCALES)
    assert posterior.misfit == pytest.approx(expected.misfit, rel=tolerance)
    assert posterior.compute_data_misfits(system) == pytest.approx([expected.data_misfit], rel=tolerance)
    # A noisy solver estimates the log-determinant from random probes.
    max_error = 1 if solver.is_noisy else 1e-8
    assert posterior.log_marginal_likelihood == pytest.approx(expected.log_marginal_likelihood, abs=max_error)
    assert posterior.compute_signal_dofs() in (None, pytest.approx(expected.signal_dofs, rel=tolerance))
    samples = posterior.sample_signal_dofs(system, rng, 200)
    assert abs(samples.mean() - expected.signal_dofs) < 4.5 * stats.sem(samples) + 1e-3


def test_draws_follow_the_posterior(solver, expected, rng):
    assert_standard_normal(solver.solve(SCALES).draw(rng, DRAW_COUNT), expected)


def test_one_solver_serves_several_scales(solver, pair, expected, tolerance, rng):
    solver.scale_groups = [1, 2]
    for scales in ([1.0, 1.0], [0.05, 30.0], SCALES):
        assert_close(solver.solve(scales).mean, compute_reference(pair[1], *scales).mean, tolerance)
    batch = solver.draw_at_scales(np.tile(SCALES, (DRAW_COUNT, 1)), rng)
    if batch is not None:
        draws, log_marginal_likelihoods = batch
        assert_standard_normal(draws, expected)
        np.testing.assert_allclose(log_marginal_likelihoods, expected.log_marginal_likelihood)


def test_translation_moves_only_the_mean(solver, expected, tolerance):
    posterior = solver.solve(SCALES)
    posterior.translate(np.full(SIZE, 5.0))
    assert_close(posterior.mean, expected.mean + 5, tolerance)
    assert posterior.misfit == pytest.approx(expected.misfit, rel=tolerance)
