"""The operators of a system in data space: the forward model A, the noise covariance N and the prior covariance G.

G is only ever applied to vectors, never inverted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, Shape, build_identity_rows, compute_squared_norms, iter_blocks, iter_slices
from bayescli.core.progress import ProgressCallback
from bayescli.covariance.dense import from_covariance
from bayescli.covariance.kernels import KernelCovariance
from bayescli.linalg.operators import SparseArray
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem

# A forward model counts as pointwise if no row has more nonzero entries than this.
_MAX_POINTWISE_NONZEROS = 5
# In elements. A kernel's entries are evaluated directly from this size on. If the kernel has FFT products, then the
# number of observed elements must also be below the second limit.
_MIN_DIRECT_KERNEL_SIZE = 1000
_MAX_DIRECT_OBSERVED_COUNT = 8000
# The number of a kernel's entries that are evaluated at once.
_KERNEL_BLOCK_ELEMENTS = 2**22
# The elements in one block of products with G. Transforms are fastest on blocks that fit in the processor's cache,
# and dense matrices on large blocks, for which they are read less often.
_TRANSFORM_BLOCK_ELEMENTS = 2**17
_DENSE_BLOCK_ELEMENTS = 2**23
# A covariance that costs less than this for each element is taken to be a transform.
_MAX_TRANSFORM_NS_PER_ELEMENT = 200
# The number of parts into which the variance reduction is split for the threads.
_MAX_PART_COUNT = 16


@dataclass
class _ObservedKernel:
    """A kernel prior under a pointwise forward model."""

    kernel: KernelCovariance
    # The kernel's elements that some datum depends on, and the columns of A for those.
    indices: Array
    matrix: SparseArray


class DataSpaceOperators:
    """The operators A, N and G of `system`, for all data concatenated. Their arguments may have batch axes."""

    def __init__(self, system: LinearGaussianSystem) -> None:
        self.system = system
        data_slices = iter_slices(term.target.size for term in system.likelihood)
        # Each likelihood term, with the slice of its data.
        self.observations = list(zip(system.likelihood, data_slices, strict=True))

    def matvec(self, x: Array) -> Array:
        """Return A x."""
        return np.concatenate([term.matrix.matvec(x) for term in self.system.likelihood], axis=-1)

    def rmatvec(self, y: Array) -> Array:
        """Return A' y."""
        first, *others = (term.matrix.rmatvec(y[..., data_slice]) for term, data_slice in self.observations)
        return sum(others, first)

    def apply_noise_covariance(self, y: Array) -> Array:
        """Return N y."""
        parts = [term.scale**2 * term.covariance.matvec(y[..., data_slice]) for term, data_slice in self.observations]
        return np.concatenate(parts, axis=-1)

    def apply_prior_covariance(self, x: Array) -> Array:
        """Return G x, where G is 0 on the null space of the prior precision."""
        return self.assemble_prior_parts(
            x.shape[:-1], lambda term: term.scale**2 * term.covariance.matvec(x[..., term.indices])
        )

    def apply_data_covariance(self, y: Array) -> Array:
        """Return (A G A' + N) y."""
        return self.matvec(self.apply_prior_covariance(self.rmatvec(y))) + self.apply_noise_covariance(y)

    def compute_noise_variances(self) -> Array:
        """Return the diagonal of N."""
        return np.concatenate([term.scale**2 * term.covariance.compute_variances() for term in self.system.likelihood])

    def draw_noise(self, rng: np.random.Generator, count: int) -> Array:
        """Return draws with covariance N, shaped (count, data count)."""
        parts = [term.scale * term.covariance.draw(rng, count) for term in self.system.likelihood]
        return np.concatenate(parts, axis=-1)

    def assemble_prior_parts(self, batch_shape: Shape, compute_part: Callable[[ResidualBlock], Array]) -> Array:
        """Return an array over all elements that holds `compute_part(prior)` at each prior's elements, else 0."""
        priors = self.system.priors
        if len(priors) == 1 and isinstance(priors[0].indices, slice):
            return compute_part(priors[0])
        assembled = np.zeros((*batch_shape, self.system.size))
        for term in priors:
            assembled[..., term.indices] = compute_part(term)
        return assembled

    def build_prior_null_space(self) -> Array:
        """Return rows that span the directions that no prior constrains."""
        parts = [build_identity_rows(np.asarray(self.system.flat_prior_indices), self.system.size)]
        for term in self.system.priors:
            null_space = np.asarray(term.covariance.get_null_space())
            if len(null_space):
                parts.append(term.matrix.rmatvec(null_space))
        return np.vstack(parts)

    @cached_property
    def pointwise_matrix(self) -> SparseArray | None:
        """A as a sparse matrix, or None unless each datum depends on only a few elements."""
        if any(term.matrix.nonzeros_per_row > _MAX_POINTWISE_NONZEROS for term in self.system.likelihood):
            return None
        from scipy import sparse

        return sparse.vstack([term.matrix.to_sparse() for term in self.system.likelihood], format="csr")

    def build_signal_covariance(self, prior: ResidualBlock, progress: ProgressCallback) -> Array:
        """Return the dense matrix A G A' for one prior at a scale of 1."""
        observed = self._find_observed_kernel(prior)
        if observed:
            matrix = observed.matrix
            half_product = matrix @ observed.kernel.compute_block(observed.indices, observed.indices)
            return np.ascontiguousarray(matrix @ half_product.T)
        data_count = self.system.data_count
        covariance = np.empty((data_count, data_count))

        def fill_block(row_block: tuple[ResidualBlock, slice, slice]) -> None:
            term, data_slice, block = row_block
            rows = prior.covariance.matvec(term.matrix.to_dense_rows(block)[:, prior.indices])
            covariance[data_slice][block] = self.matvec(prior.matrix.rmatvec(rows))
            progress("forming the covariance of the data", (data_slice.start + block.stop) / data_count)

        row_blocks = [
            (term, data_slice, block)
            for term, data_slice in self.observations
            for block in iter_blocks(term.target.size, self.system.size, _choose_block_elements(prior))
        ]
        map_in_threads(fill_block, row_blocks)
        return covariance

    def build_signal_root(self, prior: ResidualBlock) -> Array:
        """Return a matrix B with a row for each datum, such that B B' is A G A' for one prior at a scale of 1."""
        observed = self._find_observed_kernel(prior)
        if observed:
            # A root of the whole kernel may need a periodic grid that is thousands of times as large.
            marginal = from_covariance(observed.kernel.compute_block(observed.indices, observed.indices))
            return marginal.colour_adjoint(observed.matrix.toarray())
        return prior.covariance.colour_adjoint(self.rmatvec(np.eye(self.system.data_count))[:, prior.indices])

    def compute_variance_reduction(self, prior: ResidualBlock, inverse_factor: Array) -> Array:
        """Return the diagonal of G A' R' R A G on the elements of `prior`, where R is `inverse_factor`."""
        size = prior.target.size
        observed = self._find_observed_kernel(prior)
        if observed:
            gains = inverse_factor @ observed.matrix
            indices = np.arange(size)
            parts = [
                compute_squared_norms(observed.kernel.compute_block(indices[block], observed.indices) @ gains.T)
                for block in iter_blocks(size, observed.indices.size, _KERNEL_BLOCK_ELEMENTS)
            ]
            return prior.scale**4 * np.concatenate(parts)

        def compute_contribution(rows: Array) -> Array:
            blocks = iter_blocks(len(rows), size, _choose_block_elements(prior))
            images = (self.rmatvec(rows[block])[:, prior.indices] for block in blocks)
            return np.asarray(sum(compute_squared_norms(prior.covariance.matvec(image).T) for image in images))

        row_groups = np.array_split(inverse_factor, min(_MAX_PART_COUNT, len(inverse_factor)))
        return prior.scale**4 * np.asarray(sum(map_in_threads(compute_contribution, row_groups)))

    def _find_observed_kernel(self, prior: ResidualBlock) -> _ObservedKernel | None:
        """Return the kernel of `prior` if evaluating its entries is cheaper than multiplying by it."""
        kernel = prior.covariance
        if not isinstance(kernel, KernelCovariance) or kernel.size < _MIN_DIRECT_KERNEL_SIZE:
            return None
        if self.pointwise_matrix is None:
            return None
        matrix = self.pointwise_matrix[:, prior.indices]
        indices = np.unique(matrix.indices)
        if indices.size >= _MAX_DIRECT_OBSERVED_COUNT and kernel.uses_fft:
            return None
        return _ObservedKernel(kernel, indices, matrix[:, indices])


def _choose_block_elements(prior: ResidualBlock) -> int:
    is_transform = prior.covariance.cost_ns < _MAX_TRANSFORM_NS_PER_ELEMENT * prior.target.size
    return _TRANSFORM_BLOCK_ELEMENTS if is_transform else _DENSE_BLOCK_ELEMENTS
