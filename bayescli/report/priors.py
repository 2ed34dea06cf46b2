"""Draws from the prior for the report, if they can be computed within a few seconds."""

import tempfile
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from bayescli.core.errors import SpecError, format_list
from bayescli.core.limits import MAX_PLOT_ELEMENTS
from bayescli.inference.task import UnknownValues
from bayescli.output.contents import list_observation_suffixes
from bayescli.output.stored_result import Results
from bayescli.parallel.workers import create_executor
from bayescli.workflows.priors import draw_from_stored_prior

# Drawing in a worker process is abandoned after this long.
TIMEOUT_SECONDS = 6
# MCMC on a prior with more elements than this is not attempted, since it is unlikely to finish in time.
_MAX_MCMC_SIZE = 256
# Direct draws of at most this many elements are always fast, so they need no worker process.
_MAX_IN_PROCESS_SIZE = 5000
# This many draws suffice for a histogram.
_MAX_DRAW_COUNT = 400
# The keys that make a Gaussian prior correlated.
_CORRELATION_KEYS = {"kernel", "covariance", "precision", "whitening"}


def draw_from_prior(results: Results, sizes: dict[str, int], min_draw_count: int) -> tuple[UnknownValues, list[str]]:
    """Return draws of the unknowns in `sizes`, of shape (draw, ...), and paragraphs on them for the page.

    If there can be no draws, the mapping is empty and a paragraph gives the reason.
    """
    if not list_observation_suffixes(results):
        return {}, ["There are no data, so the posterior equals the prior."]
    spec = results.summary["spec"]
    mcmc_names = _list_unknowns_needing_mcmc(spec, list(sizes))
    if sum(sizes[name] for name in mcmc_names) > _MAX_MCMC_SIZE:
        reason = f"the prior of {format_list(mcmc_names)} requires MCMC, which is slow at this size"
        return {}, [f"No draws from the prior are shown: {reason}."]
    total_size = sum(sizes.values())
    draw_count = int(np.clip(MAX_PLOT_ELEMENTS // total_size, min_draw_count, _MAX_DRAW_COUNT))
    may_be_slow = "prior" in spec and (bool(mcmc_names) or total_size > _MAX_IN_PROCESS_SIZE)
    draw_function = _draw_with_timeout if may_be_slow else draw_from_stored_prior
    try:
        draws, notes = draw_function(results, draw_count)
    except SpecError as error:
        return {}, [f"No draws from the prior are shown: {error.message}"]
    if not notes:
        return draws, []
    return draws, [f"Note: {' '.join(notes)} In this report, the estimate serves as the given value."]


def _draw_with_timeout(results: Results, draw_count: int) -> tuple[UnknownValues, list[str]]:
    """Draw in a process that can be killed: a spec does not show whether a prior is improper or slow to factorise."""
    required_suffixes = ("_extent", *results.summary["estimates"])
    required_arrays = {key: values for key, values in results.items() if key.endswith(required_suffixes)}
    reduced_results = replace(results, estimates=required_arrays, samples={})
    with tempfile.TemporaryDirectory(prefix="bayescli-") as directory:
        executor = create_executor()
        try:
            executor.submit(_set_temporary_directory, directory)
            return executor.submit(draw_from_stored_prior, reduced_results, draw_count).result(TIMEOUT_SECONDS)
        except TimeoutError:
            raise SpecError(f"they took more than {TIMEOUT_SECONDS} seconds.") from None
        except BrokenExecutor:
            raise SpecError("the process that computed them died, possibly from a lack of memory.") from None
        finally:
            executor.shutdown(kill_workers=True)


def _set_temporary_directory(directory: str) -> None:
    """Redirect the worker's temporary files to `directory`, so that killing it leaves none."""
    tempfile.tempdir = directory


def _list_unknowns_needing_mcmc(spec: dict[str, Any], names: list[str]) -> list[str]:
    """Return those of `names` whose prior cannot be sampled directly."""
    prior = spec.get("prior", {})
    is_joint_prior = isinstance(prior, list) or "type" in prior
    priors_by_key = {",".join(names): prior} if is_joint_prior else prior
    mcmc_names = set()
    for key, settings in priors_by_key.items():
        prior_names = {name.strip() for name in key.split(",")}
        is_bounded = any(spec.get("unknowns", {}).get(name, {}).keys() & {"lower", "upper"} for name in prior_names)
        if _needs_mcmc(settings, is_bounded, names):
            mcmc_names |= prior_names
    return [name for name in names if name in mcmc_names]


def _needs_mcmc(settings: Any, is_bounded: bool, unknown_names: list[str]) -> bool:
    """Return whether a prior is a product, has no direct sampler, or is correlated with bounds or an unknown length."""
    if isinstance(settings, list) or settings["type"] in ("energy", "total_variation"):
        return True
    is_correlated = settings["type"] == "smoothness" or not _CORRELATION_KEYS.isdisjoint(settings)
    return is_correlated and (is_bounded or settings.get("kernel", {}).get("length") in unknown_names)
