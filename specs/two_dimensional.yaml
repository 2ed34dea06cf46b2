# The target is a curved density in two dimensions. No proposal is specified, so one is adapted during warm-up, and
# sampling continues until every element has the effective sample size `ess`.
title: "The two-dimensional example: CM with adapted proposals"

# Without data, the prior is the target density. By quadrature, its mean is (0, 0.38582)
# and its std is (0.63700, 0.40738).
unknowns:
  f: {shape: 2}
prior: {type: energy, energy: "10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4"}

estimator: {type: CM, ess: 20000}
