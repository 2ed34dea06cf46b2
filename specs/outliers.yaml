# Two of these measurements are outliers. Student's t noise gives them little weight, whereas Gaussian noise would
# bias the line toward them.
title: "A fit with outliers: Student's t noise with an unknown scale"

inputs:
  t: {formula: "arange(12)"}
data: [1.06, 1.43, 2.11, 2.42, 3.05, 9.7, 3.93, 4.58, 4.96, 5.55, 0.4, 6.44]

unknowns: [intercept, slope, scatter]

forward: {type: formula, formula: "intercept + slope * t"}
noise: {type: student_t, dof: 3, scale: scatter}

prior:
  intercept, slope: {type: gaussian, std: 10}
  scatter: {type: lognormal, log_mean: -1, log_std: 1.5}

estimator: [MAP, CM]
