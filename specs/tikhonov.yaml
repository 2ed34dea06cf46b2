# With `whitening: L` and `std: s`, MAP minimises |(g - K f) / noise|^2 + |L f / s|^2. That is generalised Tikhonov
# regularisation with alpha = (noise / s)^2. Here it differentiates noisy data.
title: Generalised Tikhonov regularisation

inputs:
  t: {formula: "linspace(0, 1, 80)"}

data: simulated
truth:
  f: {formula: "cos(7 * t)"}

# The data are the running integral of f. A formula that is linear in f is recognised as such.
forward: {type: formula, formula: "cumsum(f) / 80"}
noise: {type: gaussian, std: 0.003}

# L takes second differences, so a straight line is not penalised. Try --set prior.std=1 and 0.0001.
prior:
  type: gaussian
  whitening: {formula: "diff(eye(80), 2, axis=0)"}
  std: 0.02

estimator: MAP
