# An image is deconvolved, with the exact posterior std of every pixel. Empirical Bayes chooses the regularisation.
title: "Deblurring: a 2-D image, with the regularisation chosen from the data"

inputs:
  x: {formula: "linspace(-1, 1, 240)"}
  y: {formula: "linspace(-1, 1, 200)[:, None]"}

# For your own image, write `data: image.npy` and remove `truth`. The noise's std may then be `auto` too.
data: simulated
truth:
  f: {formula: "(x**2 + y**2 < 0.6) * (1 + 0.4 * sin(9 * x)) - 0.7 * (abs(x - 0.2) + abs(y) < 0.25)"}

# The point spread function is a Gaussian with a std of 2 pixels. A measured one is an array: `psf: psf.npy`.
forward:
  type: convolution
  psf: {type: gaussian, std: 2}
  boundary: reflect
noise: {type: gaussian, std: 0.02}

# Neighbouring pixels differ by about `std`.
prior: {type: smoothness, std: auto}

estimator: CM
