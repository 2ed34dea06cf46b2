"""Total variation deblurring by the primal-dual method of PyProximal.

Arguments: NOISE_TYPE tune TARGET_OBJECTIVE [TAU WEIGHT], or NOISE_TYPE run 0 TAU WEIGHT ITERATION_COUNT.
With Gaussian noise, the data term has an exact proximal map by the cosine transform.
"""

import sys
from itertools import product
from typing import override

import numpy as np
import pylops
import pyproximal
from pyproximal.optimization.primaldual import PrimalDual
from scipy import fft, ndimage

MAX_ITERATIONS = 10_000
# The objective is evaluated once in this many iterations during tuning.
CHECK_INTERVAL = 10

noise_type, mode = sys.argv[1:3]
target_objective, *settings = map(float, sys.argv[3:])
data = np.load("g.npy")
gradient = pylops.Gradient(data.shape, kind="forward")
gradient.forceflat = True


def apply_blur(image):
    """Apply the Gaussian blur to a flattened image."""
    return ndimage.gaussian_filter(image.reshape(data.shape), 2).ravel()


class GaussianMisfit(pyproximal.ProxOperator):
    """The negative log-likelihood of the image, for a noise std of 0.01."""

    def __init__(self):
        super().__init__()
        impulse = np.eye(1, data.size).reshape(data.shape)
        eigenvalues = fft.dctn(apply_blur(impulse).reshape(data.shape)) / fft.dctn(impulse) / 0.01
        self.rhs = eigenvalues * fft.dctn(data) / 0.01
        self.spectrum = eigenvalues**2

    def __call__(self, image):
        return np.sum((apply_blur(image) - data.ravel()) ** 2) / 2e-4

    @override
    def prox(self, image, tau):
        return fft.idctn((fft.dctn(image.reshape(data.shape)) + tau * self.rhs) / (1 + tau * self.spectrum)).ravel()


class PoissonDeviance(pyproximal.ProxOperator):
    """Half the Poisson deviance of the blurred image, with a background of 0.5."""

    def __call__(self, blurred):
        counts = data.ravel()
        return np.sum(blurred + 0.5 - counts + counts * np.log(np.maximum(counts, 1) / (blurred + 0.5)))

    @override
    def proxdual(self, dual, step):
        shifted = dual + 0.5 * step
        return (1 + shifted - np.sqrt((shifted - 1) ** 2 + 4 * step * data.ravel())) / 2


class StackedPenalties(pyproximal.VStack):
    """The data term and the total variation, with the dual proximal map of each."""

    @override
    def proxdual(self, dual, step):
        parts = np.split(dual, [data.size])
        return np.hstack([penalty.proxdual(part, step) for penalty, part in zip(self.ops, parts, strict=True)])


class TargetReached(Exception):
    """The objective is below the target. The argument is the iteration count."""


def run_primal_dual(tau, weight, iteration_count, callback=None):
    """Return the final image. `weight` balances the gradient against the blur, where both are dualised."""
    if noise_type == "gaussian":
        terms = (GaussianMisfit(), pyproximal.L21(2, 20), gradient)
        squared_norm = 8
    else:
        blur = pylops.FunctionOperator(apply_blur, apply_blur, data.size, data.size)
        penalties = StackedPenalties([PoissonDeviance(), pyproximal.L21(2, 0.1 / weight)], [data.size, 2 * data.size])
        terms = (pyproximal.Box(0), penalties, pylops.VStack([blur, weight * gradient], forceflat=True))
        squared_norm = max(1, 8 * weight**2) * 1.02
    dual_step = 0.99 / (tau * squared_norm)
    return PrimalDual(*terms, data.ravel().copy(), tau, dual_step, niter=int(iteration_count), callback=callback)


def count_required_iterations(tau, weight, max_iterations):
    """Return the iteration count at which the objective falls below the target, or `max_iterations` + 1."""
    misfit = GaussianMisfit()
    iteration_count = 0

    def check_objective(image):
        nonlocal iteration_count
        iteration_count += 1
        if iteration_count % CHECK_INTERVAL:
            return
        variation = pyproximal.L21(2)(gradient @ image)
        if noise_type == "gaussian":
            objective = misfit(image) + 20 * variation
        else:
            objective = PoissonDeviance()(apply_blur(image)) + 0.1 * variation
        if objective < target_objective:
            raise TargetReached(iteration_count)

    try:
        run_primal_dual(tau, weight, max_iterations, check_objective)
    except TargetReached as reached:
        return reached.args[0]
    return max_iterations + 1


def tune_settings():
    """Return the candidate tau and weight that need the smallest iteration count, and that count."""
    if settings:
        candidates = [settings]
    elif noise_type == "gaussian":
        candidates = product(np.geomspace(2e-3, 3e-5, 9), [1])
    else:
        candidates = product([8, 12, 5, 20, 3], [0.35, 0.2, 0.6])
    best_settings = None
    min_iterations = MAX_ITERATIONS
    for tau, weight in candidates:
        iteration_count = count_required_iterations(tau, weight, min_iterations)
        if iteration_count < min_iterations:
            best_settings = (tau, weight)
            min_iterations = iteration_count
    assert best_settings, "No candidate reaches the target objective."
    return (*best_settings, min_iterations)


if mode == "run":
    np.savez("peer.npz", mean=run_primal_dual(*settings))
else:
    np.savez("peer.npz", best=tune_settings())
