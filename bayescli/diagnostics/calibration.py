"""Simulation-based calibration: tests of the coverage of intervals and of the uniformity of ranks.

The elements of one simulation are correlated, so each test takes a single number from each simulation.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayescli.core.arrays import Array

RANK_BIN_COUNT = 10
# An estimated std may have this relative error, which the tests would otherwise detect in a large array.
STD_TOLERANCE = 0.02
# The mean of a uniform rank, and its mean distance from 0.5.
UNIFORM_RANK_MOMENTS = [0.5, 0.25]


@dataclass
class CalibrationScore:
    """The outcome for one unknown in one simulation."""

    # The fraction of the elements whose interval contains the true value.
    covered_fraction: float
    # Whether the interval of one randomly chosen element does.
    is_covered: bool
    # The mean of the true values' ranks in the posterior, which lie in [0, 1], and their mean distance from 0.5.
    rank_moments: tuple[float, float] | None
    rank_histogram: Array

    @staticmethod
    def from_simulation(covered: Array, ranks: Array | None, rng: np.random.Generator) -> CalibrationScore:
        """Summarise the coverage mask `covered` and any `ranks`, which have one entry for each element."""
        moments = None if ranks is None else (float(ranks.mean()), float(abs(ranks - 0.5).mean()))
        histogram = np.histogram([] if ranks is None else ranks, RANK_BIN_COUNT, (0, 1))[0]
        return CalibrationScore(float(covered.mean()), bool(rng.choice(covered)), moments, histogram)


def compute_randomised_ranks(draws: Array, truth: Array, rng: np.random.Generator) -> Array:
    """Return the rank of `truth` along the first axis of `draws`, randomised to be uniform on [0, 1] if calibrated."""
    below_count = (draws < truth).sum(axis=0)
    tie_count = (draws == truth).sum(axis=0)
    return (below_count + rng.random(truth.shape) * (tie_count + 1)) / (len(draws) + 1)


def summarise_calibration(scores: list[CalibrationScore], level: float) -> dict[str, Any]:
    """Test `scores` against intervals of probability `level`, and return a row of the calibration table.

    `p` is the smallest p-value of the one-sided tests, with a Bonferroni correction, and `fault` names that test.
    """
    run_count = len(scores)
    covered_count = sum(score.is_covered for score in scores)
    fractions = np.array([score.covered_fraction for score in scores])
    tolerated_coverage = 2 * special.ndtr((1 - STD_TOLERANCE) * special.ndtri((1 + level) / 2)) - 1
    # The covered fractions are skewed, so the normal approximation is conservative only for undercoverage.
    tests = [
        (special.bdtr(covered_count, run_count, level), "too narrow"),
        (special.bdtr(run_count - covered_count, run_count, 1 - level), "too wide"),
        (_compute_p_value(tolerated_coverage - fractions), "too narrow"),
    ]
    rank_moments = [score.rank_moments for score in scores if score.rank_moments]
    if rank_moments:
        shifts, widths = (np.array(rank_moments) - UNIFORM_RANK_MOMENTS).T
        # This is approximately the effect of the tolerated error on either moment of the ranks of a Gaussian.
        tolerance = STD_TOLERANCE / (2 * np.pi)
        departures = {"too high": -shifts, "too low": shifts, "too wide": -widths, "too narrow": widths}
        tests += [(_compute_p_value(departure - tolerance), fault) for fault, departure in departures.items()]
    p_value, fault = min(tests)
    return {
        "runs": run_count,
        "level": level,
        "coverage": fractions.mean(),
        "coverage_error": np.sqrt(np.mean((fractions - level) ** 2) / run_count),
        "rank_histogram": np.sum([score.rank_histogram for score in scores], axis=0) if rank_moments else None,
        "p": min(len(tests) * float(p_value), 1),
        "fault": fault,
    }


def _compute_p_value(values: Array) -> float:
    """Return the p-value of the self-normalised sum of `values`, under the hypothesis that their mean is at most 0."""
    norm = np.linalg.norm(values)
    return float(special.ndtr(-values.sum() / norm)) if norm else 0.5
