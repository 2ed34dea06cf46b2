"""Helpers for tests of expression graphs and of ODE models."""

import numpy as np

# The observation times of the ODE tests.
ODE_TIMES = np.array([0.5, 1, 2, 3.5, 5, 8])


def estimate_transposed_jacobian(function, point, steps=1e-6):
    """Return central differences of `function` at `point`, with a first axis for the elements of `point`.

    `steps` is one step size, or one for each element.
    """
    displacements = np.eye(point.size) * steps
    return np.array([(function(point + row) - function(point - row)) / (2 * row.sum()) for row in displacements])


def make_ode_model(states, times=ODE_TIMES, observe="c", **settings):
    """Return the block of an ODE forward model. `states` maps each name to its rate and its initial value."""
    blocks = {name: {"rate": rate, "initial": initial} for name, (rate, initial) in states.items()}
    return {"type": "ode", "states": blocks, "times": times, "observe": observe} | settings
