"""The record in which a rule returns the hyperparameters that it has selected."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bayescli.core.arrays import Array
from bayescli.inference.task import UnknownValues
from bayescli.result import Check, Note

if TYPE_CHECKING:
    from bayescli.inference.stages.linearisation import LinearisedProblem


@dataclass
class TunedHyperparameters:
    """The hyperparameters that a rule has selected."""

    # One value for each of the task's hyperparameters.
    values: Array
    # The mode of the unknowns at `values`.
    mode: UnknownValues
    # The value of each `auto` setting, by its dotted key.
    auto_values: dict[str, float]
    check: Check
    # The description of the rule, which is reported as `tuned_by`.
    rule: str
    # The values of the unknowns that are scales or lengths.
    scale_values: UnknownValues = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    # The `auto` values at which chains start, if a selected one tends to 0 or to infinity and so has no posterior mass.
    typical_values: dict[str, float] = field(default_factory=dict)
    # Whether a noise level is 0 to within rounding error, which leaves no posterior for it.
    is_exact_fit: bool = False
    # The values that the default priors refer to, where they differ from `auto_values`.
    reference_values: dict[str, float] = field(default_factory=dict)
    # The selection at the maximum, if that is at a noise level of 0 and this one is about one standard error above it.
    supremum: TunedHyperparameters | None = None
    # The problem whose marginal likelihood was maximised, if there is one.
    linearised: LinearisedProblem | None = None
