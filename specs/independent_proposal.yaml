# Proposals are drawn from one fixed Gaussian, whatever the state of the Markov chain. The proposal is not symmetric,
# so the acceptance ratio includes the Hastings correction.
title: "Metropolis-Hastings with an independent proposal"

# Without data, the prior is the target density. By quadrature, its mean is (0, 0.38582)
# and its std is (0.63700, 0.40738).
unknowns:
  f: {shape: 2}
prior: {type: energy, energy: "10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4"}

estimator:
  type: MCMC
  proposal: {type: independent, mean: [0.1, 0.5], std: [0.9, 0.7]}
  ess: 4000
