"""An `auto` noise level for blurred data whose error is not white."""

import numpy as np
from scipy import ndimage
from support import make_gaussian
from support.camera_shake import draw_scene_and_psf


def test_auto_is_within_one_decibel_of_the_best_scale_for_a_resampled_image(workspace, rng):
    scene, psf = draw_scene_and_psf(rng)
    coloured_noise = ndimage.gaussian_filter(0.02 * rng.normal(size=scene.shape), 1, mode="wrap")
    spec = {"data": ndimage.convolve(scene, psf, mode="wrap") + coloured_noise, "truth": {"f": scene}}
    spec |= {"forward": {"type": "convolution", "psf": psf, "boundary": "periodic"}, "estimator": "MAP"}

    def solve(noise_std, prior_std):
        prior = {"type": "smoothness", "std": prior_std, "boundary": "periodic"}
        return workspace.solve(spec | {"noise": make_gaussian(std=noise_std), "prior": prior})

    def get_error(result):
        return result.diagnostics["truth"]["f"]["rms_error"]

    result = solve("auto", "auto")
    min_error = min(get_error(solve(0.01, std)) for std in np.geomspace(0.05, 0.8, 9).tolist())
    assert 20 * np.log10(get_error(result) / min_error) < 1
    assert 0.004 < result.summary["tuned"]["noise.std"] < 0.02
    assert result.notes.startswith("MAP: the model does not hold exactly")
    assert "troughs" in result.diagnostics["tuned_by"]
