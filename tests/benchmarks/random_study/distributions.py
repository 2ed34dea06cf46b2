"""The priors and noise models of the random problems, each as a spec block and as a log-density in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from benchmarks.random_study.problem import choose
from benchmarks.random_study.quadrature import Axis

# These give the squares and products of the unknowns a finite variance, so that CM is defined for them.
PRIOR_DOF = 6
NOISE_DOF = 4
POSITIVE_PRIORS = ["gamma", "lognormal"]
LOCATION_PRIORS = ["gaussian", "gaussian", "uniform", "laplace", "student_t"]
ADDITIVE_NOISES = ["gaussian", "gaussian", "gaussian", "correlated", "laplace", "student_t"]
POSITIVE_NOISES = ["poisson", "poisson", "lognormal"]


@dataclass
class Prior:
    """The prior of a scalar: its spec block, its unnormalised log-density, and an axis that covers its support."""

    block: dict | str
    compute_log_density: Callable
    axis: Axis


def build_prior(kind, centre, width):
    """Return the prior `kind`, whose location is about `centre` and whose std is about `width`."""
    axis = Axis(-np.inf, np.inf, centre, width)
    relative_width = min(width / abs(centre), 1.0) if centre else 1.0
    positive_axis = Axis(0, np.inf, centre, relative_width, is_logarithmic=True)
    match kind:
        case "flat":
            return Prior("flat", np.zeros_like, axis)
        case "uniform":
            bounds = {"lower": centre - 2 * width, "upper": centre + 2 * width}
            return Prior({"type": kind} | bounds, np.zeros_like, Axis(*bounds.values(), centre, 2 * width))
        case "gaussian":
            return Prior(
                {"type": kind, "mean": centre, "std": width}, lambda x: -(((x - centre) / width) ** 2) / 2, axis
            )
        case "laplace":
            return Prior({"type": kind, "mean": centre, "scale": width}, lambda x: -abs(x - centre) / width, axis)
        case "student_t":
            block = {"type": kind, "dof": PRIOR_DOF, "location": centre, "scale": width}
            return Prior(block, lambda x: compute_student_log_density((x - centre) / width, PRIOR_DOF), axis)
        case "gamma":
            shape = relative_width**-2
            block = {"type": kind, "shape": shape, "rate": shape / centre}
            return Prior(block, lambda x: special.xlogy(shape - 1, x) - shape * x / centre, positive_axis)
        case "lognormal":
            block = {"type": kind, "log_mean": float(np.log(centre)), "log_std": relative_width}
            return Prior(block, lambda x: -((np.log(x / centre) / relative_width) ** 2) / 2 - np.log(x), positive_axis)
    raise ValueError(f"unknown prior {kind!r}")


def draw_scale_prior(rng, true_value):
    """Return the name and the `Prior` of an unknown scale or length: gamma, lognormal or half-Gaussian."""
    centre = true_value * float(np.exp(0.4 * rng.normal()))
    kind = choose(rng, ["gamma", "lognormal", "half-gaussian"])
    if kind != "half-gaussian":
        return kind, build_prior(kind, centre, choose(rng, [0.4, 0.7]) * centre)
    prior = build_prior("gaussian", 0.0, 2 * centre)
    return kind, Prior(prior.block, prior.compute_log_density, Axis(0, np.inf, centre, 1, is_logarithmic=True))


def build_auto_prior(power, lower, upper, true_value):
    """Return the default prior of an `auto` value x, whose density is x**`power` between `lower` and `upper`."""
    centre = float(np.clip(true_value, lower, upper))
    return Prior("auto", lambda x: power * np.log(x), Axis(lower, upper, centre, 1, is_logarithmic=True))


def compute_student_log_density(standardised, dof):
    """Return the unnormalised log-density of Student's t distribution."""
    return -(dof + 1) / 2 * np.log1p(standardised**2 / dof)


@dataclass
class Noise:
    """A noise model. Predictions have the shape (point, datum), and a scale is a number or has the shape (point, 1)."""

    kind: str
    # The correlation matrix of all data, including the missing ones, if `kind` is "correlated".
    correlation: np.ndarray | None = None

    def build_block(self, scale):
        """Return the spec block, where `scale` is a number, `auto` or the name of an unknown."""
        return {
            "gaussian": {"type": "gaussian", "std": scale},
            "correlated": {"type": "gaussian", "std": scale, "covariance": self.correlation},
            "laplace": {"type": "laplace", "scale": scale},
            "student_t": {"type": "student_t", "dof": NOISE_DOF, "scale": scale},
            "lognormal": {"type": "lognormal", "log_std": scale},
            "poisson": {"type": "poisson"},
        }[self.kind]

    def build_distribution(self, predictions, scale):
        """Return the marginal distribution of each datum."""
        match self.kind:
            case "laplace":
                return stats.laplace(predictions, scale)
            case "student_t":
                return stats.t(NOISE_DOF, predictions, scale)
            case "lognormal":
                return stats.lognorm(scale, scale=predictions)
            case "poisson":
                return stats.poisson(predictions)
        return stats.norm(predictions, scale)

    def draw_data(self, rng, prediction, scale):
        """Return data for one `prediction`, of shape (datum,)."""
        if self.kind == "correlated":
            return prediction + scale * np.linalg.cholesky(self.correlation) @ rng.normal(size=prediction.size)
        return self.build_distribution(prediction, scale).rvs(prediction.shape, random_state=rng).astype(float)

    def build_log_likelihood(self, data):
        """Return the log-likelihood as a function of the scale and of the predictions of the data that are not NaN."""
        is_observed = ~np.isnan(data)
        observed = data[is_observed]
        whitening = None
        if self.kind == "correlated":
            whitening = np.linalg.inv(np.linalg.cholesky(self.correlation[np.ix_(is_observed, is_observed)]))

        def compute_log_likelihood(predictions, scale):
            if self.kind == "poisson":
                return (special.xlogy(observed, predictions) - predictions).sum(axis=1)
            residuals = (np.log(observed / predictions) if self.kind == "lognormal" else observed - predictions) / scale
            if self.kind == "laplace":
                terms = -abs(residuals)
            elif self.kind == "student_t":
                terms = compute_student_log_density(residuals, NOISE_DOF)
            else:
                terms = -((residuals if whitening is None else residuals @ whitening.T) ** 2) / 2
            return terms.sum(axis=1) - observed.size * np.log(np.ravel(scale))

        return compute_log_likelihood
