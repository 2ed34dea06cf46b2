"""Measurement of the noise in a blurred array, at the frequencies where the blur's transfer function has nulls.

Within a small tile of frequencies, the power of the scene follows a power law. The power of the data is that times the
gain of the blur, plus the power of the noise. Where the gain has nulls, this determines the noise for any scene, and so
needs no prior.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from bayescli.core.arrays import Array

# The exponents with which the power of a scene may fall with frequency within a tile.
SPECTRAL_EXPONENTS = 0, 3, 9
# The number of tiles along each axis of frequency, and the samples that each side of the data needs for each.
TILES_PER_AXIS = 12
MIN_SAMPLES_PER_TILE = 4
# Larger data are cropped to their centre, and smaller data are not analysed.
MAX_DATA_COUNT = 150_000
MIN_DATA_COUNT = 4000
# The noise power is searched on a geometric grid, from a third of the lower to the upper quantile of the periodogram.
NOISE_LEVEL_COUNT = 28
NOISE_LEVEL_QUANTILES = 0.02, 0.95
# The lowest level is at least this fraction of the largest power, so that it is positive.
MIN_RELATIVE_LEVEL = 1e-30
# A level is excluded if its log-likelihood is lower than the best by this, which chance does not explain.
LOG_LIKELIHOOD_THRESHOLD = 6
# A greater ratio of noise powers is not explained by the error of the power law within the tiles.
MIN_POWER_RATIO = 9
# A noise power below this fraction of the variance of the data may be leakage from the window.
LEAKAGE_FRACTION = 1.5e-5
# At a null, the gain is lower by this factor than it is half a tile away on both sides along some axis.
NULL_DEPTH = 4
# The floor of the gains, relative to their maximum.
MIN_RELATIVE_GAIN = 1e-15
# The power of the scene starts from at least this fraction of that of the data, and is iterated this often.
MIN_SIGNAL_FRACTION = 0.01
SCENE_ITERATION_COUNT = 4


@dataclass
class _Spectrum:
    """A periodogram and the blur's effect on it. The frequencies of all axes are flattened into one."""

    powers: Array
    # The expected shape of the blurred scene's power, for each of `SPECTRAL_EXPONENTS`.
    gains: Array
    # In cycles per sample, shaped (frequency, axis).
    frequencies: Array
    null_mask: Array


