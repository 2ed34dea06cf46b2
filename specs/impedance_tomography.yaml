# A tank of salt water with 16 electrodes contains a plastic rod and a metal rod. Currents between adjacent
# electrodes, and the resulting voltages, determine the log-conductivity. Lengths are in cm.
title: "Electrical impedance tomography, with the complete electrode model"

inputs:
  pairs: {formula: "eye(16) - roll(eye(16), 1, axis=0)"}
  x: {formula: "linspace(-13.78125, 13.78125, 64)"}
  y: {formula: "-x[:, None]"}

unknowns:
  f: {shape: [32, 32]}

# The data are simulated on a finer image and mesh than the inversion uses, which avoids the inverse crime.
truth:
  f: {formula: "1.2 * (hypot(x - 6, y - 2) < 3) - 1.5 * (hypot(x + 3, y + 6) < 3.5)"}
data: {simulated: {element_size: 2}}

forward:
  type: eit
  radius: 14
  electrodes: {count: 16, width: 2.5, first: 90, direction: clockwise}
  conductivity: 1.33 * exp(f)
  contact_impedance: 0.05
  currents: pairs
  measurements: pairs
noise: {type: gaussian, std: 0.002}

prior: {type: gaussian, std: 0.5, kernel: {type: matern, nu: 1.5, length: 3}}

estimator: MAP
