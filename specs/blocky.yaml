# A total variation prior preserves edges. The MAP estimate is piecewise constant, and the CM estimate is smoother.
# Both take their uncertainty from the same draws, and the credible intervals are widest next to the edges.
title: "A piecewise constant signal under total variation: MAP and CM differ"

inputs:
  x: {formula: "linspace(0, 1, 128)"}

truth:
  f: {formula: "(x > 0.2) * (x < 0.45) + 0.4 * (x > 0.6) + 0.5 * (x > 0.72) * (x < 0.8)"}
data: simulated

forward: {type: convolution, psf: {type: gaussian, std: 2.5}}
noise: {type: gaussian, std: 0.02}
prior: {type: total_variation, scale: 0.05}

estimator: [MAP, CM]
