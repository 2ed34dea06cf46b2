# A plastic disc with three holes is scanned over only 90 degrees. f is the fraction of each pixel that is plastic.
# Beam hardening makes a measurement grow less than linearly with the path length h. Lengths are in mm.
title: "Limited-angle CT, with beam hardening and a known outline"

inputs:
  x: {formula: "linspace(-37.8, 37.8, 190)"}
  y: {formula: "-x[:, None]"}
  centres: {formula: "linspace(-37, 37, 38)"}

unknowns:
  f: {shape: [38, 38], extent: [-38, 38], lower: 0, upper: {formula: "hypot(centres, centres[:, None]) < 36.5"}}

# The true image has five times the resolution of the unknown.
truth:
  f: {formula: "(hypot(x, y) < 35) - (hypot(x - 14, y - 9) < 8) - (hypot(x + 12, y - 14) < 6) - (hypot(x + 4, y + 16) < 9)"}
data: {simulated: {}}

forward:
  type: radon
  angles: {formula: "linspace(0, 90, 46)"}
  detectors: 56
  spacing: 2
  source_to_centre: 410
  centre_to_detector: 143
  then: 0.0165 + 0.0431 * h - 0.000182 * h**2
# The noise std mostly accounts for the discretisation error of the coarse pixels at the edges.
noise: {type: gaussian, std: 0.04}

prior: {type: total_variation, scale: 0.25}

estimator: MAP
