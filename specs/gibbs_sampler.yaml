# A spectrum is non-negative. The full conditional of each channel is a Gaussian truncated at 0.
title: "The Gibbs sampler: a blurred non-negative spectrum"

inputs:
  channel: {formula: "arange(40)"}

unknowns:
  f: {shape: 40, lower: 0}

data: simulated
truth:
  f: {formula: "exp(-((channel - 12) / 2.5)**2) + 0.5 * exp(-((channel - 27) / 3)**2) + 0.02"}

forward: {type: convolution, psf: {type: gaussian, std: 1.2}}
noise: {type: gaussian, std: 0.05}
prior: {type: smoothness, std: 0.15}

# Without `method`, the sampler is selected automatically.
estimator: {type: MCMC, method: gibbs}
