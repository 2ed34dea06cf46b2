"""Draws of the unknowns from their prior: by ancestral sampling where that is possible, and otherwise by MCMC."""

from collections.abc import Callable

import numpy as np

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.arrays import create_random_stream
from bayescli.core.errors import SpecError, format_list
from bayescli.core.progress import ProgressCallback
from bayescli.inference.ancestral import draw_ancestrally
from bayescli.inference.options import parse_estimator
from bayescli.inference.planner import create_plan
from bayescli.inference.task import Task, UnknownValues
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem

# The smallest batch of ancestral draws.
_MIN_BATCH_SIZE = 3
# A trial batch tests whether ancestral sampling works. It has about this many elements, and at most this many draws.
_TRIAL_ELEMENT_COUNT = 1e5
_MAX_TRIAL_DRAW_COUNT = 400
# The lowest target ESS of the Markov chains on a prior.
_MIN_ESS = 400

# Takes a count, and returns that many new draws of each unknown along the first axis.
DrawFunction = Callable[[int], UnknownValues]


def create_prior_sampler(problem: Problem, max_draw_count: int, seed: int, progress: ProgressCallback) -> DrawFunction:
    """Return a function that draws from the prior of `problem`, up to `max_draw_count` times over all its calls."""
    draw_functions = []
    for subproblem in sorted(problem.split_independent_priors(), key=lambda part: min(part.unknowns)):
        rng = create_random_stream(seed, min(subproblem.unknowns))
        draw_function = _create_ancestral_sampler(subproblem, rng)
        draw_functions.append(draw_function or _create_mcmc_sampler(subproblem, max_draw_count, rng, progress))

    def draw(count: int) -> UnknownValues:
        values: UnknownValues = {}
        for draw_function in draw_functions:
            values |= draw_function(count)
        return values

    return draw


def _create_ancestral_sampler(problem: Problem, rng: np.random.Generator) -> DrawFunction | None:
    """Return a function that makes independent draws, or None if a trial batch fails."""
    trial_count = int(np.clip(_TRIAL_ELEMENT_COUNT / problem.size, _MIN_BATCH_SIZE, _MAX_TRIAL_DRAW_COUNT))
    if not draw_ancestrally(problem, trial_count, rng):
        return None
    names = list(problem.unknowns)

    def draw(count: int) -> UnknownValues:
        batches: list[UnknownValues] = []
        while sum(len(batch[names[0]]) for batch in batches) < count:
            batch = draw_ancestrally(problem, max(count, _MIN_BATCH_SIZE), rng)
            if not batch:
                raise SpecError(
                    f"the bounds of {format_list(names)} leave too little prior mass to draw from. Widen them."
                )
            batches.append(batch)
        return {name: np.concatenate([batch[name] for batch in batches])[:count] for name in names}

    return draw


def _create_mcmc_sampler(
    problem: Problem, max_draw_count: int, rng: np.random.Generator, progress: ProgressCallback
) -> DrawFunction:
    """Run Markov chains on the prior, and return a function that hands out their draws in random order."""
    estimator = parse_estimator({"type": "MCMC", "ess": max(max_draw_count // 2, _MIN_ESS), "covariance": False})
    task = Task(Posterior(problem, True, parameterisation="shifted"), estimator, ("prior",), int(rng.integers(2**31)))
    with open_temporary_checkpoint() as checkpoint:
        task.context.begin(lambda label, fraction: progress(f"drawing from the prior: {label}", fraction), checkpoint)
        estimate = create_plan(task).run()
        # Draws are usable even if the tails are too heavy for a mean.
        failed_names = [check.name for check in estimate.checks if not check.passed and check.name != "tails"]
        if failed_names:
            raise SpecError(
                f"Markov chains on the prior of {format_list(problem.unknowns)} failed the check "
                f"{failed_names[0]}, so it cannot be drawn from. Specify a proper prior of a named type."
            )
        chain_count, chain_length = next(iter(estimate.samples.values())).shape[:2]
        indices = np.divmod(np.resize(rng.permutation(chain_count * chain_length), max_draw_count), chain_length)
        unused_draws = {name: np.array(draws[indices]) for name, draws in estimate.samples.items()}

    def draw(count: int) -> UnknownValues:
        values = {name: draws[:count] for name, draws in unused_draws.items()}
        unused_draws.update({name: draws[count:] for name, draws in unused_draws.items()})
        return values

    return draw
