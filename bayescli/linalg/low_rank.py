"""The dominant eigenspace of a positive semidefinite operator, by the block Lanczos method."""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.linalg.conjugate_gradients import MatvecFunction
from bayescli.linalg.triangular import symmetrise_lower

# The number of vectors that one iteration adds to the basis.
_BLOCK_SIZE = 16
# The decay of the eigenvalues is extrapolated only when the basis has more vectors than this.
_MIN_EXTRAPOLATION_RANK = 160
# The iteration is abandoned if the extrapolated rank exceeds `max_rank` by this factor.
_MAX_RANK_EXCESS = 3
# The lower bound of an eigenvalue ratio whose logarithm is taken.
_MIN_EIGENVALUE_RATIO = 1e-9


@dataclass
class DominantSubspace:
    """A subspace outside which an operator A is small."""

    # Orthonormal rows, shaped (rank, size).
    basis: Array
    # basis @ A @ basis.T
    projected_matrix: Array
    # An estimate of the largest eigenvalue of A on the orthogonal complement.
    max_remaining_eigenvalue: float


def find_dominant_subspace(
    matvec: MatvecFunction, initial_vectors: Array, min_eigenvalue: float, max_rank: int, rng: np.random.Generator
) -> DominantSubspace:
    """Extend a basis until the remaining eigenvalues are below the positive `min_eigenvalue`.

    The iteration ends early if about `max_rank` vectors would clearly not be enough. The basis spans the rows of
    `initial_vectors`. `matvec` receives each basis vector once and in order, as well as some other vectors.
    """
    size = initial_vectors.shape[1]
    capacity = min(max_rank + len(initial_vectors) + 2 * _BLOCK_SIZE, size)
    basis = np.empty((capacity, size))
    # Only the lower triangle is filled.
    projected_matrix = np.zeros((0, 0))
    rank = 0
    # The largest Ritz value of each block.
    block_eigenvalues: list[float] = []
    block = initial_vectors
    is_restart = False
    while rank < capacity:
        if is_restart or not len(block):
            # A Krylov space misses an eigenvalue whose multiplicity exceeds the block size.
            block = matvec(_orthonormalise(rng.standard_normal((_BLOCK_SIZE, size)), basis[:rank]))
        block = _orthonormalise(block[: capacity - rank], basis[:rank])
        vector_count = len(block)
        basis[rank : rank + vector_count] = block
        rank += vector_count
        block = matvec(block)
        projected_matrix = np.pad(projected_matrix, (0, vector_count))
        projected_matrix[-vector_count:] = block @ basis[:rank].T
        block_eigenvalues.append(float(np.linalg.eigvalsh(projected_matrix[-vector_count:, -vector_count:])[-1]))
        is_small = block_eigenvalues[-1] < min_eigenvalue / 2
        if is_small and is_restart:
            break
        if vector_count != _BLOCK_SIZE and rank < capacity:
            block = np.vstack([block, rng.standard_normal((_BLOCK_SIZE, size))])[:_BLOCK_SIZE]
        is_restart = is_small
        if not is_small and not _can_converge(block_eigenvalues, rank, min_eigenvalue, max_rank):
            break
    max_remaining_eigenvalue = 2 * max(block_eigenvalues[-1], 0.0) if rank < size else 0.0
    return DominantSubspace(basis[:rank], symmetrise_lower(projected_matrix), max_remaining_eigenvalue)


def _can_converge(block_eigenvalues: list[float], rank: int, min_eigenvalue: float, max_rank: int) -> bool:
    """Return whether the eigenvalues may reach `min_eigenvalue` in time, if they decay as a power of their index."""
    latest = block_eigenvalues[-1]
    decay_exponent = np.inf
    if rank > max(max_rank / _MAX_RANK_EXCESS, _MIN_EXTRAPOLATION_RANK):
        at_half_rank = max(block_eigenvalues[len(block_eigenvalues) // 2 - 2 :])
        decay_exponent = np.log(at_half_rank / latest) / np.log(2)
    required_log_decay = np.log(max(latest / min_eigenvalue, _MIN_EIGENVALUE_RATIO))
    return bool(decay_exponent * np.log(_MAX_RANK_EXCESS * max_rank / rank) > required_log_decay)


def _orthonormalise(rows: Array, basis: Array) -> Array:
    """Orthonormalise `rows` against `basis` and each other, twice because the first residual may be mostly rounding."""
    for _ in range(2):
        rows = np.linalg.qr((rows - rows @ basis.T @ basis).T)[0].T
    return rows
