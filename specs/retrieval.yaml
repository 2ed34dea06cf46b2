# A temperature profile is retrieved from eight radiometer channels, each of which averages a broad layer.
# MAP_resolution holds the averaging kernels, and f_MAP_std_ratio shows the heights at which the data are informative.
title: "Atmospheric retrieval: a profile with its averaging kernels"

inputs:
  height: {formula: "geomspace(1, 51, 40) - 1"}   # km
  peak: {formula: "linspace(2, 30, 8)[:, None]"}
  weights: {formula: "exp(-((height - peak) / 5)**2) * (height + 1)"}
  climate: {formula: "interp(height, [0, 11, 20, 50], [288, 217, 217, 270])"}

data: simulated
truth:
  f: {formula: "climate + 5 * sin(height / 4)"}

forward:
  type: matrix
  matrix: {formula: "weights / sum(weights, axis=1)[:, None]"}
noise: {type: gaussian, std: 0.3}

prior:
  type: gaussian
  mean: climate
  std: {formula: "4 + height / 15"}
  kernel: {type: exponential, length: 6, points: height}

estimator: {type: MAP, resolution: true}
