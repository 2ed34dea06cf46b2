# The data are the complex impedance of an electrode from 0.1 Hz to 100 kHz. The model is a resistance in series with
# a resistance and a constant-phase element in parallel. The noise std of the real and imaginary parts is 1% of the
# modulus.
title: "Impedance spectroscopy: an equivalent circuit from complex data"

inputs:
  frequency: {formula: "geomspace(0.1, 1e5, 40)"}

unknowns:
  Rs: {start: 10, lower: 0}
  Rp: {start: 1000, lower: 0}
  Q: {start: 1e-5, lower: 0}
  alpha: {start: 0.9, lower: 0, upper: 1}

truth: {Rs: 20, Rp: 750, Q: 4e-6, alpha: 0.85}
data: simulated

forward: {type: formula, formula: "Rs + Rp / (1 + Rp * Q * (2j * pi * frequency)**alpha)"}
noise: {type: gaussian, std: {formula: "0.01 * abs(h)"}}

derived:
  time_constant: (Rp * Q)**(1 / alpha)

estimator: ML
