"""The chain driver, which runs any kernel within a budget: through warm-up, and then until the chains converge.

It owns the random stream and saves the checkpoints. Warm-up resumes by repeating its decisions, with the outcome of
each earlier run of the chains replayed from a journal. Sampling resumes from the stored kernel.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from bayescli.checkpoint import Checkpoint, Tree
from bayescli.checkpoint.serialisation import decode, encode, get_tag
from bayescli.core.arrays import Array
from bayescli.core.deadline import DeadlineExceeded, defer_interrupt, has_stopped_solver, pause_deadline, should_stop
from bayescli.core.errors import SpecError
from bayescli.core.progress import ProgressCallback
from bayescli.diagnostics.summary import ChainDiagnostics
from bayescli.solvers.mcmc.kernel import ChainState, ChainStatistics, TransitionKernel
from bayescli.solvers.mcmc.snapshots import DriverPosition, RunEntry, SamplingSnapshot, ValueEntry, WarmupJournal
from bayescli.solvers.mcmc.stopping import BudgetUsage, ConvergenceMonitor, StoppingRule

# About two minutes. The cost is counted, not timed, so that a spec gives the same draws on every run.
DEFAULT_BUDGET_NS = 1.2e11
# Warm-up ends when it has used this fraction of the budget.
WARMUP_BUDGET_FRACTION = 0.4
# Draws per chain that a summary needs. They are made even if the budget is spent.
MIN_DRAW_COUNT = 8

# One call of a kernel is bounded in the elements that it returns, in cost and in steps, so that the driver regains
# control for progress messages and checkpoints.
MAX_CHUNK_ELEMENTS = 2**17
MAX_CHUNK_NS = 5e7
MAX_CHUNK_STEPS = 2048
MAX_SLOW_CHUNK_STEPS = 2

# Convergence is first checked after this many draws for each requested effective draw, within bounds per chain.
INITIAL_DRAWS_PER_ESS = 1.4
MIN_INITIAL_DRAW_COUNT = 200
MAX_INITIAL_DRAW_COUNT = 4000
# The minimum of many ESS estimates from a short run is low by chance. So above this shortfall the chains are extended
# by less than the shortfall, and below it by a little more, within the bounds on growth.
LARGE_SHORTFALL = 1.6
UNDERSHOOT_FACTOR = 0.9
OVERSHOOT_FACTOR = 1.07
MIN_GROWTH = 1.1
MAX_GROWTH = 4
# After this fraction of the budget, a run that cannot succeed is ended.
FUTILITY_CHECK_FRACTION = 0.05


class SamplingInterrupted(DeadlineExceeded):
    """The deadline interrupted a step after enough draws for a summary."""


class WarmupExhausted(Exception):
    """Warm-up has reached its specified length, or has used its fraction of the budget."""


@dataclass
class Chains:
    """A mutable reference to the latest state of a batch of chains, which stays valid if a run is interrupted."""

    state: ChainState


@dataclass
class WarmupRun:
    """The draws, shaped (chain, draw, element), and the statistics of one run of `step_count` steps in warm-up."""

    draws: Array
    step_count: int
    statistics: ChainStatistics

    @property
    def acceptance_rate(self) -> float:
        """The fraction of proposals that was accepted, averaged over the chains."""
        return float(self.statistics.accepted.mean() / self.step_count)


class ChainDriver:
    """Runs kernels within a budget of counted cost, or until `deadline` (in `time.monotonic`) if that is finite."""

    def __init__(
        self, rng: np.random.Generator, progress: ProgressCallback, deadline: float, checkpoint: Checkpoint
    ) -> None:
        self.rng = rng
        self.cost_ns = 0.0
        self.budget_ns = DEFAULT_BUDGET_NS
        # A limit on the counted cost that holds even if there is a deadline.
        self._max_cost_ns = np.inf
        # The value of `estimator.warmup`, if the spec sets it.
        self.max_warmup_steps: int | None = None
        self.progress_label = "warming up"
        self._progress = progress
        self._deadline = deadline
        self._checkpoint = checkpoint
        self._start_time = time.monotonic()
        self._journal: list[RunEntry | ValueEntry] = []
        resumed = checkpoint.decode_resumed()
        self.resumed_snapshot = resumed if isinstance(resumed, SamplingSnapshot) else None
        self._entries_to_replay = resumed.entries if isinstance(resumed, WarmupJournal) else []

    @property
    def spent_fraction(self) -> float:
        """The fraction of the budget, or of the time to the deadline, that has been used."""
        if self._deadline == np.inf:
            return self.cost_ns / self.budget_ns
        time_fraction = (time.monotonic() - self._start_time) / max(self._deadline - self._start_time, 1e-9)
        return max(time_fraction, self.cost_ns / self._max_cost_ns)

    def limit_budget(self, max_budget_ns: float | None) -> None:
        """Reduce the budget to `max_budget_ns`, if that is set. This limit holds under a deadline too."""
        self._max_cost_ns = max_budget_ns or np.inf
        self.budget_ns = min(self.budget_ns, self._max_cost_ns)

    @property
    def is_warmup_budget_spent(self) -> bool:
        """Whether warm-up has used its fraction of the budget."""
        return self.spent_fraction >= WARMUP_BUDGET_FRACTION

    @contextmanager
    def save_journal_on_timeout(self) -> Iterator[None]:
        """Save the journal if the deadline interrupts the block, unless the checkpoint already holds more of it."""
        try:
            yield
        except DeadlineExceeded:
            if self._journal and not self._entries_to_replay:
                self._save(WarmupJournal(self._journal))
            raise

    def replay_or_compute[T](self, label: str, compute: Callable[[], T]) -> T:
        """Return the serialisable result of `compute`, from the journal if a resumed run has it.

        `compute` must not use `rng`. The result always passes through its stored form, so that a resumed run gets
        exactly the same numbers.
        """
        entry = self._pop_replayed_entry(label)
        if not isinstance(entry, ValueEntry):
            entry = ValueEntry(label, encode(compute()))
        self._journal.append(entry)
        if self._checkpoint.is_due and not self._entries_to_replay:
            self._save(WarmupJournal(self._journal))
        return decode(entry.encoded_value)

    def run_warmup(
        self, kernel: TransitionKernel, chains: Chains, draw_count: int, thin: int = 1, element_stride: int = 1
    ) -> WarmupRun:
        """Advance `chains` by `draw_count * thin` steps, and keep every `element_stride`-th element of each draw.

        Raise `WarmupExhausted` if warm-up ends first.
        """
        initial = chains.state
        step_count = draw_count * thin
        allowed_steps = step_count
        if self.max_warmup_steps is not None:
            allowed_steps = min(step_count, self.max_warmup_steps - initial.step_count)
        label = f"{get_tag(kernel)} {initial.points.shape} {draw_count} {thin}"
        chunks = [np.zeros((0, *initial.points[:, ::element_stride].shape))]
        replayed = self._pop_replayed_entry(label)
        if isinstance(replayed, RunEntry):
            self._restore_position(replayed.position, kernel, chains)
            chunks = [replayed.draws]
        position = self._get_position(chains.state)
        try:
            while chains.state.step_count - initial.step_count < allowed_steps and not self.is_warmup_budget_spent:
                completed_steps = chains.state.step_count - initial.step_count
                state, draws = self._advance_chunk(kernel, chains.state, completed_steps, allowed_steps, thin)
                with defer_interrupt():
                    chunks.append(draws[..., ::element_stride].copy())
                    chains.state = state
                    position = self._get_position(state)
                self._progress(f"{self.progress_label}: step {state.step_count:,}", None)
                if self._checkpoint.is_due:
                    self._save(WarmupJournal([*self._journal, RunEntry(label, np.concatenate(chunks), position)]))
        except DeadlineExceeded:
            self._journal.append(RunEntry(label, np.concatenate(chunks), position))
            raise
        entry = RunEntry(label, np.concatenate(chunks), position)
        self._journal.append(entry)
        if chains.state.step_count - initial.step_count < step_count:
            raise WarmupExhausted
        statistics = chains.state.statistics.subtract(initial.statistics)
        return WarmupRun(entry.draws.transpose(1, 0, 2), step_count, statistics)

    def sample(
        self,
        kernel: TransitionKernel,
        chains: Chains,
        monitor: ConvergenceMonitor,
        evaluate_quantities: Callable[[Array], Array],
        encoded_setup: Tree,
    ) -> ChainDiagnostics:
        """Add `evaluate_quantities(draws)` to the accumulator of `monitor` until its rule or the budget stops it.

        `encoded_setup` is saved with each snapshot. Return the diagnostics of all draws.
        """
        self._journal = []
        rule = monitor.rule
        accumulator = monitor.accumulator
        planned_count, ess_per_draw = self._start_sampling(kernel, chains, monitor)
        start_time = time.monotonic()
        first_step = chains.state.step_count
        position = self._get_position(chains.state)

        def save_snapshot(has_ended: bool) -> None:
            current = replace(position, cost_ns=self.cost_ns)
            snapshot = SamplingSnapshot(
                encoded_setup, current, accumulator.snapshot, planned_count, ess_per_draw, has_ended
            )
            self._save(snapshot, has_ended)

        while True:
            try:
                while accumulator.draw_count < planned_count and (
                    self.spent_fraction < 1 or accumulator.draw_count < MIN_DRAW_COUNT
                ):
                    state, points = self._advance_chunk(
                        kernel, chains.state, chains.state.step_count, planned_count * rule.thin, rule.thin
                    )
                    values = evaluate_quantities(kernel.extract_draws(points)) if len(points) else None
                    with defer_interrupt():
                        if values is not None:
                            accumulator.add(values)
                        chains.state = state
                        position = self._get_position(state)
                    step_seconds = (time.monotonic() - start_time) / (state.step_count - first_step)
                    self._report_progress(rule, accumulator.draw_count, planned_count, ess_per_draw, step_seconds)
                    if self._checkpoint.is_due:
                        save_snapshot(has_ended=False)
            except DeadlineExceeded:
                # The interrupted chunk is discarded, and the draws before it are summarised.
                save_snapshot(has_ended=False)
                if accumulator.draw_count >= MIN_DRAW_COUNT:
                    raise SamplingInterrupted from None
                raise
            shortfall, final_diagnostics = self._check_stopping_rule(kernel, chains.state, monitor)
            if final_diagnostics is not None:
                if not rule.is_independent:
                    save_snapshot(has_ended=True)
                elif shortfall > 1:
                    # Independent draws have no check of their ESS, so the deadline records the early end.
                    should_stop()
                return final_diagnostics
            ess_per_draw = rule.ess / shortfall / planned_count
            correction = UNDERSHOOT_FACTOR if shortfall > LARGE_SHORTFALL else OVERSHOOT_FACTOR
            planned_count = int(planned_count * np.clip(shortfall * correction, MIN_GROWTH, MAX_GROWTH))

    def _start_sampling(
        self, kernel: TransitionKernel, chains: Chains, monitor: ConvergenceMonitor
    ) -> tuple[int, float]:
        """Reset or restore `chains`. Return the draws per chain before the next check, and the ESS per draw."""
        rule = monitor.rule
        snapshot = self.resumed_snapshot
        if snapshot is None:
            chains.state = ChainState(chains.state.points, chains.state.energies)
            draw_count = int(max(INITIAL_DRAWS_PER_ESS * rule.ess / chains.state.chain_count, MIN_INITIAL_DRAW_COUNT))
            return monitor.count_initial_draws() or min(draw_count, MAX_INITIAL_DRAW_COUNT), 0.0
        self._restore_position(snapshot.position, kernel, chains)
        if snapshot.has_ended:
            # Extending a finished run gets a full budget.
            self.cost_ns = 0.0
        return rule.draw_count or snapshot.planned_draw_count, snapshot.ess_per_draw

    def _advance_chunk(
        self, kernel: TransitionKernel, state: ChainState, completed_steps: int, total_steps: int, thin: int
    ) -> tuple[ChainState, Array]:
        """Take some of the remaining steps. Return the state and the thinned points, shaped (draw, chain, element)."""
        step_cost_ns = kernel.estimate_step_cost(state.chain_count)
        max_steps = MAX_SLOW_CHUNK_STEPS if kernel.is_slow else MAX_CHUNK_STEPS
        affordable_steps = min(MAX_CHUNK_ELEMENTS / state.points.size, MAX_CHUNK_NS / step_cost_ns)
        chunk_steps = int(np.clip(affordable_steps, 1, max_steps))
        new_state, path = kernel.advance(state, self.rng, min(chunk_steps, total_steps - completed_steps))
        counted_ns = float(new_state.statistics.cost_ns - state.statistics.cost_ns)
        self.cost_ns += counted_ns if counted_ns else step_cost_ns * len(path)
        return new_state, path[(thin - 1 - completed_steps) % thin :: thin]

    def _save(self, record: WarmupJournal | SamplingSnapshot, has_ended: bool = False) -> None:
        # Chains that start from an unfinished search may miss a mode, so `--resume` must repeat that search.
        if not has_stopped_solver():
            self._checkpoint.save(encode(record), has_ended)

    def _pop_replayed_entry(self, label: str) -> RunEntry | ValueEntry | None:
        """Return the next entry of the resumed journal if it has `label`. Otherwise discard the rest of it."""
        if self._entries_to_replay and self._entries_to_replay[0].label == label:
            return self._entries_to_replay.pop(0)
        self._entries_to_replay = []
        return None

    def _get_position(self, state: ChainState) -> DriverPosition:
        return DriverPosition(state, dict(self.rng.bit_generator.state), self.cost_ns)

    def _restore_position(self, position: DriverPosition, kernel: TransitionKernel, chains: Chains) -> None:
        chains.state = position.state
        self.rng.bit_generator.state = position.rng_state
        self.cost_ns = position.cost_ns
        if not self._entries_to_replay and not kernel.matches_energies(position.state):
            raise SpecError(
                "the model gives other values than when this run began, for example because a file that it reads has "
                "changed. Undo the change, or start again with --force in place of --resume.",
                "forward",
            )

    def _report_progress(
        self, rule: StoppingRule, draw_count: int, planned_count: int, ess_per_draw: float, step_seconds: float
    ) -> None:
        if ess_per_draw:
            required_count = max(rule.ess / ess_per_draw, planned_count)
            status = f"ESS {draw_count * ess_per_draw:,.0f} of {rule.ess:,.0f}"
        else:
            required_count = planned_count
            status = f"draw {draw_count:,} of {planned_count:,}"
        seconds = min((required_count - draw_count) * rule.thin * step_seconds, self._deadline - time.monotonic())
        self._progress(f"sampling: {status}, about {max(seconds, 0):,.0f} s left", draw_count / required_count)

    @pause_deadline()
    def _check_stopping_rule(
        self, kernel: TransitionKernel, state: ChainState, monitor: ConvergenceMonitor
    ) -> tuple[float, ChainDiagnostics | None]:
        """Return the shortfall, and the diagnostics if sampling is to end."""
        chain_cost_ns = kernel.estimate_step_cost(state.chain_count) * state.step_count
        budget_ns = self.budget_ns if self._deadline == np.inf else self._max_cost_ns
        may_be_futile = self.cost_ns >= FUTILITY_CHECK_FRACTION * min(self.budget_ns, DEFAULT_BUDGET_NS)
        usage = BudgetUsage(budget_ns, self.cost_ns, chain_cost_ns, self.spent_fraction, may_be_futile)
        has_moved = bool(state.statistics.accepted.any())
        verdict = monitor.evaluate(usage, has_moved, kernel.measure_missed_mass(state))
        self.cost_ns += verdict.cost_ns
        return verdict.shortfall, verdict.final_diagnostics
