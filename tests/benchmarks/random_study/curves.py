"""Random curve fits with one to three unknown scalars, counting the noise level."""

import re
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.random_study import distributions
from benchmarks.random_study.distributions import Noise, Prior
from benchmarks.random_study.problem import RandomProblem, choose, draw_offset, draw_unit

MAX_DIMENSION = 3
RESOLUTION = 100
DATA_COUNTS = [1, 3, 5, 5, 8, 12, 20, 40]
# The noise level as a fraction of the root-mean-square signal, and for Poisson noise the root-mean-square count.
RELATIVE_NOISE_LEVELS = [0.02, 0.1, 0.3, 0.6]
MEAN_COUNTS = [1, 4, 30, 500]
# With an unknown noise level and this many more data than parameters, the parameters have a finite variance. The
# second number gives one to their squares and products too.
MIN_RESIDUAL_DOF = 3
MIN_RESIDUAL_DOF_OF_DERIVED = 6
NUMPY_NAMESPACE = {name: getattr(np, name) for name in ("exp", "log", "sin", "sqrt", "tanh", "pi")}


@dataclass(frozen=True)
class Model:
    """A formula of the input t and of parameters, each with the range of its true value."""

    formula: str
    parameter_ranges: dict[str, tuple[float, float]]
    input_range: tuple[float, float] = (0, 1)
    # The parameters that have a lower bound of 0, and those that are bounded by their range.
    positive_names: str = ""
    bounded_names: str = ""
    # Whether positive parameters give a positive prediction.
    can_be_positive: bool = True
    is_linear: bool = False


AMPLITUDE = (1, 3)
MODELS = {
    "line": Model("a + b * t", {"a": AMPLITUDE, "b": (0.2, 3)}, is_linear=True),
    "parabola": Model("a + b * t + c * t**2", {"a": AMPLITUDE, "b": (0.2, 2), "c": (0.2, 2)}, is_linear=True),
    "decay": Model("a * exp(-k * t)", {"a": AMPLITUDE, "k": (0.3, 1.5)}, (0, 3), "k"),
    "decay to a baseline": Model("a * exp(-k * t) + b", {"a": AMPLITUDE, "k": (0.5, 2), "b": (0.1, 1)}, (0, 4), "k"),
    "saturation": Model("a * t / (k + t)", {"a": AMPLITUDE, "k": (0.3, 3)}, (0.2, 5), "k"),
    "logistic": Model("a / (1 + exp(-k * (t - c)))", {"a": AMPLITUDE, "k": (0.7, 2.5), "c": (2, 4)}, (0, 6), "k"),
    "peak": Model("0.2 + a * exp(-((t - c) / w)**2)", {"a": AMPLITUDE, "c": (2, 4), "w": (0.7, 2)}, (0, 6), "w"),
    "power law": Model("a * t**k", {"a": AMPLITUDE, "k": (0.3, 2)}, (0.2, 2)),
    "phase": Model(
        "a * sin(6 * t + p)", {"a": AMPLITUDE, "p": (-np.pi, np.pi)}, bounded_names="p", can_be_positive=False
    ),
    "frequency": Model("a * sin(w * t)", {"a": AMPLITUDE, "w": (2, 30)}, bounded_names="w", can_be_positive=False),
    "square": Model("a**2 + b * t", {"a": (0.3, 2), "b": (0.2, 2)}),
    "product": Model("a * b + b**2 * t", {"a": (0.3, 2), "b": (0.3, 2)}),
    "two decays": Model("exp(-k * t) + exp(-m * t)", {"k": (0.2, 1.5), "m": (1, 4)}, (0.1, 3), "km"),
}
# Formulas of two parameters, which may be the same one. All have a finite variance.
DERIVED_FORMULAS = [
    "{0} * {1}",
    "({0} - {true_value})**2",
    "{0} + 2 * {1}",
    "{0} / (1 + {1}**2)",
    "abs({0} - {true_value})",
    "exp(2 * tanh({0} - {true_value}))",
    "sqrt({0}**2 + {1}**2)",
    "{0} > {true_value}",
]


@dataclass
class Parameter:
    """An unknown of the spec, which is `offset` + `unit` times the model's parameter."""

    settings: dict
    prior: Prior
    features: list[str]
    unit: float = 1.0
    offset: float = 0.0


def evaluate_formula(formula, values):
    """Evaluate one of this module's formulas with NumPy."""
    return eval(formula, NUMPY_NAMESPACE | values)


