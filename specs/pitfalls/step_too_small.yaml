# Nearly every proposal is accepted, but the steps are so short that the Markov chains stay near their starting
# points. The checks fail, and the exit code is 3. Compare with step_good.
title: "Metropolis-Hastings with too small a step"

# Without data, the prior is the target density. By quadrature, its mean is (0, 0.38582)
# and its std is (0.63700, 0.40738).
unknowns:
  f: {shape: 2}
prior: {type: energy, energy: "10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4"}

estimator:
  type: MCMC
  method: metropolis
  proposal: {type: random_walk, std: 0.01}
  chains: 4
  draws: 10000
