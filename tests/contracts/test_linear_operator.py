"""The contract of `LinearMap` and `LinearOperator`, for every implementation.

A new class fails `test_every_implementation_has_a_case` until `LINEAR_MAPS` or `OPERATORS` has an instance of it.
"""

import numpy as np
import pytest
from scipy import sparse
from support import assert_close, make_covariance
from support.implementations import find_implementations

from bayescli.covariance.dense import CholeskyCovariance
from bayescli.covariance.linear_maps import ColouringMap, WhiteningMap
from bayescli.forward.convolution import ConvolutionOperator
from bayescli.forward.heat import HeatPropagator
from bayescli.forward.linear_function import _FunctionOperator
from bayescli.geometry.grid import Grid
from bayescli.geometry.ray_integrals import RayIntegralOperator
from bayescli.graph import Program, make_variable, parse_formula
from bayescli.graph.black_box import FunctionBlackBox
from bayescli.graph.linear import LinearMap, flatten, reshape
from bayescli.linalg.bases import Basis, CosineBasis, FourierBasis, HalfCellSineBasis, SineBasis
from bayescli.linalg.gradient_operator import GradientOperator
from bayescli.linalg.jacobian import GraphOperator, linearise
from bayescli.linalg.operators import DenseOperator, ScaledOperator, SelectionOperator, SparseOperator
from bayescli.linalg.triangular import cholesky
from bayescli.pde.conduction import _ElementGradientOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.solvers.optimize.splitting import _WhitenedOperator

# Every operator acts on a flattened grid of this shape.
GRID_SHAPE = (5, 6)
SIZE = 30
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(7, SIZE))
SPARSE_MATRIX = sparse.csr_array(MATRIX * (RNG.random(MATRIX.shape) < 0.2))
COVARIANCE = CholeskyCovariance(cholesky(make_covariance(RNG, 7)), variance_inflation=1)
PSFS = {"asymmetric": RNG.uniform(0.1, 1, (2, 3)), "symmetric": np.outer([1, 3, 1], [2, 5, 2]) / 45}
SPECTRAL_BASES = [basis(GRID_SHAPE) for basis in (CosineBasis, SineBasis, HalfCellSineBasis, FourierBasis)]
BASES = [Basis(GRID_SHAPE), *SPECTRAL_BASES]


class AffineBlackBox(FunctionBlackBox):
    """An affine function with an adjoint, as a user may declare it."""

    is_matrix_free = True

    def __init__(self):
        super().__init__(lambda points: points @ MATRIX.T + 3, SIZE, len(MATRIX), cost_ns=100)

    def vjp(self, point, cotangents):
        return cotangents @ MATRIX


def build_graph_operator(text):
    vector = make_variable((SIZE,))
    return GraphOperator(flatten(parse_formula(text, {"f": reshape(vector, GRID_SHAPE)})), vector)


def build_ray_operator():
    starts, ends = RNG.uniform(0, 5, (2, 8, 2))
    return RayIntegralOperator(GRID_SHAPE, starts, ends, np.linalg.norm(ends - starts, axis=1))


