"""The warm-up of the Hamiltonian kernels: adaptation of the step size, the metric and the sinh-arcsinh transform."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.linalg.triangular import LowerTriangular
from bayescli.solvers.mcmc.driver import ChainDriver, Chains
from bayescli.solvers.mcmc.hamiltonian import MAX_DEPTH, HamiltonianKernel
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale, LowRankScale, ScaleMatrix, factorise_gram
from bayescli.solvers.mcmc.sinh_arcsinh import SinhArcsinhTransform, fit_sinh_arcsinh
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState, measure_mixing

# The overhead of an integration step, from which the number of chains is chosen.
KERNEL_OVERHEAD_NS = 40 * NUMPY_CALL_NS
# Trajectories start short, since the first metric may be poor. The depth grows by 2 in each round.
INITIAL_DEPTH = 6
# In steps. Rounds double up to the last length, and beyond it only while the chains have not mixed.
FIRST_ROUND_STEPS = 16
MIN_FINAL_ROUND_STEPS = 64
FULL_ROUND_STEPS = 128
# The step size is multiplied by this factor, at most this many times, until divergences per step are this rare.
STEP_REDUCTION_FACTOR = 0.65
MAX_STEP_REDUCTIONS = 6
MAX_DIVERGENCE_RATE = 4e-4
# The metric is refitted at most this often. After the early refits, the draws of this many rounds are pooled.
MAX_REFIT_COUNT = 6
EARLY_REFIT_COUNT = 3
POOLED_ROUND_COUNT = 4
# A refit replaces the metric only if it changes the log of a width by more than this.
MIN_LOG_WIDTH_CHANGE = 0.5
# Above this non-Gaussianity a transform is tried. A first one must reduce it by this factor.
MIN_NON_GAUSSIANITY = 1.5
REQUIRED_TRANSFORM_GAIN = 0.9
# A refit uses about this many draws from each round, or for a dense metric this many per dimension if that is more.
REFIT_DRAW_COUNT = 300
REFIT_DRAWS_PER_DIMENSION = 6
# One refit changes a width by at most this factor.
MAX_WIDTH_RATIO = 1e3
# The change in a diagonal metric is this quantile over the elements, so that noise in a single one does not count.
WIDTH_CHANGE_QUANTILE = 0.99
# The ridge, relative to the dimensions per draw, stands in for directions that the draws do not span.
RIDGE_FRACTION = 0.1
MIN_RIDGE = 1e-9

# The step size is tuned in runs of this many steps. Each changes it by a damped power of the predicted factor.
MAX_TUNING_ROUNDS = 40
TUNING_STEP_COUNT = 4
TUNING_EXPONENT = 0.35
STEP_FACTOR_BOUNDS = 0.25, 2
ACCEPTANCE_RATE_BOUNDS = 1e-6, 0.999
# The tolerance of the acceptance rate, as a fraction of the target rate of rejection.
RELATIVE_RATE_TOLERANCE = 0.3


@dataclass
class _MetricFit:
    mean: Array
    scale_matrix: ScaleMatrix
    transform: SinhArcsinhTransform | None
    # The largest log of a relative change in width.
    log_change: float
    # The rms, over all directions, of the variance that whitened draws and gradients have in common. It is 1 for a
    # Gaussian, and greater for any other density.
    non_gaussianity: float


def warm_up_hamiltonian(
    kernel_type: type[HamiltonianKernel], driver: ChainDriver, context: WarmupContext
) -> Iterator[WarmupState]:
    """Tune the step size and refit the metric until it converges. Then reduce the step size to avoid divergences."""
    gaussian = context.mixture.select_heaviest()
    size = gaussian.size
    kernel = kernel_type(context.target, gaussian.means[0], gaussian.scale_matrices[0], size**-0.25, INITIAL_DEPTH)
    warmup = WarmupState(context.add_mode_jumps(kernel), context.create_chains(driver.rng, KERNEL_OVERHEAD_NS))
    # Draws from several modes give a metric that is too wide, but among many elements that of one mode is worse.
    is_metric_fixed = context.is_multimodal and size <= MAX_LOW_DIMENSIONAL_SIZE
    step_count = FIRST_ROUND_STEPS
    reduction_count = 0
    refit_count = 0
    pooled_draws: list[Array] = []
    while True:
        yield warmup
        is_adapting = reduction_count == 0
        if is_adapting:
            _tune_step_size(driver, kernel, warmup.chains)
        run, _ = measure_mixing(driver, warmup, step_count)
        assert run.statistics.divergences is not None
        divergence_rate = run.statistics.divergences.mean() / step_count
        kernel.transition_cost_ns = float(run.statistics.cost_ns) / step_count
        has_mixed = warmup.is_reliable
        warmup.is_reliable = has_mixed and divergence_rate < 2 * MAX_DIVERGENCE_RATE
        if is_adapting and not (has_mixed and refit_count > EARLY_REFIT_COUNT):
            kernel.adapt_trajectory(run)
        kernel.max_depth = min(kernel.max_depth + 2, MAX_DEPTH)
        if is_adapting and not is_metric_fixed and refit_count < MAX_REFIT_COUNT:
            refit_count += 1
            # Later rounds are alike, and far from a Gaussian a fit to a single round is mostly noise.
            earlier_draws = pooled_draws[: POOLED_ROUND_COUNT - 1] if refit_count > EARLY_REFIT_COUNT else []
            pooled_draws = [run.draws[:, step_count // 4 :], *earlier_draws]
            if _update_metric(kernel, pooled_draws, refit_count, has_mixed):
                warmup.is_reliable = False
                step_count = min(2 * step_count, max(FULL_ROUND_STEPS, step_count))
                continue
        is_long_enough = step_count >= MIN_FINAL_ROUND_STEPS
        if divergence_rate > MAX_DIVERGENCE_RATE and is_long_enough and reduction_count < MAX_STEP_REDUCTIONS:
            kernel.step_size *= STEP_REDUCTION_FACTOR
            reduction_count += 1
        elif has_mixed and is_long_enough:
            return
        if not has_mixed or step_count < FULL_ROUND_STEPS:
            step_count = max(2 * step_count, MIN_FINAL_ROUND_STEPS)


def _tune_step_size(driver: ChainDriver, kernel: HamiltonianKernel, chains: Chains) -> None:
    """Adapt the step size h, using that the acceptance rate for a Gaussian is 2 * Phi(-c * h**2)."""
    normal_quantile = NormalDist().inv_cdf
    target_rate = kernel.target_acceptance_rate
    for round_index in range(MAX_TUNING_ROUNDS):
        rate = driver.run_warmup(kernel, chains, 1, TUNING_STEP_COUNT if round_index else 1).acceptance_rate
        ratio = normal_quantile(target_rate / 2) / normal_quantile(np.clip(rate, *ACCEPTANCE_RATE_BOUNDS) / 2)
        factor = float(np.clip(ratio**TUNING_EXPONENT, *STEP_FACTOR_BOUNDS))
        previous_size = kernel.step_size
        kernel.step_size = min(previous_size * factor, kernel.max_step_size)
        is_on_target = abs(rate - target_rate) < RELATIVE_RATE_TOLERANCE * (1 - target_rate)
        if round_index and (is_on_target or kernel.step_size == previous_size):
            break


def _update_metric(kernel: HamiltonianKernel, pooled_draws: list[Array], refit_count: int, has_mixed: bool) -> bool:
    """Refit the metric and the transform of `kernel`. Return whether they changed enough to be replaced."""
    draws = np.hstack(pooled_draws)
    points = draws.reshape(-1, draws.shape[2])
    fit = _fit_metric(kernel, points, len(pooled_draws))
    can_transform = kernel.supports_transform and isinstance(fit.scale_matrix, LowerTriangular)
    if can_transform and refit_count >= EARLY_REFIT_COUNT and fit.non_gaussianity > MIN_NON_GAUSSIANITY:
        transformed_fit = _fit_metric(replace(kernel, transform=fit_sinh_arcsinh(points)), points, len(pooled_draws))
        required_gain = 1 if kernel.transform else REQUIRED_TRANSFORM_GAIN
        if transformed_fit.non_gaussianity < required_gain * fit.non_gaussianity:
            fit = transformed_fit
    adds_transform = fit.transform is not None and kernel.transform is None
    has_converged = has_mixed and refit_count > EARLY_REFIT_COUNT
    if not (refit_count == 1 or adds_transform or (fit.log_change > MIN_LOG_WIDTH_CHANGE and not has_converged)):
        return False
    kernel.mean = fit.mean
    kernel.scale_matrix = fit.scale_matrix
    kernel.transform = fit.transform
    return True


def _fit_metric(kernel: HamiltonianKernel, draws: Array, round_count: int) -> _MetricFit:
    """Find the metric under which `draws`, shaped (draw, element), and their gradients have the same covariance.

    For a Gaussian that is its covariance exactly, however poorly the chains have mixed.
    """
    current = kernel.scale_matrix
    inner = current.inner if isinstance(current, LowRankScale) else current
    draws_per_round = REFIT_DRAW_COUNT
    if isinstance(inner, LowerTriangular):
        draws_per_round = max(REFIT_DRAW_COUNT, REFIT_DRAWS_PER_DIMENSION * inner.size)
    points = kernel.apply_transform(draws)[:: max(len(draws) // (round_count * draws_per_round), 1)]
    mean = points.mean(axis=0)
    gradients = kernel.evaluate_positions(points).gradients
    white = current.solve(points - mean)
    mean_gradient = gradients.mean(axis=0)
    gradients = gradients - mean_gradient + current.matvec(kernel.estimate_boundary_forces(points), transposed=True)
    if not (np.isfinite(gradients).all() and white.any()):
        return _MetricFit(kernel.mean, current, kernel.transform, 0, 1)
    if isinstance(inner, DiagonalScale):
        ratios = _compute_width_ratios(white, gradients)
        log_change = float(np.quantile(abs(np.log(ratios / np.median(ratios))), WIDTH_CHANGE_QUANTILE))
        return _MetricFit(mean, DiagonalScale(inner.stds * ratios), kernel.transform, log_change, 1)
    basis = current.basis if isinstance(current, LowRankScale) else np.eye(inner.size)
    change, non_gaussianity = _compute_dense_change(white @ basis.T, gradients @ basis.T)
    dense_scale = factorise_gram(inner.matvec(change.T))
    log_change = float(np.ptp(np.log(np.linalg.svd(change, compute_uv=False))))
    # The gradient has mean 0 under the target, so as a control variate it removes most of the noise in the mean.
    subspace_correction = (change @ (basis @ mean_gradient @ change) - basis @ mean_gradient) @ basis
    mean -= current.matvec(mean_gradient + subspace_correction)
    scale_matrix = LowRankScale(current.stds, basis, dense_scale) if isinstance(current, LowRankScale) else dense_scale
    return _MetricFit(mean, scale_matrix, kernel.transform, log_change, non_gaussianity)


def _compute_width_ratios(white: Array, gradients: Array) -> Array:
    """Return the factor on the width of each element that equalises the variances of its draws and its gradients."""
    ratios = np.nan_to_num((compute_squared_norms(white.T) / compute_squared_norms(gradients.T)) ** 0.25, nan=1)
    return np.clip(ratios, 1 / MAX_WIDTH_RATIO, MAX_WIDTH_RATIO)


def _compute_dense_change(white: Array, gradients: Array) -> tuple[Array, float]:
    """Return the matrix that multiplies the scale matrix to equalise the two covariances, and the non-Gaussianity."""
    draw_count, size = white.shape
    ratios = _compute_width_ratios(white, gradients)
    white = white / ratios
    gradients = gradients * ratios
    ridge = np.diag(compute_squared_norms(white.T)) * RIDGE_FRACTION * size / draw_count + MIN_RIDGE * np.eye(size)
    gradient_factor = np.linalg.cholesky(gradients.T @ gradients + ridge)
    eigenvalues, eigenvectors = np.linalg.eigh(gradient_factor.T @ (white.T @ white + ridge) @ gradient_factor)
    scaled_vectors = eigenvectors * np.maximum(eigenvalues, 1e-300) ** 0.25
    change = ratios[:, None] * np.linalg.solve(gradient_factor.T, scaled_vectors)
    return change, float(np.sqrt(eigenvalues.mean()) / draw_count)