def detect_coloured_noise(data: Array, psf: Array) -> tuple[float, float] | None:
    """Return the noise std in a strong and in the weakest ring of frequencies, if they differ significantly."""
    sides = np.minimum(data.shape, int(MAX_DATA_COUNT ** (1 / data.ndim)))
    crop = [slice((length - side) // 2, (length + side) // 2) for length, side in zip(data.shape, sides, strict=True)]
    data = data[tuple(crop)]
    min_sides = np.maximum(psf.shape, MIN_SAMPLES_PER_TILE * TILES_PER_AXIS)
    if data.size < MIN_DATA_COUNT or np.any(sides < min_sides) or not np.ptp(data):
        return None
    spectrum = _compute_spectrum(data, psf)
    tiles, ring_membership = _assign_tiles(spectrum.frequencies)
    levels = _create_noise_levels(spectrum.powers)
    tile_fits = [_compute_log_likelihoods(spectrum.powers, gains, tiles, levels) for gains in spectrum.gains]
    # Shaped (level, ring).
    log_likelihoods = np.max(tile_fits, axis=0) @ ring_membership
    is_plausible = log_likelihoods > log_likelihoods.max(axis=0) - LOG_LIKELIHOOD_THRESHOLD
    # Only a ring that contains a null bounds its noise from below.
    has_null = np.bincount(tiles, spectrum.null_mask) @ ring_membership > 0
    lower_levels = np.where(has_null, levels[is_plausible.argmax(axis=0)], 0)
    upper_levels = levels[::-1][is_plausible[::-1].argmax(axis=0)]
    # A pattern in the scene can mimic noise in one ring, so the second strongest is used.
    strong_ring = np.argsort(lower_levels)[-2]
    if lower_levels[strong_ring] <= max(MIN_POWER_RATIO * upper_levels.min(), LEAKAGE_FRACTION * data.var()):
        return None
    best_levels = levels[log_likelihoods.argmax(axis=0)]
    return float(np.sqrt(best_levels[strong_ring])), float(np.sqrt(best_levels[upper_levels.argmin()]))


def _assign_tiles(frequencies: Array) -> tuple[Array, Array]:
    """Return the tile of each frequency, and a mask shaped (tile, ring) that omits the innermost ring."""
    tile_keys = np.rint(frequencies * TILES_PER_AXIS) @ (2.0 * TILES_PER_AXIS) ** np.arange(frequencies.shape[1])
    _, tiles = np.unique(tile_keys, return_inverse=True)
    rings = np.rint(TILES_PER_AXIS * np.bincount(tiles, np.linalg.norm(frequencies, axis=1)) / np.bincount(tiles))
    return tiles, rings[:, None] == np.unique(rings)[1:]


def _create_noise_levels(powers: Array) -> Array:
    lower_probability, upper_probability = NOISE_LEVEL_QUANTILES
    min_level = max(np.quantile(powers, lower_probability) / 3, MIN_RELATIVE_LEVEL * powers.max())
    return np.geomspace(min_level, np.quantile(powers, upper_probability), NOISE_LEVEL_COUNT)


def _compute_spectrum(data: Array, psf: Array) -> _Spectrum:
    """Compute the spectrum through a Hann window, at every other frequency, since neighbours are correlated."""
    axes = range(data.ndim)
    window = reduce(np.multiply.outer, [np.hanning(length + 2)[1:-1] for length in data.shape])
    window /= np.sqrt(np.mean(window**2))
    frequencies = np.stack(np.meshgrid(*map(np.fft.fftfreq, data.shape), indexing="ij"), -1)
    powers = abs(np.fft.fftn((data - data.mean()) * window, norm="ortho")) ** 2
    transfer = abs(np.fft.fftn(psf, data.shape, axes)) ** 2
    # The window convolves the spectrum with its squared transform, which is a product with this in the dual domain.
    leakage = np.fft.fftn(abs(np.fft.fftn(window)) ** 2)
    selection = (*[slice(None, None, 2)] * (data.ndim - 1), slice(1, data.shape[-1] // 2, 2))
    radii = np.maximum(np.linalg.norm(frequencies, axis=-1), 0.5 / TILES_PER_AXIS)
    gains = np.array(
        [
            abs(np.fft.ifftn(np.fft.fftn(transfer / radii**exponent) * leakage))[selection].ravel()
            for exponent in SPECTRAL_EXPONENTS
        ]
    )
    neighbours = [
        [np.roll(transfer, sign * (data.shape[axis] // (2 * TILES_PER_AXIS)), axis) for sign in (1, -1)]
        for axis in axes
    ]
    null_mask = NULL_DEPTH * transfer < np.min(neighbours, axis=1).max(axis=0)
    return _Spectrum(
        powers[selection].ravel(),
        gains / gains.max(axis=1, keepdims=True) + MIN_RELATIVE_GAIN,
        frequencies[selection].reshape(-1, data.ndim),
        null_mask[selection].ravel(),
    )


def _compute_log_likelihoods(powers: Array, gains: Array, tiles: Array, levels: Array) -> Array:
    """Return the Whittle log-likelihood, shaped (noise level, tile), maximised over the power of the scene."""
    rows = []
    for level in levels:
        signals = np.maximum(np.bincount(tiles, powers - level), MIN_SIGNAL_FRACTION * np.bincount(tiles, powers))
        scene_powers = signals / np.bincount(tiles, gains)
        for _ in range(SCENE_ITERATION_COUNT):
            weights = 1 / (scene_powers[tiles] * gains + level)
            scene_powers = scene_powers * np.bincount(tiles, gains * powers * weights**2)
            scene_powers /= np.bincount(tiles, gains * weights)
        expected = scene_powers[tiles] * gains + level
        rows.append(-np.bincount(tiles, np.log(expected) + powers / expected))
    return np.array(rows)
