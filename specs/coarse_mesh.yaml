# A mesh of 8 x 8 cells is cheap, but its discretisation error is far larger than the noise. With that error modelled
# as additional noise, the credible intervals cover the truth. Compare with --set approximation_error=null.
title: "The approximation error of a coarse mesh"

inputs:
  x: {formula: "linspace(0.0625, 0.9375, 8)"}
  stations: {formula: "linspace(0.07, 0.93, 11)"}
  sensors: {formula: "stack([ravel(outer(stations, ones(11))), ravel(outer(ones(11), stations))], axis=1)"}

unknowns:
  f: {shape: [8, 8], extent: [0, 1]}

truth:
  f: {formula: "0.5 * sin(5 * x[:, None]) * cos(4 * x)"}
data: {simulated: {mesh: 96}}

forward: {type: diffusion, coefficient: exp(f), source: 10, points: sensors, mesh: 8}
approximation_error: {forward: {mesh: 48}}
noise: {type: gaussian, std: 0.001}

prior: {type: gaussian, std: 0.4, kernel: {type: matern, nu: 1.5, length: 0.4}}

estimator: MAP
