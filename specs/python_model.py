"""The model of python_model.yaml. Each parameter has the name of an unknown or an input."""

import numpy as np


def predict_resonance(centre, width, height, frequency):
    return height / (1 + ((frequency - centre) / width) ** 2)


def compute_jacobian(centre, width, height, frequency):
    """Return the Jacobian, with a row for each datum and a column for each unknown in the order of the spec."""
    detuning = (frequency - centre) / width
    shape = 1 / (1 + detuning**2)
    centre_derivative = 2 * height * shape**2 * detuning / width
    return np.column_stack([centre_derivative, centre_derivative * detuning, shape])
