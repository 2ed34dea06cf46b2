"""The noise and prior distributions of a spec, and their registries.

Each registry maps the value of `type` to "module:Class". Only the modules that a spec names are imported.
"""

_COMMON_TYPES = {
    "gaussian": "bayescli.distributions.gaussian:Gaussian",
    "energy": "bayescli.distributions.energy:Energy",
    "laplace": "bayescli.distributions.laplace:Laplace",
    "student_t": "bayescli.distributions.student_t:StudentT",
}
NOISE_TYPES = _COMMON_TYPES | {
    "lognormal": "bayescli.distributions.lognormal_noise:LogNormalNoise",
    "poisson": "bayescli.distributions.poisson:Poisson",
}
PRIOR_TYPES = _COMMON_TYPES | {
    "smoothness": "bayescli.distributions.smoothness:Smoothness",
    "total_variation": "bayescli.distributions.total_variation:TotalVariation",
    "flat": "bayescli.distributions.uniform:Flat",
    "uniform": "bayescli.distributions.uniform:Uniform",
    "lognormal": "bayescli.distributions.scalar:LogNormal",
    "gamma": "bayescli.distributions.scalar:Gamma",
    "inverse_gamma": "bayescli.distributions.scalar:InverseGamma",
    "beta": "bayescli.distributions.scalar:Beta",
    "cauchy": "bayescli.distributions.student_t:Cauchy",
}
