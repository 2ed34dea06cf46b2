"""Every method of CM and MCMC fails a check on an improper posterior, and accepts a proper one."""

import numpy as np
import pytest
from scipy import stats
from support import make_energy, make_formula_model, make_gaussian

from bayescli.solvers.mcmc import SAMPLERS

# The check does not depend on the chains, so these are as short as possible.
SHORT_CHAINS = {"type": "CM", "draws": 10, "warmup": 10}
JEFFREYS = make_energy("log(s)")
HALF_NORMAL = make_gaussian(std=5)
# The marginal likelihood of the group std s is about exp(-12) times lower at 0 than at its maximum.
GROUP_MEANS = np.array([3.4, -2.9, 1.6, -1.8, 2.5, -2.3, 0.4, -0.9])
LARGE_SIZE = 1100


def build_groups(scale_prior, group_prior=None, means=GROUP_MEANS, **bounds):
    """Return a hierarchical model of the group `means`, whose between-group std s has `scale_prior`."""
    return {
        "unknowns": {"f": {"shape": means.size, **bounds}, "s": {"lower": 0}},
        "data": means,
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": {"f": group_prior or make_gaussian(std="s"), "s": scale_prior},
    }


def build_exact_fit(scale_prior):
    """The field can fit every datum, so the marginal likelihood is positive at a noise std of 0."""
    return build_groups(scale_prior, make_gaussian(std=1)) | {"noise": make_gaussian(std="s")}


