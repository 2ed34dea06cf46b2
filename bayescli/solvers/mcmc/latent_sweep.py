"""A Metropolis-within-Gibbs sweep for a latent Gaussian model, in the coordinates of `posterior/latent_gaussian.py`.

The hyperparameters θ move with the residuals u fixed, at the cost of one factorisation and without any derivative of
it. Then u moves by split Hamiltonian Monte Carlo, which needs only products with the factors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, register_type, serialisable
from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.posterior.latent_gaussian import Conditionals, LatentGaussianModel, PseudoData
from bayescli.solvers.mcmc.adaptive_metropolis import EM_ITERATIONS, OPTIMAL_SCALE, STEP_JITTER, find_better_fit
from bayescli.solvers.mcmc.driver import ChainDriver, WarmupRun
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import factorise_gram
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState, measure_mixing

# The integration time of u is uniform between these multiples of pi / 2, in at most this many steps.
DURATION_RANGE = 0.8, 1.3
MAX_INTEGRATION_STEPS = 16
# Each chain's step is shortened by an exponential variate of this mean in its log, so that none sticks where the
# likelihood is steeper than its approximation.
LOG_STEP_JITTER_SCALE = 0.2
# The step is tuned toward this acceptance rate, within these bounds in radians.
TARGET_ACCEPTANCE_RATE = 0.8
STEP_SIZE_BOUNDS = 0.01, 2.1
INITIAL_STEP_SIZE = 0.5
STEP_TUNING_GAIN = 3
# The fraction of the independence proposals of θ that is Student's t, and its degrees of freedom.
STUDENT_FRACTION = 0.3
STUDENT_DOF = 3
# The ESS of θ from which its proposal may be split into more components.
MIN_SPLIT_ESS = 100
# A random-walk step of θ is worth as much as independence proposals with this acceptance rate.
WALK_EQUIVALENT_RATE = 0.1
JUMP_PROBABILITY_BOUNDS = 0.2, 0.9
# In steps. Rounds double from the first length, and warm-up ends after a reliable one of at least the second.
FIRST_ROUND_STEPS = 8
MIN_FINAL_ROUND_STEPS = 128
# The numbers of draws that give the first proposal of θ, and each fit of the pseudo-data.
INITIAL_PROPOSAL_DRAW_COUNT = 500
PSEUDO_DATA_DRAW_COUNT = 200
# The NumPy calls of an update of θ and of an evaluation, apart from those of the model's graphs.
CONDITIONING_CALL_COUNT = 250
EVALUATION_CALL_COUNT = 40

register_type("pseudo_data", PseudoData, vars, lambda fields: PseudoData(**fields))


@dataclass
class _SweepState:
    """The chains in the coordinates θ and u, with their energies and the gradients with respect to u."""

    conditionals: Conditionals
    residuals: Array
    energies: Array
    gradients: Array


@serialisable("latent_sweep")
@dataclass
class LatentSweep(TargetKernel):
    """Updates θ by an independence or a random-walk proposal from `proposal`, and then u."""

    model: Annotated[LatentGaussianModel, Stored("model")]
    pseudo_data: Annotated[PseudoData, Stored("pseudo_data")]
    proposal: Annotated[Mixture, Stored("proposal")]
    jump_probability: Annotated[float, Stored("jump_probability")] = 0.5
    step_size: Annotated[float, Stored("step_size")] = INITIAL_STEP_SIZE

    @property
    @override
    def is_slow(self) -> bool:
        # The only black box is the factor of a kernel, whose cost is known.
        return False

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        model = self.model
        conditionals = model.condition(state.points[:, model.hyperparameter_mask], self.pseudo_data)
        residuals = model.to_residuals(conditionals, state.points)
        current = _SweepState(conditionals, residuals, *model.evaluate(conditionals, self.pseudo_data, residuals))
        path = np.empty((step_count, *state.points.shape))
        totals = {name: np.zeros(state.chain_count) for name in ("jumps", "accepted_jumps", "accepted_trajectories")}
        accepted = np.zeros(state.chain_count)
        for step in range(step_count):
            is_jump, has_moved = self._update_hyperparameters(current, rng)
            is_accepted = self._update_residuals(current, rng)
            totals["jumps"] += is_jump
            totals["accepted_jumps"] += is_jump & has_moved
            totals["accepted_trajectories"] += is_accepted
            accepted += np.mean([has_moved, is_accepted], axis=0)
            path[step] = model.to_points(current.conditionals, current.residuals)
        totals["sweeps"] = np.full(state.chain_count, step_count)
        statistics = state.statistics.add(accepted=accepted, kernel_totals=totals)
        points = path[-1].copy()
        return ChainState(points, self.compute_energies(points), state.step_count + step_count, statistics), path

    def _update_hyperparameters(self, current: _SweepState, rng: np.random.Generator) -> tuple[Array, Array]:
        """Update `current` in place. Return the masks of the independence proposals, and of the accepted proposals."""
        old = current.conditionals.hyperparameters
        count, size = old.shape
        is_jump = rng.random(count) < self.jump_probability
        step_factors = OPTIMAL_SCALE / np.sqrt(size) * np.exp(STEP_JITTER * rng.standard_normal((count, 1)))
        walked = old + step_factors * self.proposal.draw_steps(rng, count)
        new = np.where(is_jump[:, None], self.proposal.draw(rng, count), walked)
        old_densities, new_densities = self.proposal.compute_log_density(np.vstack([old, new])).reshape(2, count)
        conditionals = self.model.condition(new, self.pseudo_data)
        energies, gradients = self.model.evaluate(conditionals, self.pseudo_data, current.residuals)
        changes = energies - current.energies + np.where(is_jump, new_densities - old_densities, 0)
        is_accepted = changes < rng.standard_exponential(count)
        current.conditionals.copy_rows(is_accepted, conditionals)
        current.energies[is_accepted] = energies[is_accepted]
        current.gradients[is_accepted] = gradients[is_accepted]
        return is_jump, is_accepted

    def _update_residuals(self, current: _SweepState, rng: np.random.Generator) -> Array:
        """Update `current` in place by one trajectory, as `SplitHMC` does, and return the mask of the accepted ones."""
        residuals = current.residuals
        gradients = current.gradients
        energies = current.energies
        count = len(residuals)
        duration = np.pi / 2 * rng.uniform(*DURATION_RANGE)
        step_count = min(int(np.ceil(duration / self.step_size)), MAX_INTEGRATION_STEPS)
        jitter = np.exp(-LOG_STEP_JITTER_SCALE * rng.standard_exponential((count, 1)))
        angles = min(duration / step_count, self.step_size) * jitter
        cosines = np.cos(angles)
        sines = np.sin(angles)
        momenta = np.asarray(rng.standard_normal(residuals.shape))
        initial_hamiltonians = energies + compute_squared_norms(momenta) / 2
        for step in range(step_count):
            kicked = momenta - (angles if step else angles / 2) * (gradients - residuals)
            momenta = cosines * kicked - sines * residuals
            residuals = cosines * residuals + sines * kicked
            energies, gradients = self.model.evaluate(current.conditionals, self.pseudo_data, residuals)
        kinetic_energies = compute_squared_norms(momenta - angles / 2 * (gradients - residuals)) / 2
        is_accepted = energies + kinetic_energies - initial_hamiltonians < rng.standard_exponential(count)
        current.residuals[is_accepted] = residuals[is_accepted]
        current.energies[is_accepted] = energies[is_accepted]
        current.gradients[is_accepted] = gradients[is_accepted]
        return is_accepted

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        model = self.model
        program = model.outer.gradient_program
        evaluation_count = 1.5 + min(np.pi / 2 / self.step_size, MAX_INTEGRATION_STEPS)
        call_count = CONDITIONING_CALL_COUNT + evaluation_count * (EVALUATION_CALL_COUNT + program.call_count)
        evaluation_ns = program.cost_ns + 2 * model.latent_size**2
        return NUMPY_CALL_NS * call_count + chain_count * (
            model.conditioning_cost_ns + evaluation_count * evaluation_ns
        )

    def adapt(self, run: WarmupRun, ess: float, rng: np.random.Generator) -> None:
        """Refit all tuning parameters to a round of warm-up, in which the hyperparameters had an ESS of `ess`."""
        totals = {name: float(total.sum()) for name, total in run.statistics.kernel_totals.items()}
        # In a cycle with jumps between modes, a short round may consist of jumps only.
        if not totals.get("sweeps"):
            return
        trajectory_rate = totals["accepted_trajectories"] / totals["sweeps"]
        step_factor = np.exp(STEP_TUNING_GAIN * (trajectory_rate - TARGET_ACCEPTANCE_RATE))
        self.step_size = float(np.clip(self.step_size * step_factor, *STEP_SIZE_BOUNDS))
        jump_rate = totals["accepted_jumps"] / max(totals["jumps"], 1)
        self.jump_probability = float(np.clip(jump_rate / (jump_rate + WALK_EQUIVALENT_RATE), *JUMP_PROBABILITY_BOUNDS))
        draws = run.draws[:, run.draws.shape[1] // 4 :]
        points = draws.reshape(-1, draws.shape[2])
        self.pseudo_data = self.model.fit_pseudo_data(points[:: -(-len(points) // PSEUDO_DATA_DRAW_COUNT)])
        hyperparameters = draws[..., self.model.hyperparameter_mask]
        if ess > MIN_SPLIT_ESS:
            # A rejected proposal wastes a factorisation, so a split is tried at any acceptance rate.
            self.proposal = find_better_fit(self.proposal, hyperparameters, ess, 0, rng) or self.proposal
        self.proposal = self.proposal.refit(hyperparameters.reshape(-1, hyperparameters.shape[2]), ess, EM_ITERATIONS)


def warm_up_latent_sweep(
    driver: ChainDriver, context: WarmupContext, model: LatentGaussianModel
) -> Iterator[WarmupState]:
    """Alternate sampling and refitting, in rounds of doubling length, until the chains mix."""
    chains = context.create_chains(driver.rng, CONDITIONING_CALL_COUNT * NUMPY_CALL_NS)
    proposal = _marginalise_mixture(context.mixture, model.hyperparameter_mask, driver.rng)
    kernel = LatentSweep(context.target, model, model.fit_pseudo_data(chains.state.points), proposal)
    warmup = WarmupState(context.add_mode_jumps(kernel), chains)
    step_count = FIRST_ROUND_STEPS
    while not (warmup.is_reliable and step_count > MIN_FINAL_ROUND_STEPS):
        yield warmup
        run, ess = measure_mixing(driver, warmup, step_count)
        kernel.adapt(run, float(np.median(ess[model.hyperparameter_mask])), driver.rng)
        step_count *= 2


def _marginalise_mixture(mixture: Mixture, mask: Array, rng: np.random.Generator) -> Mixture:
    """Return a mixture with heavy tails that approximates the distribution of the elements in `mask`."""
    white = rng.standard_normal((INITIAL_PROPOSAL_DRAW_COUNT, mixture.size)) / np.sqrt(INITIAL_PROPOSAL_DRAW_COUNT)
    factors = [factorise_gram(scale_matrix.matvec(white)[:, mask]) for scale_matrix in mixture.scale_matrices]
    return Mixture(mixture.weights, mixture.means[:, mask], list(factors), STUDENT_FRACTION, STUDENT_DOF)
