"""A feasibility check for likelihoods, such as Poisson's, whose mean must be nonnegative."""

import numpy as np

from bayescli.core.arrays import Array, describe_first_index
from bayescli.core.errors import SpecError
from bayescli.distributions.potentials import Potential
from bayescli.graph import compute_max_degree, substitute
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.coordinates import Coordinates
from bayescli.problem import Problem

# The number of suspect data that are examined. Each costs one row of the Jacobian.
_MAX_EXAMINED_ROWS = 20
# A value below this fraction of its reference magnitude is a rounding error in place of 0.
_ROUNDING_TOLERANCE = 1e-12


def check_mean_feasibility(counts: Array, potential: Potential, problem: Problem) -> None:
    """Raise a `SpecError` if the bounds keep the mean of a datum outside the nonnegative domain of `potential`."""
    observed_index = _find_infeasible_datum(potential, problem)
    if observed_index is None:
        return
    infeasible_mask = np.zeros(counts.shape, bool)
    infeasible_mask.flat[np.flatnonzero(~np.isnan(counts))[observed_index]] = True
    raise SpecError(
        f"the mean of the count{describe_first_index(infeasible_mask)} cannot be positive anywhere within the bounds. "
        "Check the model's sign and its rows of zeros, or add a `background`.",
        "forward",
    )


def _find_infeasible_datum(potential: Potential, problem: Problem) -> int | None:
    """Return the index of a datum whose mean is linear in the unknowns, and infeasible even at its maximum."""
    coordinates = Coordinates(list(problem.unknowns.values()), [], problem.order)
    (mean,) = substitute([potential.argument], coordinates.declared)
    if compute_max_degree([mean], [coordinates.x]) > 1 or not coordinates.x.size:
        return None
    point = np.clip(1, coordinates.lower, coordinates.upper)
    means, jacobian = linearise(mean, coordinates.x, point)
    must_be_positive = potential.strictly_positive_mask
    split_indices = np.cumsum([domain.size for domain in coordinates.domains])[:-1]
    suspect_indices = np.flatnonzero(np.where(must_be_positive, means <= 0, means < 0))
    for index in suspect_indices[:_MAX_EXAMINED_ROWS]:
        gradient = jacobian.to_dense_rows(slice(index, index + 1))[0]
        # A transform leaves rounding errors in place of zeros. Only the entries of one unknown have a common unit.
        gradient = np.concatenate([_drop_rounding_errors(block) for block in np.split(gradient, split_indices)])
        maximiser = np.where(gradient > 0, coordinates.upper, np.where(gradient < 0, coordinates.lower, point))
        max_mean = means[index] + gradient @ (maximiser - point)
        if max_mean < 0 or (must_be_positive[index] and max_mean <= _ROUNDING_TOLERANCE * abs(means[index])):
            return int(index)
    return None


def _drop_rounding_errors(values: Array) -> Array:
    return np.where(abs(values) > _ROUNDING_TOLERANCE * abs(values).max(), values, 0)
