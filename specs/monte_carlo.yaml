# The posterior mean of any function of the unknowns is estimated by its average over draws. This posterior is
# Gaussian, so the draws are independent. They are saved in samples.npz.
title: Monte Carlo integration with independent draws

# The data are the two side lengths of a plate and their sum.
unknowns: [width, height]
data: [2.05, 2.96, 5.08]
forward: {type: formula, formula: "[width, height, width + height]"}
noise: {type: gaussian, std: 0.1}
prior: {type: gaussian, mean: 2.5, std: 1}

derived:
  area: width * height
  # A comparison is 1 or 0, so its mean is a probability.
  too_large: area > 6.5

estimator: {type: MCMC, ess: 20000}
