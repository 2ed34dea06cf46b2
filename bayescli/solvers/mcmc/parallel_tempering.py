"""The sampler `tempering`: non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022).

Replica k has the energy base + betas[k] * excess, where the base is the prior's energy and the excess is the
likelihood's. Without a proper prior, the base is a wide Gaussian around the modes. Neighbouring replicas swap their
points, and the ratios of their masses multiply to the marginal likelihood.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.driver import ChainDriver, Chains, WarmupRun
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import factorise_gram
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState, measure_mixing

# One step in this many is an independence proposal from a Student's t. The others are random-walk steps.
JUMP_PERIOD = 3
JUMP_DOF = 5
# The std of the log of a random factor on each random-walk step.
STEP_JITTER = 0.7
# The scatter between chains gives the error of the marginal likelihood.
MIN_CHAIN_COUNT = 8
# The std of the base, over that of the modes, where there is no proper prior.
BASE_WIDTH_RATIO = 4

INITIAL_REPLICA_COUNT = 12
MIN_REPLICA_COUNT = 3
MAX_REPLICA_COUNT = 64
# The smallest positive inverse temperature at the start.
INITIAL_MIN_BETA = 1e-4
# The target fraction of swaps between neighbours that are rejected, and the multiple of it that is acceptable.
TARGET_REJECTION_RATE = 0.35
MAX_REJECTION_RATIO = 1.7
# This is added to each rejection rate, so that the cumulative barrier is strictly increasing.
MIN_REJECTION_RATE = 1e-3
# For interpolation, beta = 0 stands at this fraction of the next beta, or much lower if nearly all its swaps fail.
HOTTEST_BETA_RATIO = 0.05
ISOLATED_HOTTEST_BETA_RATIO = 1e-6
ISOLATED_REJECTION_RATE = 0.9

FIRST_ROUND_STEPS = 96
# The schedule is adapted at least this often, and after the second number of rounds any reliable one is accepted.
MIN_ADAPTATION_COUNT = 3
MAX_ADAPTATION_COUNT = 10
# In each round, the random-walk steps are tuned toward this acceptance rate in several short runs.
TARGET_WALK_RATE = 0.3
TUNING_RUN_COUNT = 4
TUNING_STEP_COUNT = 6
# In a refit, a draw is pulled in to this multiple of the median distance, since a prior may have no variance.
MAX_DISTANCE_RATIO = 3
# This multiple of the old scale matrix is added in quadrature, so that a refit has full rank.
OLD_SCALE_WEIGHT = 0.1

# The keys of this kernel's totals in `ChainStatistics.kernel_totals`. The first two are averaged over the chains.
WALK_ACCEPTANCE_KEY = "walk_acceptance"
SWAP_REJECTION_KEY = "swap_rejection"
STEPPING_STONES_KEY = "stepping_stones"
# These are shaped (chain,) and (chain, replica). The second is 1 for a point that has been in the hottest replica since
# it was last in the coldest, and its changes are added like those of a total.
ROUND_TRIPS_KEY = "round_trips"
FROM_BASE_KEY = "from_base"


@serialisable("parallel_tempering")
@dataclass
class ParallelTempering(TargetKernel):
    """A kernel whose points hold all replicas of a chain, coldest first.

    Its energies are shaped (chain, replica, 2), and hold the base and the excess. Each replica has a Gaussian that
    shapes its proposals. The arrays below have replicas on their first axis.
    """

    base: Annotated[Objective | Mixture, Stored("base")]
    betas: Annotated[Array, Stored("betas")]
    means: Annotated[Array, Stored("means")]
    scale_matrices: Annotated[Array, Stored("scale_matrices")]
    step_sizes: Annotated[Array, Stored("step_sizes")]
    # A typical excess energy, which is subtracted before exponentiation to avoid overflow.
    excess_offsets: Annotated[Array, Stored("excess_offsets")]
    # The modes that the search found, if there are several. The coldest replica jumps between them.
    modes: Annotated[Mixture | None, Stored("modes")] = None

    @override
    def extract_draws(self, points: Array) -> Array:
        return points[..., : self.target.size]

    @override
    def compute_energies(self, points: Array) -> Array:
        rows = points.reshape(-1, self.target.size)
        if isinstance(self.base, Mixture):
            base = np.where(self.target.contains(rows), -self.base.compute_log_density(rows), np.inf)
        else:
            base = self.base.evaluate(rows)
        excess = np.where(np.isfinite(base), self.target.evaluate(rows) - base, np.inf)
        return np.stack([base, excess], axis=-1).reshape(len(points), -1, 2)

    def _compute_tempered_energies(self, energies: Array) -> Array:
        return energies[..., 0] + np.where(self.betas > 0, self.betas * energies[..., 1], 0)

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        beta_differences = -np.diff(self.betas)
        inverse_scales = np.linalg.inv(self.scale_matrices)
        points = state.points.reshape(state.chain_count, len(self.betas), -1).copy()
        energies = state.energies.copy()
        statistics = state.statistics
        undefined_before = self.target.undefined_count
        path = np.empty((step_count, *state.points.shape))
        is_from_base = np.zeros(points.shape[:2]) + statistics.kernel_totals.get(FROM_BASE_KEY, 0)
        for index, step in enumerate(range(state.step_count, state.step_count + step_count)):
            is_jump = step % JUMP_PERIOD == 0
            if is_jump:
                proposals, log_proposal_ratios = self._propose_jumps(points, inverse_scales, rng)
                if self.modes:
                    proposals[:, 0] = self.modes.draw(rng, state.chain_count)
                    log_densities = self.modes.compute_log_density(np.vstack([proposals[:, 0], points[:, 0]]))
                    log_proposal_ratios[:, 0] = np.subtract(*log_densities.reshape(2, -1))
                is_accepted = self._accept_proposals(points, energies, proposals, log_proposal_ratios, rng)
            else:
                is_accepted = self._accept_proposals(points, energies, self._propose_walks(points, rng), 0, rng)
            swap_energies = beta_differences * np.diff(energies[..., 1])
            was_from_base = is_from_base.copy()
            _swap_neighbours((points, energies, is_from_base), swap_energies, step, rng)
            round_trips = is_from_base[:, 0].copy()
            is_from_base[:, [0, -1]] = 0, 1
            walk_weight = 0 if is_jump else JUMP_PERIOD / (JUMP_PERIOD - 1)
            totals = {
                WALK_ACCEPTANCE_KEY: is_accepted.mean(axis=0) * walk_weight,
                SWAP_REJECTION_KEY: 1 - np.exp(-np.fmax(swap_energies, 0)).mean(axis=0),
                STEPPING_STONES_KEY: np.exp(-beta_differences * (energies[:, 1:, 1] - self.excess_offsets[1:])),
                ROUND_TRIPS_KEY: round_trips,
                FROM_BASE_KEY: is_from_base - was_from_base,
            }
            statistics = statistics.add(accepted=is_accepted[:, 0], kernel_totals=totals)
            path[index] = points.reshape(state.chain_count, -1)
        statistics = statistics.add(undefined_count=self.target.undefined_count - undefined_before)
        return ChainState(path[-1].copy(), energies, state.step_count + step_count, statistics), path

    def _propose_walks(self, points: Array, rng: np.random.Generator) -> Array:
        step_sizes = self.step_sizes[:, None] * np.exp(STEP_JITTER * rng.standard_normal((*points.shape[:2], 1)))
        white = np.asarray(rng.standard_normal(points.shape))
        return points + step_sizes * _multiply_by_replica(self.scale_matrices, white)

    def _propose_jumps(self, points: Array, inverse_scales: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return independent proposals from the density q, and the log of q(new) / q(old)."""
        normal = rng.standard_normal(points.shape)
        white = normal * np.sqrt(JUMP_DOF / rng.chisquare(JUMP_DOF, (*points.shape[:2], 1)))
        old_log_term = np.log1p(
            compute_squared_norms(_multiply_by_replica(inverse_scales, points - self.means)) / JUMP_DOF
        )
        new_log_term = np.log1p(compute_squared_norms(white) / JUMP_DOF)
        log_ratios = (old_log_term - new_log_term) * (JUMP_DOF + self.target.size) / 2
        return self.means + _multiply_by_replica(self.scale_matrices, white), log_ratios

    def _accept_proposals(
        self, points: Array, energies: Array, proposals: Array, log_ratios: Array | float, rng: np.random.Generator
    ) -> Array:
        """Update `points` and `energies` in place by the Metropolis-Hastings rule, and return the acceptance mask."""
        proposed = self.compute_energies(proposals)
        changes = self._compute_tempered_energies(proposed) - self._compute_tempered_energies(energies) + log_ratios
        is_accepted = changes < rng.standard_exponential(changes.shape)
        points[is_accepted] = proposals[is_accepted]
        energies[is_accepted] = proposed[is_accepted]
        return is_accepted

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        density_ns = self.modes.component_count * (20 + 3 * self.target.size) if self.modes else 0
        return (
            120 * NUMPY_CALL_NS
            + chain_count * density_ns
            + 1.5 * self.estimate_evaluation_cost(chain_count * len(self.betas))
        )

    @override
    def estimate_log_mass_ratio(self, state: ChainState) -> tuple[float, float]:
        """Return the stepping-stone estimate (Xie, Lewis, Fan, Kuo and Chen, 2011) and its standard error."""
        ratios = state.statistics.kernel_totals[STEPPING_STONES_KEY] / state.step_count
        mean_ratios = ratios.mean(axis=0)
        error = np.nan
        if state.chain_count > 1:
            error = (ratios / mean_ratios).sum(axis=1).std(ddof=1) / np.sqrt(state.chain_count)
        return float(np.log(mean_ratios).sum() + np.diff(self.betas) @ self.excess_offsets[1:]), float(error)


