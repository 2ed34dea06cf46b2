"""A prior energy that is a convex quadratic is a Gaussian, and may have a closed form."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.covariance.dense import from_precision
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.graph import (
    Node,
    build_gradient,
    compute_max_degree,
    elementwise,
    find_variables,
    make_constant,
    make_variable,
    sort_topologically,
    substitute,
)
from bayescli.graph.linear import concatenate, flatten, reshape, split, take
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import LinearOperator, SelectionOperator, SparseOperator

# A Hessian of up to this many entries is formed as a dense array. A larger one must be sparse, or no larger than
# a few times a matrix that the energy itself holds.
_MAX_DENSE_ENTRIES = 5000**2
# Up to this many elements, a dense factorisation is faster than importing the sparse one.
_MAX_SMALL_SIZE = 1000
# The residual, relative to the largest slope at unit curvature, above which a slope is not due to rounding.
_SLOPE_TOLERANCE = 1e-10


def convert_to_gaussian(term: Term, x: Node) -> GaussianTerm | None:
    """Return the Gaussian that equals `term`, or None if it is not a convex quadratic in the vector `x`."""
    if not isinstance(term, EnergyTerm) or compute_max_degree([term.node], [x]) != 2:
        return None
    with np.errstate(all="ignore"):
        gaussian = _convert_sum_of_squares(term.node, x) or _convert_quadratic_form(term.node, x)
    if gaussian:
        gaussian.key = term.key
    return gaussian


def _convert_sum_of_squares(energy: Node, x: Node) -> GaussianTerm | None:
    """Read a weighted sum of squares off the graph. That needs no matrix, and no tolerance."""
    squares = [node for node in sort_topologically(energy) if _is_real_square(node)]
    if not squares:
        return None
    sizes = [node.size for node in squares]
    placeholder = make_variable((sum(sizes),))
    parts = split(placeholder, sizes)
    replacements = {node: reshape(part, node.shape) for node, part in zip(squares, parts, strict=True)}
    (outer,) = substitute([energy], replacements)
    if find_variables(outer) != {placeholder}:
        return None
    weights = build_gradient(outer, placeholder).value
    if weights is None or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        return None
    rows = np.flatnonzero(weights)
    residuals = take(concatenate([flatten(node.args[0]) for node in squares]), rows)
    std = 1 / np.sqrt(2 * weights[rows])
    offsets, jacobian = linearise(residuals, x, np.zeros(x.size))
    if not np.isfinite(offsets).all():
        return None
    # A prior on the coordinates themselves makes the data-space solvers applicable.
    if isinstance(jacobian, SelectionOperator) and np.all(jacobian.weights):
        columns = np.arange(x.size)[jacobian.column_index]
        if np.bincount(columns).max() == 1:
            return GaussianTerm(
                take(x, columns), -offsets / jacobian.weights, DiagonalCovariance(std / abs(jacobian.weights))
            )
    return GaussianTerm(residuals, np.zeros(rows.size), DiagonalCovariance(std))


def _is_real_square(node: Node) -> bool:
    is_square = node.op is elementwise.square or (node.op is elementwise.multiply and node.args[0] is node.args[1])
    return is_square and node.kind != "complex"


def _convert_quadratic_form(energy: Node, x: Node) -> GaussianTerm | None:
    """Convert any other quadratic through its Hessian. Each test is made at unit diagonal, and so in no units."""
    slope, hessian = linearise(build_gradient(energy, x), x, np.zeros(x.size))
    (value,) = substitute([energy], {x: make_constant(np.zeros(x.size))})
    matrix = _build_hessian(hessian, energy)
    if matrix is None or not np.isfinite(np.asarray(value.value)) or not np.isfinite(slope).all():
        return None
    used = np.flatnonzero((abs(matrix).sum(axis=1) != 0) | (slope != 0))
    matrix = matrix[used][:, used]
    slope = slope[used]
    diagonal = matrix.diagonal()
    if not (used.size and np.isfinite(abs(matrix).sum()) and diagonal.min() > 0):
        return None
    try:
        covariance = _factorise_precision(matrix)
        mean = covariance.matvec(-slope) if slope.any() else np.zeros(used.size)
    except SpecError:
        return None
    # A slope along a direction without curvature is no Gaussian.
    if slope.any() and not covariance.is_proper:
        scales = np.sqrt(diagonal)
        if not abs((matrix @ mean + slope) / scales).max() <= _SLOPE_TOLERANCE * abs(slope / scales).max():
            return None
    return GaussianTerm(take(x, used), mean, covariance)


def _build_hessian(hessian: LinearOperator, energy: Node) -> Array | None:
    """Return `hessian` as a sparse or a dense array, or None if it is too large for either."""
    size = hessian.shape[0]
    if size > _MAX_SMALL_SIZE and hessian.nonzeros_per_row < size / 2:
        return hessian.to_sparse()
    largest_array = max(node.size for node in sort_topologically(energy))
    return hessian.to_dense() if size**2 <= max(_MAX_DENSE_ENTRIES, 4 * largest_array) else None


def _factorise_precision(matrix: Array) -> Covariance:
    symmetric = (matrix + matrix.T) / 2
    if isinstance(symmetric, np.ndarray):
        return from_precision(symmetric)
    from bayescli.covariance.sparse_covariance import SparsePrecision

    return SparsePrecision(SparseOperator(symmetric))
