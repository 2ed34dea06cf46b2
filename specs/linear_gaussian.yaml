# A linear model with Gaussian noise and a Gaussian prior has a Gaussian posterior. MAP and CM then coincide, and the
# covariance, the credible intervals and the marginal likelihood are exact.
title: The linear-Gaussian closed form

# Three objects are weighed in pairs and then all at once. One measurement is missing.
data: [5.1, 7.9, NA, 10.2]
forward:
  type: matrix
  matrix: [[1, 1, 0],
           [1, 0, 1],
           [0, 1, 1],
           [1, 1, 1]]

# The balance drifts, so the errors of consecutive measurements are correlated.
noise:
  type: gaussian
  covariance: {formula: "0.1**2 * 0.5**abs(arange(4)[:, None] - arange(4))"}

prior: {type: gaussian, mean: [3, 3, 4], std: 2}

derived:
  total: sum(f)

estimator: [MAP, {type: CM, level: 0.9}]
