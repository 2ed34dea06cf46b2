# The forward model is a function in python_model.py, which this spec runs. The Jacobian is optional, and is checked
# against finite differences.
title: "Your own Python function, with its Jacobian"

inputs:
  frequency: {formula: "linspace(40, 60, 41)"}

unknowns:
  centre: {start: 48}
  width: {start: 1, lower: 0}
  height: {start: 1}

truth: {centre: 51.3, width: 1.8, height: 2.5}
data: simulated

forward:
  type: python
  function: python_model.py:predict_resonance
  jacobian: python_model.py:compute_jacobian
noise: {type: gaussian, std: 0.05}

prior:
  centre: {type: uniform, lower: 40, upper: 60}
  width, height: {type: gaussian, std: 10}

estimator: [MAP, CM]
