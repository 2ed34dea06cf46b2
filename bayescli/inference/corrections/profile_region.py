"""The likelihood-ratio confidence regions of a batch of problems, and the quantities whose range over them is sought.

The profile-likelihood interval of a quantity is its range over the region in which the signed root of the deviance,
sqrt(2 (energy - minimum) / variance), is at most the critical value (Venzon and Moolgavkar, 1988).
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_blocks
from bayescli.graph import Node, Program, build_vjp, make_variable
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.basins import ERROR_MARGIN

# Points are evaluated in blocks whose largest array has about this many elements, and so stays in cache.
_BLOCK_ELEMENT_COUNT = 2**17
# A profile cannot be resolved if the normalised energy has a greater numerical error than this.
MAX_ENERGY_ERROR = 0.01
# Two minima whose normalised energies differ by less than this are images of each other under a symmetry of the model.
EQUIVALENT_ENERGY_DIFFERENCE = 1e-4


@dataclass(frozen=True)
class ConfidenceRegions:
    """The region around the minimum of `objective` for each problem. Every array has the problems on its first axis.

    A coordinate that no derivative depends on, such as the index of a problem under `each`, keeps its value.
    """

    objective: Objective
    # The minima, shaped (problem, coordinate), and the energies there.
    points: Array
    energies: Array
    # The estimated noise variance over the one that `objective` assumes, or 1 if the noise is specified.
    variances: Array
    # The half-width of the Wald interval in stds: a Gaussian quantile, or Student's for an estimated noise level.
    critical_values: Array
    # The principal axes of the Wald ellipsoid, shaped (problem, axis, coordinate). Each is one std long.
    axes: Array
    # Whether the objective is smooth at the minimum, and no bound is active there.
    is_regular: Array
    # The successively less smoothed versions of a nonsmooth `objective`, which are minimised in its place.
    smoothed_objectives: tuple[Objective, ...] = ()

    @cached_property
    def stds(self) -> Array:
        """The std of each coordinate under the Wald ellipsoid, or 1 for a constant coordinate."""
        stds = np.linalg.norm(self.axes, axis=1)
        return np.where(stds > 0, stds, 1)

    def select(self, problems: Array) -> ConfidenceRegions:
        """Return the regions of `problems`."""
        names = ("points", "energies", "variances", "critical_values", "axes", "is_regular")
        return replace(self, **{name: getattr(self, name)[problems] for name in names})

    def project_gradients(self, problems: Array, gradients: Array) -> Array:
        """Return the derivatives along the axes of `problems`, from the rows of `gradients`."""
        return gradients @ self.axes[0].T if len(self.axes) == 1 else np.matvec(self.axes[problems], gradients)

    def combine_axes(self, problems: Array, coefficients: Array) -> Array:
        """Return the combinations of the axes of `problems` with the rows of `coefficients`."""
        return coefficients @ self.axes[0] if len(self.axes) == 1 else np.vecmat(coefficients, self.axes[problems])

    def normalise_energies(self, problems: Array, energies: Array) -> Array:
        """Return how far `energies` are above the minima of `problems`, which is half the deviance."""
        return (energies - self.energies[problems]) / self.variances[problems]

    def select_minima(self, points: Array, heights: Array) -> tuple[Array, Array]:
        """Return the other minima that the intervals must cover, best first, and their number for each problem.

        `points`, shaped (problem, point, coordinate), have the normalised energies `heights`. An image of the estimate
        under a symmetry, such as an exchange of two components, is left out, and so are all but the nearest image of
        any other minimum. A problem with fewer minima than another is padded with its estimate.
        """
        distances = np.log1p(abs(points - self.points[:, None]) / self.stds[:, None]).sum(axis=2)
        is_candidate = (abs(heights) > EQUIVALENT_ENERGY_DIFFERENCE) & (
            heights < self.critical_values[:, None] ** 2 / 2
        )
        # A remote image, such as an alias at a phase of 1e13, differs from its original by rounding error.
        tolerances = np.full(heights.shape, EQUIVALENT_ENERGY_DIFFERENCE)
        if is_candidate.any():
            errors = self.objective.estimate_rounding_error(points[is_candidate])
            tolerances[is_candidate] += ERROR_MARGIN * errors / self.variances[is_candidate.nonzero()[0]]
            is_candidate &= abs(heights) > tolerances
        selected = [points[:, :0]]
        counts = np.zeros(len(points), int)
        while is_candidate.any():
            lowest = np.where(is_candidate, heights, np.inf).min(axis=1, keepdims=True)
            is_image = is_candidate & (heights <= lowest + tolerances)
            nearest = np.where(is_image, distances, np.inf).argmin(axis=1)
            is_found = is_image.any(axis=1)
            selected.append(np.where(is_found[:, None], points[np.arange(len(points)), nearest], self.points)[:, None])
            counts += is_found
            is_candidate &= ~is_image
        return np.concatenate(selected, axis=1), counts


@dataclass(frozen=True)
class LimitSearches:
    """Searches for one limit each: the maximum of `signs` times the `elements` of a quantity, for `problems`."""

    problems: Array
    elements: Array
    signs: Array

    def __len__(self) -> int:
        return len(self.problems)

    def select(self, indices: Array | slice) -> LimitSearches:
        """Return the searches at `indices`."""
        return LimitSearches(self.problems[indices], self.elements[indices], self.signs[indices])


@dataclass
class Limits:
    """The outcome of some `LimitSearches`. Every array has the searches on its first axis."""

    # The maximum of the signed element, which may be infinite. It is NaN if the search did not converge.
    values: Array
    # The last point of the search that is within the region, and its normalised energy.
    points: Array
    energies: Array

    def update(self, indices: Array | slice, source: Limits, mask: Array | slice = slice(None)) -> None:
        """Overwrite the searches `indices` with those of `source` that `mask` selects."""
        for field in fields(self):
            getattr(self, field.name)[indices] = getattr(source, field.name)[mask]


class ProfiledQuantity:
    """The vector `node` as a function of the coordinates `x`."""

    def __init__(self, node: Node, x: Node) -> None:
        self._node = node
        self._x = x
        self.size = node.size
        self._program = Program([x], [node])

    @cached_property
    def gradient_program(self) -> Program:
        """The program that computes the vector, and the gradient of its product with a vector of weights."""
        weights = make_variable(self._node.shape)
        return Program([self._x, weights], [self._node, build_vjp(self._node, self._x, weights)])

    def evaluate(self, points: Array) -> Array:
        """Return the vector at each row of `points`."""
        spans = iter_blocks(len(points), self._program.max_array_size, _BLOCK_ELEMENT_COUNT)
        return np.concatenate([np.zeros((0, self.size)), *(self._program(points[span])[0] for span in spans)])

    def evaluate_elements(self, searches: LimitSearches, points: Array) -> Array:
        """Return the signed element of each of `searches` at its row of `points`."""
        return searches.signs * self.evaluate(points)[np.arange(len(points)), searches.elements]

    def differentiate_elements(self, searches: LimitSearches, points: Array) -> tuple[Array, Array]:
        """Return the signed element of each of `searches` at its row of `points`, and its gradient."""
        values = np.empty(len(points))
        gradients = np.empty(points.shape)
        for span in iter_blocks(len(points), self.gradient_program.max_array_size, _BLOCK_ELEMENT_COUNT):
            elements = searches.elements[span]
            vectors, gradients[span] = self.gradient_program(points[span], build_identity_rows(elements, self.size))
            values[span] = vectors[np.arange(len(elements)), elements]
        return searches.signs * values, searches.signs[:, None] * gradients
