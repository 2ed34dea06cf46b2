"""The posterior covariance as a low-rank update of the prior covariance (Spantini et al., 2015).

The whitened data are projected onto the dominant eigenvectors of their signal covariance, and that smaller problem is
solved exactly. The discarded directions could only narrow the posterior, and no std by more than the factor
sqrt(1 + e), where e is the largest discarded eigenvalue.
"""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.linalg.low_rank import find_dominant_subspace
from bayescli.linalg.operators import DenseOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.gaussian.data_space import DataSpaceSolver


def solve_low_rank(
    system: LinearGaussianSystem, max_std_error: float, max_rank: int, rng: np.random.Generator
) -> tuple[GaussianPosterior, int, float] | None:
    """Return the approximate posterior, the rank of its update, and a bound on the relative excess of any std.

    Return None if that bound would exceed `max_std_error` at the rank `max_rank`.
    """
    operators = DataSpaceOperators(system)
    term_boundaries = np.cumsum([term.covariance.whitened_size for term in system.likelihood])[:-1]
    # The adjoint image of each direction that was visited, keyed by its bytes, so that none is computed twice.
    adjoint_images: dict[bytes, Array] = {}

    def predict_whitened(x: Array) -> Array:
        return np.hstack([term.whiten(term.matrix.matvec(x)) for term in system.likelihood])

    def apply_signal_covariance(directions: Array) -> Array:
        parts = zip(system.likelihood, np.split(directions, term_boundaries, axis=1), strict=True)
        images = np.asarray(sum(term.apply_precision_factor(part) for term, part in parts))
        adjoint_images.update(zip(map(np.ndarray.tobytes, directions), images, strict=True))
        return predict_whitened(operators.apply_prior_covariance(images))

    whitened_data = np.hstack([term.whiten(term.target) for term in system.likelihood])
    null_space = operators.build_prior_null_space()
    required_directions = predict_whitened(null_space) if len(null_space) else np.zeros((0, whitened_data.size))
    max_eigenvalue = (1 + max_std_error) ** 2 - 1
    subspace = find_dominant_subspace(apply_signal_covariance, required_directions, max_eigenvalue, max_rank, rng)
    if not subspace.max_remaining_eigenvalue <= max_eigenvalue:
        return None
    rank = len(subspace.basis)
    matrix = np.array([adjoint_images.pop(direction.tobytes()) for direction in subspace.basis])
    likelihood = ResidualBlock(DenseOperator(matrix), subspace.basis @ whitened_data, DiagonalCovariance(np.ones(rank)))
    projected_system = replace(system, likelihood=[likelihood])
    posterior = DataSpaceSolver(projected_system, rng).solve(projected_system.scales)
    return posterior, rank, (1 + subspace.max_remaining_eigenvalue) ** 0.5 - 1
