# The forward model is an external program in any language, which this spec runs once for each evaluation. It reads
# the unknowns from one file and writes the prediction to another, here with only six significant digits.
title: "An external program as the forward model"

unknowns:
  speed: {start: 20, lower: 0}
  drag: {start: 0.01, lower: 0}

# The data are the heights of a thrown ball at intervals of half a second.
data: [11.68, 19.26, 24.05, 26.07, 25.65, 22.84, 17.75, 10.88]

forward:
  type: command
  command: [python3, "{spec_dir}/outside_program.py", "{input}", "{output}"]
  timeout: 60
noise: {type: gaussian, std: 0.05}

estimator: ML
