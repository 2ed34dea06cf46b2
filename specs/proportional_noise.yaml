# The noise std of this assay is proportional to the signal, with an unknown coefficient.
title: "Noise that grows with the signal"

inputs:
  dose: {formula: "geomspace(0.1, 30, 24)"}

unknowns:
  top: {start: 50, lower: 0}
  half: {start: 1, lower: 0}
  share: {start: 0.2, lower: 0}

data: simulated
truth: {top: 80, half: 2.5, share: 0.08}

forward: {type: formula, formula: "top * dose / (half + dose)"}

# `h` is the prediction.
noise: {type: gaussian, std: {formula: "0.3 + share * h"}}

prior:
  top: {type: lognormal, log_mean: 4, log_std: 1}
  half: {type: lognormal, log_mean: 1, log_std: 1.5}
  share: {type: gaussian, std: 0.3}

estimator: [MAP, CM]
