"""The approximation error method of Kaipio and Somersalo (2005).

The difference between an accurate and a cheap forward model is evaluated at draws from the prior, and its mean and
covariance are added to those of the noise. A covariance from finitely many draws underestimates the error of a new
draw. Leave-one-out cross-validation measures that factor, which both decides when to stop and inflates the covariance.
"""

from dataclasses import replace

import numpy as np

from bayescli.checkpoint import Tree
from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.errors import SpecError, attach_key, format_key_path
from bayescli.core.progress import ProgressCallback
from bayescli.covariance.low_rank_update import LowRankUpdate
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Program
from bayescli.inference.prior_sampling import create_prior_sampler
from bayescli.problem import PendingApproximationError, Problem
from bayescli.result import Check

# Unless the spec sets `draws`: the first number of draws, its growth in each round, and its maximum.
_INITIAL_DRAW_COUNT = 100
_DRAW_COUNT_GROWTH = 1.6
_MAX_DRAW_COUNT = 2000
# The maximum number of elements in the errors of all draws, which lowers that maximum for large data.
_MAX_STORED_ELEMENTS = 5e7
# Factors of the variance: one that is small enough to stop drawing at, and the largest that the check accepts.
_TARGET_INFLATION = 1.3
_MAX_INFLATION = 2.0
# Both models must be defined at one in this many draws, and at this many in all.
_MAX_DRAWS_PER_DEFINED_DRAW = 5
_MIN_DEFINED_COUNT = 4
# The number of elements in a batch of model evaluations. This many nanoseconds of evaluation count as one element.
_MAX_BATCH_ELEMENTS = 2**21
_NS_PER_ELEMENT = 100
# The floor of 1 - leverage, which keeps the leave-one-out error finite.
_MIN_RESIDUAL_WEIGHT = 1e-12


def add_approximation_errors(
    problem: Problem, seed: int, progress: ProgressCallback, partial_work: dict[str, Tree]
) -> list[Check]:
    """Add each approximation error in `problem` to its noise, in place, and return the check on each.

    `partial_work` stores the evaluated draws for `--resume`.
    """
    checks = []
    for observation in problem.observations:
        approximation = observation.approximation
        if not approximation:
            continue
        noise = observation.term
        assert isinstance(noise, GaussianTerm)
        with attach_key(*approximation.key):
            error_batches = partial_work.setdefault(format_key_path(approximation.key), [])
            errors, inflation = _sample_errors(approximation, noise, seed, progress, error_batches)
        mean_error = errors.mean(axis=0)
        error_factor = (errors - mean_error) * np.sqrt(inflation / (len(errors) - 1))
        covariance = LowRankUpdate(noise.covariance, noise.scale, error_factor)
        observation.term = replace(noise, mean=noise.mean + mean_error, covariance=covariance, scale=1.0)
        observation.approximation = None
        error_to_noise_ratio = float(np.sqrt(np.mean((noise.covariance.whiten(errors) / noise.scale) ** 2)))
        checks.append(_check_draw_count(approximation, len(errors), error_to_noise_ratio, inflation))
    return checks


def _sample_errors(
    approximation: PendingApproximationError,
    noise: GaussianTerm,
    seed: int,
    progress: ProgressCallback,
    error_batches: list[Array],
) -> tuple[Array, float]:
    """Return the errors at which both models are defined, shaped (draw, datum), and the inflation of their variance.

    `error_batches` holds the errors of all draws so far, including those of an interrupted run, and is extended.
    """
    data_count = noise.mean.size
    default_max_count = int(np.clip(_MAX_STORED_ELEMENTS / data_count, _INITIAL_DRAW_COUNT, _MAX_DRAW_COUNT))
    max_count = approximation.draw_count or default_max_count
    unknowns = approximation.prior_problem.unknowns
    draw = create_prior_sampler(approximation.prior_problem, max_count, seed, progress)
    program = Program([unknown.node for unknown in unknowns.values()], [approximation.difference])
    row_size = max(program.max_array_size, int(program.cost_ns / _NS_PER_ELEMENT))
    drawn_count = 0
    target_count = approximation.draw_count or _INITIAL_DRAW_COUNT
    while True:
        values = draw(target_count - drawn_count)
        evaluated_count = min(sum(map(len, error_batches)), target_count)
        new_values = [values[name][evaluated_count - drawn_count :] for name in unknowns]
        for span in iter_blocks(target_count - evaluated_count, row_size, _MAX_BATCH_ELEMENTS):
            draw_index = evaluated_count + span.start
            progress(f"comparing the models: draw {draw_index:,} of {target_count:,}", draw_index / target_count)
            (batch,) = program(*(draws[span] for draws in new_values))
            error_batches.append(np.broadcast_to(batch, (span.stop - span.start, data_count)))
        errors = np.concatenate(error_batches)[:target_count]
        errors = errors[np.isfinite(errors).all(axis=1)]
        if len(errors) < max(target_count / _MAX_DRAWS_PER_DEFINED_DRAW, _MIN_DEFINED_COUNT):
            raise SpecError(
                f"the models are undefined at {target_count - len(errors)} of {target_count} draws from the prior. "
                "Narrow the prior, or make the unknown the logarithm of the quantity that must be positive."
            )
        inflation = estimate_inflation(noise.covariance.whiten(errors - errors.mean(axis=0)) / noise.scale)
        if inflation < _TARGET_INFLATION or target_count == max_count:
            return errors, inflation
        drawn_count = target_count
        target_count = min(int(_DRAW_COUNT_GROWTH * target_count), max_count)


def estimate_inflation(whitened_errors: Array) -> float:
    """Return the mean chi-squared of a draw that is left out of the covariance, over that of one that is included.

    `whitened_errors` are centred, in units of the noise, and shaped (draw, datum). The noise adds 1 to both means.
    """
    draw_count, data_count = whitened_errors.shape
    matrix = whitened_errors
    if draw_count <= data_count:
        # The triangular factor is smaller, and has the same singular values and left singular vectors.
        matrix = np.transpose(np.linalg.qr(whitened_errors.T, mode="r"))
    left_vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    leverages = left_vectors**2 @ (singular_values**2 / (singular_values**2 + draw_count - 1))
    in_sample = draw_count * leverages
    left_out = in_sample / np.maximum(1 - 1 / draw_count - leverages, _MIN_RESIDUAL_WEIGHT)
    return float(np.mean(left_out + 1) / np.mean(in_sample + 1))


def _check_draw_count(
    approximation: PendingApproximationError, draw_count: int, error_to_noise_ratio: float, inflation: float
) -> Check:
    """Return the check `approximation`, which fails if there are too few draws to estimate the covariance."""
    figures = {"draws": draw_count, "error_over_noise": error_to_noise_ratio, "widening": inflation}
    message = (
        f"over {draw_count:,} draws, the rms error of the cheap model is {error_to_noise_ratio:.3g} times the noise"
    )
    if inflation > _MAX_INFLATION:
        message += (
            f", and the draws are too few: the error of a new draw is {inflation**0.5:.2g} times what their covariance "
            f"predicts. Raise {format_key_path(approximation.key)}.draws, or use a more accurate cheap model."
        )
    return Check("approximation", inflation <= _MAX_INFLATION, message, figures)
