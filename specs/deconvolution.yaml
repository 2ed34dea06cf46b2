# A blurred, noisy signal is deconvolved, with a credible interval for every element. The data are simulated from a
# known truth, so the result also reports the fraction of the truth that the intervals cover.
title: "Deconvolution: MAP with a Gaussian prior"

# Inputs are named arrays. Each may be a number, a list, a file, or a formula of the inputs above it.
inputs:
  t: {formula: "linspace(0, 1, 128)"}
  distance: {formula: "abs(t[:, None] - t)"}
  bell: {formula: "exp(-distance**2 / (2 * 0.03**2))"}

# For your own measurements, write `data: g.csv` and remove `truth`.
data: simulated
truth:
  f: {formula: "exp(-((t - 0.3) / 0.06)**2) + 0.6 * exp(-((t - 0.68) / 0.11)**2)"}

# The model is g = K f + noise. Each row of K is a Gaussian kernel that sums to 1.
forward:
  type: matrix
  matrix: {formula: "bell / sum(bell, axis=1)[:, None]"}
noise: {type: gaussian, std: 0.02}

# The prior of f has mean 0 and std 0.5, and points closer than about 0.15 are strongly correlated.
prior:
  type: gaussian
  std: 0.5
  covariance: {formula: "(1 + distance / 0.08) * exp(-distance / 0.08)"}

# Choose MAP (maximum a posteriori), CM (conditional mean), ML (maximum likelihood), MCMC, or a list of them.
estimator: MAP
