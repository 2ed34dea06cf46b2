"""The records that the chain driver saves in a checkpoint: a journal in warm-up, and a snapshot in sampling."""

from dataclasses import dataclass
from typing import Annotated, Any

from bayescli.checkpoint.serialisation import Stored, Tree, serialisable
from bayescli.core.arrays import Array
from bayescli.solvers.mcmc.draw_accumulator import AccumulatorSnapshot
from bayescli.solvers.mcmc.kernel import ChainState


@serialisable("driver_position")
@dataclass(frozen=True)
class DriverPosition:
    """The chains, the random number generator and the cost so far, between two steps."""

    state: Annotated[ChainState, Stored("chain_state")]
    rng_state: Annotated[dict[str, Any], Stored("rng_state")]
    cost_ns: Annotated[float, Stored("cost_ns")]


@serialisable("run_entry")
@dataclass(frozen=True)
class RunEntry:
    """The outcome of one complete or interrupted run of the chains in warm-up."""

    # Identifies the kernel and the length of the run. Replay ends at the first label that differs.
    label: Annotated[str, Stored("label")]
    # Shaped (draw, chain, element).
    draws: Annotated[Array, Stored("draws")]
    position: Annotated[DriverPosition, Stored("position")]


@serialisable("value_entry")
@dataclass(frozen=True)
class ValueEntry:
    """The result of a slow computation in warm-up, such as the search for modes."""

    label: Annotated[str, Stored("label")]
    encoded_value: Annotated[Tree, Stored("value", is_encoded=True)]


@serialisable("warmup_journal")
@dataclass(frozen=True)
class WarmupJournal:
    """The outcomes of warm-up so far, in order."""

    entries: Annotated[list[RunEntry | ValueEntry], Stored("entries")]


@serialisable("sampling_snapshot")
@dataclass(frozen=True)
class SamplingSnapshot:
    """The progress of sampling after warm-up."""

    # The record from which the caller of the driver rebuilds the kernel, if it needs one.
    encoded_setup: Annotated[Tree, Stored("setup", is_encoded=True)]
    position: Annotated[DriverPosition, Stored("position")]
    accumulator: Annotated[AccumulatorSnapshot, Stored("accumulator")]
    # The number of draws per chain at which convergence is checked next.
    planned_draw_count: Annotated[int, Stored("planned_draw_count")]
    # The ESS of all chains over the draws per chain, at the last check. It is 0 before the first.
    ess_per_draw: Annotated[float, Stored("ess_per_draw")]
    has_ended: Annotated[bool, Stored("has_ended")]
