"""The checks that decide whether estimates from draws can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.diagnostics.precision import MAX_PARETO_K_FOR_MEAN, MAX_PARETO_K_FOR_VARIANCE, PrecisionTarget
from bayescli.diagnostics.summary import (
    MIN_RELIABLE_ESS,
    ChainDiagnostics,
    compute_rhat_threshold,
    find_minimum,
    map_element_blocks,
)
from bayescli.inference.options import MeanEstimator
from bayescli.result import Check, Estimate, Note, NoteCode

# A chain is stuck if its acceptance rate is at most this fraction of the median over the chains.
_STUCK_RATE_FRACTION = 0.05
# Chains drift if their dispersion grows by more than this factor. It is measured only from this many draws.
_MAX_DISPERSION_GROWTH = 1.5
_MIN_DRIFT_DRAW_COUNT = 100

_RESUME_HINT = "Continue with --resume, or give a larger max_time."


@dataclass(frozen=True)
class ChainChecker:
    """Turns the convergence diagnostics of the reported elements into checks."""

    diagnostics: ChainDiagnostics
    target: PrecisionTarget
    options: MeanEstimator
    # Returns the name of the element at an index of the diagnostics.
    format_name: Callable[[int], str]

    def check_mixing(self, draws: Array, acceptance_rates: Array) -> list[Check]:
        """Return the checks `rhat`, `ess`, `stuck` and `drift`, for `draws` shaped (chain, draw, element)."""
        chain_count, _, size = draws.shape
        rhat_check = self._check_rhat(compute_rhat_threshold(size, chain_count))
        return [
            rhat_check,
            self._check_ess(),
            self._check_acceptance(acceptance_rates),
            self._check_drift(draws, rhat_check.passed),
        ]

    def list_precision_failures(self) -> list[Check]:
        """Return a failed check `ess` if an interval is too imprecise, followed by one if a std is."""
        failures = []
        shortfalls = self.target.compute_interval_shortfalls(self.diagnostics)
        if shortfalls.max() > 1:
            index = int(shortfalls.argmax())
            figures = {"ess_interval": self.diagnostics.ess_interval[index], "required": self.target.interval_ess}
            hint = "raise draws" if self.options.draws else "give a larger max_time if the level is at most 0.9999"
            message = (
                f"the interval of {self.format_name(index)} at level {self.target.level} needs an effective sample "
                f"size of {figures['required']:,.0f}, and has {figures['ess_interval']:,.0f}. Lower the level, or "
                f"{hint}."
            )
            failures.append(Check("ess", False, message, figures, code="ess_level"))
        shortfalls = self.target.compute_std_shortfalls(self.diagnostics)
        if shortfalls.max() > 1:
            index = int(shortfalls.argmax())
            error = self.diagnostics.relative_std_error[index]
            message = (
                f"the std of {self.format_name(index)} has a Monte Carlo error of {error:.0%}, because a few extreme "
                "draws dominate it. Use its credible interval, report its logarithm, or raise ess."
            )
            failures.append(Check("ess", False, message, {"relative_std_error": error}, code="ess_std"))
        return failures

    def add_tail_check(self, estimate: Estimate) -> None:
        """Add the check `tails` to `estimate`, and a note if a mean can be estimated but its variance cannot."""
        shapes = self.target.get_tail_shapes(self.diagnostics)
        max_shape = float(shapes.max())
        name = self.format_name(int(shapes.argmax()))
        passed = max_shape < MAX_PARETO_K_FOR_MEAN
        if passed:
            message = "the tails are light enough for the means to exist"
        else:
            message = (
                f"the tails of {name} are too heavy for its mean to be estimated, if it has one (Pareto k is "
                f"{max_shape:.2f}). Give it a prior with lighter tails, or use its credible interval if no other check "
                "fails."
            )
        estimate.checks.append(Check("tails", passed, message, {"pareto_k_max": max_shape}))
        if passed and max_shape >= MAX_PARETO_K_FOR_VARIANCE:
            note = (
                f"the std of {name} may be infinite, because its tails are heavy (Pareto k is {max_shape:.2f}). "
                "Use its credible interval."
            )
            estimate.notes.append(Note(NoteCode.HEAVY_TAILS, note))

    def _get_hint(self) -> str:
        if self.options.proposal:
            return "Change the size of the proposal, or remove it so that it is adapted."
        if self.options.draws:
            return "Raise draws, or remove it so that sampling continues until the chains have converged."
        return f"{_RESUME_HINT} Check that the data or a prior constrain every unknown."

    def _check_rhat(self, threshold: float) -> Check:
        rhats = self.diagnostics.rhat
        if np.isnan(rhats).all():
            return Check("rhat", False, f"the chains never moved. {self._get_hint()}")
        worst_index = int(np.nanargmax(rhats))
        max_rhat = float(rhats[worst_index])
        figures = {"rhat_max": max_rhat, "limit": threshold}
        if max_rhat < threshold:
            return Check("rhat", True, f"R-hat is at most {max_rhat:.4f}", figures)
        message = (
            f"the chains disagree on {self.format_name(worst_index)}: R-hat is {max_rhat:.4g}, and must be below "
            f"{threshold:.4g}. {self._get_hint()}"
        )
        return Check("rhat", False, message, figures)

    def _check_ess(self) -> Check:
        target_ess = self.options.ess or MIN_RELIABLE_ESS
        ess = self.target.get_ess(self.diagnostics)
        min_ess = find_minimum(ess, 0)
        figures = {"ess_min": min_ess, "ess_tail_min": find_minimum(self.diagnostics.ess_tail, 0), "wanted": target_ess}
        requirements = (
            (ess, "", target_ess),
            (self.diagnostics.ess_tail, " in the tails", min(target_ess, MIN_RELIABLE_ESS)),
        )
        for sample_sizes, region, required_ess in requirements:
            smallest_ess = find_minimum(sample_sizes, 0)
            if smallest_ess < required_ess:
                name = self.format_name(int(np.nan_to_num(sample_sizes, nan=np.inf).argmin()))
                message = (
                    f"the effective sample size of {name}{region} is {smallest_ess:,.0f}, below the required "
                    f"{required_ess:,}. {self._get_hint()}"
                )
                return Check("ess", False, message, figures)
        passed_check = Check("ess", True, f"the effective sample size is at least {min_ess:,.0f}", figures)
        return next(iter(self.list_precision_failures()), passed_check)

    def _check_acceptance(self, acceptance_rates: Array) -> Check:
        stuck_count = np.count_nonzero(acceptance_rates <= _STUCK_RATE_FRACTION * np.median(acceptance_rates))
        if not stuck_count:
            return Check("stuck", True, "every chain moves")
        hint = (
            self._get_hint() if self.options.proposal else "Bound the unknowns to a region where the model is smooth."
        )
        return Check("stuck", False, f"{stuck_count} of {acceptance_rates.size} chains hardly ever moved. {hint}")

    def _check_drift(self, draws: Array, has_converged: bool) -> Check:
        """Fail if chains that disagree keep dispersing, which suggests a density without a finite integral."""
        growth = np.zeros(1)
        if not has_converged and draws.shape[1] >= _MIN_DRIFT_DRAW_COUNT:
            (growth,) = map_element_blocks(_measure_dispersion_growth, draws)
        if not np.any(growth > _MAX_DISPERSION_GROWTH):
            return Check("drift", True, "the chains do not drift apart")
        message = (
            f"the draws of {self.format_name(int(np.nanargmax(growth)))} keep dispersing, as they would if the "
            "posterior were improper or the chains mixed very slowly. Give it bounds or a proper prior, or remove any "
            "`proposal`."
        )
        return Check("drift", False, message, {"growth": np.nanmax(growth)})


def create_length_check(draw_count: int, requested_count: int) -> Check:
    """Return the failed check `length`, for chains that were stopped before they had `requested_count` draws."""
    message = f"the run was stopped after {draw_count:,} of {requested_count:,} draws. {_RESUME_HINT}"
    return Check("length", False, message, {"draws": draw_count})


def _measure_dispersion_growth(draws: Array) -> list[Array]:
    """Return the mean distance from each chain's early median in the last quarter, over that in the first tenth.

    `draws` is shaped (element, chain, draw).
    """
    early_draws = draws[..., : draws.shape[2] // 10]
    late_draws = draws[..., -draws.shape[2] // 4 :]
    centres = np.median(early_draws, axis=2, keepdims=True)
    return [abs(late_draws - centres).mean(axis=(1, 2)) / abs(early_draws - centres).mean(axis=(1, 2))]
