"""The keys of a spec, and their validation before any file is read.

The docstrings of the `Settings` classes and their fields are the source of docs/reference.md and of the JSON Schema.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from bayescli.core.errors import KeyPath, SpecError, quote_value
from bayescli.core.limits import MAX_APPROXIMATION_ERROR_DRAWS
from bayescli.distributions import NOISE_TYPES, PRIOR_TYPES
from bayescli.distributions.distribution import Distribution
from bayescli.forward import FORWARD_MODELS
from bayescli.forward.base import ForwardModel
from bayescli.inference.options import Estimator, parse_estimator
from bayescli.settings import (
    ArraySetting,
    ArraySource,
    Formula,
    NonNegativeInt,
    PositiveInt,
    Settings,
    allow_list,
    build_type_validator,
    build_validation_error,
    validate_array_source,
    validate_item,
)

ForwardSetting = Annotated[ForwardModel, PlainValidator(build_type_validator(FORWARD_MODELS))]
NoiseSetting = Annotated[Distribution, PlainValidator(build_type_validator(NOISE_TYPES))]
# A single distribution, or a list of distributions whose densities are multiplied.
PriorFactors = Distribution | list[Distribution]

# For each type of Pydantic error, what the value must be. The placeholders are filled from the error's context.
_REQUIREMENTS = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "a mapping",
    "literal_error": "{expected}",
    "greater_than": "greater than {gt:,.15g}",
    "greater_than_equal": "greater than or equal to {ge:,.15g}",
    "less_than": "less than {lt:,.15g}",
    "less_than_equal": "less than or equal to {le:,.15g}",
    "too_short": "at least {min_length} long",
    "too_long": "at most {max_length} long",
}


def _validate_prior(raw_value: object) -> PriorFactors | dict[str, PriorFactors]:
    """Validate either one prior for all unknowns, or a mapping from names of unknowns to their priors."""
    validate_factors = allow_list(build_type_validator(PRIOR_TYPES))
    if isinstance(raw_value, dict) and "type" not in raw_value and any(map(_could_be_prior, raw_value.values())):
        return {names: validate_item(names, validate_factors, value) for names, value in raw_value.items()}
    return validate_factors(raw_value)


def _could_be_prior(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_could_be_prior, value))
    if isinstance(value, dict):
        return value.keys().isdisjoint({"file", "formula"})
    return value in PRIOR_TYPES


def _expand_unknowns(raw_value: object) -> object:
    """Expand the short forms that declare scalars: a list of names, and a name without a value."""
    if isinstance(raw_value, list) and all(isinstance(name, str) for name in raw_value):
        if len(set(raw_value)) < len(raw_value):
            raise build_validation_error("a name is listed twice. Remove one.")
        raw_value = dict.fromkeys(raw_value)
    if isinstance(raw_value, dict):
        return {name: {} if value is None else value for name, value in raw_value.items()}
    return raw_value


def _wrap_in_list(raw_value: object) -> object:
    return raw_value if isinstance(raw_value, list) else [raw_value]


def _wrap_string_in_list(raw_value: object) -> object:
    return [raw_value] if isinstance(raw_value, str) else raw_value


def _convert_number_to_string(raw_value: object) -> object:
    return str(raw_value) if type(raw_value) in (int, float) else raw_value


class UnknownSettings(Settings):
    """An unknown to solve for. The support of its prior also bounds it, even under ML."""

    shape: Annotated[list[PositiveInt], BeforeValidator(_wrap_in_list)] = []
    """The length of each axis, or a single length for a vector. By default the unknown is a scalar."""
    start: ArraySetting | None = None
    """The initial point of the search for the mode. By default it is the mean of a Gaussian prior, the median of a
    lognormal prior, or a point inside the bounds.
    """
    lower: ArraySetting | None = None
    """The lower bound, as one number or one for each element. It truncates the prior."""
    upper: ArraySetting | None = None
    """The upper bound, as one number or one for each element. An element whose two bounds are equal is fixed."""
    extent: ArraySetting | None = None
    """The interval `[low, high]` that each axis covers. The elements are the centres of equal cells that fill it, with
    index 0 at the low end. It sets the unit of kernel lengths, PSF widths, rays and the heat equation. By default each
    cell has width 1.
    """


class Simulated(Settings):
    """Data that are drawn from `truth` and the noise distribution through [a finer
    model](model-error.md#simulating-with-a-finer-model), which avoids an inverse crime.
    """

    simulated: ForwardSetting
    """Either a complete forward model with its `type`, or only the settings in which it differs from `forward`."""


def _validate_data(raw_value: object) -> object:
    if isinstance(raw_value, dict) and "simulated" in raw_value:
        return Simulated.model_validate(raw_value)
    return validate_array_source(raw_value)


DataSetting = Annotated[ArraySource | Simulated, PlainValidator(_validate_data)]
PriorSetting = Annotated[PriorFactors | dict[str, PriorFactors], PlainValidator(_validate_prior)]


class ApproximationError(Settings):
    """The approximation error method of Kaipio and Somersalo: the difference between [an accurate
    model](model-error.md#the-approximation-error-method) and the cheap model `forward` is added to the noise.
    """

    forward: ForwardSetting
    """The accurate model: either a complete model with its `type`, or only the settings in which it differs. It may use
    unknowns that the cheap model omits. Their effect then counts as noise, which requires a prior for them, and MAP or
    CM.
    """
    draws: Annotated[PositiveInt, Field(ge=8, le=MAX_APPROXIMATION_ERROR_DRAWS)] | None = None
    """The number of prior draws at which both models are evaluated. By default it grows from 100 to at most 2,000,
    until a held-out draw is predicted by the others.
    """
    prior: PriorSetting | None = None
    """The distribution to draw from instead of the spec's prior, for some or all unknowns. It is required where that
    prior is improper or has an `auto` hyperparameter.
    """


class _SettingsWithSecondModels(Settings):
    """A block whose `data.simulated` and `approximation_error.forward` may be given as changes to its `forward`."""

    @model_validator(mode="before")
    @classmethod
    def _complete_second_models(cls, raw_value: Any) -> Any:
        """Merge each second model that has no `type` into a copy of `forward`. A null value removes a setting."""
        if not isinstance(raw_value, dict):
            return raw_value
        forward = raw_value.get("forward")
        base_settings = forward if isinstance(forward, dict) else {"type": forward}
        for block_key, model_key in (("data", "simulated"), ("approximation_error", "forward")):
            block = raw_value.get(block_key)
            if not isinstance(block, dict):
                continue
            changes = block.get(model_key)
            if isinstance(changes, dict) and "type" not in changes:
                model = {key: value for key, value in (base_settings | changes).items() if value is not None}
                raw_value = raw_value | {block_key: block | {model_key: model}}
        return raw_value


class ObservationSettings(_SettingsWithSecondModels):
    """One data set, with its forward model and its noise distribution."""

    forward: ForwardSetting
    """The forward model h of these data."""
    data: DataSetting
    """The data g, or `simulated`, as at the top level."""
    noise: NoiseSetting
    """The distribution of the noise g - h, which defines the likelihood."""
    approximation_error: ApproximationError | None = None
    """An accurate model, whose difference from this `forward` is added to this noise."""

    @property
    def data_source(self) -> ArraySource | None:
        """The source of the measured data, or None if the data are simulated."""
        return None if isinstance(self.data, Simulated) or self.data == "simulated" else self.data


class Spec(_SettingsWithSecondModels):
    """A spec describes the observation model g = h(f) + noise, a prior for the unknowns f, and what to estimate."""

    title: Annotated[str, BeforeValidator(_convert_number_to_string)] | None = None
    """A name for the problem, which is shown in the terminal and in the summary."""
    seed: NonNegativeInt = 0
    """The seed of all random draws. On one installation a spec gives the same numbers in every run, unless `max_time`
    ends the run early.
    """
    flatten: Annotated[Literal["C", "F"], BeforeValidator(lambda order: str(order).upper())] | None = None
    """The order in which every matrix flattens a 2-D unknown or 2-D data: `C` is row-major, and `F` is column-major, as
    in MATLAB. The default is `C`, but [some specs must specify it](spec.md#flattening).
    """
    inputs: dict[str, ArraySetting] = {}
    """Named known arrays, for use in formulas and wherever an array is expected. Each may use those above it."""
    unknowns: Annotated[dict[str, UnknownSettings], BeforeValidator(_expand_unknowns)] = {}
    """The quantities to solve for. A list of names declares scalars. By default there is one unknown `f`, whose shape
    is inferred from the forward model and the data.
    """
    forward: ForwardSetting | None = None
    """The forward model h, which predicts the data from the unknowns."""
    data: DataSetting | None = None
    """The data g, which may be [complex](instruments/complex-data.md) or have [missing
    values](files.md#missing-data). The word `simulated` draws them from `truth` and the noise distribution.
    """
    noise: NoiseSetting | None = None
    """The distribution of the noise g - h, which defines the likelihood."""
    approximation_error: ApproximationError | None = None
    """An accurate model, whose difference from `forward` is added to the noise."""
    observations: list[ObservationSettings] = []
    """Several data sets that are independent given the unknowns. This key replaces `data`, `forward`, `noise` and
    `approximation_error`.
    """
    prior: PriorSetting | None = None
    """The prior distribution: [one for all unknowns, or one for each name](spec.md#distributions). The densities in a
    list are multiplied. In a spec without data, the estimators apply to this density itself.
    """
    estimator: Annotated[Estimator | list[Estimator], PlainValidator(allow_list(parse_estimator))]
    """What to compute: `MAP` (maximum a posteriori), `CM` (conditional mean), `ML` (maximum likelihood) or `MCMC`
    (Markov chain Monte Carlo draws). Give the name, or a mapping with that `type` and options.
    """
    derived: dict[str, Formula] = {}
    """Derived quantities u(f): formulas of the unknowns, the inputs and the derived quantities above. The CM estimate
    of u is the posterior mean E[u(f)], and its MAP estimate is u evaluated at the MAP estimate of f.
    """
    predict: dict[str, ArraySetting] | None = None
    """New values for some inputs, or `{}` to change none, at which h and a new measurement are
    [predicted](spec.md#predictions).
    """
    truth: dict[str, ArraySetting] = {}
    """The true values of unknowns or derived quantities. The result then reports errors and interval coverage. The
    dotted key of an `auto` setting, such as `noise.std`, gives the value at which to
    [simulate](studies.md#auto-values).
    """
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values to try for each dotted key. There is one run for [each combination](batches.md#sweep)."""
    each: Annotated[list[str], BeforeValidator(_wrap_string_in_list)] = []
    """The word `data` and names of inputs. There is [one problem for each index](batches.md#each) along the first axis
    of these arrays.
    """

    @model_validator(mode="after")
    def _check_observation_keys(self) -> Self:
        present_keys = [key for key in ObservationSettings.model_fields if getattr(self, key) is not None]
        if present_keys and self.observations:
            message = "observations replaces data, forward and noise. Move this key into the list."
            raise build_validation_error(message, present_keys[0])
        for key in ("data", "forward", "noise"):
            if present_keys and key not in present_keys:
                raise build_validation_error("this key is missing. Give all three of data, forward and noise.", key)
        return self

    @model_validator(mode="after")
    def _check_distinct_estimates(self) -> Self:
        names = [estimator.result_name for _, estimator in self.keyed_estimators]
        if len(set(names)) < len(names):
            message = "two estimators give the same estimate (MCMC gives CM too). Remove one."
            raise build_validation_error(message, "estimator")
        return self

    @property
    def keyed_estimators(self) -> list[tuple[KeyPath, Estimator]]:
        """The options of each estimator, with their key in the spec."""
        return zip_with_keys(self.estimator, "estimator")

    @property
    def keyed_observations(self) -> list[tuple[KeyPath, ObservationSettings]]:
        """The settings of each observation, with their key in the spec, which is empty for the top level."""
        if self.data is None or self.forward is None or self.noise is None:
            return zip_with_keys(self.observations, "observations")
        top_level_fields = {key: getattr(self, key) for key in ObservationSettings.model_fields}
        return [((), ObservationSettings.model_construct(**top_level_fields))]


def zip_with_keys[T](items: T | list[T], *key: str) -> list[tuple[KeyPath, T]]:
    """Return each of `items` with its key path: `key` for a single item, followed by the index for a list."""
    if isinstance(items, list):
        return [((*key, index), item) for index, item in enumerate(items)]
    return [(key, items)]


def validate_spec(values: dict[str, Any]) -> Spec:
    """Return `values` as a `Spec`, or raise `SpecError` for the first invalid key."""
    try:
        return Spec.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        inner_key = details.get("ctx", {}).get("key", ())
        raise SpecError(_format_validation_error(details), *details["loc"], *inner_key) from None


def _format_validation_error(details: ErrorDetails) -> str:
    context = details.get("ctx", {})
    if details["type"] == "spec":
        return context["message"]
    if details["type"] == "missing":
        hint = "Add MAP, CM, ML or MCMC." if details["loc"] == ("estimator",) else "Add it."
        return f"this key is missing. {hint}"
    if details["type"] in _REQUIREMENTS:
        hint = f"Make it {_REQUIREMENTS[details['type']].format_map(context)}."
    else:
        hint = f"{details['msg']}."
    return f"the value is {quote_value(details['input'])}. {hint}"


def dump_with_defaults(value: Any) -> Any:
    """Return a spec, or a part of one, as JSON-compatible values with the defaults filled in.

    Checkpoints store digests of this form, so a change to it stops earlier runs from resuming.
    """
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            fields[key].alias or key: dump_with_defaults(item)
            for key, item in value
            # An empty `predict` requests predictions at the original inputs.
            if item is not None and (item not in ({}, []) or key == "predict")
        }
    if isinstance(value, dict):
        return {key: dump_with_defaults(item) for key, item in value.items()}
    if isinstance(value, list):
        return [dump_with_defaults(item) for item in value]
    # JSON has no infinity, and null would lose the sign of a bound.
    return repr(value) if isinstance(value, float) and math.isinf(value) else value
