# The initial temperature along an insulated rod is inferred from measurements taken after it has diffused.
title: "Backward heat equation: the initial temperature from later measurements"

inputs:
  x: {formula: "(arange(200) + 0.5) / 200"}

unknowns:
  f: {shape: 200, extent: [0, 1]}

# Measured data have one row for each time, with NA where there is no thermometer.
data: simulated
truth:
  f: {formula: "20 + 30 * exp(-((x - 0.3) / 0.08)**2) + 15 * exp(-((x - 0.7) / 0.12)**2)"}

forward: {type: heat, times: [10, 40], diffusivity: 1e-4, boundary: insulated}
noise: {type: gaussian, std: 0.1}

prior:
  type: gaussian
  mean: 25
  std: 15
  kernel: {type: matern, nu: 2.5, length: 0.15}

estimator: CM