def substitute_units(formula, units_and_offsets):
    """Return `formula` with each variable converted from the unit and the offset that are listed under its name."""

    def convert_variable(match):
        unit, offset = units_and_offsets.get(match[0], (1, 0))
        shifted = f"({match[0]} - {offset!r})" if offset else match[0]
        return shifted if unit == 1 else f"({shifted} / {unit!r})"

    return re.sub(r"\b[a-z]\b", convert_variable, formula)


def draw_parameter(rng, model, name, true_value, is_positive, may_be_flat):
    """Return the `Parameter` `name` with a random prior, bounds, start and unit."""
    low, high = model.parameter_ranges[name]
    kinds = distributions.LOCATION_PRIORS + distributions.POSITIVE_PRIORS + 3 * may_be_flat * ["flat"]
    kind = choose(rng, ["flat", "gaussian"] if name in model.bounded_names else kinds)
    width = (high - low) * choose(rng, [0.3, 1, 3])
    centre = true_value + width * rng.uniform(-1, 1)
    unit = draw_unit(rng)
    offset = draw_offset(rng, unit)
    if kind in distributions.POSITIVE_PRIORS:
        centre = true_value * float(np.exp(min(width / true_value, 1) * rng.uniform(-1, 1)))
        offset = 0.0
    prior = distributions.build_prior(kind, offset + unit * centre, unit * width)
    features = [f"{name}: {kind}"]
    bounds = {"lower": 0.0} if is_positive else {}
    if name in model.bounded_names:
        bounds = {"lower": low, "upper": high}
    elif rng.random() < 0.2:
        side, sign = choose(rng, [("lower", -1), ("upper", 1)])
        relative_distance = choose(rng, [0.0, 0.02, 0.5])
        bounds[side] = true_value * (1 + sign * relative_distance)
        features.append(f"{'near' if relative_distance < 0.1 else 'distant'} bound on {name}")
    settings = {side: offset + unit * bound for side, bound in bounds.items()}
    lower = max(prior.axis.lower, settings.get("lower", -np.inf))
    upper = min(prior.axis.upper, settings.get("upper", np.inf))
    start = offset + unit * true_value * rng.uniform(0.5, 1.5)
    if rng.random() < 0.3 and lower < start < upper:
        settings["start"] = start
    return Parameter(
        settings, replace(prior, axis=replace(prior.axis, lower=lower, upper=upper)), features, unit, offset
    )


def draw_noise(rng, model, data_count):
    """Return a `Noise` that `model` can have."""
    kind = choose(rng, distributions.ADDITIVE_NOISES + model.can_be_positive * distributions.POSITIVE_NOISES)
    if kind != "correlated":
        return Noise(kind)
    indices = np.arange(data_count)
    return Noise(kind, choose(rng, [0.4, 0.8]) ** abs(indices[:, None] - indices))


def draw_noise_scale(rng, treatment, true_scale):
    """Return the `Parameter` of a noise scale whose `treatment` is "auto" or "unknown"."""
    if treatment == "auto":
        # The residual degrees of freedom leave no appreciable mass outside the documented range of the default prior.
        return Parameter({}, distributions.build_auto_prior(-1, 0, np.inf, true_scale), ["auto noise"])
    kind, prior = distributions.draw_scale_prior(rng, true_scale)
    return Parameter({"lower": 0}, prior, [f"unknown noise scale: {kind}"])


