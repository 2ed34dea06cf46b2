"""Conjugate gradients on normal equations in PyLops: one solve for the mean, and perturbed solves for the std.

Arguments: OPERATOR NOISE_STD PRIOR_STD MEAN_ITERATIONS DRAW_ITERATIONS DRAW_COUNT.
"""

import sys

import numpy as np
import pylops
from pylops.optimization.basic import cg
from scipy import ndimage

operator_name = sys.argv[1]
noise_std, prior_std = map(float, sys.argv[2:4])
mean_iterations, draw_iterations, draw_count = map(int, sys.argv[4:])
data = np.load("g.npy")
shape = data.shape


def apply_blur(image):
    """Apply a separable, self-adjoint blur with reflecting boundaries, which the convolution of PyLops lacks."""
    return ndimage.gaussian_filter(image.reshape(shape), 2.5).ravel()


if operator_name == "blur":
    forward = pylops.FunctionOperator(apply_blur, apply_blur, data.size, data.size)
elif operator_name == "motion_blur":
    psf = np.load("psf.npy")
    shape = tuple(np.add(data.shape, psf.shape) - 1)
    half_widths = [width // 2 for width in psf.shape]
    convolution = pylops.signalprocessing.Convolve2D(shape, psf, offset=half_widths, method="fft")
    forward = pylops.Pad(data.shape, [(width, width) for width in half_widths]).H @ convolution
else:
    observed_indices = np.flatnonzero(~np.isnan(data))
    forward = pylops.Restriction(data.size, observed_indices)
    data = data.ravel()[observed_indices]
gradient = pylops.Gradient(shape, kind="forward")
forward.forceflat = True
gradient.forceflat = True
precision = forward.H @ forward * noise_std**-2 + gradient.H @ gradient * prior_std**-2
mean = cg(precision, forward.H @ data.ravel() / noise_std**2, niter=mean_iterations, tol=0)[0]
rng = np.random.default_rng(0)
sum_of_squares = 0
draw = 0
for _ in range(draw_count):
    rhs = forward.H @ rng.standard_normal(forward.shape[0]) / noise_std
    rhs += gradient.H @ rng.standard_normal(gradient.shape[0]) / prior_std
    draw = cg(precision, rhs, niter=draw_iterations, tol=0)[0]
    sum_of_squares += draw**2
np.savez("peer.npz", mean=mean, draw=draw, std=np.sqrt(sum_of_squares / max(draw_count, 1)))
