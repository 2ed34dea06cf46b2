"""The non-local test of the Laplace approximation of a field, for heavy tails and plateaus that the probes miss.

Each tested element is moved away from the mode on both sides, and the other coordinates follow their conditional mode.
The density along that path is integrated to a std, which is exact if the elements are independent. On a curved ridge
the path leaves the conditional mode and underestimates the std. So a small std rejects only if the path stays on it.
"""

from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_blocks
from bayescli.core.deadline import should_stop
from bayescli.inference.corrections.large_field_probes import FieldProber
from bayescli.linalg.operators import LinearOperator
from bayescli.solvers.gaussian.base import GaussianPosterior

# The largest acceptable ratio of the std along a path to the std that is written, or of the converse.
_MAX_STD_RATIO = 1.09
# The nodes in Laplace stds and the weights of the trapezoidal rule in k, for the distance 3 sinh(k / 3). The spacing
# is 1 std at the mode and 40% of the distance far from it.
_DISTANCES = 3 * np.sinh(np.arange(31) / 3)
_WEIGHTS = np.cosh(np.arange(31) / 3)
# A path ends at this energy above the mode's. A plateau there must span 7,000 stds to change a std by 3%.
_MAX_ENERGY = 28
# From a higher energy than this, a Newton step would only extrapolate to implausible arguments of the model.
_MAX_CORRECTED_ENERGY = 1e3
# In Laplace stds. Nearer than this, a path is straight. Beyond it, each node gets one Newton step.
_MIN_TAIL_DISTANCE = 3
# A path is on the conditional mode if its first Newton step is predicted to remove less than this fraction of the
# energy. A ridge that narrows a path by the largest acceptable ratio accounts for at least 0.16 of it.
_MAX_RELATIVE_DECREMENT = 0.03
# The gradients and the solves with the Laplace precision for the two paths of a Gaussian element.
_GRADIENTS_PER_ELEMENT = 14
_SOLVES_PER_ELEMENT = 7
# The cost in nanoseconds of the array operations on one coordinate for those two paths.
_COORDINATE_COST_NS = 1500
# At least this many elements are tested, whatever they cost.
_MIN_ELEMENT_COUNT = 4
# If not all are tested, they are ranked by the gradients at this many pairs of Laplace draws, scaled by this factor.
_SCREENING_DRAW_COUNT = 12
_SCREENING_SCALE = 5
# The number of elements in the arrays of one batch of paths.
_BATCH_ELEMENT_COUNT = 2**20


class FieldElements(NamedTuple):
    """The flat elements of all unknowns, with what the probes have shown of each."""

    # The derivative of the elements with respect to the coordinates.
    jacobians: list[LinearOperator]
    # The Laplace stds, which are NaN or 0 for an element that is not tested.
    stds: Array
    # The ratios of the stds that are written to the Laplace stds.
    std_ratios: Array
    # The size of the probes' correction, in stds.
    corrections: Array

    def compute_changes(self, deviations: Array) -> Array:
        """Return the change of each element for each row of `deviations` of the coordinates."""
        return np.hstack([jacobian.matvec(deviations) for jacobian in self.jacobians])

    def build_rows(self, indices: Array) -> Array:
        """Return the gradients of the elements `indices`, shaped (element, coordinate)."""
        boundaries = np.cumsum([jacobian.shape[0] for jacobian in self.jacobians])[:-1]
        parts = np.split(build_identity_rows(indices, self.stds.size), boundaries, axis=1)
        return np.sum([jacobian.rmatvec(part) for jacobian, part in zip(self.jacobians, parts, strict=True)], axis=0)


