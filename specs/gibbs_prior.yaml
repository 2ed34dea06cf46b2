# Any formula A(f) defines a prior density exp(-A(f)). This one is total variation, which allows jumps and penalises
# oscillations.
title: "A Gibbs-type prior: denoising a signal with steps"

inputs:
  t: {formula: "linspace(0, 1, 100)"}

data: simulated
truth:
  f: {formula: "where((t > 0.2) & (t < 0.45), 1, 0) + where(t > 0.7, 0.5, 0)"}
forward: {type: identity}
noise: {type: gaussian, std: 0.1}

prior: {type: energy, energy: "sum(abs(diff(f))) / 0.03"}

# The density is not differentiable at the mode, so a std would need Markov chains. `spread: false` skips them.
estimator: {type: MAP, spread: false}
