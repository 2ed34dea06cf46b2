"""Problems that can be specified in any units, origins and order, for tests of invariance.

An `InvarianceCase` is specified in base coordinates, in which every quantity is of order 1. A `CoordinateFrame`
maps it to an equivalent spec, and maps that spec's results back.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from support.specs import make_energy, make_gaussian

LOCATION_KEYS = ("mean", "location", "lower", "upper", "start")
SCALE_KEYS = ("std", "scale")


@dataclass(frozen=True)
class AffineMap:
    """The map from a base value to `offset + unit * value`."""

    unit: float = 1.0
    offset: float = 0.0

    def apply(self, value):
        """Return the transformed `value`."""
        return self.offset + self.unit * value

    def format_inverse(self, name):
        """Return a formula for the base value of the variable `name`."""
        shifted = f"({name} - {self.offset!r})" if self.offset else name
        return shifted if self.unit == 1 else f"({shifted} / {self.unit!r})"

    def transform_settings(self, settings):
        """Return the settings of an unknown or of a distribution on this axis. `auto` and names are unchanged."""
        if isinstance(settings, list):
            return [self.transform_settings(factor) for factor in settings]
        transformed = dict(settings)
        if settings.get("type") in ("gaussian", "laplace") and self.offset:
            transformed["mean"] = self.offset
        for key, value in settings.items():
            if isinstance(value, str):
                continue
            if key in LOCATION_KEYS:
                transformed[key] = self.apply(value)
            elif key in SCALE_KEYS:
                transformed[key] = self.unit * value
            elif key == "rate":
                transformed[key] = value / self.unit
            elif key == "log_mean":
                transformed[key] = value + np.log(self.unit)
        return transformed


@dataclass(frozen=True)
class InvarianceCase:
    """The blocks of a spec in base coordinates, and the transformations that apply to them."""

    unknowns: dict
    # A formula, an operator that preserves constants, or an `ode` model.
    forward: str | dict
    data: np.ndarray
    noise: dict
    estimator: dict
    prior: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)
    # The axes (`data`, or an unknown's name) that have a natural origin, and those that have a natural unit too.
    fixed_origins: tuple = ()
    fixed_units: tuple = ()
    # For an unknown that is a scale, the axis whose unit it has.
    scale_of: dict = field(default_factory=dict)
    is_python: bool = False
    exit_code: int = 0

    def with_estimator(self, estimator, method="auto", **options):
        """Return a copy of the case with this estimator block."""
        return replace(self, estimator={"type": estimator, "method": method, **options})


class CoordinateFrame:
    """Coordinates with random units from 1e-30 to 1e30, offsets of 1e3 to 1e10 units, or a random order."""

    def __init__(self, case, rng=None, changes=()):
        self.case = case
        self._rng = rng
        self._changes = changes
        names = ["data", *case.unknowns]
        if self._is_ode:
            names += ["t", *case.forward["states"]]
        self.axes = {name: self._draw_axis(name) for name in names}
        if self._is_operator and rng is not None and rng.random() < 0.5 and not case.fixed_units:
            self.axes["f"] = self.axes["data"]
        for name, owner in case.scale_of.items():
            self.axes[name] = AffineMap(self.axes[owner].unit)

    @property
    def _is_ode(self):
        return isinstance(self.case.forward, dict) and self.case.forward["type"] == "ode"

    @property
    def _is_operator(self):
        return isinstance(self.case.forward, dict) and not self._is_ode

    def _draw_axis(self, name):
        if name in self.case.fixed_units:
            return AffineMap()
        unit = 10 ** self._rng.uniform(-30, 30) if "units" in self._changes else 1.0
        if "offsets" in self._changes and name not in self.case.fixed_origins and self._rng.random() < 0.7:
            return AffineMap(unit, unit * 10 ** self._rng.uniform(3, 10))
        return AffineMap(unit)

    def _draw_order(self, count):
        return self._rng.permutation(count) if "order" in self._changes else np.arange(count)

    def _substitute(self, text):
        return re.sub(r"\b[a-z_]+\b", lambda match: self.axes.get(match[0], AffineMap()).format_inverse(match[0]), text)

    def _format_prediction(self, text):
        axis = self.axes["data"]
        scaled = text if axis.unit == 1 else f"{axis.unit!r} * ({text})"
        return f"{axis.offset!r} + ({scaled})" if axis.offset else scaled

    def _build_ode(self):
        model = self.case.forward
        time_axis = self.axes["t"]
        states = {}
        for name, state in model["states"].items():
            unit = self.axes[name].unit
            states[name] = {
                "rate": f"{unit / time_axis.unit!r} * ({self._substitute(state['rate'])})",
                "initial": f"{unit!r} * ({self._substitute(state['initial'])})",
            }
        return model | {
            "states": states,
            "times": time_axis.apply(model["times"]),
            "start_time": time_axis.offset,
            "then": self._format_prediction(self.axes[model["observe"]].format_inverse("h")),
        }

    def _build_forward(self, directory):
        case = self.case
        if self._is_ode:
            return self._build_ode()
        if self._is_operator:
            if self.axes["f"] == self.axes["data"]:
                return case.forward | {"acts_on": "f"}
            return case.forward | {"acts_on": "f", "then": self._format_prediction(self.axes["f"].format_inverse("h"))}
        text = self._format_prediction(self._substitute(case.forward))
        if not case.is_python:
            return {"type": "formula", "formula": text}
        arguments = ", ".join([*case.unknowns, *case.inputs])
        (directory / "model.py").write_text(f"from numpy import *\ndef predict({arguments}):\n    return {text}\n")
        return {"type": "python", "function": "model.py:predict"}

    def _build_prior(self, name):
        prior = self.case.prior[name]
        if isinstance(prior, list):
            prior = [prior[index] for index in self._draw_order(len(prior))]
        elif prior["type"] == "energy":
            return make_energy(self._substitute(prior["energy"]))
        return self.axes[name].transform_settings(prior)

    def build_spec(self, directory):
        """Return the case's spec in this frame. A Python model is written to `directory`."""
        case = self.case
        names = [list(case.unknowns)[index] for index in self._draw_order(len(case.unknowns))]
        is_elementwise = isinstance(case.forward, str) and "t" in case.inputs and "f" not in case.unknowns
        rows = self._draw_order(len(case.data)) if is_elementwise else slice(None)
        noise = AffineMap(self.axes["data"].unit).transform_settings(case.noise)
        spec = {
            "inputs": {name: values[rows] for name, values in case.inputs.items()},
            "data": self.axes["data"].apply(case.data[rows]),
            "unknowns": {name: self.axes[name].transform_settings(case.unknowns[name]) for name in names},
            "forward": self._build_forward(directory),
            "noise": case.noise if case.noise["type"] == "lognormal" else noise,
            "estimator": case.estimator,
        }
        if case.prior:
            spec["prior"] = {name: self._build_prior(name) for name in names}
        return spec

    def get_base_results(self, result):
        """Return the estimates, stds, Monte Carlo errors and `auto` values of a run, in base coordinates."""
        kind = self.case.estimator["type"].replace("MCMC", "CM")
        results = {}
        for name in self.case.unknowns:
            axis = self.axes[name]
            results[name] = (result[f"{name}_{kind}"] - axis.offset) / axis.unit
            for suffix in ("std", "mcse", "std_mcse"):
                if f"{name}_{kind}_{suffix}" in result:
                    results[name, suffix] = result[f"{name}_{kind}_{suffix}"] / axis.unit
        for key, value in result.diagnostics.get("tuned", {}).items():
            owner = "data" if key.startswith("noise") else key.split(".")[1]
            is_dimensionless = key.endswith(("length", "log_std"))
            results["tuned", key] = value / (1 if is_dimensionless else self.axes[owner].unit)
        return results