class TailTest:
    """Tests `elements` of the posterior of `prober`, whose Laplace approximation at the mode `point` is `gaussian`."""

    def __init__(self, prober: FieldProber, point: Array, gaussian: GaussianPosterior, elements: FieldElements) -> None:
        self._prober = prober
        self._point = point
        self._gaussian = gaussian
        self._elements = elements
        self._objective = prober.build_objective_without_direct_priors()
        (self._mode_energy,), (self._mode_gradient,) = self._objective.evaluate_with_gradients(point[None])

    def is_passed(self, deviations: Array, rng: np.random.Generator, budget_ns: float) -> bool:
        """Return whether each tested element's std matches its paths. `deviations` are Laplace draws minus the mode.

        If `budget_ns` does not cover all elements, the most suspect ones and a random sample are tested.
        """
        indices = np.flatnonzero(self._elements.stds > 0)
        element_cost_ns = (
            _GRADIENTS_PER_ELEMENT * self._objective.gradient_program.cost_ns
            + _SOLVES_PER_ELEMENT * self._gaussian.cost_ns
            + _COORDINATE_COST_NS * self._point.size
        )
        element_count = max(int(budget_ns / element_cost_ns), _MIN_ELEMENT_COUNT)
        if element_count < indices.size:
            indices = self._sort_by_priority(indices, deviations, rng)[:element_count]
        for span in iter_blocks(indices.size, 2 * self._point.size, _BATCH_ELEMENT_COUNT):
            path_stds, is_on_mode = self._compute_path_stds(self._elements.build_rows(indices[span]))
            ratios = path_stds / self._elements.std_ratios[indices[span]]
            if should_stop() or not np.all(ratios <= _MAX_STD_RATIO) or np.any(ratios[is_on_mode] < 1 / _MAX_STD_RATIO):
                return False
        return True

    def _sort_by_priority(self, indices: Array, deviations: Array, rng: np.random.Generator) -> Array:
        """Return `indices`, interleaving three orders: by the deficit of the gradient, by the correction, random."""
        deviations = _SCREENING_SCALE * deviations[:_SCREENING_DRAW_COUNT]
        deviations = np.vstack([deviations, -deviations])
        changes = self._elements.compute_changes(deviations)[:, indices]
        steps = self._elements.compute_changes(self._prober.compute_newton_steps(deviations))[:, indices]
        is_in_tail = (abs(changes) > _MIN_TAIL_DISTANCE * self._elements.stds[indices]) & np.isfinite(steps)
        # The fraction of the Gaussian's gradient that the posterior lacks, which is 1 on a plateau.
        deficits = np.divide(steps, changes, out=np.zeros(steps.shape), where=is_in_tail).max(axis=0)
        scores = np.array([deficits, self._elements.corrections[indices], rng.random(indices.size)])
        interleaved = np.argsort(-scores, axis=1, kind="stable").T.ravel()
        first_occurrences = np.unique(interleaved, return_index=True)[1]
        return indices[interleaved[np.sort(first_occurrences)]]

    def _compute_path_stds(self, rows: Array) -> tuple[Array, Array]:
        """Return the std along the paths of each functional in `rows`, and whether both are on the conditional mode.

        The unit is the functional's Laplace std.
        """
        columns = self._gaussian.apply_covariance(rows)
        stds = np.sqrt(np.sum(rows * columns, axis=1, keepdims=True))
        energies, decrements = self._compute_path_energies(
            np.vstack([rows / stds, -rows / stds]), np.vstack([columns / stds, -columns / stds])
        )
        is_on_mode = np.all(decrements.reshape(2, -1) < _MAX_RELATIVE_DECREMENT, axis=0)
        upper_energies, lower_energies = np.split(energies, 2)
        energies = np.hstack([lower_energies[:, 1:], upper_energies])
        distances = np.concatenate([-_DISTANCES[1:], _DISTANCES])
        masses = np.concatenate([_WEIGHTS[1:], _WEIGHTS]) * np.exp(energies.min(axis=1, keepdims=True) - energies)
        masses /= masses.sum(axis=1, keepdims=True)
        return np.sqrt(masses @ distances**2 - (masses @ distances) ** 2), is_on_mode

    def _compute_path_energies(self, rows: Array, directions: Array) -> tuple[Array, Array]:
        """Return the energies above the mode's, shaped (path, node), and each path's first relative Newton decrement.

        The energies are infinite beyond the end of a path.
        `rows` are functionals with a Laplace std of 1, and `directions` are their products with the covariance.
        """
        energies = np.full((len(rows), _DISTANCES.size), np.inf)
        energies[:, 0] = 0
        first_decrements = np.full(len(rows), np.inf)
        active = np.arange(len(rows))
        # A state is a deviation from the mode and its product with the precision of the direct priors.
        slopes = np.array([directions, self._prober.apply_prior_precision(directions, rows)])
        states = np.zeros(slopes.shape)
        for node_index in range(1, _DISTANCES.size):
            spacing = _DISTANCES[node_index] - _DISTANCES[node_index - 1]
            next_states = states + spacing * slopes
            if _DISTANCES[node_index] < _MIN_TAIL_DISTANCE:
                node_energies = self._compute_energies(next_states)
            else:
                next_states, node_energies, decrements = self._apply_newton_step(
                    next_states, rows[active], directions[active]
                )
                if _DISTANCES[node_index - 1] < _MIN_TAIL_DISTANCE:
                    first_decrements[active] = decrements
            energies[active, node_index] = node_energies
            max_energy = np.inf if _DISTANCES[node_index] < _MIN_TAIL_DISTANCE else _MAX_ENERGY
            is_active = node_energies < max_energy
            active = active[is_active]
            if not active.size or should_stop():
                break
            slopes = (next_states - states)[:, is_active] / spacing
            states = next_states[:, is_active]
        return energies, first_decrements

    def _compute_energies(self, states: Array) -> Array:
        """Return the energies above the mode's. They are infinite outside the bounds and where they are undefined."""
        return self._add_prior_energies(self._objective.evaluate(self._point + states[0]), states)

    def _add_prior_energies(self, energies: Array, states: Array) -> Array:
        """Add the direct priors, whose gradient at the mode cancels that of the other terms."""
        deviations, prior_products = states
        prior_energies = np.sum(deviations * (prior_products / 2 - self._mode_gradient), axis=1)
        return np.asarray(energies - self._mode_energy + prior_energies)

    def _apply_newton_step(self, states: Array, rows: Array, directions: Array) -> tuple[Array, Array, Array]:
        """Return `states` after a step that leaves `rows` constant, where it lowers the energy, and their energies.

        The third array is the fraction of the energy that the step is predicted to remove, or inf if it is undefined.
        """
        points = self._point + states[0]
        energies, gradients = self._objective.evaluate_with_gradients(
            np.clip(points, self._objective.lower, self._objective.upper)
        )
        energies = self._add_prior_energies(np.where(self._objective.contains(points), energies, np.inf), states)
        is_defined = np.isfinite(energies) & np.isfinite(gradients).all(axis=1)
        gradients = np.where(is_defined[:, None], gradients - self._mode_gradient + states[1], 0)
        gradients -= rows * np.sum(directions * gradients, axis=1, keepdims=True)
        steps = -self._gaussian.apply_covariance(gradients)
        decrements = np.where(is_defined, -np.sum(steps * gradients, axis=1) / 2 / abs(energies), np.inf)
        state_steps = np.array([steps, self._prober.apply_prior_precision(steps, -gradients)])
        next_states = np.where(energies[:, None] < _MAX_CORRECTED_ENERGY, states + state_steps, states)
        next_energies = self._compute_energies(next_states)
        is_lower = next_energies < energies
        return np.where(is_lower[:, None], next_states, states), np.minimum(next_energies, energies), decrements
