# The square of x is measured, so the posterior has one mode for each sign, and the prior favours one of them. The
# sampler visits each mode in proportion to its probability.
title: "Two modes, with the marginal likelihood from parallel tempering"

unknowns: [x]

data: 4
forward: {type: formula, formula: "x**2"}
noise: {type: gaussian, std: 0.5}
prior: {type: gaussian, mean: 1, std: 2}

# The CM of a comparison is its probability.
derived:
  positive: "x > 0"

estimator: {type: MCMC, method: tempering}