def draw_curve_problem(rng):
    """Return a `RandomProblem` that fits one of `MODELS`."""
    model_name = choose(rng, list(MODELS))
    model = MODELS[model_name]
    data_count = choose(rng, DATA_COUNTS)
    noise = draw_noise(rng, model, data_count)
    is_additive = noise.kind in distributions.ADDITIVE_NOISES
    is_missing = np.zeros(data_count, dtype=bool)
    if data_count >= 8 and rng.random() < 0.3:
        is_missing[rng.choice(data_count, data_count // 4, replace=False)] = True
    residual_dof = np.sum(~is_missing) - len(model.parameter_ranges)
    scale_treatment = "known"
    if noise.kind != "poisson" and residual_dof >= MIN_RESIDUAL_DOF:
        scale_treatment = choose(rng, ["known", "known", "auto", "auto", "unknown"])

    truth = {name: rng.uniform(*bounds) for name, bounds in model.parameter_ranges.items()}
    parameter_count = min(choose(rng, [1, 2, 2, 3, 3]), len(truth), MAX_DIMENSION - (scale_treatment != "known"))
    names = sorted(rng.choice(list(truth), parameter_count, replace=False).tolist())
    may_be_flat = bool(model.is_linear and noise.kind != "lognormal" and residual_dof >= MIN_RESIDUAL_DOF)
    parameters = {
        name: draw_parameter(
            rng, model, name, truth[name], name in model.positive_names or not is_additive, may_be_flat
        )
        for name in names
    }
    constants = {name: value for name, value in truth.items() if name not in names}

    low, high = model.input_range
    inputs = np.sort(rng.uniform(low, high, data_count))
    if data_count > 1 and rng.random() < 0.5:
        inputs = np.linspace(low, high, data_count)
    signal = evaluate_formula(model.formula, truth | {"t": inputs})
    signal_size = float(np.sqrt(np.mean(signal**2)))
    noise_level = choose(rng, MEAN_COUNTS if noise.kind == "poisson" else RELATIVE_NOISE_LEVELS)
    data_unit = noise_level / signal_size if noise.kind == "poisson" else draw_unit(rng)
    data_offset = draw_offset(rng, data_unit) if is_additive else 0.0
    true_scale = noise_level * signal_size * data_unit if is_additive else noise_level
    data = noise.draw_data(rng, data_offset + data_unit * signal, true_scale)
    data[is_missing] = np.nan

    input_unit = draw_unit(rng)
    input_offset = draw_offset(rng, input_unit)
    conversions = {name: (parameter.unit, parameter.offset) for name, parameter in parameters.items()}
    formula = substitute_units(model.formula, conversions | {"t": (input_unit, input_offset)})
    formula = formula if data_unit == 1 else f"{data_unit!r} * ({formula})"
    formula = f"{data_offset!r} + {formula}" if data_offset else formula
    inputs = input_offset + input_unit * inputs

    if scale_treatment != "known":
        parameters["sigma"] = draw_noise_scale(rng, scale_treatment, true_scale)
    unknowns = {name: parameter for name, parameter in parameters.items() if parameter.prior.block != "auto"}
    spec = {
        "inputs": {"t": inputs} | constants,
        "data": data,
        "unknowns": {name: parameter.settings for name, parameter in unknowns.items()},
        "forward": {"type": "formula", "formula": formula},
        "noise": noise.build_block({"known": true_scale, "auto": "auto", "unknown": "sigma"}[scale_treatment]),
        "prior": {name: parameter.prior.block for name, parameter in unknowns.items()},
    }
    features = [model_name, f"{data_count} data", f"{noise.kind} noise {noise_level}"]
    features += [feature for parameter in parameters.values() for feature in parameter.features]
    if is_missing.any():
        features.append("missing data")
    has_light_tails = scale_treatment == "known" or residual_dof >= MIN_RESIDUAL_DOF_OF_DERIVED
    if has_light_tails and rng.random() < 0.5:
        first, second = rng.choice(names, 2, replace=len(names) == 1).tolist()
        derived = choose(rng, DERIVED_FORMULAS).format(first, second, true_value=round(truth[first], 2))
        spec["derived"] = {"u": substitute_units(derived, conversions)}
        features.append(f"derived {derived}")
    if has_light_tails and noise.kind != "correlated" and rng.random() < 0.4:
        spec["predict"] = {"t": input_offset + input_unit * (low + (high - low) * np.array([rng.random(), 1.1]))}
        features.append("predict")
    return build_curve_problem(features, spec, parameters, noise, true_scale)


def build_curve_problem(features, spec, parameters, noise, true_scale):
    """Return the `RandomProblem` of a curve fit. `parameters` includes an unspecified noise scale, as sigma."""
    formula = spec["forward"]["formula"]
    observed_inputs = spec["inputs"]["t"][~np.isnan(spec["data"])]
    compute_log_likelihood = noise.build_log_likelihood(spec["data"])

    def name_columns(points):
        columns = dict(zip(parameters, points.T[:, :, None], strict=True))
        return spec["inputs"] | {"t": observed_inputs, "sigma": true_scale} | columns

    def compute_log_density(points):
        values = name_columns(points)
        log_prior = sum(parameter.prior.compute_log_density(values[name]) for name, parameter in parameters.items())
        return log_prior[:, 0] + compute_log_likelihood(evaluate_formula(formula, values), values["sigma"])

    def compute_quantities(points):
        values = name_columns(points)
        quantities = {name: values[name] for name in spec["unknowns"]}
        for name, derived_formula in spec.get("derived", {}).items():
            quantities[name] = evaluate_formula(derived_formula, values).astype(float)
        if "predict" in spec:
            quantities["predict"] = evaluate_formula(formula, values | spec["predict"])
            quantities["predict_data"] = noise.build_distribution(quantities["predict"], values["sigma"])
        return quantities

    axes = [parameter.prior.axis for parameter in parameters.values()]
    return RandomProblem(features, spec, axes, compute_log_density, compute_quantities, RESOLUTION)
