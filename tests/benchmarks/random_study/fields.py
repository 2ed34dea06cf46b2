"""Random linear-Gaussian problems with one to three hyperparameters. The unknown array is integrated analytically."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import optimize, stats

from benchmarks.random_study import distributions
from benchmarks.random_study.problem import RandomProblem, choose, draw_offset, draw_unit

# Each quantity is a smooth function of the hyperparameters, so a coarser grid suffices than for a curve fit.
RESOLUTION = 25
# The default priors of `auto`, as docs/hyperparameters.md defines them. The density of each value is a power of it.
AUTO_PRIOR_POWERS = {"sigma": -1, "length": -1, "tau": 0}
MIN_NOISE_FRACTION = 1 / 30
MIN_LENGTH_RATIO = 4
# The marginal likelihood is maximised within this many e-folds of the true hyperparameters.
SEARCH_RADIUS = 6
# A flat prior on the mean is replaced by a Gaussian whose std is this many units of the field.
FLAT_PRIOR_STD = 1e3
# Rounding can make a conditional variance 0 or negative where tau is nearly 0.
MIN_VARIANCE = 1e-100
KERNELS = {
    "exponential": lambda distances: np.exp(-distances),
    "squared_exponential": lambda distances: np.exp(-(distances**2) / 2),
    "matern": lambda distances: (1 + 3**0.5 * distances) * np.exp(-(3**0.5) * distances),
}


@dataclass
class Field:
    """The model g = `matrix` f + N(0, sigma² diag(`noise_weights`)²), where f = mu + N(0, tau² R(length)).

    The spec refers to the hyperparameters by their names, which are replaced later unless they are unknowns.
    """

    features: list[str]
    spec: dict
    matrix: np.ndarray
    noise_weights: np.ndarray
    true_values: dict[str, float]
    # The hyperparameters that may be left unspecified.
    free_names: list[str]
    # It maps lengths of shape (point, 1, 1) to the correlation matrices R. By default R is the identity.
    compute_correlations: Callable | None = None
    length_range: tuple[float, float] = (0, np.inf)
    mean: float = 0.0
    # The prior std of mu, which is an unknown unless this is 0.
    mean_std: float = 0.0
    # The matrix of each linear function of f that is reported.
    linear_quantities: dict[str, np.ndarray] = field(default_factory=dict)

    def compute_covariances(self, values):
        """Return the covariances of f, for hyperparameters `values` that are numbers or shaped (point, 1, 1)."""
        size = self.matrix.shape[1]
        correlations = self.compute_correlations(values["length"]) if self.compute_correlations else np.eye(size)
        return values["tau"] ** 2 * correlations + self.mean_std**2


def draw_groups(rng, unit):
    """Return groups with a common mean and known measurement errors, as in the eight schools."""
    size = choose(rng, [6, 8, 12])
    noise_stds = unit * rng.uniform(0.7, 1.5, size)
    mean = draw_offset(rng, unit)
    mean_kind = choose(rng, ["known", "gaussian", "flat"])
    mean_std = unit * {"known": 0, "gaussian": 3, "flat": FLAT_PRIOR_STD}[mean_kind]
    spec = {
        "unknowns": {"f": {"shape": size}},
        "forward": "identity",
        "noise": {"type": "gaussian", "std": noise_stds},
        "prior": {"f": {"type": "gaussian", "mean": "mu" if mean_std else mean, "std": "tau"}},
    }
    if mean_std:
        spec["unknowns"]["mu"] = {}
        spec["prior"]["mu"] = "flat" if mean_kind == "flat" else {"type": "gaussian", "mean": mean, "std": mean_std}
    ratio = choose(rng, [0.2, 1, 3])
    features = [f"{size} groups", f"{mean_kind} mean", f"prior std / noise {ratio}"]
    true_values = {"tau": ratio * unit, "sigma": 1.0}
    return Field(features, spec, np.eye(size), noise_stds, true_values, ["tau"], mean=mean, mean_std=mean_std)


def draw_kriging(rng, unit):
    """Return a Gaussian process at irregular points."""
    size = choose(rng, [10, 14])
    kernel_type = choose(rng, list(KERNELS))
    length_unit = draw_unit(rng)
    points = draw_offset(rng, length_unit) + length_unit * (np.arange(size) + rng.uniform(-0.3, 0.3, size))
    kernel = {"type": kernel_type, "length": "length", "points": points}
    if kernel_type == "matern":
        kernel["nu"] = 1.5
    mean = draw_offset(rng, unit)
    spec = {
        "unknowns": {"f": {"shape": size}},
        "forward": "identity",
        "noise": {"type": "gaussian", "std": "sigma"},
        "prior": {"f": {"type": "gaussian", "mean": mean, "std": "tau", "kernel": kernel}},
    }
    noise_level = choose(rng, [0.1, 0.4])
    true_values = {"length": length_unit * rng.uniform(1.5, 5), "tau": unit, "sigma": noise_level * unit}
    distances = abs(points[:, None] - points)
    return Field(
        [f"kriging of {size} points", kernel_type, f"noise {noise_level}"],
        spec,
        np.eye(size),
        np.ones(size),
        true_values,
        ["length", "tau", "sigma"],
        compute_correlations=lambda lengths: KERNELS[kernel_type](distances / lengths),
        length_range=(min(np.diff(points).min(), np.ptp(points) / MIN_LENGTH_RATIO), np.ptp(points)),
        mean=mean,
    )


def draw_regression(rng, unit):
    """Return a ridge regression, with predictions at new covariates."""
    size = choose(rng, [6, 8])
    data_count = size + choose(rng, [4, 8])
    data_unit = draw_unit(rng)
    covariates = rng.normal(size=(data_count + 2, size)) * np.geomspace(1, 0.2, size) * data_unit / unit
    spec = {
        "inputs": {"X": covariates[2:]},
        "unknowns": {"f": {"shape": size}},
        "forward": {"type": "formula", "formula": "X @ f"},
        "noise": {"type": "gaussian", "std": "sigma"},
        "prior": {"f": {"type": "gaussian", "std": "tau"}},
        "predict": {"X": covariates[:2]},
    }
    noise_level = choose(rng, [0.2, 1.5])
    return Field(
        [f"regression of {data_count} data on {size} covariates", f"noise {noise_level}", "predict"],
        spec,
        covariates[2:],
        np.ones(data_count),
        {"tau": unit, "sigma": noise_level * data_unit},
        ["tau", "sigma"],
        linear_quantities={"predict": covariates[:2], "predict_data": covariates[:2]},
    )


def replace_names(value, replacements):
    """Return the spec block `value` with each string that is a key of `replacements` replaced."""
    if isinstance(value, dict):
        return {key: replace_names(item, replacements) for key, item in value.items()}
    return replacements.get(value, value) if isinstance(value, str) else value


class FieldPosterior:
    """The posterior of a `Field`, given points of shape (point, hyperparameter) whose columns are `names`."""

    def __init__(self, model, data, names):
        self.model = model
        self.names = names
        is_observed = ~np.isnan(data)
        self.matrix = model.matrix[is_observed]
        self.noise_variances = np.diag(model.noise_weights[is_observed] ** 2)
        self.residuals = data[is_observed] - model.mean * self.matrix.sum(axis=1)

    def name_columns(self, points):
        """Return every hyperparameter by name, with the shape (point, 1, 1)."""
        constants = {name: np.full((len(points), 1, 1), value) for name, value in self.model.true_values.items()}
        return constants | dict(zip(self.names, points.T[:, :, None, None], strict=True))

    def compute_data_covariances(self, values, covariances):
        """Return the marginal covariances of the data. The last term keeps them positive definite despite rounding."""
        signal = self.matrix @ covariances @ self.matrix.T
        jitter = 1e-13 * signal[:, :1, :1] * np.eye(len(self.matrix))
        return signal + values["sigma"] ** 2 * self.noise_variances + jitter

    def compute_log_likelihood(self, points):
        """Return the log marginal likelihood, up to a constant."""
        values = self.name_columns(points)
        factors = np.linalg.cholesky(self.compute_data_covariances(values, self.model.compute_covariances(values)))
        diagonals = np.diagonal(factors, axis1=1, axis2=2)
        whitened = np.zeros_like(diagonals)
        for row, residual in enumerate(self.residuals):
            whitened[:, row] = (residual - np.vecdot(factors[:, row], whitened)) / diagonals[:, row]
        return -np.sum(whitened**2 / 2 + np.log(diagonals), axis=1)

    def compute_quantities(self, points):
        """Return the conditional distribution of each quantity by name."""
        model = self.model
        values = self.name_columns(points)
        covariances = model.compute_covariances(values)
        precisions = np.linalg.inv(self.compute_data_covariances(values, covariances))

        def condition(prior_means, prior_variances, cross_covariances, noise_variances=0):
            gains = cross_covariances @ precisions
            variances = np.maximum(prior_variances - np.vecdot(gains, cross_covariances), MIN_VARIANCE)
            return stats.norm(prior_means + gains @ self.residuals, np.sqrt(variances + noise_variances))

        quantities = {name: values[name][:, 0] for name in self.names if name in model.spec["unknowns"]}
        for name, rows in ({"f": np.eye(self.matrix.shape[1])} | model.linear_quantities).items():
            products = rows @ covariances
            noise_variances = values["sigma"][:, 0] ** 2 if name == "predict_data" else 0
            prior_means = model.mean * rows.sum(axis=1)
            quantities[name] = condition(
                prior_means, np.vecdot(products, rows), products @ self.matrix.T, noise_variances
            )
        if model.mean_std:
            quantities["mu"] = condition(
                model.mean, model.mean_std**2, model.mean_std**2 * self.matrix.sum(axis=1)[None]
            )
        if "square" in model.spec.get("derived", {}):
            means, stds = (moments[:, :1] for moments in quantities["f"].args)
            quantities["square"] = SquaredGaussian(means - model.mean, stds)
        return quantities

    def find_reference_noise(self):
        """Return the noise level that maximises the marginal likelihood, or its product with the level if that is 0."""
        centre = np.log([self.model.true_values[name] for name in self.names])
        noise_column = self.names.index("sigma")
        scan = centre + np.array(list(itertools.product(np.linspace(-3, 2, 9), repeat=len(centre))))
        bounds = np.add.outer(centre, [-SEARCH_RADIUS, SEARCH_RADIUS])

        def maximise(noise_power):
            def compute_energies(logs):
                return -self.compute_log_likelihood(np.exp(logs)) - noise_power * logs[:, noise_column]

            start = scan[np.argmin(compute_energies(scan))]
            return optimize.minimize(lambda logs: compute_energies(logs[None])[0], start, bounds=bounds).x

        maximum = np.exp(maximise(0))
        without_noise = np.where(np.arange(len(centre)) == noise_column, 1e-3 * maximum, maximum)
        gain = -np.diff(self.compute_log_likelihood(np.array([maximum, without_noise])))[0]
        return float((maximum if gain > 1e-3 else np.exp(maximise(1)))[noise_column])


@dataclass
class SquaredGaussian:
    """The distribution of the square of a Gaussian, which is faster than SciPy's noncentral chi-squared."""

    means: np.ndarray
    stds: np.ndarray

    def mean(self):
        """Return the mean, as a frozen distribution of SciPy does."""
        return self.means**2 + self.stds**2

    def var(self):
        """Return the variance."""
        return 2 * self.stds**4 + 4 * (self.means * self.stds) ** 2

    def cdf(self, values):
        """Return the cumulative probability of `values`."""
        roots = np.sqrt(np.maximum(values, 0))
        return stats.norm.cdf(roots, self.means, self.stds) - stats.norm.cdf(-roots, self.means, self.stds)


