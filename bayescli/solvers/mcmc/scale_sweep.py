"""A Gibbs kernel for a scale mixture of Gaussians in which the logarithms of some terms' scales are unknown too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.distributions.potentials import QuadraticPotential
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.geometry.domain import Domain
from bayescli.graph import Program
from bayescli.posterior.objective import Objective, build_energy
from bayescli.solvers.mcmc.gaussian_sweeps import ChainScaling, ConditionalSweep
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel

# The step of the random walk in a log scale, in conditional stds.
_RANDOM_WALK_STD_COUNT = 1.5
# The NumPy calls in the update of one scale.
_SCALE_UPDATE_CALL_COUNT = 60


@dataclass(frozen=True, eq=False)
class ScaledMixture:
    """A target whose last coordinates are log scales. Each divides the argument of one term of a scale mixture."""

    # The energy of the other coordinates at `reference_logs`. All its Gaussian terms have a common scale.
    conditional: Objective
    domains: Sequence[Domain]
    reference_logs: Array
    # For each scale, the index of its term in `conditional.terms`.
    term_indices: list[int]
    # The normalising constants and the hyperpriors, over all coordinates of the target.
    scale_objective: Objective

    @staticmethod
    def from_objectives(
        target: Objective, conditional: Objective, domains: Sequence[Domain], logs: Array, term_indices: list[int]
    ) -> ScaledMixture:
        """Describe `target` by its `conditional` at the log scales `logs`, which belong to its terms `term_indices`."""
        gaussian_indices = [index for index, term in enumerate(conditional.terms) if isinstance(term, GaussianTerm)]
        # A Gaussian whose scale is not that of the first becomes a mixture with constant weights.
        terms = list(conditional.terms)
        for index in gaussian_indices[1:]:
            term = terms[index]
            if isinstance(term, GaussianTerm) and {index, gaussian_indices[0]} & set(term_indices):
                terms[index] = EnergyTerm.from_potential(QuadraticPotential(term.whitened))
        scale_terms = [term for term in target.terms if isinstance(term, EnergyTerm) and not term.potential]
        return ScaledMixture(
            Objective(terms, conditional.x, conditional.lower, conditional.upper),
            domains,
            logs,
            term_indices,
            Objective(scale_terms, target.x, target.lower, target.upper),
        )

    @property
    def scaled_terms(self) -> list[Term]:
        """The term of each scale."""
        return [self.conditional.terms[index] for index in self.term_indices]

    @cached_property
    def energy_program(self) -> Program:
        """The map from the other coordinates to the energy of each of `scaled_terms` at `reference_logs`."""
        return Program([self.conditional.x], [build_energy([term]) for term in self.scaled_terms])

    @cached_property
    def normaliser_slopes(self) -> Array:
        """The derivative of `scale_objective` in each log scale at `reference_logs`, but at least 1."""
        return np.fmax(self._compute_slopes(self.reference_logs), 1)

    @cached_property
    def is_truncated(self) -> Array:
        """For each scale, whether that derivative varies, as it does if the normaliser has a mass within bounds."""
        return ~np.isclose(self._compute_slopes(self.reference_logs - 1), self.normaliser_slopes)

    def _compute_slopes(self, logs: Array) -> Array:
        point = np.append(np.zeros(self.conditional.size), logs)
        return self.scale_objective.evaluate_with_gradients(point[None])[1][0, self.conditional.size :]


@serialisable("scale_sweep")
@dataclass
class ScaleSweep(TargetKernel):
    """Updates each scale by a Metropolis-Hastings step, and then the other coordinates by `sweep`."""

    mixture: Annotated[ScaledMixture, Stored("mixture")]
    # Its target is `mixture.conditional`.
    sweep: Annotated[ConditionalSweep, Stored("sweep")]

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        size = self.mixture.conditional.size
        points = state.points.copy()
        path = np.empty((step_count, *points.shape))
        with self.sweep.limit_threads():
            for step in range(step_count):
                fields = points[:, :size].copy()
                arguments = self.sweep.conditional.compute_arguments(fields)
                for index, energies in enumerate(self.mixture.energy_program(fields)):
                    self._update_scale(points, index, energies, arguments, rng)
                factors = np.exp(self.mixture.reference_logs - points[:, size:])
                points[:, :size] = self._update_fields(fields, arguments, factors, state.step_count + step, rng)
                path[step] = points
        statistics = state.statistics.add(accepted=np.full(state.chain_count, step_count))
        return ChainState(points, self.target.evaluate(points), state.step_count + step_count, statistics), path

    def _update_scale(
        self, points: Array, index: int, reference_energies: Array, arguments: Array, rng: np.random.Generator
    ) -> None:
        """Update the log scale `index` of `points` in place, conditional on the other coordinates.

        The energy of its term is proportional to a power of the scale. With a normaliser that is linear in the log
        scale, that energy has a gamma distribution, from which the proposal is drawn. Otherwise a random walk follows.
        """
        mixture = self.mixture
        column = mixture.conditional.size + index
        factors = np.exp(mixture.reference_logs[index] - points[:, column])
        potential = mixture.scaled_terms[index].potential
        power = 1 if potential and potential.is_homogeneous else 2
        energies = reference_energies * factors**power
        if potential and potential.is_heavy_tailed:
            # Such an energy is a power of the scale only conditional on its weights, which are then drawn again.
            values = factors[:, None] * arguments[:, self.sweep.conditional.weight_spans[mixture.term_indices[index]]]
            energies = (potential.draw_mixture_weights(values, rng) * values**2).sum(axis=1) / 2
        slope = mixture.normaliser_slopes[index]
        log_steps = np.log(energies / rng.standard_gamma(slope / power, len(points))) / power
        is_accepted = self._try_steps(points, column, log_steps, slope * log_steps, rng)
        if mixture.is_truncated[index]:
            energies = energies * np.exp(-power * log_steps * is_accepted)
            log_steps = _RANDOM_WALK_STD_COUNT / np.sqrt(power * slope) * rng.standard_normal(len(points))
            self._try_steps(points, column, log_steps, -energies * np.expm1(-power * log_steps), rng)

    def _try_steps(
        self, points: Array, column: int, steps: Array, other_log_ratios: Array, rng: np.random.Generator
    ) -> Array:
        """Add `steps` to `column` of `points` in the chains that accept them, and return the mask of those.

        `other_log_ratios` are the log acceptance ratios apart from the change of `mixture.scale_objective`.
        """
        old_logs = points[:, column].copy()
        log_ratios = other_log_ratios + self.mixture.scale_objective.evaluate(points)
        points[:, column] += steps
        log_ratios -= self.mixture.scale_objective.evaluate(points)
        is_accepted = -rng.standard_exponential(len(points)) < log_ratios
        points[:, column] = np.where(is_accepted, points[:, column], old_logs)
        return is_accepted

    def _update_fields(
        self, fields: Array, arguments: Array, factors: Array, step: int, rng: np.random.Generator
    ) -> Array:
        """Return new `fields`, given the `factors` (chain, scale) that multiply the arguments of the scaled terms."""
        conditional = self.sweep.conditional
        term_factors = dict(zip(self.mixture.term_indices, factors.T[..., None], strict=True))
        unit_factors = np.ones((len(fields), 1))
        # The sweep leaves the Gaussian terms as they are, so the entire energy is multiplied by their variance.
        temperatures = unit_factors
        for term, term_factor in zip(self.mixture.scaled_terms, term_factors.values(), strict=True):
            if isinstance(term, GaussianTerm):
                temperatures = term_factor**-2
        argument_factors = np.empty(arguments.shape)
        for term_index, span in conditional.weight_spans.items():
            argument_factors[:, span] = term_factors.get(term_index, unit_factors)
        weights = conditional.draw_weights(argument_factors * arguments, rng) * argument_factors**2 * temperatures
        rhs_changes = [
            (1 - temperatures * term_factors.get(term_index, unit_factors)) * gradient
            for term_index, gradient in conditional.linear_gradients.items()
        ]
        scaling = ChainScaling(temperatures, np.sum(rhs_changes, axis=0) if rhs_changes else None)
        return self.sweep.update_points(fields, arguments, weights, step, rng, scaling)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        overhead_ns = _SCALE_UPDATE_CALL_COUNT * NUMPY_CALL_NS * len(self.mixture.term_indices)
        return (
            self.sweep.estimate_step_cost(chain_count) + overhead_ns + chain_count * self.mixture.energy_program.cost_ns
        )
