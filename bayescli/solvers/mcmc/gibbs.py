"""The sampler `gibbs`: conditionally Gaussian sweeps for a scale mixture of Gaussians, and slice sampling otherwise."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.geometry.domain import Domain, get_single_grid_shape
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.conditional_gaussian import MAX_DENSE_SIZE
from bayescli.solvers.mcmc.driver import ChainDriver, Chains
from bayescli.solvers.mcmc.gaussian_sweeps import BlockSweep, ConditionalSweep, ImageSweep
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel, TransitionKernel, estimate_point_cost
from bayescli.solvers.mcmc.latent_sweep import warm_up_latent_sweep
from bayescli.solvers.mcmc.scale_matrices import ScaleMatrix
from bayescli.solvers.mcmc.scale_sweep import ScaleSweep
from bayescli.solvers.mcmc.slice_sweeps import AxisSweep, StencilSweep
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState, measure_mixing

# The initial width of a slice in stds, the number of such widths that it may grow to, and a cap on its shrinkage.
SLICE_WIDTH = 4.0
MAX_SLICE_WIDTHS = 8
MAX_SHRINK_STEPS = 200
# The overhead of a slice step, from which the number of chains is chosen.
SLICE_OVERHEAD_NS = 40 * NUMPY_CALL_NS

# Above this number of products to assemble the weighted precision matrix, no conditional sweep is used.
MAX_ASSEMBLY_PRODUCTS = 2e7
# Up to this number of pixels, a block update of an image is worth its factorisation.
MAX_BLOCK_PIXELS = 400
# A large target is updated as a block only within these bounds on its nonzeros and on its weighted bandwidth.
MAX_SPARSE_NONZEROS = 3e7
MAX_WEIGHTED_BANDWIDTH = 64

# In steps. Warm-up ends after a reliable round of at least the second length.
FIRST_ROUND_STEPS = 32
MIN_FINAL_ROUND_STEPS = 64
# The nearly independent draws of a stencil sweep bring R-hat down sooner, so its chains may be shorter.
STENCIL_ESS_PER_CHAIN = 125
# About this many elements of a field are monitored in warm-up.
MONITORED_ELEMENT_COUNT = 1000
# Above this autocorrelation time, steps along fitted axes are added: after rounds up to this length, for up to this
# many elements, from this many of the latest draws per chain.
MIN_TIME_FOR_AXES = 12
MAX_AXIS_FIT_STEPS = 128
MAX_AXIS_COUNT = 400
AXIS_FIT_DRAW_COUNT = 8


@serialisable("slice_sweep")
@dataclass
class SliceSweep(TargetKernel):
    """Slice sampling with stepping out and shrinkage (Neal, 2003), along each column of `scale_matrix`."""

    scale_matrix: Annotated[ScaleMatrix, Stored("scale_matrix")]

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        chain_count, size = state.points.shape
        points = state.points.copy()
        energies = state.energies.copy()
        undefined_before = self.target.undefined_count
        path = np.empty((step_count, chain_count, size))
        for step in range(step_count):
            for axis in range(size):
                direction = SLICE_WIDTH * self.scale_matrix.matvec(np.eye(1, size, axis))[0]
                self._update_along(points, energies, direction, rng)
            path[step] = points
        statistics = state.statistics.add(
            accepted=np.full(chain_count, step_count), undefined_count=self.target.undefined_count - undefined_before
        )
        return ChainState(points, energies, state.step_count + step_count, statistics), path

    def _update_along(self, points: Array, energies: Array, direction: Array, rng: np.random.Generator) -> None:
        """Update `points` and `energies` in place by one slice step along `direction`."""
        chain_count = len(points)
        levels = energies + rng.standard_exponential(chain_count)
        # The lower and the upper end of each interval, in multiples of `direction`.
        ends = [[0], [1]] - rng.random(chain_count)
        lower_steps = rng.integers(MAX_SLICE_WIDTHS, size=chain_count)
        remaining_steps: Array = np.array([lower_steps, MAX_SLICE_WIDTHS - 1 - lower_steps])
        while remaining_steps.any():
            growing = np.nonzero(remaining_steps)
            sides, rows = growing
            is_inside = self.target.evaluate(points[rows] + ends[growing][:, None] * direction) < levels[rows]
            ends[growing] += np.where(is_inside, 2 * sides - 1, 0)
            remaining_steps[growing] = np.where(is_inside, remaining_steps[growing] - 1, 0)
        pending = np.arange(chain_count)
        for _ in range(MAX_SHRINK_STEPS):
            moves = np.asarray(rng.uniform(ends[0, pending], ends[1, pending]))
            proposals = points[pending] + moves[:, None] * direction
            proposed_energies = self.target.evaluate(proposals)
            is_inside = proposed_energies < levels[pending]
            points[pending[is_inside]] = proposals[is_inside]
            energies[pending[is_inside]] = proposed_energies[is_inside]
            ends[(moves > 0).astype(int), pending] = moves
            pending = pending[~is_inside]
            if not pending.size:
                break

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return self.target.size * (120 * NUMPY_CALL_NS + 6 * self.estimate_evaluation_cost(chain_count))


def select_conditional_sweep(target: Objective, domains: Sequence[Domain]) -> ConditionalSweep | None:
    """Return the best conditionally Gaussian sweep for `target`, whose coordinates lie on `domains`, if any."""
    if not target.is_gaussian_mixture:
        return None
    block_sweep = BlockSweep(target)
    conditional = block_sweep.conditional
    if conditional.product_count > MAX_ASSEMBLY_PRODUCTS:
        return None
    is_small = target.size <= MAX_DENSE_SIZE
    if target.is_bounded or not conditional.weight_count:
        stencil_sweep = StencilSweep(target)
        return stencil_sweep if is_small and stencil_sweep.has_finite_slices else None
    shape = get_single_grid_shape(domains) or ()
    is_image = len(shape) == 2 and min(shape) > 2
    if is_image and target.size > MAX_BLOCK_PIXELS:
        image_sweep = ImageSweep(target, shape[0])
        if image_sweep.kronecker_precision:
            return image_sweep
    nonzero_count = sum(term.max_nonzero_count for term in conditional.system.terms)
    is_sparse = nonzero_count < MAX_SPARSE_NONZEROS and conditional.diagonal_offsets.max() <= MAX_WEIGHTED_BANDWIDTH
    return block_sweep if is_small or (is_sparse and conditional.system.narrow_bandwidth) else None


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Select a sweep and measure its mixing, refitting the directions of any slice steps."""
    if context.latent_model:
        yield from warm_up_latent_sweep(driver, context, context.latent_model)
        return
    fit = context.mixture.select_heaviest()
    scaled = context.scaled_mixture
    if scaled:
        sweep = select_conditional_sweep(scaled.conditional, scaled.domains)
    else:
        sweep = select_conditional_sweep(context.target, context.domains)
    slice_sweep = SliceSweep(context.target, fit.scale_matrices[0])
    chains = _create_chains(context, sweep, driver.rng)
    warmup = WarmupState(_build_kernel(context, sweep) if sweep else context.add_mode_jumps(slice_sweep), chains)
    # An odd stride does not keep to the same columns of an image of even width.
    element_stride = fit.size // MONITORED_ELEMENT_COUNT | 1 if sweep else 1
    step_count = FIRST_ROUND_STEPS
    while not (warmup.is_reliable and step_count > MIN_FINAL_ROUND_STEPS):
        yield warmup
        run, ess = measure_mixing(driver, warmup, step_count, element_stride)
        if sweep is None and not context.is_multimodal:
            fit = fit.refit(run.draws.reshape(-1, fit.size), float(np.median(ess)) / 2, iteration_count=1)
            slice_sweep.scale_matrix = fit.scale_matrices[0]
        can_fit_axes = step_count <= MAX_AXIS_FIT_STEPS and fit.size <= MAX_AXIS_COUNT
        if isinstance(sweep, StencilSweep) and can_fit_axes and warmup.autocorrelation_time > MIN_TIME_FOR_AXES:
            with suppress(np.linalg.LinAlgError):
                points = run.draws[:, -AXIS_FIT_DRAW_COUNT:].reshape(-1, fit.size)
                sweep = AxisSweep.from_draws(sweep, points[:, : sweep.target.size])
                warmup.kernel = _build_kernel(context, sweep)
        step_count *= 2


def _build_kernel(context: WarmupContext, sweep: ConditionalSweep) -> TransitionKernel:
    """Return `sweep` with the updates of any unknown scales, and with jumps between any modes."""
    scaled = context.scaled_mixture
    return context.add_mode_jumps(ScaleSweep(context.target, scaled, sweep) if scaled else sweep)


def _create_chains(context: WarmupContext, sweep: ConditionalSweep | None, rng: np.random.Generator) -> Chains:
    if sweep is None:
        return context.create_chains(rng, SLICE_OVERHEAD_NS)
    # The number of chains is chosen from the cost of evaluating a point, so the overhead is rescaled to that unit.
    fixed_ns = sweep.estimate_step_cost(0)
    overhead_ns = fixed_ns * estimate_point_cost(context.target) / (sweep.estimate_step_cost(1) - fixed_ns)
    if isinstance(sweep, StencilSweep):
        return context.create_chains(rng, overhead_ns, ess_per_chain=STENCIL_ESS_PER_CHAIN)
    return context.create_chains(rng, overhead_ns)
