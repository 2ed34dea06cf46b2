# Intensities are non-negative. That bound contributes most to resolving the two close lines.
title: "A non-negative spectrum, with credible intervals that respect the bound"

inputs:
  channel: {formula: "arange(80)"}

unknowns:
  f: {shape: 80, lower: 0}

truth:
  f: {formula: "5 * (channel == 20) + 3 * (channel == 25) + exp(-(channel - 55)**2 / 18)"}
data: simulated

forward: {type: convolution, psf: {type: gaussian, std: 2}}
noise: {type: gaussian, std: 0.01}
prior: {type: laplace, scale: 0.5}

estimator: [MAP, CM]
