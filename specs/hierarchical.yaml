# The coaching effects in eight schools (Rubin, 1981) have a common prior, whose mean and std are hyperparameters.
# Write the centred model: the sampler uses a non-centred parameterisation where that mixes better.
title: "A hierarchical model: eight schools"

unknowns:
  theta: {shape: 8}
  mu: {}
  tau: {}

data: [28, 8, -3, 7, -1, 1, 18, 12]
forward: identity
noise: {type: gaussian, std: [15, 10, 16, 11, 9, 11, 10, 18]}

prior:
  theta: {type: gaussian, mean: mu, std: tau}
  mu: {type: gaussian, std: 5}
  tau: {type: cauchy, scale: 5}   # A scale is positive, so this prior is half-Cauchy.

estimator: {type: MCMC, ess: 4000}
