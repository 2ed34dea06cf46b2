"""The records that a solve returns: estimates, with their checks and notes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from bayescli.core.arrays import Array

# The name of the check that fails when `max_time` ends a method before it has finished.
TIMEOUT_CHECK = "max_time"


@dataclass
class Check:
    """A test of an estimate. If it fails, the numbers may not solve the specified problem, and the exit code is 3."""

    name: str
    passed: bool
    # For people only: logic reads `name` and `code`.
    message: str
    # The statistics that the check is based on.
    figures: dict[str, Any] = field(default_factory=dict)
    # The stable identifier of the outcome. It is `name`, unless the check can fail for distinct causes.
    code: str = ""

    def __post_init__(self) -> None:
        if not self.code:
            self.code = self.name


class NoteCode(StrEnum):
    """The stable identifier of each kind of note, with a `label` that summarises it in a table or under `each`."""

    label: str

    def __new__(cls, value: str, label: str = "") -> NoteCode:
        member = str.__new__(cls, value)
        member._value_ = value
        member.label = label
        return member

    POOR_FIT = "poor_fit", "the fit is poor"
    OVERFIT = "overfit", "the fit is closer than the noise allows"
    AUTOCORRELATED_RESIDUALS = "autocorrelated_residuals", "the residuals are autocorrelated"
    ILL_POSED = "ill_posed", "the problem is ill-posed"
    NO_STD = "no_std", "no std is given"
    NO_RESOLUTION = "no_resolution", "no resolution matrix is given"
    LAPLACE_INACCURATE = "laplace_inaccurate", "the Laplace approximation is inaccurate"
    EQUIVALENT_MODE = "equivalent_mode", "another mode is equally good"
    SECONDARY_MODE = "secondary_mode", "another mode has appreciable mass"
    MULTIPLE_MODES = "multiple_modes", "the mean averages separate modes"
    HEAVY_TAILS = "heavy_tails", "heavy tails make a std unreliable"
    IMPROPER_REGION = "improper_region", "the posterior is improper in a distant region"
    NOISE_UNRESOLVED = "noise_unresolved", "the data cannot distinguish the noise level from 0"
    MODEL_ERROR = "model_error", "the forward model does not hold exactly"
    ACCEPTANCE_RATE = "acceptance_rate", "the specified proposal mixes poorly"
    SUSPICIOUS_DATA = "suspicious_data", "the data do not look like draws from their noise distribution"
    INTERVAL_OMITTED = "interval_omitted", "intervals are omitted"
    INTERVAL_AT_BOUND = "interval_at_bound", "an interval ends at a bound"
    INTERVAL_UNBOUNDED = "interval_unbounded", "an interval is unbounded"
    PREDICTION_OMITTED = "prediction_omitted", "a prediction of new data is omitted"


@dataclass(frozen=True)
class Note:
    """A warning that does not change the exit code. Logic reads `code`; `message` is for people only."""

    code: NoteCode
    message: str


@dataclass
class Marginal:
    """The point estimate of one unknown or derived quantity, with the available measures of its uncertainty.

    Each array except `covariance` has the shape of the quantity.
    """

    value: Array
    std: Array | None = None
    # The bounds of the credible interval, or of the confidence interval under ML.
    lower: Array | None = None
    upper: Array | None = None
    # The Monte Carlo standard errors of `value` and of `std`.
    mcse: Array | None = None
    std_mcse: Array | None = None
    # The covariance of the flattened quantity, of shape (size, size).
    covariance: Array | None = None
    # The ratio of `std` to the prior standard deviation.
    std_ratio: Array | None = None


@dataclass
class Estimate:
    """The output of one estimator (MAP, CM or ML)."""

    marginals: dict[str, Marginal]
    # The covariance of all unknowns, flattened and concatenated.
    covariance: Array | None = None
    # The resolution matrix, or the requested rows of it.
    resolution: Array | None = None
    # The forward model's prediction for each observation.
    predictions: list[Array] = field(default_factory=list)
    # The draws that are written to samples.npz, of shape (chains, draws, *quantity shape).
    samples: dict[str, Array] = field(default_factory=dict)
    # A small number of draws for plots, shaped like `samples`.
    draws: dict[str, Array] = field(default_factory=dict)
    # While `draws` is empty: the cost of one draw in nanoseconds, and a function that generates a number of draws.
    lazy_draws: tuple[float, Callable[[int], dict[str, Array]]] | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # The value that was selected for each `auto` hyperparameter, by dotted key.
    tuned: dict[str, float] = field(default_factory=dict)
    # The log marginal likelihood.
    log_evidence: float | None = None
    # The marginals and the covariance before any std was omitted. They give checks a length scale, and are not written.
    before_omission: Estimate | None = None

    def include(self, other: Estimate) -> None:
        """Add the marginals, diagnostics, checks and notes of `other`, an estimate of further quantities."""
        self.marginals |= other.marginals
        self.diagnostics |= other.diagnostics
        self.checks += other.checks
        self.notes += other.notes


@dataclass
class Result:
    """All estimates of one spec, with everything else that its result directory stores."""

    title: str | None
    # The key is the name of the estimate: MAP, CM or ML.
    estimates: dict[str, Estimate]
    truth: dict[str, Array]
    # For each observation, its data if they were simulated, and otherwise None.
    simulated_data: list[Array | None]
    # Whether the spec lists `observations`, whose array names then end in an index.
    has_numbered_observations: bool
    # The counts under the key `problem` of the summary.
    sizes: dict[str, int]
    # Arrays that are written under exactly these names: the geometry of each field, and under `each` all results.
    named_arrays: dict[str, Array]
    # The names of the quantities, and the indices of the observations, whose arrays hold real and imaginary parts.
    complex_keys: set[str | int]
    # The spec, and the digests of the files and the data, under their keys in the summary.
    provenance: dict[str, Any] = field(default_factory=dict)
    # The arrays that a report needs in addition to the estimates.
    views: dict[str, Array] = field(default_factory=dict)
    # Under `each`, whether each problem passed its checks. Every array then has an axis for the problems.
    trusted_mask: Array | None = None

    @property
    def checks(self) -> list[tuple[str, Check]]:
        """Every check, with the name of its estimate."""
        return [(name, check) for name, estimate in self.estimates.items() for check in estimate.checks]

    def group_notes(self) -> dict[Note, list[str]]:
        """Return each distinct note with the names of the estimates that it applies to."""
        estimate_names: dict[Note, list[str]] = {}
        for name, estimate in self.estimates.items():
            for note in estimate.notes:
                estimate_names.setdefault(note, []).append(name)
        return estimate_names

    @property
    def notes(self) -> list[str]:
        """The message of each distinct note, after the names of the estimates that it applies to."""
        return [f"{', '.join(names)}: {note.message}" for note, names in self.group_notes().items()]

    @property
    def is_trusted(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for _, check in self.checks)

    @property
    def has_timed_out(self) -> bool:
        """Whether `max_time` ended an estimator before it had finished."""
        return any(check.name == TIMEOUT_CHECK and not check.passed for _, check in self.checks)
