# Maximum likelihood inverts the blur exactly and amplifies the noise, so its estimate is computed correctly but is
# useless. The prior regularises the problem. Compare the errors of the two estimates.
title: "An ill-posed deconvolution, where ML fails and MAP does not"

inputs:
  t: {formula: "linspace(0, 1, 60)"}
  distance: {formula: "abs(t[:, None] - t)"}
  bell: {formula: "exp(-distance**2 / (2 * 0.028**2))"}

data: simulated
truth:
  f: {formula: "sin(pi * t)**2 * (1 + 0.5 * cos(14 * t))"}
forward:
  type: matrix
  matrix: {formula: "bell / sum(bell, axis=1)[:, None]"}
noise: {type: gaussian, std: 0.01}

# ML ignores the prior.
prior:
  type: gaussian
  covariance: {formula: "(1 + distance / 0.15) * exp(-distance / 0.15)"}

estimator: [ML, MAP]
