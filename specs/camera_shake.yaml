# The camera moved along an arc during the exposure. The scene extends beyond the frame, so the unknown image is
# larger than the photograph.
title: "Camera shake: deconvolution without boundary conditions"

inputs:
  u: {formula: "linspace(-4, 4, 9)"}
  arc: {formula: "exp(-2 * (u[:, None] - 0.5 * u - 0.15 * u**2 + 1)**2)"}
  x: {formula: "linspace(-1, 1, 72)"}

truth:
  f: {formula: "0.3 + 0.1 * x + 0.4 * (hypot(x - 0.3, x[:, None]) < 0.45) - 0.2 * (abs(x + 0.5) < 0.2) * (x[:, None] > -0.4)"}
data: simulated

forward: {type: convolution, psf: {formula: "arc / sum(arc)"}, boundary: valid}
noise: {type: gaussian, std: 0.005}

prior: {type: total_variation, scale: auto}

estimator: MAP
