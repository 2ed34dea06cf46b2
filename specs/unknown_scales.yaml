# The noise std and the prior std are hyperparameters with priors of their own. The credible intervals include their
# uncertainty.
title: "Hyperparameters: the noise std and the prior std are inferred too"

inputs:
  t: {formula: "linspace(0, 1, 128)"}

unknowns:
  f: {shape: 128}
  sigma: {}
  step: {}

data: simulated
truth:
  f: {formula: "abs(sin(5 * t)) + (t > 0.75) * 0.3"}
  sigma: 0.02

forward: {type: convolution, psf: {type: gaussian, std: 2.5}}
noise: {type: gaussian, std: sigma}

prior:
  f: {type: smoothness, std: step}
  sigma: {type: gaussian, std: 0.1}   # A scale is positive, so this prior is half-normal.
  step: {type: lognormal, log_mean: -3, log_std: 1.5}

estimator: CM
