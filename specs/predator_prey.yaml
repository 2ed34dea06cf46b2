# The Lotka-Volterra equations are fitted to annual counts with multiplicative noise. The noise level is also an
# unknown, and `predict` forecasts ten more years.
title: "Predator and prey: differential equations, lognormal noise and a forecast"

inputs:
  years: {formula: "arange(0, 16)"}

unknowns:
  birth: {start: 0.5}
  predation: {start: 0.02}
  death: {start: 1}
  feeding: {start: 0.02}
  first: {shape: 2, start: [30, 5]}
  scatter: {}

truth: {birth: 0.55, predation: 0.028, death: 0.8, feeding: 0.024, first: [34, 6], scatter: 0.15}
data: simulated

forward:
  type: ode
  states:
    prey: {rate: "(birth - predation * predators) * prey", initial: "first[0]"}
    predators: {rate: "(feeding * prey - death) * predators", initial: "first[1]"}
  times: years
  observe: [prey, predators]
noise: {type: lognormal, log_std: scatter}

prior:
  birth, death: {type: lognormal, log_mean: 0, log_std: 0.7}
  predation, feeding: {type: lognormal, log_mean: -3.5, log_std: 1}
  first: {type: lognormal, log_mean: 2.5, log_std: 1}
  scatter: {type: lognormal, log_mean: -1.5, log_std: 1}

predict:
  years: {formula: "arange(16, 26)"}

estimator: CM