def draw_field_data(rng, model, unit):
    """Return data from the true hyperparameters. Up to a third of the data of a Gaussian process are missing."""
    covariance = model.compute_covariances(model.true_values) - model.mean_std**2
    values, vectors = np.linalg.eigh(covariance)
    truth = model.mean + vectors @ (np.sqrt(np.maximum(values, 0)) * rng.normal(size=len(values)))
    if model.mean_std:
        truth += unit * rng.normal()
    data = rng.normal(model.matrix @ truth, model.true_values["sigma"] * model.noise_weights)
    if model.compute_correlations and rng.random() < 0.7:
        data[rng.choice(data.size, data.size // 3, replace=False)] = np.nan
        model.features.append("missing data")
    return data


def draw_field_problem(rng):
    """Return a `RandomProblem` whose unspecified hyperparameters are all `auto`, or all unknowns."""
    unit = draw_unit(rng)
    model = choose(rng, [draw_groups, draw_kriging, draw_kriging, draw_regression])(rng, unit)
    spec = model.spec
    spec["data"] = draw_field_data(rng, model, unit)
    name_count = rng.integers(1, len(model.free_names) + 1)
    names = rng.choice(model.free_names, name_count, replace=False).tolist()
    posterior = FieldPosterior(model, spec["data"], names)
    is_auto = rng.random() < 0.7
    replacements = {name: float(value) for name, value in model.true_values.items() if name not in names}
    priors = []
    for name in names:
        true_value = model.true_values[name]
        if is_auto:
            lower, upper = model.length_range if name == "length" else (0, np.inf)
            # The noise level has a lower end only if the model can fit every datum.
            if name == "sigma" and len(posterior.matrix) <= posterior.matrix.shape[1]:
                lower = MIN_NOISE_FRACTION * posterior.find_reference_noise()
            priors.append(distributions.build_auto_prior(AUTO_PRIOR_POWERS[name], lower, upper, true_value))
            replacements[name] = "auto"
            model.features.append(f"auto {name}")
        else:
            kind, prior = distributions.draw_scale_prior(rng, float(true_value))
            priors.append(prior)
            spec["unknowns"][name] = {"lower": 0}
            spec["prior"][name] = prior.block
            model.features.append(f"unknown {name}: {kind}")
    spec |= {key: replace_names(spec[key], replacements) for key in ("noise", "prior")}
    if rng.random() < 0.5:
        size = model.matrix.shape[1]
        spec["derived"] = {"contrast": "f[1] - f[0]", "square": f"(f[0] - {model.mean!r})**2"}
        model.linear_quantities["contrast"] = np.eye(size)[1:2] - np.eye(size)[:1]
        model.features.append("derived")

    def compute_log_density(points):
        log_prior = sum(prior.compute_log_density(column) for prior, column in zip(priors, points.T, strict=True))
        return log_prior + posterior.compute_log_likelihood(points)

    axes = [prior.axis for prior in priors]
    return RandomProblem(model.features, spec, axes, compute_log_density, posterior.compute_quantities, RESOLUTION)