def assert_same_results(actual, expected, case):
    """Compare base results: to 5% of a std, plus 5 Monte Carlo errors; without a std, to 0.01 base units."""
    assert actual.keys() == expected.keys()
    for name in case.unknowns:
        errors = {
            suffix: 5 * np.hypot(actual.get((name, suffix), 0), expected.get((name, suffix), 0))
            for suffix in ("mcse", "std_mcse")
        }
        std = expected.get((name, "std"))
        # ML reports a std of 0 for an element on a bound.
        tolerance = 0.01 if std is None else np.where(std > 0, 0.05 * std + errors["mcse"], 0.01)
        assert np.all(abs(actual[name] - expected[name]) <= tolerance), f"{name}: {actual[name]}, not {expected[name]}"
        if std is not None:
            difference = abs(actual[name, "std"] - std)
            assert np.all(difference <= 0.05 * std + errors["std_mcse"]), f"std of {name}: {actual[name, 'std']}, {std}"
    for key, value in expected.items():
        if key[0] == "tuned":
            assert abs(np.log(actual[key] / value)) < 0.1, f"{key}: {actual[key]}, not {value}"


def build_cases():
    """Return the cases by name. Together they use every method."""
    rng = np.random.default_rng(5)
    return (
        _build_regressions(rng) | _build_curves(rng) | _build_odes(rng) | _build_fields(rng) | _build_large_fields(rng)
    )


