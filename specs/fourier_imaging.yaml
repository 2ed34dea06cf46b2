# A scanner measures 24 of the 64 rows of an image's Fourier transform: the lowest frequencies and a sample of the
# rest.
title: "Undersampled Fourier imaging, as in MRI"

inputs:
  rows: [0, 1, 2, 3, 4, 5, 7, 10, 13, 16, 19, 23, 28, 33, 39, 44, 47, 52, 55, 58, 60, 61, 62, 63]
  x: {formula: "linspace(-1, 1, 64)"}

unknowns:
  f: {shape: [64, 64], lower: 0}

truth:
  f: {formula: "(hypot(x / 0.7, x[:, None] / 0.9) < 1) - 0.6 * (hypot(x - 0.2, x[:, None] + 0.3) < 0.25)"}
data: simulated

forward: {type: formula, formula: "fft2(f)[rows]"}
noise: {type: gaussian, std: 0.05}

prior: {type: total_variation, scale: auto}

estimator: MAP
