"""The CM and MCMC estimates of a posterior that has no closed form."""

import numpy as np
from threadpoolctl import threadpool_limits

from bayescli.checkpoint import Tree
from bayescli.checkpoint.serialisation import decode, encode
from bayescli.diagnostics.precision import MissedMass
from bayescli.distributions.terms import GaussianTerm
from bayescli.inference.sampling.parameterisation import SamplingTarget
from bayescli.inference.sampling.records import SamplingSetup
from bayescli.inference.sampling.selection import decode_kernel, select_and_warm_up
from bayescli.inference.summaries.black_box import restore_tolerances
from bayescli.inference.summaries.checks import add_goodness_of_fit
from bayescli.inference.summaries.multimodality import check_unlisted_modes
from bayescli.inference.summaries.propriety import ProprietyFindings, check_vanishing_scales
from bayescli.inference.task import SpecifiedProposal, Task
from bayescli.result import Check, Estimate, Note, NoteCode
from bayescli.solvers.mcmc.driver import ChainDriver, Chains
from bayescli.solvers.mcmc.kernel import ChainState
from bayescli.solvers.mcmc.stopping import StoppingRule

# The check `divergences` fails if a greater fraction of the transitions is divergent.
MAX_DIVERGENT_FRACTION = 2e-3
# Between these acceptance rates, the step size is not the reason why a random walk fails its checks.
MIN_ADEQUATE_RATE = 0.15
MAX_ADEQUATE_RATE = 0.6


def estimate_by_sampling(task: Task, method_name: str) -> Estimate:
    """Warm up or resume Markov chains, and summarise their draws. `method_name` is a sampler, or `sampling`."""
    options = task.sampling_options
    context = task.context
    # `--jobs` divides work into fixed blocks instead, so that rounding does not depend on the number of threads.
    with threadpool_limits(1):
        driver = ChainDriver(task.create_rng("chains"), context.progress, context.deadline, context.checkpoint)
        target, encoded_setup = _warm_up_or_resume(task, driver, method_name)
        # Sampling always starts from the stored form, so that a resumed run gets exactly the same numbers.
        setup: SamplingSetup = decode(encoded_setup)
        if setup.frozen_models:
            restore_tolerances(target.bounded_objective, setup.frozen_models.states)
        driver.budget_ns = setup.budget_ns
        driver.limit_budget(task.sampling_budget_ns)
        kernel = decode_kernel(setup, target)
        chains = Chains(setup.initial_state)
        rule = StoppingRule(options.ess or 0, options.draws, setup.thin)
        evaluator = target.quantity_evaluator
        estimate = evaluator.sample(driver, kernel, chains, rule, target.evaluate_quantities, encoded_setup)
    warmup_steps = setup.initial_state.step_count
    estimate.diagnostics |= {"method": setup.sampler_name, "reason": setup.reason, "warmup": warmup_steps}
    ProprietyFindings(setup.findings.checks, setup.findings.impropriety_notes).add_to(estimate)
    # Initialisation has tested the marginal density of the scales only if the other unknowns are integrated out.
    if not (target.collapsed and all(check.passed for check in estimate.checks)):
        check_vanishing_scales(task, estimate).add_to(estimate)
    _add_chain_statistics(chains.state, estimate)
    _add_distant_mass_check(task, kernel.measure_missed_mass(chains.state), estimate)
    if setup.findings.has_unlisted_modes:
        from bayescli.solvers.mcmc.parallel_tempering import count_round_trips

        estimate.checks.append(check_unlisted_modes(count_round_trips(chains.state)))
    if task.proposal and not all(check.passed for check in estimate.checks):
        estimate.notes.append(_create_acceptance_note(task.proposal, estimate.diagnostics["acceptance_rate"]))
    # The fit is tested at the mode: the mean of a curved or multimodal posterior may fit badly when every draw fits.
    if setup.findings.misfits is not None:
        add_goodness_of_fit(target.task, setup.findings.misfits, estimate)
    log_mass_ratio = kernel.estimate_log_mass_ratio(chains.state)
    if log_mass_ratio and target.prior:
        _add_marginal_likelihood(target.task, estimate, *log_mass_ratio)
    return estimate


