# A drug is taken every twelve hours, absorbed from the gut and cleared from the blood. A measurement at the time of a
# dose is taken just before that dose.
title: "Repeated doses: events in a differential equation"

inputs:
  hours: [0.5, 1, 2, 4, 8, 12, 24, 36, 37, 38, 40, 48, 60]
  milligrams: [200, 100, 100, 100]

unknowns:
  absorption: {start: 1, lower: 0}
  clearance: {start: 0.2, lower: 0}
  volume: {start: 20, lower: 0}

truth: {absorption: 1.3, clearance: 0.09, volume: 32}
data: simulated

forward:
  type: ode
  states:
    gut: {rate: "-absorption * gut", initial: 0}
    blood: {rate: "absorption * gut - clearance * blood", initial: 0}
  events:
    - {times: [0, 12, 24, 36], add: {gut: milligrams}}
  times: hours
  observe: blood
  then: "h / volume"
noise: {type: lognormal, log_std: 0.05}

estimator: ML
