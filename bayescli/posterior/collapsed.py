"""The marginal posterior of some unknowns, with those that are conditionally linear and Gaussian integrated out."""

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.distributions.terms import EnergyTerm, GaussianTerm
from bayescli.graph import Node, Program, build_jvp, compute_max_degree, find_variables, make_variable
from bayescli.graph.black_box import FunctionBlackBox
from bayescli.graph.black_box_op import apply_black_box
from bayescli.graph.linear import concatenate, reshape
from bayescli.posterior.objective import Objective, build_energy
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem

# The fixed cost of one evaluation of the marginal energy, in nanoseconds.
_OVERHEAD_NS = 3000
# The fixed cost of one batch, apart from that of the graphs, as an equivalent number of NumPy calls.
_OVERHEAD_CALL_COUNT = 150
# The number of Jacobian entries that are computed at a time, which bounds temporary memory.
_BATCH_ELEMENT_COUNT = 2**18
# A column of the Jacobian depends on the earlier ones if less than this fraction of its norm is orthogonal to them.
_RANK_TOLERANCE = 1e-11


def find_linear_unknowns(problem: Problem) -> set[Node]:
    """Return unbounded unknowns that are jointly linear and Gaussian conditional on the rest.

    The selection is greedy, and tries the largest unknowns first.
    """
    gaussian_terms = [term for term in problem.terms if isinstance(term, GaussianTerm)]
    excluded = find_variables(*(term.node for term in problem.terms if isinstance(term, EnergyTerm)))
    excluded |= find_variables(*(node for term in gaussian_terms for node in term.scale_nodes))
    excluded |= find_variables(*(term.normaliser for term in problem.terms if term.normaliser))
    selected: set[Node] = set()
    for unknown in sorted(problem.unknowns.values(), key=lambda unknown: -unknown.node.size):
        if unknown.node in excluded or unknown.is_bounded:
            continue
        if compute_max_degree([term.node for term in gaussian_terms], selected | {unknown.node}) <= 1:
            selected.add(unknown.node)
    return selected


class CollapsedPosterior:
    """The marginal `objective` of `posterior.scale_coordinates`, with the coordinates `posterior.x` integrated out.

    Conditional on the retained coordinates, the whitened residuals are r + J x. The QR factorisation of [J, r] gives
    the marginal energy and exact conditional draws of x. Each `points` has the shape (point, retained coordinate).
    """

    def __init__(self, posterior: Posterior) -> None:
        x = posterior.x
        retained = posterior.scale_coordinates
        direction = make_variable(x.shape)
        residuals = concatenate([term.whitened for term in posterior.gaussian_terms])
        other_energy = build_energy([term for term in posterior.terms if isinstance(term, EnergyTerm)])
        self._residual_program = Program([x, retained.x], [residuals, other_energy])
        self._jvp_program = Program([x, retained.x, direction], [build_jvp(residuals, x, direction)])
        self._size = x.size
        self._row_count = residuals.size
        evaluation_ns = _OVERHEAD_NS + self._residual_program.cost_ns + x.size * self._jvp_program.cost_ns
        cost_ns = evaluation_ns + self._row_count * x.size**2 / 3
        box = FunctionBlackBox(self._compute_energies, retained.x.size, 1, cost_ns)
        box.call_count = _OVERHEAD_CALL_COUNT + self._residual_program.call_count + self._jvp_program.call_count
        marginal_term = EnergyTerm(reshape(apply_black_box(box, retained.x), ()))
        self.objective = Objective([*posterior.hyperpriors, marginal_term], retained.x, retained.lower, retained.upper)

    def is_determined(self, point: Array) -> bool:
        """Return whether J has full column rank at `point`, so that the conditional distribution is proper."""
        triangles, _ = self._factorise(point[None])
        triangle = triangles[0, :-1, :-1]
        return bool(np.all(abs(triangle.diagonal()) > _RANK_TOLERANCE * np.linalg.norm(triangle, axis=0)))

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw x from its conditional distribution at each of `points`."""
        draws = []
        for triangles, _ in map(self._factorise, self._split_batches(points)):
            right_sides = rng.standard_normal((len(triangles), self._size, 1)) - triangles[:, :-1, -1:]
            draws.append(np.linalg.solve(triangles[:, :-1, :-1], right_sides)[..., 0])
        return np.concatenate(draws)

    def _factorise(self, points: Array) -> tuple[Array, Array]:
        """Return the triangular factor of [J, r] and the energy of the other terms, for each of `points`."""
        size = self._size
        origin = np.zeros(size)
        residuals, other_energies = self._residual_program(origin, points)
        # A last row of zeros makes the triangle square if there are as many residuals as unknowns.
        transposed = np.zeros((len(points), size + 1, max(self._row_count, size + 1)))
        transposed[:, :size, : self._row_count] = self._jvp_program(origin, points[:, None], np.eye(size))[0]
        transposed[:, size, : self._row_count] = residuals
        return np.asarray(np.linalg.qr(transposed.mT, mode="r")), other_energies

    def _split_batches(self, points: Array) -> list[Array]:
        elements_per_point = self._size * self._jvp_program.max_array_size
        return [points[span] for span in iter_blocks(len(points), elements_per_point, _BATCH_ELEMENT_COUNT)]

    def _compute_energies(self, points: Array) -> Array:
        """Return the marginal energy, shaped (point, 1): half the minimal misfit plus half the log det of JᵀJ."""
        energies = []
        for triangles, other_energies in map(self._factorise, self._split_batches(points)):
            diagonals = abs(triangles.diagonal(0, 1, 2))
            energies.append(other_energies + diagonals[:, -1] ** 2 / 2 + np.log(diagonals[:, :-1]).sum(axis=1))
        return np.concatenate(energies)[:, None]
