"""Markov chain Monte Carlo on a batch of chains, and the registry of samplers.

A `TransitionKernel` advances the chains. A sampler is a module whose `warm_up` builds and adapts a kernel. The
`ChainDriver` runs any kernel within a budget, and saves checkpoints.

To add a sampler, write its module and add one entry below. Its name is then a value of `estimator.method`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayescli.solvers.mcmc.warmup import WarmupFunction

type SamplerLoader = Callable[[], WarmupFunction]


@dataclass(frozen=True)
class Sampler:
    """A registry entry, with the properties that are needed before the sampler's module is imported."""

    # Imports the module, which registers its kernels for checkpoints, and returns its `warm_up`.
    load: SamplerLoader
    # Whether trajectories reflect at bounds. Other samplers move in the log or logit of the distance to a near bound.
    reflects_at_bounds: bool
    # Whether it stores dense covariance factors, which limits the number of elements.
    needs_dense_metric: bool
    # Whether `WarmupContext.prior` is supplied.
    uses_prior: bool
    # Whether a hierarchical model is warmed up in both the non-centred and the centred parameterisation.
    compares_parameterisations: bool


SAMPLERS: dict[str, Sampler] = {}


def _register(
    name: str,
    *,
    reflects_at_bounds: bool = False,
    needs_dense_metric: bool = False,
    uses_prior: bool = False,
    compares_parameterisations: bool = True,
) -> Callable[[SamplerLoader], SamplerLoader]:
    def decorator(load: SamplerLoader) -> SamplerLoader:
        SAMPLERS[name] = Sampler(load, reflects_at_bounds, needs_dense_metric, uses_prior, compares_parameterisations)
        return load

    return decorator


@_register("metropolis")
def _load_adaptive_metropolis() -> WarmupFunction:
    from bayescli.solvers.mcmc.adaptive_metropolis import warm_up

    return warm_up


@_register("gibbs")
def _load_gibbs() -> WarmupFunction:
    from bayescli.solvers.mcmc.gibbs import warm_up

    return warm_up


@_register("pcn", compares_parameterisations=False)
def _load_pcn() -> WarmupFunction:
    from bayescli.solvers.mcmc.pcn import warm_up

    return warm_up


@_register("hmc")
def _load_split_hmc() -> WarmupFunction:
    from bayescli.solvers.mcmc.split_hmc import warm_up

    return warm_up


@_register("leapfrog", reflects_at_bounds=True)
def _load_leapfrog_hmc() -> WarmupFunction:
    from bayescli.solvers.mcmc.leapfrog_hmc import warm_up

    return warm_up


@_register("billiards", reflects_at_bounds=True, needs_dense_metric=True)
def _load_reflective_hmc() -> WarmupFunction:
    from bayescli.solvers.mcmc.reflective_hmc import warm_up

    return warm_up


@_register("nuts")
def _load_nuts() -> WarmupFunction:
    from bayescli.solvers.mcmc.nuts import warm_up

    return warm_up


@_register("tempering", needs_dense_metric=True, uses_prior=True, compares_parameterisations=False)
def _load_parallel_tempering() -> WarmupFunction:
    from bayescli.solvers.mcmc.parallel_tempering import warm_up

    return warm_up
