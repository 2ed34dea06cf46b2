# Missing pixels are interpolated. The posterior std increases toward the centre of each hole.
title: "Inpainting: an image with a hole and missing lines"

inputs:
  x: {formula: "linspace(0, 1, 120)"}
  y: {formula: "linspace(0, 1, 100)[:, None]"}
  scene: {formula: "sin(7 * x) * cos(5 * y) + x"}
  lost: {formula: "((x - 0.6)**2 + (y - 0.4)**2 < 0.02) + (sin(70 * y) > 0.7)"}
  gap: [NA]

# In your own file, a missing pixel is NaN, NA or an empty cell.
data: {formula: "where(lost > 0, gap, scene)"}
truth: {f: scene}

forward: identity
noise: {type: gaussian, std: 0.01}

# Order 2 penalises curvature, so gradients continue across a hole.
prior: {type: smoothness, order: 2, std: 0.003}

estimator: CM
