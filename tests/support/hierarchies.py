"""Small hierarchical problems, with reference posteriors from quadrature and `scipy.stats` densities.

Each problem observes the elements of x directly. One setting of the prior or of the noise is the unknown `theta`.
Given `theta` the elements are independent, so the posterior is a sum over a two-dimensional grid.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import optimize, special, stats

DATA = np.array([0.35, 0.8, 0.55])
COUNTS = np.array([1.0, 3.0, 2.0])
BOUNDS = {"unbounded": {}, "lower": {"lower": 0.2}, "interval": {"lower": 0.2, "upper": 0.95}}
LOCATION_SETTINGS = ("mean", "location", "log_mean")
LOCATION_PRIOR = {"type": "gaussian", "mean": 0.3, "std": 0.6}
LOG_STD = 0.4
# Each type has default settings, and a function from those to its SciPy distribution.
PRIORS = {
    "gaussian": ({"mean": 0.4, "std": 0.7}, lambda mean, std: stats.norm(mean, std)),
    "laplace": ({"mean": 0.4, "scale": 0.7}, lambda mean, scale: stats.laplace(mean, scale)),
    "cauchy": ({"location": 0.4, "scale": 0.7}, lambda location, scale: stats.cauchy(location, scale)),
    "student_t": (
        {"location": 0.2, "scale": 0.7, "dof": 4},
        lambda location, scale, dof: stats.t(dof, location, scale),
    ),
    "lognormal": (
        {"log_mean": -0.4, "log_std": 0.7},
        lambda log_mean, log_std: stats.lognorm(log_std, 0, np.exp(log_mean)),
    ),
    "gamma": ({"shape": 4, "rate": 5}, lambda shape, rate: stats.gamma(shape, 0, 1 / rate)),
    "inverse_gamma": ({"shape": 4, "scale": 2}, lambda shape, scale: stats.invgamma(shape, 0, scale)),
    "beta": ({"a": 5, "b": 6}, lambda a, b: stats.beta(a, b)),
}
# Each type has default settings, and a function from the data g, the prediction h and those to the log likelihood.
NOISES = {
    "gaussian": ({"std": 0.25}, lambda g, h, std: stats.norm.logpdf(g, h, std)),
    "laplace": ({"scale": 0.2}, lambda g, h, scale: stats.laplace.logpdf(g, h, scale)),
    "student_t": ({"scale": 0.2, "dof": 6}, lambda g, h, scale, dof: stats.t.logpdf(g, dof, h, scale)),
    "lognormal": ({"log_std": 0.3}, lambda g, h, log_std: stats.lognorm.logpdf(g, log_std, 0, h)),
    "poisson": ({"background": 0.5}, lambda g, h, background: stats.poisson.logpmf(g, h + background)),
}


@dataclass(frozen=True)
class Hierarchy:
    """`unknown_setting` is the dotted key of the setting that `theta` replaces, such as "prior.mean"."""

    prior: str
    noise: str
    bounds: str
    unknown_setting: str

    def __str__(self):
        return f"{self.prior}-{self.noise}-{self.bounds}-{self.unknown_setting}"

    @property
    def data(self):
        """The observed data."""
        return COUNTS if self.noise == "poisson" else DATA

    @property
    def is_location_unknown(self):
        """Whether `theta` is a location parameter."""
        return self.unknown_setting.split(".")[1] in LOCATION_SETTINGS

    @property
    def is_scale_unknown(self):
        """Whether `theta` is a scale parameter or its inverse."""
        return self.unknown_setting.split(".")[1] in ("std", "scale", "log_std", "rate")

    @property
    def has_closed_form_normaliser(self):
        """Whether the product can compute the mass of the prior within the bounds, as a function of `theta`."""
        if self.bounds == "unbounded" or self.unknown_setting.startswith("noise"):
            return True
        if self.prior == "student_t":
            return self.bounds == "lower" and not self.is_location_unknown
        return self.prior not in ("gamma", "inverse_gamma", "beta")

    def get_settings(self, block, theta):
        """Return the settings of the `block` "prior" or "noise", with `theta` as the value of the unknown one."""
        defaults = (PRIORS[self.prior] if block == "prior" else NOISES[self.noise])[0]
        return {name: theta if f"{block}.{name}" == self.unknown_setting else value for name, value in defaults.items()}

    @cached_property
    def hyperprior(self):
        """The block of the spec for `theta`, and its SciPy distribution."""
        if self.is_location_unknown:
            return LOCATION_PRIOR, stats.norm(LOCATION_PRIOR["mean"], LOCATION_PRIOR["std"])
        block, name = self.unknown_setting.split(".")
        median = (PRIORS[self.prior] if block == "prior" else NOISES[self.noise])[0][name]
        return {"type": "lognormal", "log_mean": np.log(median), "log_std": LOG_STD}, stats.lognorm(LOG_STD, 0, median)

    def build_spec(self, estimator):
        """Return the spec of this problem with `estimator`."""
        return {
            "unknowns": {"x": {"shape": self.data.size, **BOUNDS[self.bounds]}, "theta": {}},
            "data": self.data,
            "forward": "identity",
            "noise": {"type": self.noise, **self.get_settings("noise", "theta")},
            "prior": {"x": {"type": self.prior, **self.get_settings("prior", "theta")}, "theta": self.hyperprior[0]},
            "estimator": estimator,
        }

    @cached_property
    def support(self):
        """The lower and upper bound of x, from the bounds of the spec and the support of the prior."""
        lower, upper = PRIORS[self.prior][1](**PRIORS[self.prior][0]).support()
        bounds = BOUNDS[self.bounds]
        return max(lower, bounds.get("lower", -np.inf)), min(upper, bounds.get("upper", np.inf))

    def compute_log_densities(self, theta, x, data):
        """Return log p(x | theta) + log p(data | x, theta) for each element, with the arguments broadcast."""
        prior = PRIORS[self.prior][1](**self.get_settings("prior", theta))
        lower, upper = self.support
        mass = np.maximum(prior.sf(lower) - prior.sf(upper), prior.cdf(upper) - prior.cdf(lower))
        return prior.logpdf(x) - np.log(mass) + NOISES[self.noise][1](data, x, **self.get_settings("noise", theta))

    @cached_property
    def grid(self):
        """The nodes of theta and x, their log quadrature weights, and log densities shaped (datum, theta, x)."""
        scores = np.linspace(-5, 5, 101)
        theta = self.hyperprior[1].ppf(stats.norm.cdf(scores))
        ends = np.arcsinh((np.clip(self.support, -60, 60) - 0.5) / 0.3)
        edges = 0.5 + 0.3 * np.sinh(np.linspace(*ends, 1201))
        x = (edges[1:] + edges[:-1]) / 2
        log_densities = self.compute_log_densities(theta[:, None], x, self.data[:, None, None])
        log_densities = np.broadcast_to(log_densities, (self.data.size, theta.size, x.size))
        return theta, x, stats.norm.logpdf(scores), np.log(np.diff(edges)), log_densities

    def compute_moments(self):
        """Return the posterior mean and std of each unknown, by name."""
        theta, x, theta_log_weights, x_log_weights, log_densities = self.grid
        log_masses = log_densities + x_log_weights
        theta_weights = special.softmax(special.logsumexp(log_masses, axis=2).sum(axis=0) + theta_log_weights)
        x_weights = theta_weights @ special.softmax(log_masses, axis=2)
        moments = {}
        for name, weights, nodes in (("theta", theta_weights, theta), ("x", x_weights, x)):
            mean = weights @ nodes
            moments[name] = mean, np.sqrt(weights @ nodes**2 - mean**2)
        return moments

    def compute_log_evidence(self):
        """Return the log marginal likelihood of the data."""
        _, _, theta_log_weights, x_log_weights, log_densities = self.grid
        log_likelihoods = special.logsumexp(log_densities + x_log_weights, axis=2).sum(axis=0)
        return special.logsumexp(log_likelihoods + special.log_softmax(theta_log_weights))

    def compute_energy(self, theta, x):
        """Return minus the log of the joint density, up to a constant."""
        return -self.compute_log_densities(theta, x, self.data).sum() - self.hyperprior[1].logpdf(theta)

    def minimise_energy(self, theta=None):
        """Return the minimum of `compute_energy` over x, and over `theta` if that is None."""
        theta_nodes, x, _, _, log_densities = self.grid
        x_bounds = [self.support] * self.data.size
        options = {"method": "Nelder-Mead", "options": {"xatol": 1e-4, "fatol": 1e-6}}
        if theta is not None:
            start = x[self.compute_log_densities(theta, x, self.data[:, None]).argmax(axis=1)]
            return optimize.minimize(lambda x: self.compute_energy(theta, x), start, bounds=x_bounds, **options).fun
        index = (log_densities.max(axis=2).sum(axis=0) + self.hyperprior[1].logpdf(theta_nodes)).argmax()
        start = [theta_nodes[index], *x[log_densities[:, index].argmax(axis=1)]]
        bounds = [(None, None), *x_bounds]
        return optimize.minimize(lambda p: self.compute_energy(p[0], p[1:]), start, bounds=bounds, **options).fun


def list_hierarchies():
    """Return each prior with each unknown setting and bounds, and each noise with each unknown setting and prior."""
    noises = list(NOISES)
    hierarchies = []
    for prior, bounds in product(PRIORS, BOUNDS):
        for name in PRIORS[prior][0]:
            # Lognormal and Poisson noise need positive predictions, which an unbounded x does not give.
            choices = noises[:3] if bounds == "unbounded" else noises
            for noise in dict.fromkeys(["gaussian", choices[len(hierarchies) % len(choices)]]):
                hierarchies.append(Hierarchy(prior, noise, bounds, f"prior.{name}"))
    for noise, prior in product(NOISES, ("gaussian", "laplace", "gamma")):
        bounds = "lower" if noise in ("lognormal", "poisson") or prior == "laplace" else "unbounded"
        hierarchies += [Hierarchy(prior, noise, bounds, f"noise.{name}") for name in NOISES[noise][0]]
    return hierarchies