def _warm_up_or_resume(task: Task, driver: ChainDriver, method_name: str) -> tuple[SamplingTarget, Tree]:
    """Return the target of the chains, and their encoded `SamplingSetup`."""
    if driver.resumed_snapshot is None:
        with driver.save_journal_on_timeout():
            target, setup = select_and_warm_up(task, driver, method_name)
        return target, encode(setup)
    encoded_setup = driver.resumed_snapshot.encoded_setup
    setup = decode(encoded_setup)
    target = SamplingTarget(task, setup.parameterisation)
    target.unconstrain_elements(setup.transformed_mask)
    return target, encoded_setup


def _add_chain_statistics(state: ChainState, estimate: Estimate) -> None:
    """Report the undefined proposals, and check the divergences of a Hamiltonian kernel."""
    estimate.diagnostics["undefined"] = int(state.statistics.undefined_count)
    if state.statistics.divergences is None:
        return
    divergence_count = int(state.statistics.divergences.sum())
    transition_count = state.step_count * state.chain_count
    passed = divergence_count <= MAX_DIVERGENT_FRACTION * transition_count
    message = f"{divergence_count:,} of {transition_count:,} transitions were divergent"
    if not passed:
        message += (
            ", so the chains miss a narrow region of the posterior. Check that the model fits the data. Give each "
            "unknown scale a prior that keeps it away from 0, and write a hierarchical prior with `std: name` and "
            "without bounds on its elements."
        )
    estimate.diagnostics["divergences"] = divergence_count
    estimate.checks.append(Check("divergences", passed, message, {"divergences": divergence_count}))


def _add_distant_mass_check(task: Task, missed: MissedMass, estimate: Estimate) -> None:
    """Add the failed check `distant_mass` if the draws lack too much of a distant region for an interval or a std."""
    mass_shortfall, variance_shortfall = missed.compute_shortfalls(task.estimator.level, task.sampling_options.ess)
    if mass_shortfall > 1:
        code = "distant_mass"
        contribution = f"{missed.mass:.2%} of the mass"
    elif variance_shortfall > 1:
        code = "distant_variance"
        contribution = f"{missed.variance:.0%} of a variance"
    else:
        return
    message = (
        f"the draws miss a region far from the mode that holds about {contribution}, as where a model saturates "
        "and only the prior ends the tail. Narrow the prior or the bounds, or raise ess."
    )
    figures = {"missed_mass": missed.mass, "missed_variance": missed.variance}
    estimate.checks.append(Check("distant_mass", False, message, figures, code=code))


def _add_marginal_likelihood(task: Task, estimate: Estimate, log_mass_ratio: float, error: float) -> None:
    """Add the likelihood's normalising constant to `log_mass_ratio`. It is known only for Gaussian noise."""
    observations = task.posterior.problem.observations
    if not all(isinstance(observation.term, GaussianTerm) for observation in observations):
        return
    # Multiplicative noise is Gaussian in the logs of the data.
    log_jacobian = sum(
        np.nansum(np.log(observation.data)) for observation in observations if observation.is_multiplicative
    )
    terms = [term for term in task.posterior.likelihood if isinstance(term, GaussianTerm)]
    log_normaliser = sum(term.covariance.compute_log_normaliser(term.scale) for term in terms)
    estimate.log_evidence = log_mass_ratio - log_jacobian + log_normaliser
    estimate.diagnostics["log_evidence_error"] = error


def _create_acceptance_note(proposal: SpecifiedProposal, rate: float) -> Note:
    if proposal.mean is not None:
        hint = "An independent proposal must be centred on the posterior, and be somewhat wider than it."
    elif MIN_ADEQUATE_RATE < rate < MAX_ADEQUATE_RATE:
        hint = "That rate suits a random walk, so the chains need more draws."
    else:
        fault = "small" if rate >= MAX_ADEQUATE_RATE else "large"
        hint = f"The step is too {fault}: an efficient random walk accepts 20% to 50%."
    return Note(NoteCode.ACCEPTANCE_RATE, f"{rate:.2%} of the proposals were accepted. {hint}")
