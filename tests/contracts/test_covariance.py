"""Every `Covariance` agrees with dense algebra."""

import pkgutil
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

import numpy as np
import pytest
from scipy import linalg, sparse
from support import assert_close, make_covariance
from support.oracles import build_difference_matrix, build_grid_points, build_kernel_matrix

import bayescli.covariance
from bayescli.covariance import kernels
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.covariance.dense import DenseWhitening, from_covariance, from_precision, marginalise
from bayescli.covariance.differences import DifferenceCovariance
from bayescli.covariance.low_rank_update import LowRankUpdate
from bayescli.covariance.periodic import PeriodicCovariance
from bayescli.covariance.sparse_covariance import SparseCovariance, SparsePrecision, SparseWhitening
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import BASIS_BY_BOUNDARY
from bayescli.linalg.operators import SparseOperator

SIZE = 12
SHAPE = (3, 4)
RNG = np.random.default_rng(5)
STDS = RNG.uniform(0.5, 2, SIZE)
DENSE = make_covariance(RNG, SIZE)
TALL = RNG.normal(size=(SIZE + 3, SIZE))
WIDE = TALL[:5]
BANDED = np.diag(3 + STDS) - np.eye(SIZE, k=1) - np.eye(SIZE, k=-1)
POINTS = RNG.uniform(0, 4, (SIZE, 2))
LENGTHS = np.array([1.5, 0.8])


@dataclass
class Case:
    """An implementation, with the dense covariance or precision that it represents."""

    operator: Covariance
    covariance: np.ndarray | None = None
    precision: np.ndarray | None = None

    def __post_init__(self):
        if self.precision is None and self.operator.can_whiten:
            self.precision = np.linalg.inv(self.covariance)
        if self.covariance is None and np.linalg.matrix_rank(self.precision) == len(self.precision):
            self.covariance = np.linalg.inv(self.precision)


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    """Use the error state of a solve, in which the Matérn function may take the log of a distance of 0."""
    with np.errstate(all="ignore"):
        yield


def make_sparse_operator(matrix):
    return SparseOperator(sparse.csr_array(matrix))


def make_kernel_case(geometry, points, nu):
    operator = kernels.KernelCovariance(kernels.build_matern_correlation(nu), LENGTHS, geometry, STDS)
    return Case(operator, build_kernel_matrix(points, "matern", LENGTHS, nu) * np.outer(STDS, STDS))


def make_difference_case(boundary, order):
    differences = build_difference_matrix(SHAPE, boundary) / 0.5
    precision = np.linalg.matrix_power(differences.T @ differences, order)
    return Case(DifferenceCovariance(SHAPE, [np.array([0.5])] * 2, order, boundary), precision=precision)


def make_free_boundary_case():
    second_differences = np.diff(np.eye(SIZE), 2, axis=0) / 0.5**2
    operator = DifferenceCovariance((SIZE,), [np.array([0.5])], 2, "free")
    return Case(operator, precision=second_differences.T @ second_differences)


def make_periodic_case():
    correlation = kernels.build_matern_correlation(0.5)
    kernel = kernels.KernelCovariance(correlation, np.array([0.7]), Grid.with_unit_cells((SIZE,)), np.full(SIZE, 2.0))
    operator = PeriodicCovariance(kernel)
    lags = np.arange(operator.size)
    return Case(operator, 4 * linalg.circulant(np.exp(-lags / 0.7) + np.exp((lags - operator.size) / 0.7)))


CASE_BUILDERS = {
    "diagonal": lambda: Case(DiagonalCovariance(STDS), np.diag(STDS**2)),
    "scaled_identity": lambda: Case(DiagonalCovariance(np.full(SIZE, 0.3)), 0.09 * np.eye(SIZE)),
    "dense_covariance": lambda: Case(from_covariance(DENSE), DENSE),
    "singular_covariance": lambda: Case(from_covariance(WIDE.T @ WIDE), WIDE.T @ WIDE),
    "dense_precision": lambda: Case(from_precision(DENSE), precision=DENSE),
    "singular_precision": lambda: Case(from_precision(WIDE.T @ WIDE), precision=WIDE.T @ WIDE),
    "dense_whitening": lambda: Case(DenseWhitening(TALL), precision=TALL.T @ TALL),
    "sparse_covariance": lambda: Case(SparseCovariance(make_sparse_operator(BANDED)), BANDED),
    "sparse_precision": lambda: Case(SparsePrecision(make_sparse_operator(BANDED)), precision=BANDED),
    "sparse_whitening": lambda: Case(SparseWhitening(make_sparse_operator(BANDED)), precision=BANDED @ BANDED),
    "kernel_on_grid": lambda: make_kernel_case(Grid.with_unit_cells(SHAPE), build_grid_points(SHAPE), 1.5),
    "kernel_at_points": lambda: make_kernel_case(POINTS, POINTS, 0.8),
    "periodic_embedding": make_periodic_case,
    "low_rank_update": lambda: Case(LowRankUpdate(from_covariance(DENSE), 0.5, WIDE), 0.25 * DENSE + WIDE.T @ WIDE),
    "differences_free": make_free_boundary_case,
} | {
    f"differences_{boundary}_{order}": partial(make_difference_case, boundary, order)
    for boundary in ("reflect", "zero", "periodic")
    for order in (1, 2)
}