def _build_regressions(rng):
    t = np.linspace(-2, 3, 30)
    line = InvarianceCase(
        unknowns={"a": {}, "b": {}, "c": {}},
        forward="a + b * t - c * t**2",
        data=1 + 0.5 * t - 0.3 * t**2 + rng.normal(0, 0.2, t.size),
        noise=make_gaussian(std=0.2),
        estimator={"type": "ML"},
        prior={
            "a": make_gaussian(mean=0.5, std=2),
            "b": make_gaussian(std=1),
            "c": [make_gaussian(std=3), make_gaussian(mean=1, std=1)],
        },
        inputs={"t": t},
    )
    cases = {f"line_{method}": line.with_estimator("CM", method) for method in ("dense", "sparse", "cg")}
    independent = replace(line, prior=line.prior | {"c": make_gaussian(std=3)})
    unknown_noise = replace(
        independent,
        unknowns=line.unknowns | {"s": {}},
        noise=make_gaussian(std="s"),
        prior=independent.prior | {"s": {"type": "gamma", "shape": 2, "rate": 4}},
        scale_of={"s": "data"},
    )
    student = replace(independent, noise={"type": "student_t", "dof": 4, "scale": 0.2})
    laplace = replace(independent, noise={"type": "laplace", "scale": 0.2})
    bounded = replace(independent, unknowns=line.unknowns | {"b": {"lower": 0.45}})
    cases["line_billiards"] = bounded.with_estimator("CM", "billiards", ess=400)
    for sampler in ("metropolis", "gibbs", "pcn", "hmc", "nuts", "leapfrog", "tempering"):
        cases[f"line_{sampler}"] = independent.with_estimator("CM", sampler, ess=400)
    return cases | {
        "line_ml": line,
        "line_data_space": independent.with_estimator("CM", "data_space"),
        "line_draws": line.with_estimator("MCMC"),
        "line_auto_ml": replace(line, noise=make_gaussian(std="auto")),
        "line_auto": replace(line, noise=make_gaussian(std="auto")).with_estimator("CM"),
        "line_unknown_noise": unknown_noise.with_estimator("CM"),
        "line_unknown_noise_map": unknown_noise.with_estimator("MAP"),
        "line_unknown_noise_ml": unknown_noise.with_estimator("ML"),
        "line_student": student.with_estimator("MAP"),
        "line_student_auto": replace(student, noise=student.noise | {"scale": "auto"}).with_estimator("MAP"),
        "line_student_gibbs": student.with_estimator("CM", "gibbs"),
        "line_laplace": laplace.with_estimator("ML"),
        "line_laplace_splitting": laplace.with_estimator("ML", "splitting"),
        "line_redundant": replace(line, forward="a + b * t + c * (1 + t)", exit_code=3),
    }