def build_saturation(size, prior, formula="tanh(f)"):
    """The density of the middle element levels off at exp(-12.5) of its maximum."""
    data = np.where(np.arange(size) == size // 2, 0.5, 0.0)
    spec = {"unknowns": {"f": {"shape": size}}, "data": data, "forward": make_formula_model(formula)}
    return spec | {"noise": make_gaussian(std=0.1), "prior": prior}


def solve_briefly(workspace, spec, **estimator):
    """Solve `spec` with short chains, whatever the exit code."""
    return workspace.solve(spec | {"estimator": SHORT_CHAINS | estimator}, exit_code=None)


@pytest.mark.parametrize("method", ["auto", "sampling", *SAMPLERS])
def test_prior_scale_with_infinite_mass_at_zero_fails(workspace, method):
    assert solve_briefly(workspace, build_groups(JEFFREYS), method=method).failed_checks & {"proper", "quadrature"}


@pytest.mark.parametrize("method", ["auto", "gibbs", "nuts"])
def test_noise_scale_with_infinite_mass_at_an_exact_fit_fails(workspace, method):
    assert solve_briefly(workspace, build_exact_fit(JEFFREYS), method=method).failed_checks & {"proper", "quadrature"}


@pytest.mark.parametrize("method", ["auto", "gibbs", "nuts"])
@pytest.mark.parametrize("build_spec", [build_groups, build_exact_fit])
def test_flat_prior_on_a_scale_passes(workspace, build_spec, method):
    result = solve_briefly(workspace, build_spec("flat"), method=method)
    assert not result.failed_checks & {"proper", "quadrature", "unique"}
    assert "improper_region" not in result.note_codes


@pytest.mark.parametrize(
    "spec",
    [
        build_groups(JEFFREYS, {"type": "laplace", "scale": "s"}, means=GROUP_MEANS[:3]),
        build_groups(JEFFREYS, {"type": "total_variation", "scale": "s"}, means=np.tile(GROUP_MEANS, 2) / 2),
        build_groups(JEFFREYS, means=GROUP_MEANS[:1], lower=0),
        build_groups("flat", make_gaussian(std={"formula": "1 / sqrt(s)"}), means=GROUP_MEANS[:1], lower=0),
        build_groups(JEFFREYS, means=np.resize(GROUP_MEANS, LARGE_SIZE) / 2.1, lower=0),
    ],
    ids=["laplace", "total variation", "bounded", "flat precision", "large"],
)
def test_hierarchy_without_a_closed_form_fails(workspace, spec):
    assert "proper" in solve_briefly(workspace, spec).failed_checks


@pytest.mark.parametrize("method", ["auto", "gibbs"])
def test_negligible_infinite_mass_is_a_note(workspace, method):
    spec = build_groups(JEFFREYS, means=2.5 * GROUP_MEANS)
    result = workspace.solve(spec | {"estimator": {"type": "CM", "method": method, "ess": 400}})
    assert "improper_region" in result.note_codes


def test_failed_solves_are_not_treated_as_zero_density(workspace):
    """Equal data make the density of the noise std grow as 1 / s**2, until the solve fails."""
    spec = {"unknowns": ["level", "s"], "data": [1.5, 1.5, 1.5], "forward": make_formula_model("level * ones(3)")}
    spec |= {"noise": make_gaussian(std="s"), "prior": {"level": make_gaussian(std=3), "s": HALF_NORMAL}}
    assert "quadrature" in solve_briefly(workspace, spec).failed_checks


@pytest.mark.parametrize("size", [1, LARGE_SIZE])
def test_plateau_fails_at_any_size(workspace, size):
    assert "proper" in solve_briefly(workspace, build_saturation(size, "flat")).failed_checks


def test_zero_count_under_a_flat_prior_on_its_log_fails(workspace):
    spec = build_saturation(LARGE_SIZE, "flat", "exp(f)") | {"noise": {"type": "poisson"}}
    assert "proper" in solve_briefly(workspace, spec | {"data": np.where(spec["data"], 0, 5)}).failed_checks


def test_plateau_fails_with_a_nonsmooth_likelihood(workspace):
    spec = build_saturation(20, "flat") | {"noise": {"type": "laplace", "scale": 0.04}}
    assert "proper" in solve_briefly(workspace, spec).failed_checks


@pytest.mark.parametrize(
    ("prior", "is_trusted"), [("flat", False), (make_gaussian(std=1000), False), (make_gaussian(std=30), True)]
)
def test_overflow_is_not_treated_as_zero_density(workspace, prior, is_trusted):
    """The formula is tanh(f), but is NaN above 355."""
    result = solve_briefly(workspace, build_saturation(1, prior, "(exp(2 * f) - 1) / (exp(2 * f) + 1)"))
    assert ("proper" not in result.failed_checks) == is_trusted


@pytest.mark.parametrize(
    ("formula", "bounds", "is_proper"),
    [
        ("log(x) + 12 * (1 - exp(-(x - 5)**2))", {"lower": 0, "upper": 10, "start": 5}, False),
        ("0.9 * log(x) + 12 * (1 - exp(-(x - 5)**2))", {"lower": 0, "upper": 10, "start": 5}, True),
        ("-log(sqrt(25 - x**2))", {}, True),
        ("where(abs(x) < 5, x**2 / 100, inf)", {}, True),
    ],
    ids=["pole", "integrable pole", "undefined outside", "zero outside"],
)
def test_poles_and_domain_boundaries_of_an_energy(workspace, formula, bounds, is_proper):
    result = solve_briefly(workspace, {"unknowns": {"x": bounds}, "prior": make_energy(formula)})
    assert ("proper" not in result.failed_checks) == is_proper


def test_prior_with_an_unknown_exponent_is_not_reported_as_improper(workspace):
    """The joint density is greatest as the shape s tends to 0, where the gamma density is nearly 1 / f."""
    spec = build_groups({"type": "lognormal", "log_std": 0.4}, {"type": "gamma", "shape": "s", "rate": 5}, np.ones(1))
    assert "proper" not in solve_briefly(workspace, spec).failed_checks


def test_tail_without_a_mean_fails_in_a_large_problem(workspace):
    spec = build_saturation(
        LARGE_SIZE, {"f": make_gaussian(std=1), "c": {"type": "cauchy", "scale": 1}}, "f + 0.01 * tanh(c)"
    )
    spec["unknowns"]["c"] = {}
    assert "only as the power 2" in solve_briefly(workspace, spec).stderr


@pytest.mark.parametrize(
    "spec",
    [build_groups(JEFFREYS, means=GROUP_MEANS[:1], lower=0), build_saturation(1, "flat")],
    ids=["scale", "plateau"],
)
def test_resumed_run_retains_the_failed_check(workspace, spec):
    workspace.solve(spec | {"estimator": SHORT_CHAINS}, out="run", exit_code=3)
    resumed = workspace.solve(spec | {"estimator": SHORT_CHAINS | {"draws": 20}}, "--resume", out="run", exit_code=3)
    assert resumed.diagnostics["draws"] == 20
    assert "proper" in resumed.failed_checks


@pytest.mark.parametrize(
    ("size", "estimator"),
    [(LARGE_SIZE, {"method": "hmc"}), (2, {"proposal": {"type": "random_walk", "std": 0.01}})],
    ids=["hmc", "proposal"],
)
def test_flat_direction_off_the_axes_fails(workspace, size, estimator):
    """The alternating vector is in the null space of the model."""
    spec = {
        "unknowns": {"f": {"shape": size}},
        "data": np.ones(size - 1),
        "forward": make_formula_model("f[:-1] + f[1:]"),
        "noise": make_gaussian(std=1),
        "prior": "flat",
    }
    assert "proper" in solve_briefly(workspace, spec, **estimator).failed_checks


def test_large_field_with_infinite_curvature_at_its_mode_is_sampled(workspace):
    result = solve_briefly(
        workspace, {"unknowns": {"f": {"shape": LARGE_SIZE}}, "prior": make_energy("sum(abs(f)**1.5)")}, warmup=40
    )
    assert np.mean(result["f_CM_std"] ** 2 + result["f_CM"] ** 2) == pytest.approx(stats.gennorm.var(1.5), rel=0.15)


def test_scale_whose_mode_is_zero_is_not_reported_as_improper(workspace):
    spec = build_groups("flat", make_gaussian(mean="level", std="s"), GROUP_MEANS / 4)
    spec["unknowns"]["level"] = {}
    spec["prior"]["level"] = "flat"
    assert "proper" not in solve_briefly(workspace, spec, method="gibbs").failed_checks


def test_well_determined_large_field_is_sampled(workspace):
    spec = build_saturation(LARGE_SIZE, make_gaussian(std=1), "exp(f)") | {"data": np.ones(LARGE_SIZE)}
    result = solve_briefly(workspace, spec, draws=40, warmup=20)
    assert np.mean(result["f_CM_std"]) == pytest.approx(0.1, rel=0.1)
