"""The records of sampling that a checkpoint stores."""

from dataclasses import dataclass
from typing import Annotated, Any

from bayescli.checkpoint.serialisation import Stored, Tree, register_type, serialisable
from bayescli.core.arrays import Array
from bayescli.inference.sampling.parameterisation import Parameterisation
from bayescli.result import Check
from bayescli.solvers.mcmc.kernel import ChainState
from bayescli.solvers.mcmc.mixture import Mixture


@serialisable("mode_findings")
@dataclass(frozen=True)
class ModeFindings:
    """What the search before sampling showed of the posterior."""

    checks: Annotated[list[Check], Stored("checks")]
    # The messages of the notes on distant regions where the posterior is improper.
    impropriety_notes: Annotated[list[str], Stored("impropriety_notes")]
    # The chi-squared of each Gaussian observation at the mode, if a mode was found.
    misfits: Annotated[list[float] | None, Stored("misfits")] = None
    # Whether there are modes that neither the mixture nor jumps of independent blocks reach.
    has_unlisted_modes: Annotated[bool, Stored("has_unlisted_modes")] = False


@serialisable("initialisation")
@dataclass(frozen=True)
class Initialisation:
    """The approximation of the posterior from which chains start."""

    # The elements that move in the log or the logit of their distance to a bound.
    transformed_mask: Annotated[Array, Stored("transformed_mask")]
    # In the coordinates of the chains, with one component for each mode.
    mixture: Annotated[Mixture, Stored("mixture")]
    # A point of high density, in the untransformed coordinates.
    centre: Annotated[Array, Stored("centre")]
    findings: Annotated[ModeFindings, Stored("findings")]
    # Whether the components of `mixture` are Laplace approximations from the dense search.
    is_at_modes: Annotated[bool, Stored("is_at_modes")] = False


@serialisable("frozen_models")
@dataclass(frozen=True)
class FrozenModels:
    """The tolerances of each black-box model, which stay fixed during sampling, and the checks of their accuracy."""

    states: Annotated[list[dict[str, Any]], Stored("states")]
    checks: Annotated[list[Check], Stored("checks")]


@serialisable("sampling_setup")
@dataclass(frozen=True)
class SamplingSetup:
    """The outcome of warm-up, from which sampling starts or resumes."""

    sampler_name: Annotated[str, Stored("sampler")]
    parameterisation: Annotated[Parameterisation, Stored("parameterisation")]
    transformed_mask: Annotated[Array, Stored("transformed_mask")]
    # It refers to the target, and so can be decoded only after the fields above have rebuilt that.
    encoded_kernel: Annotated[Tree, Stored("kernel", is_encoded=True)]
    # The state at the end of warm-up.
    initial_state: Annotated[ChainState, Stored("initial_state")]
    thin: Annotated[int, Stored("thin")]
    budget_ns: Annotated[float, Stored("budget_ns")]
    # The text that is appended to the reason for the method.
    reason: Annotated[str, Stored("reason")]
    findings: Annotated[ModeFindings, Stored("findings")]
    frozen_models: Annotated[FrozenModels | None, Stored("frozen_models")]


def _to_fields(check: Check) -> dict[str, Any]:
    return {
        "name": check.name,
        "passed": check.passed,
        "message": check.message,
        "figures": check.figures,
        "code": check.code,
    }


def _from_fields(fields: dict[str, Any]) -> Check:
    return Check(fields["name"], fields["passed"], fields["message"], fields["figures"], fields["code"])


register_type("check", Check, _to_fields, _from_fields)
