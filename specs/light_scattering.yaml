# Particles of each radius add an exponential to the autocorrelation of the scattered light. f is the weight of each
# radius. The individual weights are poorly determined, but the mean radius is well determined.
title: "Particle sizes from dynamic light scattering"

inputs:
  lag: {formula: "geomspace(0.001, 3, 60)"}       # ms
  radius: {formula: "geomspace(30, 130, 24)"}     # nm
  rate: {formula: "74.5 / radius"}                # per ms: in water at 20 °C, at 633 nm and 90 degrees
  peak: {formula: "exp(-log(radius / 64)**2 / 0.15)"}

unknowns:
  f: {shape: 24, lower: 0}

truth:
  f: {formula: "0.95 * peak / sum(peak)"}
data: simulated

forward: {type: matrix, matrix: {formula: "exp(-outer(lag, rate))"}}
noise: {type: gaussian, std: 0.003}

prior: {type: smoothness, std: 0.1, order: 2, boundary: zero}

derived:
  mean_radius: sum(f) / sum(f / radius)

estimator: CM
