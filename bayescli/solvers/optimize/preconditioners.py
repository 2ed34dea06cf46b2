"""Preconditioners for Newton-CG: the prior covariance, or the diagonal of the Hessian in some basis."""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows
from bayescli.geometry.domain import Domain
from bayescli.linalg.bases import Basis, CosineBasis
from bayescli.linalg.conjugate_gradients import MatvecFunction
from bayescli.posterior.hessian_operator import HessianOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import MAX_FLAT_PRIOR_SIZE
from bayescli.solvers.preconditioners import BlockBasis, DiagonalPreconditioner

# "prior" uses every prior covariance that it can. "cosine" and "unit" use the diagonal in the cosine or standard basis.
PRECONDITIONER_NAMES = "prior", "cosine", "unit"
# A lower bound on the eigenvalues of the projected Hessian, after it is scaled to a unit diagonal.
_MIN_EIGENVALUE = 1e-8


def build_preconditioner(
    name: str,
    hessian: HessianOperator,
    implicit_priors: Sequence[ResidualBlock],
    domains: Sequence[Domain],
    rng: np.random.Generator,
) -> MatvecFunction:
    """Return a function that applies an approximate inverse Hessian to rows.

    `name` is one of `PRECONDITIONER_NAMES`, and `domains` are those of the consecutive blocks of coordinates.
    `implicit_priors` are the Gaussian priors whose covariance `NewtonCG` applies but never inverts. They are not part
    of `hessian`, and their elements are always preconditioned by their covariance.
    """
    size = sum(domain.size for domain in domains)
    candidates = list(implicit_priors)
    if name == "prior":
        candidates += reversed(hessian.blocks)
    priors = list(implicit_priors)
    is_uncovered = np.ones(size, bool)
    for term in candidates:
        if term.is_on_coordinates and is_uncovered[term.indices].all() and term.covariance.get_null_space() is not None:
            is_uncovered[term.indices] = False
            if term not in implicit_priors:
                priors.append(term)

    # The Hessian is inverted exactly on the null spaces of the priors, and on the elements without a prior covariance.
    # If there are more than `MAX_FLAT_PRIOR_SIZE` such elements, they use an estimate of its diagonal instead.
    directions = [np.zeros((0, size))]
    for term in priors:
        null_space = np.asarray(term.covariance.get_null_space())
        if len(null_space):
            directions.append(term.matrix.rmatvec(null_space))
    diagonal = None
    if is_uncovered.sum() > MAX_FLAT_PRIOR_SIZE:
        basis = BlockBasis(CosineBasis if name == "cosine" else Basis, domains)
        diagonal = DiagonalPreconditioner(basis, basis.estimate_diagonal(lambda: hessian.draw_probe(rng)))
    else:
        directions.append(build_identity_rows(np.flatnonzero(is_uncovered), size))
    subspace_factor = _invert_on_subspace(hessian, np.vstack(directions))

    def precondition(residuals: Array) -> Array:
        result = residuals @ subspace_factor.T @ subspace_factor
        if diagonal is not None:
            result += is_uncovered * diagonal(is_uncovered * residuals)
        for term in priors:
            result[:, term.indices] += term.scale**2 * term.covariance.matvec(residuals[:, term.indices])
        return result

    return precondition


def _invert_on_subspace(hessian: HessianOperator, directions: Array) -> Array:
    """Return R such that R.T @ R inverts `hessian`, with absolute eigenvalues, on the span of `directions`."""
    projected = directions @ hessian.matvec(directions).T if len(directions) else np.zeros((0, 0))
    scales = np.sqrt(np.where(projected.diagonal() != 0, abs(projected.diagonal()), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(projected / np.outer(scales, scales)))
    return (eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), _MIN_EIGENVALUE))).T / scales @ directions
