# This is random-walk Metropolis-Hastings with a specified proposal. The step size is appropriate, since a quarter of
# the proposals are accepted. Compare with step_too_small and step_too_large.
title: "Metropolis-Hastings with a good step"

# Without data, the prior is the target density. By quadrature, its mean is (0, 0.38582)
# and its std is (0.63700, 0.40738).
unknowns:
  f: {shape: 2}
prior: {type: energy, energy: "10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4"}

estimator:
  type: MCMC
  method: metropolis
  proposal: {type: random_walk, std: 0.7}
  chains: 4
  draws: 10000
