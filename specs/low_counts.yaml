# Each pixel records only a few photons, as in fluorescence microscopy. The model combines Poisson noise, a total
# variation prior and a non-negativity bound.
title: "Low-count imaging"

inputs:
  x: {formula: "linspace(-1, 1, 96)"}
  y: {formula: "x[:, None]"}

unknowns:
  f: {shape: [96, 96], lower: 0}

truth:
  f: {formula: "4 * (x**2 + y**2 < 0.6) + 8 * ((x - 0.2)**2 + (y + 0.2)**2 < 0.04)"}
data: simulated

forward: {type: convolution, psf: {type: gaussian, std: 1.5}}
noise: {type: poisson, background: 0.2}
prior: {type: total_variation, scale: auto}

estimator: MAP
