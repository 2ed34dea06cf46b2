"""Every registered forward model has a correct Jacobian and adjoint, and evaluates batches point by point.

To cover a new type, add an entry to `CASES`.
"""

import inspect
import pkgutil
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import assert_close, build_model_evaluator, make_gaussian
from support.umbridge_server import serve_model

from bayescli.forward import FORWARD_MODELS
from bayescli.forward.base import ForwardModel

BATCH_SIZE = 3
DIFFERENCE_STEP = 1e-4


@dataclass
class Case:
    """An example of a model of the unknown f. It must be defined where every element of f is between 0.5 and 1.5."""

    settings: dict
    unknown_shape: tuple
    data_shape: tuple
    # The text of each file that the settings name.
    files: dict = field(default_factory=dict)
    # The error allowed in the Jacobian, relative to its largest entry.
    tolerance: float = 1e-6


CASES = {
    "identity": Case({"then": "h * sum(h)"}, (2, 3), (2, 3)),
    "matrix": Case({"matrix": [[1, 2, -3], [0.5, 0, 4]]}, (3,), (2,)),
    "formula": Case({"formula": "cumsum(f**2) * exp(-f[0])"}, (4,), (4,)),
    "convolution": Case({"psf": [[1, 2, 0.5], [4, -1, 3]]}, (4, 5), (4, 5)),
    "radon": Case({"angles": [0, 35, 90], "source_to_centre": 9, "centre_to_detector": 2}, (3, 4), (3, 5)),
    "rays": Case({"from": [[0, 0.3], [2.5, 0]], "to": [[3, 3.1], [0.2, 4]]}, (3, 4), (2,)),
    "heat": Case({"times": [0.1, 0.5], "boundary": "zero"}, (3, 4), (2, 3, 4)),
    "diffusion": Case(
        {"points": [[0.5, 1.2], [1.7, 2.1]], "source": 1, "boundary": [[2, 0], [{"flux": 1}, 0]], "mesh": 6},
        (2, 3),
        (2,),
    ),
    "eit": Case(
        {
            "radius": 1,
            "element_size": 1,
            "electrodes": {"angles": [10, 100, 230], "width": 0.5},
            "contact_impedance": [0.1, 0.2, 0.3],
            "currents": [[1, 0], [-1, 2], [0, -2]],
        },
        (2, 2),
        (3, 2),
    ),
    "ode": Case(
        {
            "states": {"x": {"rate": "-f[0] * x * y", "initial": "f[1]"}, "y": {"rate": "x - f[2] * y", "initial": 1}},
            "times": [1, 0.4],
            "rtol": 1e-11,
        },
        (3,),
        (2, 2),
    ),
    "python": Case(
        {"function": "model.py:predict"},
        (2, 2),
        (2, 2),
        {"model.py": "def predict(f):\n    return f @ f\n"},
    ),
    "command": Case(
        {"command": ["awk", "-v", "out={output}", "-f", "{spec_dir}/model.awk", "{input}"]},
        (2,),
        (2,),
        {"model.awk": '{ sum += $1; printf "%.17g\\n", sum * $1 > out }\n'},
    ),
    # The test adds the `url` of a mock server.
    "umbridge": Case({"then": "h * sum(h)"}, (2,), (2,)),
}


def test_every_registered_type_has_a_case():
    assert CASES.keys() == FORWARD_MODELS.keys()


@pytest.mark.parametrize("model_type", FORWARD_MODELS)
def test_registered_class_is_a_documented_forward_model(model_type):
    model_class = pkgutil.resolve_name(FORWARD_MODELS[model_type])
    assert issubclass(model_class, ForwardModel)
    assert not inspect.isabstract(model_class)
    assert model_class.__doc__


@pytest.mark.parametrize("model_type", FORWARD_MODELS)
def test_derivatives_and_batches_are_consistent(workspace, rng, model_type):
    case = CASES[model_type]
    size = np.prod(case.unknown_shape)
    points = rng.uniform(0.5, 1.5, (BATCH_SIZE, size))
    for name, text in case.files.items():
        workspace.write_file(text, name)
    with ExitStack() as stack:
        forward = {"type": model_type} | case.settings
        if model_type == "umbridge":
            forward["url"] = stack.enter_context(serve_model(size=int(size)))
        spec = {
            "unknowns": {"f": {"shape": list(case.unknown_shape), "start": 1}},
            "data": np.ones(case.data_shape),
            "forward": forward,
            "prior": make_gaussian(std=1),
            "estimator": "MAP",
        }
        evaluate_forward = build_model_evaluator(workspace, spec)
        evaluate_adjoint = build_model_evaluator(workspace, spec, adjoint=True)

        predictions, jacobians = evaluate_forward(points)
        assert predictions.shape == (BATCH_SIZE, np.prod(case.data_shape))
        assert jacobians.shape == (*predictions.shape, size)
        assert jacobians.any()

        # A batch gives the same values as its points individually.
        for point, prediction, jacobian in zip(points, predictions, jacobians, strict=True):
            (individual_prediction,), (individual_jacobian,) = evaluate_forward(point[None])
            assert_close(individual_prediction, prediction)
            assert_close(individual_jacobian, jacobian, case.tolerance)

        # The adjoint identity holds for all pairs of unit vectors, and so for all vectors.
        assert_close(evaluate_adjoint(points)[1], jacobians)

        # The Jacobian agrees with central differences.
        steps = DIFFERENCE_STEP * np.eye(size)
        differences = evaluate_forward(points[0] + steps)[0] - evaluate_forward(points[0] - steps)[0]
        assert_close(jacobians[0].T, differences / (2 * DIFFERENCE_STEP), case.tolerance)