OPERATORS = {
    "dense": DenseOperator(MATRIX, -1.5),
    "sparse": SparseOperator(SPARSE_MATRIX),
    "element gradients": _ElementGradientOperator(SPARSE_MATRIX),
    "multiple of the identity": SelectionOperator(SIZE, weights=-2.0),
    "diagonal": SelectionOperator(SIZE, weights=MATRIX[0]),
    "selection with repeats": SelectionOperator(SIZE, np.array([7, 2, 7]), np.array([1.0, -2, 3])),
    "scaled": ScaledOperator(ConvolutionOperator(GRID_SHAPE, PSFS["symmetric"], "reflect"), -3.0),
    "uniform gradient": GradientOperator(GRID_SHAPE, [np.array([0.5]), np.array([2.0])], 1.5),
    "nonuniform gradient": GradientOperator(GRID_SHAPE, [np.arange(1.0, 5), np.array([2.0])]),
    "sparse graph": build_graph_operator("diag(f[0]) * 2 + f[[1, 1, 0, 2, 3, 4]] * arange(6)"),
    "dense graph": build_graph_operator("cumsum(f, axis=1)"),
    "Fourier graph": build_graph_operator("stack([real(fft2(f)[:2]), imag(fft2(f)[:2])])"),
    "rays": build_ray_operator(),
    "user function": _FunctionOperator(AffineBlackBox()),
    "whitened": _WhitenedOperator(ResidualBlock(DenseOperator(MATRIX), np.zeros(7), COVARIANCE, 0.7)),
    **{
        f"{boundary} convolution, {name}": ConvolutionOperator(GRID_SHAPE, psf, boundary)
        for boundary in ("reflect", "zero", "periodic", "valid")
        for name, psf in PSFS.items()
    },
    **{
        f"heat, {basis.name}": HeatPropagator(Grid.with_unit_cells(GRID_SHAPE), basis, np.array([0.1, 0.4]))
        for basis in SPECTRAL_BASES
    },
}
LINEAR_MAPS = OPERATORS | {"whitening": WhiteningMap(COVARIANCE), "colouring": ColouringMap(COVARIANCE, 7)}
for_every_map = pytest.mark.parametrize("operator", LINEAR_MAPS.values(), ids=LINEAR_MAPS)
for_every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def compute_matrix(operator):
    return operator.matvec(np.eye(operator.shape[1])).T


def test_every_implementation_has_a_case():
    assert set(map(type, LINEAR_MAPS.values())) == find_implementations(LinearMap)


@for_every_map
def test_rmatvec_is_the_adjoint_of_matvec(operator, rng):
    x = rng.normal(size=operator.shape[1])
    y = rng.normal(size=operator.shape[0])
    assert operator.rmatvec(y) @ x == pytest.approx(y @ operator.matvec(x), rel=1e-10)


@for_every_map
def test_products_act_on_the_last_axis_of_a_batch(operator, rng):
    matrix = compute_matrix(operator)
    assert matrix.shape == operator.shape
    x = rng.normal(size=(2, 3, operator.shape[1]))
    y = rng.normal(size=(2, 3, operator.shape[0]))
    assert_close(operator.matvec(x), x @ matrix.T)
    assert_close(operator.rmatvec(y), y @ matrix)


@for_every_operator
def test_dense_sparse_and_scaled_forms_match_the_products(operator):
    matrix = compute_matrix(operator)
    assert 0 < operator.cost_ns < np.inf
    assert_close(operator.to_dense(), matrix)
    assert_close(operator.to_dense_rows(slice(1, 3)), matrix[1:3])
    assert_close(operator.scale_by(-0.5).to_dense(), -0.5 * matrix)
    if np.isfinite(operator.nonzeros_per_row):
        assert_close(operator.to_sparse().toarray(), matrix)


@for_every_operator
def test_spectrum_and_eigenvalues_match_the_dense_matrix(operator):
    matrix = compute_matrix(operator)
    for basis in BASES:
        vectors = basis.synthesise(np.eye(SIZE))
        spectrum = operator.get_spectrum(basis)
        if spectrum is not None:
            assert_close(vectors @ matrix.T @ matrix @ vectors.T, np.eye(SIZE) * spectrum)
        eigenvalues = operator.get_eigenvalues(basis)
        if eigenvalues is not None:
            assert_close(vectors @ matrix @ vectors.T, np.diag(eigenvalues))


@pytest.mark.parametrize(
    "name",
    ["multiple of the identity", "scaled", "uniform gradient", "Fourier graph", "periodic convolution, asymmetric"],
)
def test_diagonalisable_operator_reports_its_spectrum(name):
    assert any(OPERATORS[name].get_spectrum(basis) is not None for basis in BASES)


@for_every_operator
def test_linearisation_recovers_the_operator_from_a_graph(operator, rng):
    vector = make_variable((SIZE,))
    point = rng.normal(size=SIZE)
    product = operator.apply_to(vector)
    value, jacobian = linearise(product, vector, point)
    assert jacobian is operator
    assert_close(value, operator.matvec(point))
    assert_close(Program([vector], [product])(point)[0], value)
