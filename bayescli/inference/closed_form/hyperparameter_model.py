"""A linear-Gaussian posterior as a function of its hyperparameters, the `auto` or unknown scales and lengths."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, format_key_path
from bayescli.core.progress import ignore_progress
from bayescli.covariance.base import DiagonalCovariance
from bayescli.covariance.kernels import KernelCovariance
from bayescli.distributions.terms import Hyperparameter
from bayescli.graph import Program, make_constant
from bayescli.graph.linear import concatenate, reshape
from bayescli.inference.task import Task
from bayescli.linalg.operators import SelectionOperator
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianPosterior, GaussianSolver
from bayescli.solvers.gaussian.selection import GAUSSIAN_SOLVERS, SolverCost, Workload, select_solver

if TYPE_CHECKING:
    from bayescli.inference.closed_form.noise_nugget import NoiseNugget

# Nanoseconds. An exact solve that takes less can be repeated freely.
_MAX_CHEAP_SOLVE_NS = 2e7
# What a solve costs whatever its size: nanoseconds in the interpreter, and stored vectors as large as the mean.
_SOLVE_OVERHEAD_NS = 3e5
_VECTORS_PER_SOLUTION = 6
# The predicted number of solves in a search, by which the solver for a product of priors is selected.
_SEARCH_SOLVE_COUNT = 20
# Up to this many elements, preparing a solver for any scales costs about as much as one solve. It is done after this
# many solves at the same lengths, since the nodes of a lattice share them and a finite difference does not.
_MAX_SHARED_BASIS_SIZE = 100
MIN_SHARED_SOLVE_COUNT = 3
# The range of a hyperparameter whose square and inverse square are representable.
_MIN_VALUE = 1e-150
_MAX_VALUE = 1e150
# The first guess at a noise level, as a fraction of the data's std.
_INITIAL_NOISE_FRACTION = 0.1


@dataclass
class ConditionalSolution:
    """The linear system and its Gaussian posterior, at fixed values of the hyperparameters."""

    system: LinearGaussianSystem
    gaussian: GaussianPosterior


class _Solvers(NamedTuple):
    """The solvers for one set of correlation lengths, which serve all values of the scales."""

    # The index of each term whose length is a hyperparameter, and that length.
    lengths: list[tuple[int, float]]
    posterior: GaussianSolver
    # The solver of the product of the overlapping priors, if there are any.
    prior_product: GaussianSolver | None


class HyperparameterModel:
    """The Gaussian posteriors and marginal likelihoods of a linear problem, at any values of its hyperparameters.

    `values` has one positive number for each of `hyperparameters`. `log_auto_values` has the logarithms of those that
    are `auto`, and `scales` has the unknowns that the others are functions of.
    """

    def __init__(
        self, task: Task, solver_name: str, origin: Array | None = None, nugget: NoiseNugget | None = None
    ) -> None:
        """With `origin`, each solve is for the step from that point, so that an offset in the data costs no digits.

        `nugget` is included in the `values` of the noise levels.
        """
        posterior = task.posterior
        self._task = task
        self._origin = origin
        self._solver_entry = GAUSSIAN_SOLVERS[solver_name]
        self._solver_class = self._solver_entry.load_class()
        self._can_reuse_basis = solver_name in ("dense", "data_space") and posterior.size <= _MAX_SHARED_BASIS_SIZE
        self._terms = posterior.gaussian_terms
        self._solvers: _Solvers | None = None
        # The number of solves that have used `_solvers`.
        self._shared_solve_count = 0
        self.nugget = nugget
        self.system = posterior.linear_system
        # Whether the marginal likelihood is estimated from random probes.
        self.is_stochastic = self._solver_class.is_noisy
        # Each hyperparameter, after the index of its term. ML estimates its noise level from the residuals instead.
        self.hyperparameters: list[tuple[int, Hyperparameter]] = []
        if task.estimator.type != "ML":
            self.hyperparameters = [
                (index, parameter) for index, term in enumerate(self._terms) for parameter in term.hyperparameters
            ]
        self.auto_hyperparameters = [
            (index, parameter) for index, parameter in self.hyperparameters if parameter.node is None
        ]
        self.is_auto = np.array([parameter.node is None for _, parameter in self.hyperparameters], bool)
        nodes = [reshape(parameter.node or make_constant(0.0), (1,)) for _, parameter in self.hyperparameters]
        self._value_program = Program([posterior.scale_coordinates.x], [concatenate(nodes)])
        cost = self._estimate_cost(Workload()) if self.hyperparameters else None
        self.is_cheap = cost is not None and cost.cost_ns < _MAX_CHEAP_SOLVE_NS and cost.is_exact

    @cached_property
    def solve_cost(self) -> SolverCost:
        """The time and memory of one more solve at new values, without the setup that all solves share."""
        first = self._estimate_cost(Workload())
        cost_ns = first.cost_ns
        if not self.is_length.any():
            cost_ns = self._estimate_cost(Workload(solve_count=2)).cost_ns - cost_ns
        # The solver's count includes buffers of a fixed size, which a solution does not keep.
        matrix_element_count = min(first.element_count, (self.system.size + self.system.data_count) ** 2)
        element_count = matrix_element_count + _VECTORS_PER_SOLUTION * self.system.size
        return replace(first, cost_ns=cost_ns + _SOLVE_OVERHEAD_NS, element_count=element_count)

    @cached_property
    def variance_cost_ns(self) -> float:
        """The time that the variances of all elements add to a solve."""
        return self._estimate_cost(Workload(needs_variances=True)).cost_ns - self._estimate_cost(Workload()).cost_ns

    @cached_property
    def is_length(self) -> Array:
        """Which of `hyperparameters` are correlation lengths."""
        return np.array(
            [parameter is self._terms[index].length_hyperparameter for index, parameter in self.hyperparameters], bool
        )

    @property
    def length_mask(self) -> Array:
        """Which of `auto_hyperparameters` are correlation lengths."""
        return self.is_length[self.is_auto]

    @property
    def noise_mask(self) -> Array:
        """Which of `auto_hyperparameters` are noise levels."""
        return (
            np.array([index < len(self.system.likelihood) for index, _ in self.auto_hyperparameters], bool)
            & ~self.length_mask
        )

    @property
    def product_scale_mask(self) -> Array:
        """Which of `auto_hyperparameters` are the scales of factors in a product of priors."""
        is_factor = [index in self._overlapping_prior_indices for index, _ in self.auto_hyperparameters]
        return np.array(is_factor, bool) & ~self.length_mask

    @property
    def are_all_scales_auto(self) -> bool:
        """Whether the scale of every term is `auto`."""
        return all(term.scale_hyperparameter and term.scale_hyperparameter.node is None for term in self._terms)

    @property
    def residual_dof(self) -> int:
        """The power d such that the marginal likelihood has the factor c^-d when all scales are multiplied by c."""
        ranks = [term.covariance.rank for term in self.system.terms]
        overlapping = self._overlapping_prior_indices
        # A normalised product of priors counts as a single prior on its unknowns.
        index_by_names = {
            self._task.posterior.problem.get_prior_names(self._terms[index]): index for index in overlapping
        }
        product_size = sum(self.system.terms[index].target.size for index in index_by_names.values())
        return sum(ranks) - sum(ranks[index] for index in overlapping) + product_size - self.system.size

    def format_key(self, term_index: int, hyperparameter: Hyperparameter) -> str:
        """Return the dotted spec key of `hyperparameter`."""
        return format_key_path((*self._terms[term_index].key, *hyperparameter.key))

    def label_auto_values(self, log_auto_values: Array) -> dict[str, float]:
        """Return the value of each `auto` hyperparameter by its dotted spec key."""
        pairs = zip(self.auto_hyperparameters, np.exp(log_auto_values), strict=True)
        return {self.format_key(index, parameter): float(value) for (index, parameter), value in pairs}

    def compute_values(self, log_auto_values: Array, scales: Array) -> Array:
        """Return the value of each hyperparameter along the last axis. `scales` may have a batch axis."""
        values = np.array(self._value_program(scales)[0])
        values[..., self.is_auto] = np.exp(log_auto_values)
        if self.nugget:
            term_scales = self._compute_term_scales(values)
            values[..., ~self.is_length] = np.copysign(self.nugget.apply(term_scales), term_scales)[
                ..., self._scale_term_indices
            ]
        return values

    def solve(self, values: Array) -> ConditionalSolution:
        """Return the Gaussian posterior conditional on the hyperparameters `values`."""
        term_scales = self.system.scales
        lengths = []
        for (index, parameter), value in zip(self.hyperparameters, values.tolist(), strict=True):
            if parameter is self._terms[index].length_hyperparameter:
                lengths.append((index, value))
            else:
                term_scales[index] = value
        solver = self._get_solvers(lengths).posterior
        system = solver.system.with_scales(term_scales)
        gaussian = solver.solve(term_scales)
        if self._origin is not None:
            gaussian.translate(self._origin)
            pairs = zip(system.terms, self.system.terms, strict=True)
            system = system.with_terms([replace(block, target=original.target) for block, original in pairs])
        return ConditionalSolution(system, gaussian)

    def try_solve(self, values: Array) -> tuple[ConditionalSolution | None, float]:
        """Return the solution at `values` and its log marginal likelihood, up to a constant.

        Return None and -inf if `values` are invalid, or too extreme for an accurate solve.
        """
        if not np.all((values > _MIN_VALUE) & (values < _MAX_VALUE)):
            return None, -np.inf
        try:
            solution = self.solve(values)
            log_marginal = solution.gaussian.log_marginal_likelihood
        except SpecError, np.linalg.LinAlgError:
            return None, -np.inf
        product_solver = self._solvers.prior_product if self._solvers else None
        if product_solver:
            prior_scales = [solution.system.scales[index] for index in self._overlapping_prior_indices]
            padding = [1.0] * (len(product_solver.system.terms) - len(prior_scales))
            log_marginal -= product_solver.solve(prior_scales + padding).log_marginal_likelihood
        gaussian = solution.gaussian
        is_reliable = gaussian.rank == self.system.size and all(check.passed for check in gaussian.get_checks())
        if is_reliable and np.isfinite(log_marginal):
            return solution, log_marginal
        return None, -np.inf

    def evaluate_batch(self, values: Array) -> Array:
        """Return the log marginal likelihood and the misfit for each row of `values`, shaped (row, 2).

        A row is NaN unless it has the lengths of the latest solve, and can share that solve's eigenbasis.
        """
        fits = np.full((len(values), 2), np.nan)
        solvers = self._solvers
        if not (solvers and solvers.lengths) or solvers.prior_product:
            return fits
        is_shared = np.all(values[:, self.is_length] == [length for _, length in solvers.lengths], axis=1)
        is_shared &= np.all((values > _MIN_VALUE) & (values < _MAX_VALUE), axis=1)
        if is_shared.any():
            with suppress(SpecError, np.linalg.LinAlgError):
                fits[is_shared] = solvers.posterior.evaluate_at_scales(self._compute_term_scales(values[is_shared]))
        return fits

    def estimate_misfits_and_dofs(self, log_auto_values: Array, is_scan: bool = False) -> tuple[Array, Array] | None:
        """Return a stochastic solver's misfit and degrees of freedom for each term with a hyperparameter.

        They define the fixed-point iteration for the scales. Return None unless all hyperparameters are `auto` scales.
        """
        if (
            not self.is_stochastic
            or not self.is_auto.all()
            or self.length_mask.any()
            or self._overlapping_prior_indices
        ):
            return None
        indices = [index for index, _ in self.auto_hyperparameters]
        term_scales = np.array(self.system.scales)
        term_scales[indices] = np.exp(log_auto_values)
        estimates = self._get_solvers([]).posterior.estimate_misfits_and_dofs(term_scales.tolist(), is_scan)
        if not estimates:
            return None
        misfits, dofs = estimates
        return misfits[indices], dofs[indices]

    @property
    def draws_in_batches(self) -> bool:
        """Whether `draw_each` can serve all rows from one factorisation, rather than solve for each."""
        return bool(self._solvers and not (self._solvers.lengths or self._solvers.prior_product))

    def draw_each(self, values: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return a draw from the conditional posterior and the log marginal likelihood, for each row of `values`."""
        points = np.zeros((len(values), self.system.size))
        # NaN marks the rows that still need a solve.
        log_marginals = np.full(len(values), np.nan)
        if self._solvers and self.draws_in_batches:
            term_scales = self._compute_term_scales(values)
            is_valid = np.all(values > 0, axis=1)
            log_marginals[~is_valid] = -np.inf
            batch = self._solvers.posterior.draw_at_scales(term_scales[is_valid], rng)
            if batch:
                points[is_valid], log_marginals[is_valid] = batch
                if self._origin is not None:
                    points[is_valid] += self._origin
        for row in np.flatnonzero(np.isnan(log_marginals)):
            solution, log_marginals[row] = self.try_solve(values[row])
            points[row] = solution.gaussian.draw(rng, 1)[0] if solution else 0
        return points, log_marginals

    def guess_log_values(self) -> Array:
        """Return a first guess at the logarithm of each hyperparameter.

        A noise level is a tenth of the data's std, and a prior's scale is one that would give data of about that std.
        """
        likelihood = self.system.likelihood
        rng = self._task.create_rng("first scales")
        data_stds = [block.target.std() or abs(block.target).max() or 1 for block in likelihood]
        guesses = []
        for index, parameter in self.hyperparameters:
            block = self.system.terms[index]
            if isinstance(block.covariance, KernelCovariance) and parameter is self._terms[index].length_hyperparameter:
                guesses.append(block.covariance.length[0])
            elif index < len(likelihood):
                unit_std = np.sqrt(block.covariance.compute_variances().mean())
                guesses.append(_INITIAL_NOISE_FRACTION * data_stds[index] / unit_std)
            else:
                guesses.append(_guess_prior_scale(block, likelihood, data_stds, rng))
        return np.log(guesses)

    def _estimate_cost(self, workload: Workload) -> SolverCost:
        cost = self._solver_entry.estimate_cost(self.system, workload, np.inf)
        assert isinstance(cost, SolverCost)
        return cost

    def _get_solvers(self, lengths: list[tuple[int, float]]) -> _Solvers:
        """Return the solvers for the correlation `lengths`. Only the most recent ones are cached."""
        if self._solvers and self._solvers.lengths == lengths:
            self._shared_solve_count += 1
            if lengths and self._shared_solve_count == MIN_SHARED_SOLVE_COUNT and self._can_reuse_basis:
                self._solvers.posterior.scale_groups = self._list_scale_groups()
            return self._solvers
        self._shared_solve_count = 1
        blocks = self.system.terms
        for index, length in lengths:
            kernel = blocks[index].covariance
            assert isinstance(kernel, KernelCovariance)
            blocks[index] = replace(blocks[index], covariance=kernel.with_length(length))
        system = self.system.with_terms(blocks) if lengths else self.system
        if self._origin is not None:
            system = system.shift_origin(self._origin)
        # A solver that is used only once needs no groups.
        scale_groups = []
        if self.hyperparameters and (not lengths or self.is_stochastic):
            scale_groups = self._list_scale_groups()
        progress = ignore_progress if self.hyperparameters else self._task.context.progress
        solver = self._solver_class(system, self._task.create_rng("route"), progress, scale_groups)
        self._solvers = _Solvers(lengths, solver, self._create_product_solver(system))
        return self._solvers

    @cached_property
    def _scale_term_indices(self) -> Array:
        """The index of the term of each hyperparameter that is no length."""
        return np.array([index for index, _ in self.hyperparameters], int)[~self.is_length]

    def _compute_term_scales(self, values: Array) -> Array:
        """Return the scale of each term along the last axis, at the hyperparameters `values`."""
        term_scales = np.tile(np.array(self.system.scales, float), (*values.shape[:-1], 1))
        term_scales[..., self._scale_term_indices] = values[..., ~self.is_length]
        return term_scales

    def _list_scale_groups(self) -> list[int]:
        """Return the group of each term. The terms with a fixed scale form one group."""
        return [index + 1 if term.scale_hyperparameter else 0 for index, term in enumerate(self._terms)]

    @cached_property
    def _overlapping_prior_indices(self) -> list[int]:
        """The indices of the priors in a product whose normalising constant depends on a hyperparameter."""
        names = [self._task.posterior.problem.get_prior_names(term) for term in self._terms]
        overlapping_names = {
            names[index] for index, _ in self.hyperparameters if names[index] and names.count(names[index]) > 1
        }
        return [index for index, term_names in enumerate(names) if term_names in overlapping_names]

    def _create_product_solver(self, system: LinearGaussianSystem) -> GaussianSolver | None:
        """Return the solver that normalises the product of the overlapping priors, or None if there are none."""
        indices = self._overlapping_prior_indices
        if not indices:
            return None
        blocks = [system.terms[index] for index in indices]
        is_uncovered = np.ones(system.size, bool)
        for block in blocks:
            is_uncovered &= block.matrix.rmatvec(self._task.create_rng("names").uniform(1, 2, block.target.size)) == 0
        uncovered_count = int(is_uncovered.sum())
        if uncovered_count:
            # A standard normal prior on the other coordinates only adds a constant.
            selection = SelectionOperator(system.size, np.flatnonzero(is_uncovered))
            blocks.append(
                ResidualBlock(selection, np.zeros(uncovered_count), DiagonalCovariance(np.ones(uncovered_count)))
            )
        product = replace(system, likelihood=[], priors=blocks)
        choice = select_solver(product, Workload(solve_count=_SEARCH_SOLVE_COUNT), exact_only=True)
        solver = choice.load_class()(product, self._task.create_rng("route")) if choice else None
        if not solver or solver.solve(product.scales).rank < system.size:
            term = next(self._terms[index] for index in indices if self._terms[index].hyperparameters)
            message = "the product of these priors is improper or too large, so it cannot be normalised. Give a number."
            raise SpecError(message, *term.key, *term.hyperparameters[0].key)
        return solver


def _guess_prior_scale(
    prior: ResidualBlock, likelihood: list[ResidualBlock], data_stds: list[float], rng: np.random.Generator
) -> float:
    """Return the scale of `prior` at which a typical draw predicts data of about `data_stds`, or NaN without data."""
    covariance = prior.covariance
    probe = rng.standard_normal(prior.target.size)
    if covariance.has_fast_matvec and covariance.get_null_space() is not None:
        probe = covariance.draw_approximately(rng, 1)[0]
    else:
        probe *= 3 / np.sqrt(probe @ covariance.solve(probe) / probe.size)
    if not likelihood:
        return np.nan
    mean_squares = [np.mean(block.matrix.matvec(prior.matrix.rmatvec(probe)) ** 2) for block in likelihood]
    relative_size = np.sqrt(np.mean(np.divide(mean_squares, np.square(data_stds))))
    return 1 / relative_size if relative_size else 1.0
