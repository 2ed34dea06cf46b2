"""The negative log-density of a posterior and its derivatives, for a batch of points."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, iter_blocks
from bayescli.core.thresholds import MAX_COLUMNWISE_JACOBIAN_SIZE
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import GaussianTerm, Term, list_potentials
from bayescli.graph import (
    Node,
    Program,
    build_gradient,
    build_jvp,
    compute_max_degree,
    make_constant,
    make_variable,
    sort_topologically,
)
from bayescli.graph.black_box_op import has_black_box
from bayescli.graph.linear import concatenate, reduce_sum, scatter
from bayescli.graph.transforms import restrict_to_indices
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.triangular import symmetrise_lower
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.numerical_error import NumericalError
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.rounding import RoundingError
from bayescli.posterior.system import LinearGaussianSystem

# Batches whose arrays have this many elements stay in the processor's cache.
_BATCH_ELEMENT_COUNT = 2**17
# From this many coordinates, batches are larger, because each batch reads any large constant matrix once.
_MIN_LARGE_BATCH_SIZE = 100
_LARGE_BATCH_ELEMENT_COUNT = 16 * _BATCH_ELEMENT_COUNT
# The number of directional derivative values that are computed at a time, which bounds temporary memory.
_DERIVATIVE_BLOCK_ELEMENT_COUNT = 2**22
# The number of data that `subsample_data` retains of a term that has at least twice as many.
_SUBSAMPLE_SIZE = 2000
# A small Jacobian has a separate graph for each column if a batch has this many elements to amortise the extra calls.
_MIN_COLUMNWISE_BATCH_ELEMENT_COUNT = 5000
# The smallest decrease of the energy that a descent can detect if black boxes are differentiated by finite differences:
# for the Hessian of an energy, which needs second differences, and for a Jacobian.
_SECOND_DIFFERENCE_RESOLUTION = 1e-5
_FIRST_DIFFERENCE_RESOLUTION = 1e-15


def build_energy(terms: Sequence[Term]) -> Node:
    """Return the graph of the summed energy of `terms`, without the normalising constants of the Gaussian ones."""
    energies = [0.5 * reduce_sum(term.whitened**2) if isinstance(term, GaussianTerm) else term.node for term in terms]
    return sum(energies[1:], energies[0]) if energies else make_constant(0.0)


def linearise_terms(terms: Sequence[Term], x: Node, point: Array) -> list[ResidualBlock]:
    """Return a residual block in the step from `point` for each Gaussian term among `terms`."""
    blocks = []
    for term in terms:
        if isinstance(term, GaussianTerm):
            value, jacobian = linearise(term.node, x, point)
            target = term.mean - value if value.any() else term.mean
            blocks.append(ResidualBlock(jacobian, target, term.covariance, term.scale, term.domain))
    return blocks


class Objective:
    """The summed energy of `terms` as a function of the vector `x`, within the bounds `lower` and `upper`.

    Each `points` has the shape (point, `size`).
    """

    def __init__(self, terms: Sequence[Term], x: Node, lower: Array, upper: Array) -> None:
        self.terms = terms
        self.x = x
        self.lower = lower
        self.upper = upper
        self.size = x.size
        self.is_bounded = bool(np.isfinite(lower).any() or np.isfinite(upper).any())
        gaussian_terms = [term for term in terms if isinstance(term, GaussianTerm)]
        self._linear_gaussians = [term for term in gaussian_terms if compute_max_degree([term.node], [x]) <= 1]
        self._nonlinear_gaussians = [term for term in gaussian_terms if term not in self._linear_gaussians]
        self._energy_terms = [term for term in terms if not isinstance(term, GaussianTerm)]
        self._fisher_vectors = [term.fisher_vector for term in self._energy_terms if term.fisher_vector]
        self.nonlinear_terms: list[Term] = [*self._nonlinear_gaussians, *self._energy_terms]
        self.is_quadratic = not self.nonlinear_terms
        self._energy = build_energy(terms)
        self.program = Program([x], [self._energy])
        # Whether the energy calls a black box.
        self.uses_black_box = has_black_box(self._energy)
        # The smallest decrease of the energy that a descent can detect.
        self.resolution = self._choose_resolution()
        # The number of points within the bounds at which `evaluate` has found the density undefined.
        self.undefined_count = 0
        self.numerical_error = NumericalError(self._energy, x)

    def _choose_resolution(self) -> float:
        if has_black_box(*(term.node for term in self._energy_terms if not term.fisher_vector)):
            return _SECOND_DIFFERENCE_RESOLUTION
        return _FIRST_DIFFERENCE_RESOLUTION if self.uses_black_box else 0.0

    @property
    def is_proximable(self) -> bool:
        """Whether each term is a Gaussian or a potential with a conjugate proximal map, of a linear function."""
        return self._has_only_linear_terms(lambda potential: potential.has_conjugate_prox)

    @property
    def is_smooth_convex(self) -> bool:
        """Whether each term is a Gaussian or a smooth convex potential, of a linear function."""
        return self._has_only_linear_terms(lambda potential: potential.is_convex and potential.is_smooth)

    @property
    def is_gaussian_mixture(self) -> bool:
        """Whether each term is a Gaussian or a scale mixture of Gaussians, of a linear function."""
        return self._has_only_linear_terms(lambda potential: potential.is_gaussian_mixture)

    def _has_only_linear_terms(self, has_capability: Callable[[Potential], bool]) -> bool:
        arguments = [potential.argument for potential in list_potentials(self.terms) if has_capability(potential)]
        if self._nonlinear_gaussians or len(arguments) < len(self._energy_terms):
            return False
        return compute_max_degree(arguments, [self.x]) <= 1

    def with_nodes(self, nodes: Sequence[Node]) -> Objective:
        """Return the objective with one of `nodes` as the graph of each term."""
        terms = [replace(term, node=node) for term, node in zip(self.terms, nodes, strict=True)]
        return Objective(terms, self.x, self.lower, self.upper)

    def condition_on(self, fixed_mask: Array, point: Array) -> Objective:
        """Return the objective of the elements outside `fixed_mask`, with the others fixed as in `point`."""
        free_indices = np.flatnonzero(~fixed_mask)
        free_x = make_variable(free_indices.shape)
        full_x = scatter(free_x, free_indices, self.size) + np.where(fixed_mask, point, 0)
        terms = [term.substitute({self.x: full_x}) for term in self.terms]
        return Objective(terms, free_x, self.lower[free_indices], self.upper[free_indices])

    def subsample_data(self, rng: np.random.Generator) -> Objective:
        """Return a cheaper objective with the same basins, from a random subset of many independent data, or `self`."""
        terms = [_subsample_term(term, rng) if term in self._nonlinear_gaussians else term for term in self.terms]
        return self if terms == list(self.terms) else Objective(terms, self.x, self.lower, self.upper)

    def contains(self, points: Array) -> Array:
        """Return whether each of `points` is within the bounds."""
        return np.asarray(((points >= self.lower) & (points <= self.upper)).all(axis=1))

    def evaluate(self, points: Array, ceilings: Array | float | None = None) -> Array:
        """Return the energy at each of `points`. It is infinite outside the bounds and where it is undefined.

        An energy above its value in `ceilings` may be returned as infinite too, which saves calls of an expensive model
        at implausible points.
        """
        is_needed = self.contains(points) if self.is_bounded else None
        if ceilings is not None and self._lower_bound_program:
            may_be_below_ceiling = ~(self._lower_bound_program(points)[0] > ceilings)
            is_needed = may_be_below_ceiling if is_needed is None else may_be_below_ceiling & is_needed
        if is_needed is not None and not is_needed.all():
            values = np.full(len(points), np.inf)
            if is_needed.any():
                values[is_needed] = self.evaluate(points[is_needed])
            return values
        (values,) = self._run_in_batches(self.program, points)
        is_defined = np.isfinite(values)
        self.undefined_count += is_defined.size - int(np.count_nonzero(is_defined))
        return np.where(is_defined, values, np.inf)

    def evaluate_with_gradients(self, points: Array) -> tuple[Array, Array]:
        """Return the energy and its gradient at each of `points`. The bounds are not checked."""
        values, gradients = self._run_in_batches(self.gradient_program, points)
        return np.where(np.isfinite(values), values, np.inf), np.array(gradients)

    def compute_hessians(self, points: Array, exact: bool) -> Array:
        """Return the exact Hessians or their Gauss-Newton approximations, shaped (point, `size`, `size`).

        The approximation omits the second derivatives of the residuals, and uses the Fisher information of scales.
        """
        hessians = np.repeat(self._constant_hessian[None], len(points), axis=0)
        if (self._nonlinear_gaussians or self._fisher_vectors) and not exact:
            self._add_gram_matrices(hessians, points)
        if self._energy_terms or (self._nonlinear_gaussians and exact):
            program = self._exact_hvp_program if exact else self._remainder_hvp_program
            for span in iter_blocks(len(points), self.size * program.max_array_size):
                curvatures = self._differentiate_along_axes(program, points[span])
                hessians[span] += (curvatures + curvatures.mT) / 2
        return hessians

    def prefetch(self, points: Array) -> None:
        """Tell each black box that it will be evaluated at `points`."""
        for black_box, arguments in self.numerical_error.compute_arguments(points).items():
            black_box.prefetch(arguments)

    def estimate_black_box_error(self, points: Array) -> Array:
        """Return the error that black boxes cause in the objective at each point."""
        return self.numerical_error.estimate_objective_error(points)

    def estimate_rounding_error(self, points: Array) -> Array:
        """Return the floating-point error of the objective at each point, excluding that of black boxes."""
        return self._rounding_error.estimate(points)

    def estimate_error(self, point: Array) -> float:
        """Return the error of the objective at one point, from black boxes and from floating-point arithmetic."""
        return float(self.estimate_black_box_error(point[None])[0] + self.estimate_rounding_error(point[None])[0])

    @cached_property
    def gradient_program(self) -> Program:
        """The program that computes the energy and its gradient."""
        return Program([self.x], [self._energy, build_gradient(self._energy, self.x)])

    def _add_gram_matrices(self, hessians: Array, points: Array) -> None:
        """Add JᵀJ to `hessians`, where J is the Jacobian of the nonlinear residuals and the Fisher vectors."""
        array_size = self._jvp_program.max_array_size
        is_columnwise = (
            self.size <= MAX_COLUMNWISE_JACOBIAN_SIZE
            and not self.uses_black_box
            and len(points) * array_size > _MIN_COLUMNWISE_BATCH_ELEMENT_COUNT
        )
        for span in iter_blocks(len(points), self.size * array_size):
            if is_columnwise:
                transposed_jacobians = np.stack(self._column_program(points[span]), axis=1)
            else:
                transposed_jacobians = self._differentiate_along_axes(self._jvp_program, points[span])
            hessians[span] += transposed_jacobians @ transposed_jacobians.mT

    def _run_in_batches(self, program: Program, points: Array) -> list[Array]:
        if len(points) * program.max_array_size <= _BATCH_ELEMENT_COUNT:
            return program(points)
        element_count = _BATCH_ELEMENT_COUNT if self.size < _MIN_LARGE_BATCH_SIZE else _LARGE_BATCH_ELEMENT_COUNT
        spans = iter_blocks(len(points), program.max_array_size, element_count)
        batch_outputs = (map if self.uses_black_box else map_in_threads)(lambda span: program(points[span]), spans)
        return [np.concatenate(parts) for parts in zip(*batch_outputs, strict=True)]

    def _differentiate_along_axes(self, program: Program, points: Array) -> Array:
        """Run a program of (x, direction) for each coordinate axis. The result is shaped (point, axis, output)."""
        axes = np.arange(self.size)
        spans = iter_blocks(self.size, len(points) * program.max_array_size, _DERIVATIVE_BLOCK_ELEMENT_COUNT)
        parts = [program(points[:, None], build_identity_rows(axes[span], self.size))[0] for span in spans]
        return np.concatenate(parts, axis=1)

    def _compile_jvp(self, node: Node) -> Program:
        direction = make_variable(self.x.shape)
        return Program([self.x, direction], [build_jvp(node, self.x, direction)])

    @cached_property
    def _lower_bound_program(self) -> Program | None:
        """The energy of the terms without a black box, or None unless all other terms are nonnegative."""
        cheap_terms = [term for term in self.terms if not has_black_box(term.node)]
        if not self.numerical_error.black_boxes or not set(self._energy_terms) <= set(cheap_terms):
            return None
        return Program([self.x], [build_energy(cheap_terms)])

    @cached_property
    def _rounding_error(self) -> RoundingError:
        return RoundingError(self._energy, self.x)

    @cached_property
    def _constant_hessian(self) -> Array:
        blocks = linearise_terms(self._linear_gaussians, self.x, np.zeros(self.size))
        return symmetrise_lower(LinearGaussianSystem(blocks, [], self.size).build_precision())

    @cached_property
    def _residuals(self) -> Node:
        return concatenate([*(term.whitened for term in self._nonlinear_gaussians), *self._fisher_vectors])

    @cached_property
    def _jvp_program(self) -> Program:
        return self._compile_jvp(self._residuals)

    @cached_property
    def _column_program(self) -> Program:
        """The Jacobian with a separate graph for each column, pruned to what depends on that coordinate."""
        columns = [build_jvp(self._residuals, self.x, make_constant(axis)) for axis in np.eye(self.size)]
        return Program([self.x], columns)

    @cached_property
    def _remainder_hvp_program(self) -> Program:
        """The Hessian-vector product of the energy terms that have no Fisher vector."""
        energy = build_energy([term for term in self._energy_terms if not term.fisher_vector])
        return self._compile_jvp(build_gradient(energy, self.x))

    @cached_property
    def _exact_hvp_program(self) -> Program:
        return self._compile_jvp(build_gradient(build_energy(self.nonlinear_terms), self.x))


def _subsample_term(term: GaussianTerm, rng: np.random.Generator) -> GaussianTerm:
    if not isinstance(term.covariance, DiagonalCovariance) or term.mean.size < 2 * _SUBSAMPLE_SIZE:
        return term
    indices = np.sort(rng.choice(term.mean.size, _SUBSAMPLE_SIZE, replace=False))
    node = restrict_to_indices(term.node, indices)
    # A model that couples its elements computes all of them for any subset.
    if any(part.size > _SUBSAMPLE_SIZE for part in sort_topologically(node)):
        return term
    return replace(
        term, node=node, mean=term.mean[indices], covariance=DiagonalCovariance(term.covariance.std[indices])
    )