def _build_curves(rng):
    t = np.linspace(-5, 5, 40)
    signal = 3 * np.exp(-0.5 * (t - 0.4) ** 2)
    peak = InvarianceCase(
        unknowns={"a": {"start": 2.5}, "b": {"start": 0.1}, "c": {"start": 1.3, "lower": 0.01}},
        forward="a * exp(-0.5 * ((t - b) / c)**2)",
        data=signal + rng.normal(0, 0.1, t.size),
        noise=make_gaussian(std=0.1),
        estimator={"type": "ML"},
        prior={
            "a": {"type": "uniform", "lower": 0, "upper": 10},
            "b": make_gaussian(std=3),
            "c": make_gaussian(mean=1, std=2),
        },
        inputs={"t": t},
    )
    unknown_noise = replace(
        peak,
        unknowns=peak.unknowns | {"s": {}},
        noise=make_gaussian(std="s"),
        prior=peak.prior | {"s": {"type": "lognormal", "log_mean": -2, "log_std": 1}},
        scale_of={"s": "data"},
    )
    wave = replace(
        peak,
        forward="a * sin(2 * (t - b)) + c",
        data=2 * np.sin(2 * (t + 0.1)) + 1 + rng.normal(0, 0.1, t.size),
    )
    two_peaks = replace(
        peak,
        unknowns=peak.unknowns | {"b": {"start": -3}, "c": {"start": 0.5, "lower": 0.01}},
        data=3 * np.exp(-8 * (t - 2) ** 2) + np.exp(-8 * (t + 3) ** 2) + rng.normal(0, 0.1, t.size),
    )
    counts = replace(
        peak,
        forward="30 * a * exp(-0.5 * ((t - b) / c)**2) + 5",
        data=rng.poisson(30 * signal + 5).astype(float),
        noise={"type": "poisson"},
        fixed_units=("data",),
    )
    hinge = replace(peak, forward="a * maximum(t - b, 0) + c", data=np.maximum(t - 0.4, 0) + 1 + peak.data - signal)
    decay = replace(peak, forward="a * exp(-c * (t - b) / 5)", data=2 * np.exp(-t / 5) + peak.data - signal)
    return {
        "peak_cm": peak.with_estimator("CM", ess=500),
        "peak_ml": peak,
        "peak_matrix_free": peak.with_estimator("MAP", "gauss_newton_cg"),
        "peak_auto_ml": replace(peak, noise=make_gaussian(std="auto")),
        "peak_unknown_noise_cm": unknown_noise.with_estimator("CM", ess=500),
        "peak_on_bound": replace(peak, unknowns=peak.unknowns | {"a": {"start": 2.5, "upper": 2.8}}),
        "peak_near_bound_cm": replace(
            peak, unknowns=peak.unknowns | {"a": {"start": 2.5, "upper": 2.9}}
        ).with_estimator("CM"),
        "peak_python": replace(peak, is_python=True),
        "peak_energy": replace(peak, prior=peak.prior | {"b": make_energy("b**4 + (a - b)**2")}).with_estimator("MAP"),
        "wave_python": replace(wave, is_python=True),
        "two_peaks": two_peaks,
        "counts": counts,
        "counts_cm": counts.with_estimator("CM", ess=500),
        "hinge": hinge,
        "decay_redundant": replace(decay, exit_code=3),
        "decay_redundant_python": replace(decay, exit_code=3, is_python=True),
    }


def _build_odes(rng):
    times = np.linspace(0.2, 8, 20)
    states = {"x": {"rate": "-a * x", "initial": "2"}, "y": {"rate": "a * x", "initial": "0"}}
    chain = InvarianceCase(
        unknowns={"a": {"start": 0.3, "lower": 0, "upper": 2}},
        forward={"type": "ode", "states": states, "times": times, "observe": "y"},
        data=2 - 2 * np.exp(-0.5 * times) + rng.normal(0, 0.03, times.size),
        noise=make_gaussian(std=0.03),
        estimator={"type": "ML"},
        fixed_origins=("x", "y", "a"),
    )
    return {"ode": chain}


