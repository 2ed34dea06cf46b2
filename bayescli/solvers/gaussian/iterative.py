"""The iterative solver: conjugate gradients over the unknowns, or over the data if a covariance cannot be inverted."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, override

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows, compute_squared_norms, iter_blocks
from bayescli.geometry.grid import Grid
from bayescli.linalg.conjugate_gradients import MatvecFunction, solve_conjugate_gradients
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import MAX_FLAT_PRIOR_SIZE, LinearGaussianSystem
from bayescli.result import Check
from bayescli.solvers.gaussian.base import MAX_SEED, GaussianPosterior, GaussianSolver
from bayescli.solvers.gaussian.circulant import find_circulant_factory
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.gaussian.data_space import DataSpacePosterior
from bayescli.solvers.gaussian.iterative_inverse import (
    MAX_SOLVE_ERROR,
    SOLVE_BLOCK_ELEMENTS,
    ConjugateGradientInverse,
    DataConjugateGradientInverse,
)
from bayescli.solvers.gaussian.vecchia import find_vecchia_approximation
from bayescli.solvers.preconditioners import PRECONDITIONER_BASES, BlockBasis, DiagonalPreconditioner, Preconditioner

# It builds a preconditioner for the system at any scales.
type PreconditionerFactory = Callable[[LinearGaussianSystem], Preconditioner]

# Preconditioners are compared on a solve with this many iterations at most, and this final residual energy.
_COMPARISON_ITERATIONS = 30
_COMPARISON_TOLERANCE = 1e-8
# This is subtracted from a preconditioner's score for each iteration, so that the fastest to converge wins.
_ITERATION_SCORE_PENALTY = 1e-3
# The cost of the vector operations and the preconditioner in one iteration.
_ITERATION_NS_PER_ELEMENT = 40
# The probes that estimate degrees of freedom have about this many elements in all, up to a limit on their number.
_DOF_PROBE_ELEMENTS = 1.5e5
_MAX_DOF_PROBES = 300
# Their solves stop at this residual energy for each element, or fail after this many iterations.
_DOF_TOLERANCE = 3e-6
_MAX_DOF_ITERATIONS = 2000
# An estimate in a scan may take this multiple of the iterations of the longest one before it, and at least this many.
_MAX_SCAN_ITERATION_RATIO = 3
_MIN_SCAN_ITERATIONS = 20
# A direction is in the null space if its whitened image is below this fraction of that with randomised signs.
_MAX_NULL_SINGULAR_VALUE = 1e-11
# An element is undetermined if its entry in a unit null vector exceeds this.
_NULL_ELEMENT_TOLERANCE = 1e-10
# A row is undetermined if more than this fraction of its squared norm lies in the null space.
_NULL_ROW_TOLERANCE = 1e-18
# A lower bound on a squared norm that is used as a divisor.
_MIN_SQUARED_NORM = 1e-300


class IterativePosterior(GaussianPosterior):
    """A posterior whose covariance is applied by conjugate gradients on the precision."""

    factorisation = ConjugateGradientInverse.name

    def __init__(self, system: LinearGaussianSystem, inverse: ConjugateGradientInverse) -> None:
        self._system = system
        self._inverse = inverse
        self._null_space = _find_null_space(system)
        if len(self._null_space):
            # A typical eigenvalue is added on the null space, which makes the operator invertible.
            apply_precision = inverse.matvec
            eigenvalue = inverse.preconditioner.draw_probes(np.random.default_rng(0), 1).var()
            inverse.matvec = lambda x: apply_precision(x) + eigenvalue * (x @ self._null_space.T) @ self._null_space
        self.mean = inverse.solve(system.compute_negative_gradient(np.zeros(system.size))[None])[0]
        self.rank = system.size - len(self._null_space)
        self.misfit = system.compute_misfit(self.mean)
        self.cost_ns = inverse.cost_ns

    @property
    @override
    def log_marginal_likelihood(self) -> float:
        return self._system.compute_log_marginal_likelihood(self.misfit, self._inverse.log_determinant)

    @cached_property
    @override
    def undetermined_mask(self) -> Array:
        return np.count_nonzero(abs(self._null_space) > _NULL_ELEMENT_TOLERANCE, axis=0) > 0

    @property
    @override
    def total_iteration_count(self) -> int:
        return self._inverse.total_iteration_count

    @override
    def find_undetermined(self, rows: Array) -> Array:
        return compute_squared_norms(rows @ self._null_space.T) > _NULL_ROW_TOLERANCE * compute_squared_norms(rows)

    @override
    def apply_covariance(self, rows: Array, tolerance: float = 0) -> Array:
        return self._inverse.solve(rows, tolerance)

    @override
    def draw_deviations(self, rng: np.random.Generator, count: int, tolerance: float = 0) -> Array:
        """Solve for data and prior means that are perturbed by their own noise (randomise-then-optimise)."""
        perturbations = sum(
            term.apply_precision_factor(rng.standard_normal((count, term.covariance.whitened_size)))
            for term in self._system.terms
        )
        if not tolerance:
            tolerance = MAX_SOLVE_ERROR / np.sqrt(self.mean.size)
        return self._inverse.solve(np.asarray(perturbations), tolerance)

    @override
    def get_checks(self) -> list[Check]:
        return self._inverse.get_checks()

    @override
    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {
            "iterations": self._inverse.max_iteration_count,
            "preconditioner": self._inverse.preconditioner.name,
        }


class IterativeSolver(GaussianSolver):
    """A matrix-free solver. It selects a preconditioner at the first scales and keeps that choice."""

    is_noisy = True
    _factory: PreconditionerFactory | None = None
    # The solutions from the last call of `estimate_misfits_and_dofs`, from which the next call starts.
    _previous_solutions: Array | None = None
    _max_scan_iterations = _MIN_SCAN_ITERATIONS

    @override
    def solve(self, scales: Sequence[float]) -> GaussianPosterior:
        system = self.system.with_scales(scales)
        inverse = self._build_inverse(self._get_factory(system), system)
        self.progress("solving for the mean", None)
        if system.needs_data_space:
            return DataSpacePosterior(DataSpaceOperators(system), inverse)
        return IterativePosterior(system, inverse)

    @override
    def estimate_misfits_and_dofs(self, scales: Sequence[float], is_scan: bool) -> tuple[Array, Array] | None:
        """Estimate them from inexact solves for the mean and for a few random probes."""
        system = self.system.with_scales(scales)
        rng = np.random.default_rng(self._seed)
        if system.needs_data_space or len(_find_null_space(system)):
            return None
        inverse = self._build_inverse(self._get_factory(system), system)
        size = system.size
        probe_count = int(np.clip(_DOF_PROBE_ELEMENTS / size, 1, _MAX_DOF_PROBES))
        probes = sum(
            term.apply_precision_factor(rng.choice([-1.0, 1.0], (probe_count, term.covariance.whitened_size)))
            for term in system.terms
        )
        rhs = np.vstack([system.compute_negative_gradient(np.zeros(size)), probes])
        solutions = np.zeros(rhs.shape) if self._previous_solutions is None else self._previous_solutions

        def refine_block(block: slice) -> tuple[bool, int]:
            result = solve_conjugate_gradients(
                inverse.matvec,
                inverse.preconditioner,
                rhs[block] - inverse.matvec(solutions[block]),
                lambda _, energies, __: energies < _DOF_TOLERANCE * size,
                self._max_scan_iterations if is_scan else _MAX_DOF_ITERATIONS,
            )
            solutions[block] += result.solution
            return result.has_converged, len(result.step_lengths)

        outcomes = list(map_in_threads(refine_block, iter_blocks(len(rhs), size, SOLVE_BLOCK_ELEMENTS)))
        if not all(has_converged for has_converged, _ in outcomes):
            return None
        if not is_scan:
            iteration_limit = _MAX_SCAN_ITERATION_RATIO * max(count for _, count in outcomes)
            self._max_scan_iterations = max(self._max_scan_iterations, iteration_limit)
        self._previous_solutions = solutions
        # The trace of each term's precision times the posterior covariance.
        traces = np.array(
            [compute_squared_norms(term.whiten(term.matrix.matvec(solutions[1:]))).mean() for term in system.terms]
        )
        # The exact traces sum to the size, and enforcing that removes most of the error of the large ones.
        traces += (size - traces.sum()) * traces / traces.sum()
        ranks = [term.covariance.rank for term in system.terms]
        misfits = np.array([term.compute_misfit(solutions[0]) for term in system.terms])
        return misfits, ranks - traces

    @cached_property
    def _seed(self) -> int:
        return int(self.rng.integers(MAX_SEED))

    def _build_inverse(self, factory: PreconditionerFactory, system: LinearGaussianSystem) -> ConjugateGradientInverse:
        products_ns = sum(2 * term.matrix.cost_ns + term.covariance.cost_ns for term in system.terms)
        iteration_ns = products_ns + _ITERATION_NS_PER_ELEMENT * system.size
        if system.needs_data_space:
            return DataConjugateGradientInverse(DataSpaceOperators(system), factory(system), self._seed, iteration_ns)
        return ConjugateGradientInverse(_build_precision_matvec(system), factory(system), self._seed, iteration_ns)

    def _get_factory(self, system: LinearGaussianSystem) -> PreconditionerFactory:
        if self._factory is None:
            self._factory = self._select_factory(system)
        return self._factory

    def _select_factory(self, system: LinearGaussianSystem) -> PreconditionerFactory:
        """Return the one that progresses most in a few iterations, on noise that weights all directions equally."""
        self.progress("choosing a preconditioner", None)
        rng = np.random.default_rng(self._seed)
        if system.needs_data_space:
            vecchia = find_vecchia_approximation(system, rng)
            if vecchia:
                return vecchia.build_preconditioner
            probes = (_draw_data_probe(system, term, rng) * term.scale for term in system.terms)
        else:
            probes = (_draw_precision_probe(system, term, rng) for term in system.terms)
        rhs = np.array([sum(probes)])

        def compute_score(inverse: ConjugateGradientInverse) -> float:
            result = solve_conjugate_gradients(
                inverse.matvec,
                inverse.preconditioner,
                rhs,
                lambda _, energies, __: energies < _COMPARISON_TOLERANCE,
                _COMPARISON_ITERATIONS,
            )
            squared_norm = float(np.nan_to_num(result.solution[0] @ rhs[0]))
            return squared_norm - _ITERATION_SCORE_PENALTY * len(result.step_lengths)

        factories = self._list_factories()
        scores = map_in_threads(compute_score, [self._build_inverse(factory, system) for factory in factories])
        return factories[np.argmax(scores)]

    def _list_factories(self) -> list[PreconditionerFactory]:
        """Return the candidates: the estimated diagonal in each basis, and a circulant if one applies."""
        system = self.system.with_scales([1.0] * len(self.system.terms))
        if system.needs_data_space:
            domains = [term.domain or Grid.with_unit_cells(term.target.shape) for term in system.likelihood]
            draw_probe = _draw_data_probe
            scale_power = 2.0
        else:
            domains = system.domains
            draw_probe = _draw_precision_probe
            scale_power = -2.0
        factories: list[PreconditionerFactory] = []
        for basis_class in PRECONDITIONER_BASES:
            basis = BlockBasis(basis_class, domains)
            rng = np.random.default_rng(self._seed)
            # The marginal likelihood needs the preconditioner's determinant, which is unknown if data are missing.
            if basis.is_orthogonal or not self.scale_groups:
                diagonals = [basis.estimate_diagonal(partial(draw_probe, system, term, rng)) for term in system.terms]
                factories.append(partial(_build_diagonal_preconditioner, basis, np.array(diagonals), scale_power))
        circulant_factory = find_circulant_factory(system) if system.needs_data_space else None
        if circulant_factory:
            factories.append(circulant_factory)
        return factories


def _find_null_space(system: LinearGaussianSystem) -> Array:
    """Return orthonormal rows that span the known null directions of the prior that no other term constrains."""
    parts = []
    for term in system.priors:
        if term.is_on_coordinates and term.covariance.has_known_rank:
            prior_null_space = term.covariance.get_null_space()
            if prior_null_space is not None and len(prior_null_space):
                parts.append(term.matrix.rmatvec(prior_null_space))
    if system.flat_prior_indices is not None and 0 < system.flat_prior_indices.size <= MAX_FLAT_PRIOR_SIZE:
        parts.append(build_identity_rows(system.flat_prior_indices, system.size))
    if not parts:
        return np.zeros((0, system.size))

    def compute_whitened_images(x: Array) -> Array:
        return np.hstack([term.whiten(term.matrix.matvec(x)) for term in system.terms])

    directions = np.linalg.qr(np.vstack(parts).T)[0].T
    signs = np.random.default_rng(0).choice([-1, 1], directions.shape)
    images = compute_whitened_images(directions)
    typical_squared_norms = compute_squared_norms(compute_whitened_images(directions * signs))
    typical_norms = np.sqrt(np.maximum(typical_squared_norms, _MIN_SQUARED_NORM))[:, None]
    rotation, singular_values, _ = np.linalg.svd(np.transpose(np.linalg.qr((images / typical_norms).T, mode="r")))
    singular_values = np.pad(singular_values, (0, len(directions) - singular_values.size))
    null_space = (rotation.T[singular_values < _MAX_NULL_SINGULAR_VALUE] / typical_norms.T) @ directions
    return np.linalg.qr(null_space.T)[0].T if len(null_space) else null_space


def _build_diagonal_preconditioner(
    basis: BlockBasis, term_diagonals: Array, scale_power: float, system: LinearGaussianSystem
) -> Preconditioner:
    return DiagonalPreconditioner(basis, np.power(system.scales, scale_power) @ term_diagonals)


def _build_precision_matvec(system: LinearGaussianSystem) -> MatvecFunction:
    first, *others = system.terms
    return lambda x: sum((term.apply_precision(x) for term in others), first.apply_precision(x))


def _draw_precision_probe(system: LinearGaussianSystem, term: ResidualBlock, rng: np.random.Generator) -> Array:
    """Return a random vector whose covariance is the contribution of `term` to the precision."""
    return term.apply_precision_factor(rng.standard_normal(term.covariance.whitened_size))


def _draw_data_probe(system: LinearGaussianSystem, term: ResidualBlock, rng: np.random.Generator) -> Array:
    """Return a random vector whose covariance is the contribution of `term`, at a scale of 1, to that of the data."""
    draw = term.covariance.draw_approximately(rng, 1)[0]
    if term in system.priors:
        return DataSpaceOperators(system).matvec(term.matrix.rmatvec(draw))
    return np.concatenate([draw if other is term else np.zeros(other.target.size) for other in system.likelihood])
