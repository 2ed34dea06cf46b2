"""The `estimator` block of a spec."""

from typing import Annotated, Any, Literal, Self, override

from pydantic import Field, PlainValidator, model_validator

from bayescli.core.errors import quote_value
from bayescli.core.suggestions import suggest_term
from bayescli.settings import (
    ArraySetting,
    NonNegativeInt,
    PositiveInt,
    Settings,
    build_type_validator,
    build_validation_error,
)

# Elements. Larger problems get a std from MAP or ML, and a covariance from any estimator, only on request.
MAX_DEFAULT_UNCERTAINTY_SIZE = 5000
MAX_DEFAULT_COVARIANCE_SIZE = 2000
# The target effective sample size, if the spec sets neither `ess` nor `draws`.
DEFAULT_ESS = 1000

_PROPOSAL_TYPES = {
    "random_walk": "bayescli.inference.options:Proposal",
    "independent": "bayescli.inference.options:Proposal",
}


class Proposal(Settings):
    """A Gaussian proposal distribution for Metropolis-Hastings. It is never adapted."""

    type: Literal["random_walk", "independent"]
    """A `random_walk` proposal is centred on the current point, and an `independent` one on `mean`."""
    mean: ArraySetting | None = None
    """The mean of an `independent` proposal."""
    std: ArraySetting | None = None
    """The standard deviation of each element. Give either this or `covariance`."""
    covariance: ArraySetting | None = None
    """The covariance matrix of the concatenated unknowns."""

    @model_validator(mode="after")
    def _validate_parameters(self) -> Self:
        if (self.std is None) == (self.covariance is None):
            raise build_validation_error("a proposal needs either std or covariance. Give exactly one of them.")
        if self.type == "independent" and self.mean is None:
            raise build_validation_error("an independent proposal needs a mean. Add it.", "mean")
        if self.type == "random_walk" and self.mean is not None:
            raise build_validation_error("a random walk is centred on the current point. Remove mean.", "mean")
        return self


def _validate_resolution(raw_value: object) -> object:
    is_row_list = isinstance(raw_value, list) and all(type(row) is int and row >= 0 for row in raw_value)
    if isinstance(raw_value, bool) or is_row_list:
        return raw_value
    raise build_validation_error(
        f"the value is {quote_value(raw_value)}. Give true, or a list of row indices that count from 0."
    )


