"""A preconditioner for point observations of a field with a kernel prior, after Vecchia (1988).

The data are put in a random order, and each is conditioned on its nearest predecessors only. The inverse of the
preconditioner is then U.T @ U, where row i of the sparse triangular matrix U whitens datum i given those neighbours.
"""

from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.covariance.kernels import KernelCovariance
from bayescli.linalg.operators import SparseArray, multiply_sparse
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.preconditioners import Preconditioner

_NEIGHBOUR_COUNT = 30
_MIN_DATA_COUNT = 10 * _NEIGHBOUR_COUNT
# The search tree is rebuilt each time the number of data in it has grown by this factor.
_TREE_GROWTH_FACTOR = 1.3
# This fraction of the prior variance is added to each diagonal, so that every local covariance is invertible.
_RELATIVE_JITTER = 1e-12
# The number of elements in one block of local covariance matrices.
_BLOCK_ELEMENTS = 2**18


class VecchiaApproximation:
    """The ordering and neighbours of data that each observe one element of a kernel prior.

    `matrix` holds the columns of the forward model for the prior with the index `prior_index`. Other unknowns are
    ignored.
    """

    def __init__(
        self, prior_index: int, matrix: SparseArray, kernel: KernelCovariance, rng: np.random.Generator
    ) -> None:
        self._prior_index = prior_index
        self._kernel = kernel
        self._order = rng.permutation(matrix.shape[0])
        observed_indices = np.rint(abs(matrix.sign()) @ np.arange(kernel.size)).astype(int)[self._order]
        self._signal_stds = matrix.sum(axis=1)[self._order] * kernel.std[observed_indices]
        # The points must not depend on the overall length. Otherwise ties between neighbours would break differently,
        # and the marginal likelihood would be discontinuous in it.
        self._points = kernel.points[observed_indices] / (kernel.length / kernel.length[0])

    @cached_property
    def _neighbourhoods(self) -> Array:
        """For each datum, the indices of its neighbours followed by its own. An absent neighbour is -1."""
        from scipy.spatial import KDTree

        data_count = len(self._points)
        parts = []
        start = 0
        while start < data_count:
            stop = min(max(int(_TREE_GROWTH_FACTOR * start), 2 * _NEIGHBOUR_COUNT), data_count)
            nearest = KDTree(self._points[:stop]).query(self._points[start:stop], 2 * _NEIGHBOUR_COUNT, workers=-1)[1]
            nearest[nearest >= np.arange(start, stop)[:, None]] = -1
            predecessor_columns = np.argsort(nearest < 0, kind="stable")[:, :_NEIGHBOUR_COUNT]
            parts.append(np.take_along_axis(nearest, predecessor_columns, axis=1))
            start = stop
        return np.column_stack([np.vstack(parts), np.arange(data_count)])

    def build_preconditioner(self, system: LinearGaussianSystem) -> Preconditioner:
        """Return the preconditioner of the data covariance at the scales of `system`."""
        from scipy import sparse

        noise_variances = DataSpaceOperators(system).compute_noise_variances()[self._order]
        signal_stds = system.priors[self._prior_index].scale * self._signal_stds

        def compute_whitening_rows(block: slice) -> Array:
            indices = self._neighbourhoods[block]
            squared_offsets = ((axis[indices][:, None] - axis[indices][..., None]) ** 2 for axis in self._points.T)
            distances = np.sqrt(sum(squared_offsets))
            stds = np.where(indices < 0, 0, signal_stds[indices])
            covariances = stds[:, None] * self._kernel.correlation(distances / self._kernel.length[0]) * stds[..., None]
            np.einsum("kii->ki", covariances)[...] += noise_variances[indices] + _RELATIVE_JITTER * stds**2
            precision_rows = np.linalg.solve(covariances, np.eye(_NEIGHBOUR_COUNT + 1)[-1])
            return precision_rows / np.sqrt(precision_rows[:, -1:])

        blocks = iter_blocks(len(noise_variances), _NEIGHBOUR_COUNT**2, _BLOCK_ELEMENTS)
        entries = np.concatenate(map_in_threads(compute_whitening_rows, blocks))
        is_present = self._neighbourhoods >= 0
        # The triangular solver of SciPy 1.17.0 accepts only 32-bit indices.
        row_indices = np.nonzero(is_present)[0].astype(np.intc)
        column_indices = self._neighbourhoods[is_present].astype(np.intc)
        factor = sparse.csr_array((entries[is_present], (row_indices, column_indices)))
        return _VecchiaPreconditioner(factor, self._order)


def find_vecchia_approximation(system: LinearGaussianSystem, rng: np.random.Generator) -> VecchiaApproximation | None:
    """Return the approximation for the first kernel prior that is observed pointwise, if there are enough data."""
    if system.data_count < _MIN_DATA_COUNT:
        return None
    matrix = DataSpaceOperators(system).pointwise_matrix
    if matrix is None:
        return None
    for prior_index, term in enumerate(system.priors):
        if isinstance(term.covariance, KernelCovariance):
            columns = matrix[:, term.indices]
            if np.diff(columns.indptr).max() == 1:
                return VecchiaApproximation(prior_index, columns, term.covariance, rng)
    return None


class _VecchiaPreconditioner(Preconditioner):
    """The inverse of U.T @ U, where `factor` is U, which is lower triangular for the data in the order `order`."""

    name = "nearest neighbours"

    def __init__(self, factor: SparseArray, order: Array) -> None:
        self._factor = factor
        self._inverse_order = np.argsort(order)
        self._whitening = factor[self._inverse_order][:, self._inverse_order]
        self.size = len(order)
        self.log_determinant = -2 * float(np.log(factor.diagonal()).sum())

    @override
    def __call__(self, x: Array) -> Array:
        return multiply_sparse(self._whitening.T, multiply_sparse(self._whitening, x))

    @override
    def draw_probes(self, rng: np.random.Generator, count: int) -> Array:
        from scipy.sparse.linalg import spsolve_triangular

        return spsolve_triangular(self._factor, rng.choice([-1.0, 1.0], (self.size, count)))[self._inverse_order].T
