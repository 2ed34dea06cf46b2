# A Laplace prior favours sparse signals. Its scale is estimated from the data.
title: "Sparse deconvolution: spikes of either sign"

inputs:
  i: {formula: "arange(200)"}

truth:
  f: {formula: "2 * (i == 31) - 1.2 * (i == 70) + 1.5 * (i == 78) + 0.8 * (i == 140) - 2 * (i == 171)"}
data: simulated

forward: {type: convolution, psf: {type: gaussian, std: 2}}
noise: {type: gaussian, std: 0.005}
prior: {type: laplace, scale: auto}

estimator: MAP
