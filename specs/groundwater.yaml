# Water flows across an aquifer from a hydraulic head of 10 m to one of 0 m, and a well extracts some of it. The heads
# in 49 boreholes determine the log-transmissivity on a grid of 40 x 40 cells.
title: "Groundwater flow: the coefficient of a PDE, with a std for each cell"

inputs:
  x: {formula: "linspace(12.5, 987.5, 40)"}
  stations: {formula: "linspace(125, 875, 7)"}
  boreholes: {formula: "stack([ravel(outer(stations, ones(7))), ravel(outer(ones(7), stations))], axis=1)"}

unknowns:
  log_T: {shape: [40, 40], extent: [0, 1000]}

truth:
  log_T: {formula: "4 + sin(x[:, None] / 170) * cos(x / 220)"}
data: simulated

forward:
  type: diffusion
  coefficient: exp(log_T)
  boundary: [[10, 0], [insulated, insulated]]
  wells: {points: [[560, 440]], rates: -300}
  points: boreholes
noise: {type: gaussian, std: 0.05}

prior: {type: gaussian, mean: 4, std: 0.6, kernel: {type: matern, nu: 1.5, length: 300}}

estimator: MAP
