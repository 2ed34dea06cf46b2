"""The detection of noise that is not white, from the troughs of the spectrum of a blur."""

import numpy as np
import pytest
from scipy import ndimage, signal
from support.camera_shake import draw_scene_and_psf

from bayescli.diagnostics.spectral_nulls import detect_coloured_noise


@pytest.mark.parametrize("seed", range(6))
def test_white_noise_is_not_reported_as_coloured(seed):
    rng = np.random.default_rng(seed)
    block_scene, shake_psf = draw_scene_and_psf(rng)
    smooth_scene = ndimage.gaussian_filter(rng.normal(size=block_scene.shape), 3)
    sparse_scene = (block_scene > 0.9).astype(float)
    scene = [block_scene, smooth_scene, sparse_scene][seed % 3]
    gaussian_profile = signal.windows.gaussian(9, 1.2) / 3
    for psf in (shake_psf, np.ones((5, 5)) / 25, np.outer(gaussian_profile, gaussian_profile)):
        blurred = signal.convolve(scene, psf, "valid")
        for std in (0, 1e-4, 0.01):
            assert detect_coloured_noise(blurred + std * rng.normal(size=blurred.shape), psf) is None