def count_round_trips(state: ChainState) -> int | None:
    """Return how many points of all chains have moved from the hottest replica to the coldest, under tempering."""
    round_trips = state.statistics.kernel_totals.get(ROUND_TRIPS_KEY)
    return None if round_trips is None else int(round_trips.sum())


def _swap_neighbours(arrays: tuple[Array, ...], swap_energies: Array, step: int, rng: np.random.Generator) -> None:
    """Swap replicas in place. Alternating the even and the odd pairs keeps a point from diffusing back."""
    is_proposed = (np.arange(swap_energies.shape[1]) + step) % 2 > 0
    chain_indices, colder = np.nonzero((swap_energies < rng.standard_exponential(swap_energies.shape)) & is_proposed)
    for array in arrays:
        colder_values = array[chain_indices, colder]
        array[chain_indices, colder] = array[chain_indices, colder + 1]
        array[chain_indices, colder + 1] = colder_values


def _multiply_by_replica(matrices: Array, vectors: Array) -> Array:
    """Multiply `vectors`, shaped (chain, replica, element), by the matrix of each replica."""
    return (vectors.transpose(1, 0, 2) @ matrices.mT).transpose(1, 0, 2)


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Adapt the temperatures and the proposals of each replica, until swaps are rejected about equally often."""
    chains = context.create_chains(driver.rng, min_chain_count=MIN_CHAIN_COUNT)
    kernel = _create_kernel(context)
    _reset_replicas(kernel, chains, np.stack([chains.state.points] * INITIAL_REPLICA_COUNT, axis=1))
    warmup = WarmupState(kernel, chains)
    step_count = FIRST_ROUND_STEPS
    round_count = 0
    while True:
        yield warmup
        for _ in range(TUNING_RUN_COUNT):
            totals = driver.run_warmup(kernel, chains, 1, TUNING_STEP_COUNT).statistics.kernel_totals
            walk_rates = totals[WALK_ACCEPTANCE_KEY] / TUNING_STEP_COUNT
            kernel.step_sizes = kernel.step_sizes * np.exp(3 * (walk_rates - TARGET_WALK_RATE))
        run, _ = measure_mixing(driver, warmup, step_count)
        rejection_rates = run.statistics.kernel_totals[SWAP_REJECTION_KEY] / step_count
        round_count += 1
        is_balanced = rejection_rates.max() < MAX_REJECTION_RATIO * TARGET_REJECTION_RATE
        can_end = round_count > MIN_ADAPTATION_COUNT and warmup.is_reliable
        if can_end and (is_balanced or round_count > MAX_ADAPTATION_COUNT):
            return
        if round_count >= MIN_ADAPTATION_COUNT and not warmup.is_reliable:
            step_count *= 2
        warmup.is_reliable = False
        _adapt_schedule(kernel, chains, run, rejection_rates)


def _create_kernel(context: WarmupContext) -> ParallelTempering:
    fit = context.mixture.select_heaviest()
    betas = np.append(np.geomspace(1, INITIAL_MIN_BETA, INITIAL_REPLICA_COUNT - 1), 0)
    scale_matrix = fit.scale_matrices[0].matvec(np.eye(fit.size)).T
    return ParallelTempering(
        context.target,
        context.prior or _create_enclosing_gaussian(context.mixture),
        betas,
        means=np.array([fit.means[0]] * len(betas)),
        scale_matrices=np.array([scale_matrix] * len(betas)),
        step_sizes=np.maximum(betas, INITIAL_MIN_BETA) ** -0.25 * 2 / np.sqrt(fit.size),
        excess_offsets=np.zeros(len(betas)),
        modes=context.mixture if context.is_multimodal else None,
    )


def _create_enclosing_gaussian(mixture: Mixture) -> Mixture:
    rows = [BASE_WIDTH_RATIO * scale_matrix.matvec(np.eye(mixture.size)) for scale_matrix in mixture.scale_matrices]
    centre = mixture.means.mean(axis=0)
    return Mixture.from_gaussian(centre, factorise_gram(np.vstack([np.vstack(rows), mixture.means - centre])))


def _reset_replicas(kernel: ParallelTempering, chains: Chains, points: Array) -> None:
    """Move the chains to `points`, shaped (chain, replica, element), and clear their statistics."""
    energies = kernel.compute_energies(points)
    chains.state = ChainState(points.reshape(len(points), -1), energies, chains.state.step_count)
    kernel.excess_offsets = energies[..., 1].min(axis=0).clip(max=1e300)


def _adapt_schedule(kernel: ParallelTempering, chains: Chains, run: WarmupRun, rejection_rates: Array) -> None:
    """Space the replicas equally in the cumulative rejection rate. Each inherits the next colder old one's draws."""
    size = kernel.target.size
    barriers = np.append(0, np.cumsum(rejection_rates + MIN_REJECTION_RATE))
    replica_count = int(np.clip(barriers[-1] / TARGET_REJECTION_RATE + 2, MIN_REPLICA_COUNT, MAX_REPLICA_COUNT))
    new_barriers = np.linspace(0, barriers[-1], replica_count)
    is_isolated = rejection_rates[-1] > ISOLATED_REJECTION_RATE
    min_beta = kernel.betas[-2] * (ISOLATED_HOTTEST_BETA_RATIO if is_isolated else HOTTEST_BETA_RATIO)
    betas = np.exp(np.interp(new_barriers, barriers, np.log(np.append(kernel.betas[:-1], min_beta))))
    sources = np.searchsorted(barriers, new_barriers, "right") - 1
    draws = run.draws[:, run.draws.shape[1] // 3 :].reshape(-1, len(barriers), size)[:, sources].transpose(1, 0, 2)
    means = np.median(draws, axis=1)
    old_scales = kernel.scale_matrices[sources]
    new_scales = np.array(
        [_fit_robust_scale(rows - mean, old) for rows, mean, old in zip(draws, means, old_scales, strict=True)]
    )
    shrinkage = np.exp((np.linalg.slogdet(old_scales)[1] - np.linalg.slogdet(new_scales)[1]) / size)
    kernel.step_sizes = np.minimum(kernel.step_sizes[sources] * shrinkage, 3 / np.sqrt(size))
    kernel.betas = np.append(betas[:-1], 0)
    kernel.means = means
    kernel.scale_matrices = new_scales
    _reset_replicas(kernel, chains, chains.state.points.reshape(chains.state.chain_count, -1, size)[:, sources])


def _fit_robust_scale(offsets: Array, old_scale: Array) -> Array:
    """Return a lower triangular factor of the covariance of `offsets`, with the farthest ones down-weighted."""
    distances = np.linalg.norm(np.linalg.solve(old_scale, offsets.T), axis=0)
    weights = np.minimum(1, MAX_DISTANCE_RATIO * np.median(distances) / (distances + 1e-300))[:, None]
    rows = np.vstack([weights * offsets / np.sqrt(len(offsets)), OLD_SCALE_WEIGHT * old_scale.T])
    return factorise_gram(rows).matrix
