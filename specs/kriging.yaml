# A field is estimated from scattered boreholes. Its std and correlation length maximise the marginal likelihood.
title: "Kriging: a field from scattered measurements"

inputs:
  east: {formula: "(arange(80) + 0.5) * 25"}
  north: {formula: "(arange(60)[:, None] + 0.5) * 25"}
  # These are the cell indices of the boreholes. Read your own with {file: holes.csv, column: row}.
  row: {formula: "arange(70) * 37 % 60"}
  column: {formula: "arange(70)**2 * 7 % 79"}

unknowns:
  depth: {shape: [60, 80], extent: [[0, 1500], [0, 2000]]}

data: simulated
truth:
  depth: {formula: "40 + 6 * sin(east / 230) * cos(north / 310) + 3 * sin((east + north) / 140)"}

forward: {type: formula, formula: "depth[row, column]"}
noise: {type: gaussian, std: 0.3}

prior:
  type: gaussian
  mean: 40
  std: auto
  kernel: {type: matern, nu: 2.5, length: auto}

derived:
  mean_depth: "mean(depth)"

estimator: CM
