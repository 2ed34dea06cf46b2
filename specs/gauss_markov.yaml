# Without a prior, a linear model with Gaussian noise gives the Gauss-Markov estimate, which is weighted least
# squares.
title: "Gauss-Markov: a calibration line with unknown noise"

# To read an input from a file, write {file: calibration.csv, column: load}.
inputs:
  load: [0, 2, 4, 6, 8, 10, 12, 14]
data: [0.52, 1.31, 2.21, 2.94, 3.86, 4.59, 5.47, 6.18]

unknowns: [offset, gain]
forward: {type: formula, formula: "offset + gain * load"}

# The noise std is estimated from the residuals, so the confidence intervals use Student's t distribution.
noise: {type: gaussian, std: auto}

derived:
  reading_at_9: offset + gain * 9

estimator: ML