@cache
def get_case(name):
    return CASE_BUILDERS[name]()


@pytest.fixture(params=CASE_BUILDERS)
def case(request):
    return get_case(request.param)


def find_subclasses(base):
    return set(base.__subclasses__()).union(*map(find_subclasses, base.__subclasses__()))


def test_every_implementation_has_a_case():
    for module in pkgutil.iter_modules(bayescli.covariance.__path__, "bayescli.covariance."):
        import_module(module.name)
    assert find_subclasses(Covariance) == {type(get_case(name).operator) for name in CASE_BUILDERS}


def test_whitening_factorises_the_precision(case):
    operator = case.operator
    identity = np.eye(operator.size)
    if case.precision is None:
        assert operator.is_ill_conditioned
        return
    whitening = operator.whiten(identity).T
    assert_close(operator.whiten_adjoint(np.eye(operator.whitened_size)), whitening)
    assert_close(whitening.T @ whitening, case.precision)
    assert_close(operator.solve(identity), case.precision)
    assert_close(np.tril(operator.build_precision()), np.tril(case.precision))
    if np.isfinite(operator.nonzeros_per_row):
        assert_close(operator.build_sparse_precision().toarray(), case.precision)


def test_colouring_factorises_the_covariance_or_a_generalised_inverse(case):
    operator = case.operator
    identity = np.eye(operator.size)
    colouring = operator.colour_adjoint(identity)
    assert_close(operator.colour(np.eye(operator.latent_size)).T, colouring)
    covariance = colouring @ colouring.T
    assert_close(operator.matvec(identity), covariance)
    assert_close(operator.compute_variances(), covariance.diagonal(), 1e-8)
    if case.covariance is None:
        precision_factor = case.precision @ colouring
        assert_close(precision_factor @ precision_factor.T, case.precision)
    else:
        assert_close(covariance, case.covariance)


def test_rank_null_space_and_normaliser_match_the_precision(case):
    operator = case.operator
    if case.precision is None:
        return
    rank = np.linalg.matrix_rank(case.precision)
    assert operator.rank == rank
    assert operator.is_proper == (rank == operator.size)
    null_space = operator.get_null_space()
    if null_space is not None:
        assert null_space.shape == (operator.size - rank, operator.size)
        np.testing.assert_allclose(null_space @ case.precision, 0, atol=1e-9)
    assert operator.compute_log_normaliser(3) - operator.compute_log_normaliser(1) == pytest.approx(-rank * np.log(3))
    if operator.is_proper:
        assert operator.log_determinant == pytest.approx(-np.linalg.slogdet(case.precision)[1])


def test_spectrum_holds_the_eigenvalues_of_the_precision(case):
    operator = case.operator
    for basis_type in BASIS_BY_BOUNDARY.values():
        basis = basis_type(getattr(operator, "shape", (operator.size,)))
        spectrum = operator.get_spectrum(basis)
        if spectrum is not None:
            assert_close(basis.synthesise(spectrum * basis.analyse(np.eye(operator.size))), case.precision)


def test_operators_accept_batch_axes(case, rng):
    operator = case.operator
    vectors = rng.normal(size=(2, 3, operator.size))
    for apply in [operator.matvec, operator.colour_adjoint, *([operator.whiten] if operator.can_whiten else [])]:
        assert_close(apply(vectors)[1, 2], apply(vectors[1, 2]))


def test_draws_and_marginals_have_the_covariance(case, rng):
    if case.covariance is None:
        return
    draw_count = 5000
    draws = case.operator.draw(rng, draw_count)
    variances = case.covariance.diagonal()
    standard_errors = np.sqrt((np.outer(variances, variances) + case.covariance**2) / draw_count)
    assert np.all(abs(draws.T @ draws / draw_count - case.covariance) < 5 * standard_errors)
    indices = np.array([1, 4, 9])
    assert_close(marginalise(case.operator, indices).matvec(np.eye(3)), case.covariance[np.ix_(indices, indices)])


@pytest.mark.parametrize("geometry", [Grid.with_unit_cells(SHAPE), build_grid_points(SHAPE)], ids=["grid", "points"])
def test_matrix_free_kernel_matches_the_dense_kernel(monkeypatch, geometry):
    monkeypatch.setattr(kernels, "MAX_DENSE_MATVEC_SIZE", 0)
    monkeypatch.setattr(kernels, "MAX_STORED_SIZE", 0)
    case = make_kernel_case(geometry, build_grid_points(SHAPE), 1.5)
    assert_close(case.operator.matvec(np.eye(SIZE)), case.covariance)
    assert_close(case.operator.colour(case.operator.colour_adjoint(np.eye(SIZE))), case.covariance, 1e-5)
