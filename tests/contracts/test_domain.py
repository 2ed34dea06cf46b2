"""The contract of `Domain`, for every implementation."""

import numpy as np
import pytest
from support import assert_close
from support.implementations import find_implementations

from bayescli.geometry.domain import Domain, get_single_grid_shape
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import CosineBasis
from bayescli.solvers.preconditioners import BlockBasis

IMAGE = Grid((12, 9), np.array([[-1.0, 5.0], [2.0, 20.0]]))
EXAMPLES = {
    "line": Grid((7,), np.array([[3.0, 6.5]])),
    "image": IMAGE,
    "volume": Grid((3, 4, 5), np.array([[0.0, 1.5], [0.0, 8.0], [-1.0, 14.0]])),
    "subset": IMAGE.select_cells(np.flatnonzero(np.arange(IMAGE.size) % 5 != 2)),
}


@pytest.fixture(params=EXAMPLES)
def domain(request):
    return EXAMPLES[request.param]


def measure_spacings(domain):
    """Return the smallest distance between distinct coordinates along each axis."""
    return np.array([np.diff(np.unique(coordinates)).min() for coordinates in domain.points.T])


def test_every_implementation_has_an_example():
    assert {type(example) for example in EXAMPLES.values()} == find_implementations(Domain)


def test_each_element_has_a_distinct_finite_point(domain):
    assert domain.points.ndim == 2
    assert np.isfinite(domain.points).all()
    assert len(np.unique(domain.points, axis=0)) == len(domain.points) == domain.size


def test_grid_embedding_agrees_with_the_points(domain):
    if domain.grid_embedding is None:
        assert domain.grid_shape is None
        return
    shape, indices = domain.grid_embedding
    assert domain.grid_shape == (shape if indices is None else None)
    cell_indices = np.arange(np.prod(shape)) if indices is None else indices
    positions = np.column_stack(np.unravel_index(cell_indices, shape))
    assert_close(domain.points - domain.points[0], (positions - positions[0]) * measure_spacings(domain))


def test_gradient_is_exact_for_a_linear_function(domain, rng):
    gradient = domain.build_gradient(list(measure_spacings(domain)[:, None]))
    if gradient is None:
        return
    slopes = rng.uniform(1, 2, domain.points.shape[1])
    components = gradient.matvec(7 + domain.points @ slopes).reshape(slopes.size, -1)
    for component, slope in zip(components, slopes, strict=True):
        # A component is 0 where the domain ends.
        assert np.count_nonzero(component) > component.size / 2
        np.testing.assert_allclose(component[component != 0], slope)


def test_block_basis_preserves_the_elements(domain, rng):
    basis = BlockBasis(CosineBasis, [domain, domain])
    values = rng.normal(size=2 * domain.size)
    assert_close(basis.synthesise(basis.analyse(values)), values)


def test_only_one_full_grid_has_a_single_grid_shape(domain):
    assert get_single_grid_shape([domain]) == domain.grid_shape
    assert get_single_grid_shape([domain, domain]) is None
