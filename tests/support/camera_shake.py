"""A synthetic scene with the point spread function of a shaken camera."""

import numpy as np
from scipy import ndimage


def draw_scene_and_psf(rng, size=160):
    """Return a random (size, size) scene of smoothed blocks, and the normalised PSF of a curved camera path."""
    scene = ndimage.gaussian_filter(np.kron(rng.random((size // 8,) * 2), np.ones((8, 8))), 1)
    rows = np.arange(11)
    psf = np.zeros((11, 11))
    psf[rows, np.rint(5 + 4 * np.sin(rows / 2)).astype(int)] = rng.uniform(0.5, 1.5, 11)
    return scene, psf / psf.sum()
