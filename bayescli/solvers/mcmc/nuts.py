"""The sampler `nuts`: the No-U-Turn sampler (Hoffman and Gelman, 2014) with multinomial draws (Betancourt, 2017).

All chains double their trajectories in lockstep, and each drops out when it makes a U-turn or diverges.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from bayescli.checkpoint.serialisation import serialisable
from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.solvers.mcmc.driver import ChainDriver
from bayescli.solvers.mcmc.hamiltonian import DIVERGENCE_THRESHOLD, HamiltonianKernel, Positions
from bayescli.solvers.mcmc.hamiltonian_warmup import warm_up_hamiltonian
from bayescli.solvers.mcmc.kernel import ChainStatistics
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState

# The cost of a leaf of the tree, including its bookkeeping, in gradient evaluations.
LEAF_COST_RATIO = 1.7


class _MomentumSpan(NamedTuple):
    """The first and the last momenta of a part of a trajectory, in the order of computation, and the sum of all."""

    first: Array
    last: Array
    total: Array

    def join(self, later: _MomentumSpan) -> tuple[_MomentumSpan, Array]:
        """Return the joined span, and whether it is free of U-turns, both overall and across the junction."""
        total = self.total + later.total
        has_no_turn = (np.vecdot(total, self.first) > 0) & (np.vecdot(total, later.last) > 0)
        if self.first is not self.last:
            head_total = self.total + later.first
            tail_total = later.total + self.last
            has_no_turn &= (np.vecdot(head_total, self.first) > 0) & (np.vecdot(head_total, later.first) > 0)
            has_no_turn &= (np.vecdot(tail_total, self.last) > 0) & (np.vecdot(tail_total, later.last) > 0)
        return _MomentumSpan(self.first, later.last, total), has_no_turn


@dataclass(slots=True)
class _Subtree:
    # The points, momenta and gradients at its outer end.
    end: tuple[Array, Array, Array]
    span: _MomentumSpan
    # A multinomial draw from its leaves, and the log of their total weight.
    proposal: Positions
    log_weights: Array
    # Whether it has neither a U-turn nor a divergence.
    is_valid: Array
    # Shaped (4, chain): the sum of acceptance probabilities, and the counts of all, divergent and undefined leaves.
    totals: Array


@serialisable("nuts")
@dataclass
class NutsKernel(HamiltonianKernel):
    """Doubles each trajectory in a random direction until it makes a U-turn."""

    @override
    def apply_transition(
        self, current: Positions, step_size: float, statistics: ChainStatistics, rng: np.random.Generator
    ) -> ChainStatistics:
        chain_count = len(current.points)
        momenta = rng.standard_normal((chain_count, self.target.size))
        hamiltonians = current.energies + compute_squared_norms(momenta) / 2
        log_weights = np.zeros(chain_count)
        momentum_sums = momenta
        # The points, momenta and gradients at the backward and at the forward end.
        ends = np.array([[current.points, momenta, current.gradients]] * 2)
        active = np.arange(chain_count)
        totals = np.zeros((4, chain_count))
        cost_ns = 0.0
        for depth in range(self.max_depth):
            sides = rng.integers(2, size=active.size)
            near_end = ends[sides, :, active].transpose(1, 0, 2)
            far_momenta = ends[1 - sides, 1, active]
            signed_steps = ((2 * sides - 1) * step_size)[:, None]
            subtree = self._build_subtree(near_end, signed_steps, hamiltonians[active], depth, rng)
            totals[:, active] += subtree.totals
            cost_ns += 2**depth * LEAF_COST_RATIO * self.estimate_gradient_cost(active.size)
            log_ratios = subtree.log_weights - log_weights[active]
            is_accepted = subtree.is_valid & (log_ratios > -rng.standard_exponential(active.size))
            current.copy_rows(active[is_accepted], subtree.proposal, is_accepted)
            if not subtree.is_valid.any():
                break
            old_span = _MomentumSpan(far_momenta, near_end[1] if depth else far_momenta, momentum_sums)
            span, has_no_turn = old_span.join(subtree.span)
            ends[sides, :, active] = np.stack(subtree.end, axis=1)
            log_weights[active] = np.logaddexp(log_weights[active], subtree.log_weights)
            is_continuing = subtree.is_valid & has_no_turn
            active = active[is_continuing]
            momentum_sums = span.total[is_continuing]
            if not active.size:
                break
        acceptance_sums, leaf_counts, divergences, undefined_counts = totals
        return statistics.add(
            accepted=acceptance_sums / leaf_counts,
            divergences=divergences,
            undefined_count=undefined_counts.sum(),
            cost_ns=cost_ns,
        )

    def _build_subtree(
        self, start: Array, signed_steps: Array, hamiltonians: Array, depth: int, rng: np.random.Generator
    ) -> _Subtree:
        """Take 2**`depth` leapfrog steps from `start`, which holds points, momenta and gradients."""
        points, momenta, gradients = start
        half_steps = signed_steps / 2
        chain_count = len(signed_steps)
        proposal = Positions(points.copy(), np.zeros(chain_count), gradients.copy())
        is_valid = np.ones(chain_count, bool)
        log_weights = np.full(chain_count, -np.inf)
        spans: list[_MomentumSpan] = []
        errors = np.zeros((2**depth, chain_count))
        is_counted = np.zeros((2**depth, chain_count), bool)
        for leaf, threshold in enumerate(rng.standard_exponential((2**depth, chain_count))):
            momenta = momenta - half_steps * gradients
            positions = self.evaluate_positions(points + self.scale_matrix.matvec(signed_steps * momenta))
            points, energies, gradients = positions
            momenta -= half_steps * gradients
            error = energies + compute_squared_norms(momenta) / 2 - hamiltonians
            errors[leaf] = error
            is_counted[leaf] = is_valid
            is_valid &= error < DIVERGENCE_THRESHOLD
            log_weights = np.logaddexp(log_weights, -error)
            is_selected = error + log_weights < threshold
            proposal.copy_rows(is_selected, positions, is_selected)
            spans.append(_MomentumSpan(momenta, momenta, momenta))
            # As in binary counting, each trailing 1 of the leaf's index completes a pair of equally long spans.
            for _ in range((leaf ^ (leaf + 1)).bit_length() - 1):
                later = spans.pop()
                spans[-1], has_no_turn = spans[-1].join(later)
                is_valid &= has_no_turn
            if not is_valid.any():
                break
        totals = _sum_leaf_statistics(errors, is_counted)
        return _Subtree((points, momenta, gradients), spans[-1], proposal, log_weights, is_valid, totals)


def _sum_leaf_statistics(errors: Array, is_counted: Array) -> Array:
    """Return `_Subtree.totals` from the errors in the Hamiltonian, shaped (leaf, chain)."""
    is_defined = np.isfinite(errors)
    is_counted_and_defined = is_counted & is_defined
    acceptance_probabilities = np.where(is_counted_and_defined, np.exp(-np.maximum(errors, 0)), 0)
    is_divergent = is_counted_and_defined & (errors >= DIVERGENCE_THRESHOLD)
    parts = acceptance_probabilities, is_counted, is_divergent, is_counted & ~is_defined
    return np.array([part.sum(axis=0) for part in parts])


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Adapt a `NutsKernel`."""
    return warm_up_hamiltonian(NutsKernel, driver, context)
