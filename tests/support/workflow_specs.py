"""Small specs that the tests of the spec parser and of the workflows share."""

from bayescli.spec import yaml12
from support.specs import make_gaussian

# A linear-Gaussian problem whose posterior mean is 0.8 times the data, [1.6, 0.8].
DENOISING_SPEC = {
    "data": [2, 1],
    "forward": "identity",
    "noise": make_gaussian(std=0.5),
    "prior": make_gaussian(std=1),
    "estimator": "CM",
}
# A straight-line fit as YAML text. Tests of error messages rely on its line numbers.
LINE_FIT_YAML = """\
inputs:
  t: [0, 1, 2]
unknowns:
  a: {start: 1}
  b: {}
data: [1, 3, 5]
forward:
  type: formula
  formula: a + b * t
noise:
  type: gaussian
  std: 0.5
prior: {type: gaussian, std: 10}
estimator: [MAP, {type: CM, level: 0.9}]
"""


def parse_yaml(text):
    """Return the value of `text` by the rules with which a spec is read."""
    return yaml12.construct_value(yaml12.compose(text))