def _build_fields(rng):
    truth = np.sin(np.arange(80) / 7) + (np.arange(80) > 45)
    noise = rng.normal(0, 0.1, truth.size)
    blur = InvarianceCase(
        unknowns={"f": {"shape": truth.size}},
        forward={"type": "convolution", "psf": np.array([0.25, 0.5, 0.25])},
        data=ndimage.convolve(truth, [0.25, 0.5, 0.25]) + noise,
        noise=make_gaussian(std=0.1),
        estimator={"type": "CM"},
        prior={"f": {"type": "smoothness", "std": 0.2, "boundary": "reflect"}},
    )
    auto = replace(blur, noise=make_gaussian(std="auto"), prior={"f": blur.prior["f"] | {"std": "auto"}})
    unknown_scale = replace(
        blur,
        unknowns=blur.unknowns | {"s": {}},
        prior={"f": blur.prior["f"] | {"std": "s"}, "s": {"type": "gamma", "shape": 2, "rate": 4}},
        scale_of={"s": "f"},
    )
    kernel = make_gaussian(std=1, kernel={"type": "matern", "nu": 1.5, "length": 10})
    auto_kernel = kernel | {"std": "auto", "kernel": kernel["kernel"] | {"length": "auto"}}
    edges = replace(blur, prior={"f": {"type": "total_variation", "scale": 0.1}})
    bounded = {"f": {"shape": truth.size, "lower": -0.7}}
    nonlinear = replace(
        blur,
        forward="sinh(f) + b * t",
        unknowns={"f": {"shape": truth.size}, "b": {}},
        data=np.sinh(truth) + noise,
        prior={"f": kernel, "b": make_gaussian(std=1)},
        inputs={"t": np.linspace(0, 1, truth.size)},
    )
    counts = replace(
        edges,
        unknowns={"f": {"shape": truth.size, "lower": 0}},
        data=rng.poisson(20 * (truth + 1.1)).astype(float),
        forward="20 * f",
        noise={"type": "poisson"},
        fixed_units=("data",),
    )
    methods = ("transform", "dense", "data_space", "sparse", "cg")
    cases = {f"blur_{method}": blur.with_estimator("CM", method) for method in methods}
    cases |= {f"blur_auto_{method}": auto.with_estimator("CM", method) for method in methods}
    return cases | {
        "denoise_diagonal": replace(
            auto, forward={"type": "identity"}, noise=blur.noise, prior={"f": make_gaussian(std="auto")}
        ),
        "blur_unknown_scale": unknown_scale,
        "blur_unknown_scale_map": unknown_scale.with_estimator("MAP"),
        "blur_kernel_auto": replace(auto, prior={"f": auto_kernel}),
        "blur_bounded": replace(blur, unknowns=bounded).with_estimator("MAP", interval="gaussian"),
        "blur_bounded_auto": replace(auto, unknowns=bounded).with_estimator("MAP", interval="gaussian"),
        "blur_bounded_matrix_free": replace(blur, unknowns=bounded).with_estimator(
            "MAP", "gauss_newton_cg", interval="gaussian"
        ),
        "blur_bounded_splitting": replace(blur, unknowns=bounded).with_estimator(
            "MAP", "splitting", interval="gaussian"
        ),
        "blur_bounded_cm": replace(blur, unknowns=bounded).with_estimator("CM", ess=400),
        "blur_student": replace(blur, noise={"type": "student_t", "dof": 4, "scale": 0.1}).with_estimator(
            "MAP", interval="gaussian"
        ),
        "edges": edges.with_estimator("MAP", interval="gaussian"),
        "edges_auto": replace(edges, prior={"f": {"type": "total_variation", "scale": "auto"}}).with_estimator(
            "MAP", interval="gaussian"
        ),
        "edges_cm": edges.with_estimator("CM", ess=400),
        "edges_counts": counts.with_estimator("MAP", interval="gaussian"),
        "field": nonlinear.with_estimator("MAP", interval="gaussian"),
        "field_matrix_free": nonlinear.with_estimator("MAP", "gauss_newton_cg", interval="gaussian"),
    }


def _build_large_fields(rng):
    """Return cases with a scalar unknown beside a field that is too large for a dense metric or preconditioner."""
    t = np.linspace(-1, 1, 620)
    noise = rng.normal(0, 0.1, t.size)
    edges = InvarianceCase(
        unknowns={"f": {"shape": t.size}, "b": {}},
        forward="f + b * sin(200 * t)",
        data=(t > 0.2) + 0.5 * np.sin(200 * t) + noise,
        noise=make_gaussian(std=0.1),
        estimator={"type": "MAP"},
        prior={"f": {"type": "total_variation", "scale": 0.02}, "b": make_gaussian(std=1)},
        inputs={"t": t},
    )
    smooth = replace(edges, prior=edges.prior | {"f": {"type": "smoothness", "std": 0.1}})
    nonlinear = replace(
        smooth,
        forward="sinh(f) + b * sin(200 * t)",
        unknowns={"f": {"shape": t.size, "start": 0.1}, "b": {}},
    )
    return {
        "large_edges": edges,
        "large_matrix_free": nonlinear.with_estimator("MAP", "gauss_newton_cg"),
    }
