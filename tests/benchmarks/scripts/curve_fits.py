"""A loop over SciPy's curve_fit, for an exponential decay in each row of g.npy."""

import numpy as np
from scipy.optimize import curve_fit


def predict_decay(times, amplitude, rate, offset):
    """Return the model curve."""
    return amplitude * np.exp(-rate * times) + offset


times = np.load("t.npy")
noise_stds = np.full(times.size, 0.05)
fits = [
    curve_fit(predict_decay, times, row, [1, 1, 1], sigma=noise_stds, absolute_sigma=True) for row in np.load("g.npy")
]
np.savez("peer.npz", means=[mean for mean, _ in fits], stds=[covariance.diagonal() ** 0.5 for _, covariance in fits])
