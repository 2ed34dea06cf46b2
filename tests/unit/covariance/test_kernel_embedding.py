"""Products and draws of a kernel that is large enough for circulant embedding."""

import numpy as np
from support import assert_close

from bayescli.covariance.kernels import KernelCovariance, build_matern_correlation
from bayescli.geometry.grid import Grid


def test_fft_product_and_factor_reproduce_the_kernel_entries(rng):
    grid = Grid.with_unit_cells((70, 61))
    kernel = KernelCovariance(build_matern_correlation(1.5), np.array([9.0, 4.0]), grid, rng.uniform(1, 2, grid.size))
    rows = np.eye(3, grid.size, 2000)
    expected = kernel.compute_block(np.arange(2000, 2003), np.arange(grid.size))
    assert_close(kernel.matvec(rows), expected)
    assert_close(kernel.colour(kernel.colour_adjoint(rows)), expected, 1e-5)
