"""The sampler `hmc`: split Hamiltonian Monte Carlo (Shahbaba, Lan, Johnson and Neal, 2014).

The dynamics of a fitted Gaussian are a rotation, which is exact, so only the rest of the energy is integrated. A
rotation by pi / 2 gives an independent draw of a Gaussian, so a nearly Gaussian target needs very few gradients.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.checkpoint.serialisation import serialisable
from bayescli.core.arrays import compute_squared_norms
from bayescli.solvers.mcmc.driver import ChainDriver
from bayescli.solvers.mcmc.hamiltonian import DIVERGENCE_THRESHOLD, HamiltonianKernel, Positions
from bayescli.solvers.mcmc.hamiltonian_warmup import warm_up_hamiltonian
from bayescli.solvers.mcmc.kernel import ChainStatistics
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState

# The integration time is uniform between these multiples of pi / 2.
DURATION_RANGE = 0.7, 1.4
# The cost of a transition apart from its steps, in steps.
TRANSITION_OVERHEAD_STEPS = 0.7


@serialisable("split_hmc")
@dataclass
class SplitHMC(HamiltonianKernel):
    """Alternates exact rotations with kicks from the gradient of the non-Gaussian part of the energy."""

    max_step_size = 1.5
    target_acceptance_rate = 0.88

    @override
    def apply_transition(
        self, current: Positions, step_size: float, statistics: ChainStatistics, rng: np.random.Generator
    ) -> ChainStatistics:
        chain_count = len(current.points)
        duration = np.pi / 2 * rng.uniform(*DURATION_RANGE)
        step_count = min(int(np.ceil(duration / step_size)), 2**self.max_depth)
        angle = min(duration / step_count, step_size)
        cosine = np.cos(angle)
        sine = np.sin(angle)
        white = self.scale_matrix.solve(current.points - self.mean)
        momenta = rng.standard_normal((chain_count, self.target.size))
        initial_hamiltonians = current.energies + compute_squared_norms(momenta) / 2
        errors = np.zeros(chain_count)
        proposal = current
        for step in range(step_count):
            kicked = momenta - (angle if step else angle / 2) * (proposal.gradients - white)
            momenta = cosine * kicked - sine * white
            white = cosine * white + sine * kicked
            proposal = self.evaluate_positions(self.mean + self.scale_matrix.matvec(white))
            # The first large error is retained, because it tells a divergence from an undefined model.
            errors = np.where(errors < DIVERGENCE_THRESHOLD, proposal.energies - initial_hamiltonians, errors)
        kinetic_energies = compute_squared_norms(momenta - angle / 2 * (proposal.gradients - white)) / 2
        errors += np.where(errors < DIVERGENCE_THRESHOLD, kinetic_energies, 0)
        is_defined = np.isfinite(errors)
        is_accepted = is_defined & (errors < rng.standard_exponential(chain_count))
        current.copy_rows(is_accepted, proposal, is_accepted)
        return statistics.add(
            accepted=is_accepted,
            divergences=is_defined & (errors >= DIVERGENCE_THRESHOLD),
            undefined_count=(~is_defined).sum(),
            cost_ns=(step_count + TRANSITION_OVERHEAD_STEPS) * self.estimate_gradient_cost(chain_count),
        )


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Adapt a `SplitHMC` kernel."""
    return warm_up_hamiltonian(SplitHMC, driver, context)
