"""The choice of a sampler and a parameterisation: the applicable candidates race through their warm-ups."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayescli.checkpoint.serialisation import References, decode, encode
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.inference.applicability import is_nonsmooth
from bayescli.inference.sampling.candidates import list_candidates
from bayescli.inference.sampling.distant_mass import add_ridge_jumps
from bayescli.inference.sampling.initialisation import ChainInitialiser
from bayescli.inference.sampling.parameterisation import Parameterisation, SamplingTarget
from bayescli.inference.sampling.records import FrozenModels, Initialisation, SamplingSetup
from bayescli.inference.sampling.scaled_mixture import find_scaled_mixture
from bayescli.inference.summaries import black_box
from bayescli.inference.task import Task
from bayescli.posterior.latent_gaussian import has_unknown_length
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.solvers.mcmc.driver import ChainDriver, WarmupExhausted
from bayescli.solvers.mcmc.gaussian_sweeps import ConditionalSweep
from bayescli.solvers.mcmc.kernel import TransitionKernel
from bayescli.solvers.mcmc.latent_sweep import LatentSweep
from bayescli.solvers.mcmc.metropolis_hastings import IndependenceKernel, RandomWalkKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.mode_jumps import MIN_OPTION_SEPARATION
from bayescli.solvers.mcmc.scale_matrices import to_diagonal_scale
from bayescli.solvers.mcmc.scale_sweep import ScaleSweep
from bayescli.solvers.mcmc.slice_sweeps import AxisSweep
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState

PARAMETERISATION_LABELS = {
    "declared": "",
    "whitened": " in the non-centred parameterisation",
    "collapsed": " with the linear unknowns integrated out and drawn exactly",
}
# Each candidate gets this cost, or this many evaluations of the target, before the next one begins.
HEAD_START_NS = 5e8
HEAD_START_EVALUATIONS = 4000
# Once a candidate is reliable, each of the others may use this fraction of the cost of sampling with it.
ALTERNATIVE_COST_FRACTION = 0.25
# The ESS at which candidates are compared if the spec fixes the number of draws.
COMPARISON_ESS = 1000
# In steps. A conditional sweep with a shorter autocorrelation time is not raced, since no general sampler comes near.
MAX_UNCONTESTED_SWEEP_TIME = 30
MAX_UNCONTESTED_AXIS_SWEEP_TIME = 100
# With an unknown length, each gradient of the other samplers takes several factorisations.
MAX_UNCONTESTED_KERNEL_SWEEP_TIME = 300
# The default steps of warm-up for a proposal that the spec defines.
PROPOSAL_WARMUP_STEPS = 1000
# The default number of chains if the spec fixes the number of draws.
FIXED_LENGTH_CHAIN_COUNT = 4
# The budget grows, by up to this factor, to allow an expensive model this many evaluations.
MAX_BUDGET_GROWTH = 5
MIN_EVALUATION_COUNT = 3e6
# If a check has failed before sampling, the result is not trusted in any case, and the budget is divided by this.
FAILED_CHECK_BUDGET_DIVISOR = 50
# Where steps cost less than the diagnostics of a draw, thinning saves time. Costs are per reported element. Draws are
# a full autocorrelation time apart if that costs less than the first, and a fraction of it if a step costs less than
# the second.
MAX_INDEPENDENT_DRAW_NS = 1000
MAX_THINNED_STEP_NS = 2e4
PARTIAL_THINNING_FRACTION = 0.4
# A chain that has not mixed must still yield draws, so `thin` is at most the length of warm-up over this.
MIN_DRAWS_PER_WARMUP_LENGTH = 20


class _Candidate:
    """A sampler in one parameterisation. `target`, `initialisation` and `warmup` exist once it has started."""

    target: SamplingTarget
    initialisation: Initialisation
    warmup: WarmupState

    def __init__(self, sampler_name: str, parameterisation: Parameterisation) -> None:
        self.sampler_name = sampler_name
        self.parameterisation = parameterisation
        self.frozen_models: FrozenModels | None = None
        self.spent_ns = 0.0
        self.is_finished = False
        self._rounds: Iterator[WarmupState] | None = None

    def __str__(self) -> str:
        return self.sampler_name + PARAMETERISATION_LABELS[self.parameterisation]

    @property
    def has_started(self) -> bool:
        """Whether the first round of warm-up has been prepared."""
        return self._rounds is not None

    def run_round(self, task: Task, driver: ChainDriver) -> None:
        """Start the warm-up, or run its next round."""
        cost_before = driver.cost_ns
        driver.progress_label = f"warming up {self.sampler_name}"
        if self._rounds is None:
            self._initialise(task, driver)
            self._rounds = self._start_warmup(task, driver)
        try:
            self.warmup = next(self._rounds)
        except StopIteration, WarmupExhausted:
            self.is_finished = True
        self.spent_ns += driver.cost_ns - cost_before

    def _initialise(self, task: Task, driver: ChainDriver) -> None:
        """Build the target, search for its modes, and freeze the tolerances of any black-box models."""
        target = SamplingTarget(task, self.parameterisation)
        is_sweep = self.sampler_name == "gibbs" and (
            target.bounded_objective.is_gaussian_mixture or find_scaled_mixture(target.task) is not None
        )
        keeps_bounds = bool(task.proposal) or SAMPLERS[self.sampler_name].reflects_at_bounds or is_sweep
        cache_key = self.parameterisation, keeps_bounds
        initialisation = driver.replay_or_compute(
            f"initialisation {self.parameterisation}",
            lambda: task.get_or_compute(cache_key, lambda: ChainInitialiser(target).initialise(keeps_bounds)),
        )
        target.unconstrain_elements(initialisation.transformed_mask)
        if target.bounded_objective.numerical_error.black_boxes:

            def freeze_models() -> FrozenModels:
                return FrozenModels(*black_box.freeze_tolerances(target.bounded_objective, initialisation.centre))

            self.frozen_models = driver.replay_or_compute(
                "models", lambda: task.get_or_compute("models", freeze_models)
            )
            black_box.restore_tolerances(target.bounded_objective, self.frozen_models.states)
            initialisation.findings.checks.extend(self.frozen_models.checks)
        self.target = target
        self.initialisation = initialisation

    def _start_warmup(self, task: Task, driver: ChainDriver) -> Iterator[WarmupState]:
        options = task.sampling_options
        mixture = self.initialisation.mixture
        if options.metric == "diagonal":
            mixture = mixture.to_diagonal()
        chain_count = options.chains
        if options.draws and not chain_count:
            chain_count = FIXED_LENGTH_CHAIN_COUNT
        objective = self.target.objective
        domains = self.target.task.posterior.coordinates.domains
        context = WarmupContext(objective, mixture, options.ess or 0, chain_count, domains=domains)
        if task.proposal:
            kernel: TransitionKernel
            if task.proposal.mean is None:
                kernel = RandomWalkKernel(
                    objective, Mixture.from_gaussian(np.zeros(mixture.size), task.proposal.covariance_factor)
                )
            else:
                kernel = IndependenceKernel(
                    objective, Mixture.from_gaussian(task.proposal.mean, task.proposal.covariance_factor)
                )
            return iter([WarmupState(kernel, context.create_chains(driver.rng))])
        sampler = SAMPLERS[self.sampler_name]
        if sampler.uses_prior:
            context.prior = self.target.prior
        if self.sampler_name == "gibbs":
            context.scaled_mixture = find_scaled_mixture(self.target.task)
            context.latent_model = self.target.latent_model
        return sampler.load()(driver, context)


def select_and_warm_up(task: Task, driver: ChainDriver, method_name: str) -> tuple[SamplingTarget, SamplingSetup]:
    """Warm up the candidates for the method `method_name`, and return the target and the setup of the best."""
    options = task.sampling_options
    driver.max_warmup_steps = options.warmup
    winner, *alternatives = _race_candidates(task, driver, method_name)
    kernel = winner.warmup.kernel
    chains = winner.warmup.chains
    warmup_steps = options.warmup
    if warmup_steps is None:
        warmup_steps = PROPOSAL_WARMUP_STEPS if task.proposal else 0
    if warmup_steps > chains.state.step_count:
        with suppress(WarmupExhausted):
            driver.run_warmup(kernel, chains, 1, warmup_steps - chains.state.step_count)
    findings = winner.initialisation.findings
    # The parameterisation of another candidate may reveal an impropriety that the winner's hides.
    failures = [check for other in alternatives for check in other.initialisation.findings.checks if not check.passed]
    has_unlisted_modes = any(entry.initialisation.findings.has_unlisted_modes for entry in (winner, *alternatives))
    thin = options.thin or _choose_thinning(task, winner.warmup)
    # Tempering reaches distant mass from the prior, and a specified proposal is used unchanged.
    may_add_jumps = winner.initialisation.is_at_modes and winner.sampler_name != "tempering" and not task.proposal
    if may_add_jumps and all(check.passed for check in findings.checks + failures):
        kernel = add_ridge_jumps(winner.warmup, winner.target, winner.initialisation.mixture, thin)
    return winner.target, SamplingSetup(
        sampler_name=winner.sampler_name,
        parameterisation=winner.parameterisation,
        transformed_mask=winner.initialisation.transformed_mask,
        encoded_kernel=encode(kernel, _get_references(winner.target, winner.sampler_name)),
        initial_state=chains.state,
        thin=thin,
        budget_ns=driver.budget_ns,
        reason=_describe_selection(task, winner, alternatives),
        findings=replace(findings, checks=findings.checks + failures, has_unlisted_modes=has_unlisted_modes),
        frozen_models=winner.frozen_models,
    )


def decode_kernel(setup: SamplingSetup, target: SamplingTarget) -> TransitionKernel:
    """Rebuild the kernel of `setup` for `target`."""
    # A resumed run has not yet imported the module that registers the kernel's type.
    SAMPLERS[setup.sampler_name].load()
    return decode(setup.encoded_kernel, _get_references(target, setup.sampler_name))


def _get_references(target: SamplingTarget, sampler_name: str) -> References:
    if SAMPLERS[sampler_name].uses_prior and target.prior:
        return {"target": target.objective, "prior": target.prior}
    scaled_mixture = find_scaled_mixture(target.task) if sampler_name == "gibbs" else None
    if scaled_mixture:
        return {"target": target.objective, "mixture": scaled_mixture, "conditional": scaled_mixture.conditional}
    if sampler_name == "gibbs" and target.latent_model:
        return {"target": target.objective, "latent_model": target.latent_model}
    return {"target": target.objective}


def _choose_thinning(task: Task, warmup: WarmupState) -> int:
    if task.sampling_options.draws:
        return 1
    state = warmup.chains.state
    step_ns = warmup.kernel.estimate_step_cost(state.chain_count) / (state.chain_count * task.reported_size)
    if step_ns * warmup.autocorrelation_time < MAX_INDEPENDENT_DRAW_NS:
        spacing = warmup.autocorrelation_time
    elif step_ns < MAX_THINNED_STEP_NS:
        spacing = warmup.autocorrelation_time * PARTIAL_THINNING_FRACTION
    else:
        return 1
    return max(int(min(spacing, state.step_count / MIN_DRAWS_PER_WARMUP_LENGTH)), 1)


def _describe_selection(task: Task, winner: _Candidate, alternatives: list[_Candidate]) -> str:
    clauses = []
    mode_count = winner.initialisation.mixture.component_count
    if mode_count > 1:
        clauses.append(f"the search found {mode_count} modes")
    if not task.proposal:
        clauses.append(f"warm-up selected {winner}")
        clauses += [f"{candidate} was less efficient" for candidate in alternatives]
    return "".join(f"; {clause}" for clause in clauses)


def _race_candidates(task: Task, driver: ChainDriver, method_name: str) -> list[_Candidate]:
    """Interleave the warm-ups of the candidates. Return those that started, the most efficient first."""
    candidates = [_Candidate(*pair) for pair in list_candidates(task, method_name)]
    first = candidates[0]
    first.run_round(task, driver)
    objective = first.target.objective
    if not objective.uses_black_box:
        required_ns = MIN_EVALUATION_COUNT * objective.program.cost_ns
        driver.budget_ns = float(np.clip(required_ns, driver.budget_ns, MAX_BUDGET_GROWTH * driver.budget_ns))
    findings = first.initialisation.findings
    tempering = [candidate for candidate in candidates if candidate.sampler_name == "tempering"]
    if not all(check.passed for check in findings.checks) or (findings.has_unlisted_modes and not tempering):
        driver.budget_ns /= FAILED_CHECK_BUDGET_DIVISOR
        candidates = [first]
    elif findings.has_unlisted_modes:
        # Only tempering can reach and weigh modes that the search has not listed.
        candidates = tempering
        if not tempering[0].has_started:
            tempering[0].run_round(task, driver)
    else:
        candidates = _drop_unpromising(task, candidates)
        if method_name not in SAMPLERS and _prefers_centred_jumps(first):
            candidates.insert(0, _Candidate("metropolis", "declared"))
            candidates[0].run_round(task, driver)
    driver.limit_budget(task.sampling_budget_ns)
    ess = task.sampling_options.ess or COMPARISON_ESS
    has_nuts = any(candidate.sampler_name == "nuts" for candidate in candidates)
    while True:
        candidate = _select_next(candidates, driver, ess)
        if candidate is None:
            break
        candidate.run_round(task, driver)
        # Where independent proposals fail among many elements, a random walk cannot compete with gradients.
        if candidate.warmup.is_futile and has_nuts:
            candidate.is_finished = True

    def get_rank(candidate: _Candidate) -> tuple[bool, bool, float]:
        warmup = candidate.warmup
        return not warmup.is_reliable, not warmup.is_measured, warmup.estimate_sampling_cost(ess)

    return sorted((candidate for candidate in candidates if candidate.has_started), key=get_rank)


def _prefers_centred_jumps(candidate: _Candidate) -> bool:
    """Return whether `candidate` is a small non-centred hierarchy whose data confine each element to separate modes.

    Such a posterior has no funnel, and its modes are thin and curved in the non-centred parameterisation.
    """
    mixture = candidate.initialisation.mixture
    if candidate.parameterisation != "whitened" or mixture.size > MAX_LOW_DIMENSIONAL_SIZE:
        return False
    posterior = candidate.target.task.posterior
    is_scale = posterior.coordinates.get_mask(posterior.problem.hyperparameter_names)
    stds = np.array([to_diagonal_scale(scale_matrix).stds for scale_matrix in mixture.scale_matrices])
    is_separated = np.ptp(mixture.means, axis=0) > MIN_OPTION_SEPARATION * stds.min(axis=0)
    return mixture.component_count > 1 and bool((is_separated | is_scale).all())


def _drop_unpromising(task: Task, candidates: list[_Candidate]) -> list[_Candidate]:
    """Remove the candidates that the initialisation of the first shows to be unnecessary."""
    first, *others = candidates
    initialisation = first.initialisation
    if initialisation.mixture.component_count < 2:
        others = [other for other in others if other.sampler_name != "tempering"]
    # Where few bounds are near, reflecting at them gains nothing.
    has_many_near_bounds = np.count_nonzero(initialisation.transformed_mask) > MAX_LOW_DIMENSIONAL_SIZE // 2
    if first.sampler_name == "hmc" and not has_many_near_bounds and not is_nonsmooth(task):
        others = [other for other in others if not SAMPLERS[other.sampler_name].reflects_at_bounds]
    return [first, *others]


def _select_next(candidates: list[_Candidate], driver: ChainDriver, ess: float) -> _Candidate | None:
    """Return the candidate that runs the next round, or None if the race is over."""
    first = candidates[0]
    if _is_uncontested(first):
        return None if first.is_finished else first
    if driver.is_warmup_budget_spent and first.is_finished:
        return None
    head_start_ns = max(HEAD_START_NS, HEAD_START_EVALUATIONS * first.target.objective.program.cost_ns)
    running = [candidate for candidate in candidates if not candidate.is_finished]
    finished = [candidate.warmup for candidate in candidates if candidate.is_finished]
    reliable_costs = [warmup.estimate_sampling_cost(ess) for warmup in finished if warmup.is_reliable]
    eligible = running
    if reliable_costs:
        allowance_ns = ALTERNATIVE_COST_FRACTION * min(reliable_costs)
        eligible = [candidate for candidate in running if candidate.spent_ns + head_start_ns < allowance_ns]
    measured = [candidate for candidate in running if candidate.has_started and candidate.warmup.is_measured]
    sampling_costs = {candidate: candidate.warmup.estimate_sampling_cost(ess) for candidate in measured}

    def get_virtual_time(candidate: _Candidate) -> float:
        # A less efficient candidate is charged more. One that has finished no longer delays those after it.
        penalty = sampling_costs[candidate] / min(sampling_costs.values()) if candidate in sampling_costs else 1
        return candidate.spent_ns * penalty + running.index(candidate) * head_start_ns

    return min(eligible, key=get_virtual_time, default=None)


def _is_uncontested(candidate: _Candidate) -> bool:
    kernel = candidate.warmup.kernel
    if isinstance(kernel, LatentSweep):
        has_length = has_unknown_length(candidate.target.task.posterior.problem)
        max_time = MAX_UNCONTESTED_KERNEL_SWEEP_TIME if has_length else MAX_UNCONTESTED_SWEEP_TIME
        return candidate.warmup.autocorrelation_time < max_time
    if isinstance(kernel, ScaleSweep):
        kernel = kernel.sweep
    if not isinstance(kernel, ConditionalSweep) or candidate.target.objective.size <= MAX_LOW_DIMENSIONAL_SIZE:
        return False
    max_time = MAX_UNCONTESTED_AXIS_SWEEP_TIME if isinstance(kernel, AxisSweep) else MAX_UNCONTESTED_SWEEP_TIME
    return candidate.warmup.autocorrelation_time < max_time
