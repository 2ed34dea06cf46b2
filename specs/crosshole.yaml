# Radar travel times between two boreholes 10 m apart determine the slowness of the ground and the instrument's delay.
title: "Crosshole tomography: slowness from travel times"

inputs:
  depth: {formula: "(arange(40)[:, None] + 0.5) / 2"}
  across: {formula: "(arange(20) + 0.5) / 2"}
  # Each of 20 receivers records each of 20 sources.
  source: {formula: "arange(400) // 20 + 0.3"}
  receiver: {formula: "arange(400) % 20 + 0.7"}

unknowns:
  slowness: {shape: [40, 20], extent: [[0, 20], [0, 10]]}   # ns/m
  delay: {}                                                 # ns

data: simulated
truth:
  slowness: {formula: "8 + 1.5 * exp(-((depth - 9) / 2)**2 - ((across - 4) / 3)**2) + 0.5 * sin(depth / 2)"}
  delay: 3

# The end points of each ray are given as (depth, horizontal position).
forward:
  type: rays
  from: {formula: "stack([source, 0 * source], axis=1)"}
  to: {formula: "stack([receiver, 0 * receiver + 10], axis=1)"}
  then: "h + delay"
noise: {type: gaussian, std: 0.3}

# The ground is layered, so the horizontal correlation length is longer than the vertical one.
prior:
  slowness: {type: gaussian, mean: 8, std: 0.7, kernel: {type: matern, nu: 1.5, length: [3, 8]}}
  delay: {type: gaussian, std: 5}

estimator: CM
