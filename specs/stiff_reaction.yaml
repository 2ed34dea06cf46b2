# The rates of Robertson's reactions span nine orders of magnitude. The integrator detects the stiffness and switches
# to SciPy's VODE, as the check `accuracy` in summary.json reports.
title: "A stiff reaction: three rate constants from concentrations over eight decades of time"

unknowns:
  k1: {start: 0.1, lower: 0}
  k2: {start: 1e7, lower: 0}
  k3: {start: 3e4, lower: 0}

truth: {k1: 0.04, k2: 3e7, k3: 1e4}
data: simulated

forward:
  type: ode
  states:
    A: {rate: "k3 * B * C - k1 * A", initial: 1}
    B: {rate: "k1 * A - k3 * B * C - k2 * B**2", initial: 0}
    C: {rate: "k2 * B**2", initial: 0}
  times: {formula: "geomspace(1e-3, 1e5, 17)"}
  observe: [A, B]
noise: {type: lognormal, log_std: 0.02}

estimator: ML
