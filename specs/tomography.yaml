# This is X-ray CT from 20 projections. The posterior std shows what the sparse angles leave undetermined.
title: "Sparse-angle CT with a parallel beam"

inputs:
  x: {formula: "linspace(-1, 1, 64)"}
  y: {formula: "linspace(1, -1, 64)[:, None]"}

# `extent` gives the image's size, in the units of the detector's spacing.
unknowns:
  f: {shape: [64, 64], extent: [[-1, 1], [-1, 1]]}

# A measured sinogram has a row for each angle: `data: sinogram.npy`.
data: simulated
truth:
  f: {formula: "(x**2 / 0.5 + y**2 / 0.8 < 1) + 0.6 * ((x - 0.2)**2 + (y - 0.3)**2 < 0.04)"}

# For a fan beam, add source_to_centre and centre_to_detector.
forward:
  type: radon
  angles: {formula: "arange(20) * 9"}
  detectors: 80
  spacing: 0.03
noise: {type: gaussian, std: 0.01}

# The boundary is `zero`, since air surrounds the object.
prior: {type: smoothness, std: 0.24, boundary: zero}

estimator: CM
