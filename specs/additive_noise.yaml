# Additive noise may have any density exp(-energy(r)), where the residual r is the data minus the prediction. This one
# is Student's t with 3 degrees of freedom, so the outlier at x = 6 has little influence on the line.
title: "Additive noise with any density: a line fit with an outlier"

inputs:
  x: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
data: [2.9, 5.2, 7.1, 8.8, 11.1, 19.0, 15.2, 16.9, 19.1, 20.8]

unknowns: [intercept, slope]
forward: {type: formula, formula: "intercept + slope * x"}
noise: {type: energy, energy: "2 * sum(log(1 + (r / 0.2)**2 / 3))"}
prior: {type: gaussian, std: 10}

estimator: [MAP, CM]
