# The model is nonlinear. ML and MAP search for the mode from many starting points, and use the Laplace
# approximation there if it passes a test. CM samples the posterior.
title: "A nonlinear fit with Gaussian noise: ML, MAP and CM"

inputs:
  t: [0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8]
data: [4.93, 4.22, 3.31, 2.94, 2.27, 1.78, 1.16, 1.02, 0.66, 0.58]

unknowns:
  amplitude: {start: 1}
  rate: {start: 1, lower: 0}
  background: {}

forward: {type: formula, formula: "amplitude * exp(-rate * t) + background"}
noise: {type: gaussian, std: 0.1}

prior:
  amplitude: {type: flat}
  rate: {type: uniform, lower: 0.01, upper: 10}
  background: {type: gaussian, mean: 0.5, std: 0.2}

derived:
  half_life: log(2) / rate

# Predict the model and a new measurement, with their intervals, on a finer and longer time axis.
predict:
  t: {formula: "linspace(0, 10, 21)"}

estimator: [ML, MAP, CM]