class Estimator(Settings):
    """The options that all estimators share."""

    type: Literal["MAP", "ML", "CM", "MCMC"]
    method: str = "auto"
    """The name of a [method](methods.md). `auto` selects the fastest one that applies to the problem."""
    level: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The probability of the equal-tailed intervals: credible intervals, or confidence intervals for `ML`."""
    max_time: Annotated[float, Field(gt=0)] | None = None
    """The [time limit](limits.md#time) in seconds, for any method. It replaces the [default budget](sampling.md) of a
    sampler.
    """
    covariance: bool | None = None
    """Whether to write the covariance matrix. By default it is written for up to 2,000 elements."""
    std_error: Annotated[float, Field(ge=0.001, le=0.3)] = 0.02
    """The root-mean-square relative error that is allowed in an [estimated](methods.md#variances-of-large-problems)
    standard deviation.
    """
    resolution: Annotated[bool | list[int] | None, PlainValidator(_validate_resolution)] = None
    """`true` writes the resolution matrix, and a list of indices, counted from 0, writes those rows of it. Sampling
    does not support it.
    """

    @property
    def result_name(self) -> str:
        """The name of the estimate in the results. The estimate of MCMC is the conditional mean."""
        return "CM" if self.type == "MCMC" else self.type

    @property
    def is_method_automatic(self) -> bool:
        """Whether the planner selects the method."""
        return self.method.lower() == "auto"

    @property
    def corrects_intervals(self) -> bool:
        """Whether the uncertainty must describe the exact density, rather than the Gaussian at its mode."""
        return True

    @property
    def requires_profile(self) -> bool:
        """Whether the intervals come from the profile likelihood even where the Wald intervals pass their test."""
        return False

    @property
    def may_omit_intervals(self) -> bool:
        """Whether intervals are omitted if their correction would exceed the default budget."""
        return False

    def create_mean_estimator(self, type_name: Literal["CM", "MCMC"]) -> MeanEstimator:
        """Return the default CM or MCMC that reports the same measures of uncertainty as this estimator."""
        options = self.model_dump(include={"level", "covariance", "std_error"}, exclude_none=True)
        return MeanEstimator.model_validate({"type": type_name} | options)

    def requires_covariance(self, size: int) -> bool:
        """Return whether the covariance of a quantity with `size` elements is written."""
        if self.covariance is None:
            return size <= MAX_DEFAULT_COVARIANCE_SIZE
        return self.covariance

    def requires_uncertainty(self, size: int) -> bool:
        """Return whether the std and the intervals are written for a problem with `size` elements."""
        return True


class ModeEstimator(Estimator):
    """`MAP` is the maximum a posteriori estimate, the mode of the posterior. `ML` is the maximum likelihood estimate,
    which respects the bounds and ignores the prior. MAP's std and intervals describe the posterior, and ML's intervals
    are confidence intervals.
    """

    interval: Literal["auto", "gaussian", "profile"] = "auto"
    """`auto` tests the Gaussian at the mode, and corrects it where the test fails. `gaussian` writes the Laplace or
    Wald result without a correction. `profile`, for ML only, always uses the profile likelihood.
    """
    spread: bool | None = None
    """Whether to write the standard deviations and the intervals. By default they are written for up to 5,000
    elements, unless their correction would be too expensive. `true` corrects them at any cost.
    """

    @model_validator(mode="after")
    def _validate_uncertainty_options(self) -> Self:
        if self.spread is False and self.covariance:
            message = "the covariance is part of the uncertainty, which `spread: false` turns off. Remove one of them."
            raise build_validation_error(message, "covariance")
        if self.interval == "profile" and self.type != "ML":
            message = "a profile likelihood gives confidence intervals, so it needs ML. Use ML, or remove this key."
            raise build_validation_error(message, "interval")
        return self

    @property
    @override
    def corrects_intervals(self) -> bool:
        return self.interval != "gaussian"

    @property
    @override
    def requires_profile(self) -> bool:
        return self.interval == "profile"

    @property
    @override
    def may_omit_intervals(self) -> bool:
        return not (self.spread or self.covariance or self.requires_profile)

    @override
    def requires_uncertainty(self, size: int) -> bool:
        if self.spread is None:
            return size <= MAX_DEFAULT_UNCERTAINTY_SIZE or bool(self.covariance)
        return self.spread


class MeanEstimator(Estimator):
    """`CM` is the conditional mean, the mean of the posterior, with its uncertainty. It is computed in closed form
    where there is one, and otherwise by sampling. `MCMC` (Markov chain Monte Carlo) gives the same estimate, but always
    from draws, which it stores. A spec cannot list both.
    """

    ess: PositiveInt | None = None
    """Sampling continues until every element has this effective sample size (ESS) in the bulk, for its mean and for its
    variance, and until its interval and its std are [precise](sampling.md#when-sampling-stops). The default is 1000.
    """
    chains: Annotated[PositiveInt, Field(le=10_000)] | None = None
    """The number of Markov chains. The default is 4 with `draws`, and is otherwise selected by cost."""
    draws: Annotated[PositiveInt, Field(ge=8)] | None = None
    """A fixed number of retained draws for each chain, instead of `ess`."""
    warmup: NonNegativeInt | None = None
    """The number of initial steps that are discarded. By default it is selected during warm-up."""
    thin: Annotated[PositiveInt, Field(le=10**9)] | None = None
    """The number of steps for each retained draw. The default is 1 with `draws`, and is otherwise selected during
    warm-up.
    """
    metric: Literal["dense", "diagonal"] | None = None
    """The structure of the adapted covariance that scales the steps. By default it is dense for up to 1,000 elements,
    and of low rank for more.
    """
    proposal: Annotated[Proposal, PlainValidator(build_type_validator(_PROPOSAL_TYPES))] | None = None
    """A fixed proposal distribution for `metropolis`, instead of an adapted one."""

    @model_validator(mode="before")
    @classmethod
    def _validate_chain_length(cls, raw_values: Any) -> Any:
        if "draws" not in raw_values:
            return {"ess": DEFAULT_ESS} | raw_values
        if "ess" in raw_values:
            message = "ess samples until it reaches a target, while draws fixes the length of the chains. Keep one."
            raise build_validation_error(message, "draws")
        return raw_values


_ESTIMATOR_TYPES: dict[str, type[Estimator]] = {
    "MAP": ModeEstimator,
    "ML": ModeEstimator,
    "CM": MeanEstimator,
    "MCMC": MeanEstimator,
}


def parse_estimator(raw_value: object) -> Estimator:
    """Validate one estimator of a spec, which is the name of a type or a mapping with a `type`."""
    settings = {"type": raw_value} if isinstance(raw_value, str) else raw_value
    if not isinstance(settings, dict) or "type" not in settings:
        raise build_validation_error(
            "expected MAP, CM, ML or MCMC, a mapping with one of them as its type, or a list of those."
        )
    type_name = str(settings["type"]).upper()
    if type_name not in _ESTIMATOR_TYPES:
        if "," in type_name:
            hint = "List several in brackets, as in [MAP, CM]."
        else:
            hint = suggest_term(type_name, _ESTIMATOR_TYPES)
        raise build_validation_error(f"unknown estimator {quote_value(settings['type'])}. {hint}")
    return _ESTIMATOR_TYPES[type_name].model_validate(settings | {"type": type_name})
