"""Every `Potential` and `NoiseSampler` satisfies its interface, and every capability flag is true to its name."""

from pkgutil import resolve_name

import numpy as np
import pytest
from scipy import stats
from support import assert_close, make_covariance

from bayescli.covariance.dense import from_covariance
from bayescli.distributions import NOISE_TYPES, PRIOR_TYPES
from bayescli.distributions.gaussian import GaussianSampler
from bayescli.distributions.laplace import LaplaceSampler, NormPotential
from bayescli.distributions.noise_sampler import NoiseSampler
from bayescli.distributions.poisson import PoissonPotential, PoissonSampler
from bayescli.distributions.potentials import Potential, QuadraticPotential, ResidualPotential
from bayescli.distributions.student_t import StudentPotential, StudentSampler
from bayescli.distributions.total_variation import TotalVariationPotential
from bayescli.graph import Program, build_gradient, make_variable

SIZE = 6
ARGUMENT = make_variable((SIZE,))
COUNTS = np.array([0.0, 1, 2, 9, 0, 4])
DOFS = np.array([3.0, 4, 5, 9, 6, 30])
POTENTIALS = {
    "l1_norm": NormPotential(ARGUMENT),
    "group_norm": TotalVariationPotential(ARGUMENT, 2),
    "quadratic": QuadraticPotential(ARGUMENT),
    "student_t": StudentPotential(ARGUMENT, DOFS),
    "poisson": PoissonPotential(ARGUMENT, COUNTS),
}
REQUIRED_MEMBERS = {
    "has_nonnegative_domain": ["strictly_positive_mask"],
    "has_curvature": ["compute_curvature"],
    "has_conjugate_prox": ["evaluate", "evaluate_conjugate", "apply_conjugate_prox"],
    "is_gaussian_mixture": ["draw_mixture_weights"],
    "supports_sure": ["perturb_data", "estimate_dof"],
    "supports_batched_data": ["build_batched_energy"],
}

CENTRES = np.array([0.5, 2, 3, 11, 40, 7])
SCALES = np.array([0.1, 0.3, 0.2, 0.05, 0.15, 0.25])
COVARIANCE = make_covariance(np.random.default_rng(1), SIZE)
STDS = SCALES * np.sqrt(COVARIANCE.diagonal())
# Each sampler, with the marginal distributions of its draws at `CENTRES` and `SCALES`.
SAMPLERS = {
    "gaussian": (GaussianSampler(from_covariance(COVARIANCE), False), stats.norm(CENTRES, STDS)),
    "lognormal": (GaussianSampler(from_covariance(COVARIANCE), True), stats.lognorm(STDS, 0, CENTRES)),
    "laplace": (LaplaceSampler(), stats.laplace(CENTRES, SCALES)),
    "student_t": (StudentSampler(DOFS), stats.t(DOFS, CENTRES, SCALES)),
    "poisson": (PoissonSampler(), stats.poisson(CENTRES)),
}
DRAW_COUNT = 20_000
MAX_Z_SCORE = 4.5


def mark_potential_cases(flag=None):
    """Parametrise a test over the potentials that have `flag`, or over all of them."""
    selected = {name: potential for name, potential in POTENTIALS.items() if flag is None or getattr(potential, flag)}
    return pytest.mark.parametrize("potential", selected.values(), ids=selected.keys())


def find_implementations(interface):
    """Return the subclasses of `interface` that the modules of the registered distributions define."""
    for name in [*NOISE_TYPES.values(), *PRIOR_TYPES.values()]:
        resolve_name(name)
    subclasses = {subclass for subclass in interface.__subclasses__() if subclass.__module__.startswith("bayescli.")}
    return subclasses.union(*map(find_implementations, subclasses))


def compute_energy(potential, values):
    with np.errstate(all="ignore"):
        return Program([ARGUMENT], [potential.build_energy()])(values)[0]


def compute_gradient(potential, values):
    return Program([ARGUMENT], [build_gradient(potential.build_energy(), ARGUMENT)])(values)[0]


def draw_arguments(potential, rng, *batch_shape):
    """Draw points from the interior of the domain of `potential`."""
    shape = (*batch_shape, SIZE)
    return rng.uniform(0.5, 8, shape) if potential.has_nonnegative_domain else 3 * rng.normal(size=shape)


def differentiate(function, values, step=1e-6):
    """Return the central differences of `function` along each axis, shaped (axis, ...)."""
    return (function(values + step * np.eye(SIZE)) - function(values - step * np.eye(SIZE))) / (2 * step)


def test_every_implementation_has_a_case():
    assert find_implementations(Potential) - {ResidualPotential} == set(map(type, POTENTIALS.values()))
    assert find_implementations(NoiseSampler) == {type(sampler) for sampler, _ in SAMPLERS.values()}


@mark_potential_cases()
def test_flags_match_the_implemented_members(potential):
    for flag, members in REQUIRED_MEMBERS.items():
        for member in members:
            is_overridden = getattr(type(potential), member) is not getattr(Potential, member)
            assert is_overridden == getattr(potential, flag), member
    assert potential.is_convex or not potential.has_conjugate_prox


@mark_potential_cases()
def test_energy_is_zero_where_the_residual_is_zero_and_positive_elsewhere(potential, rng):
    (offset,) = Program([ARGUMENT], [potential.build_residual()])(np.zeros(SIZE))
    assert compute_energy(potential, -offset) == pytest.approx(0, abs=1e-12)
    assert np.all(compute_energy(potential, draw_arguments(potential, rng, 100)) > 0)
    assert np.all(potential.compute_typical_stds() > np.zeros(SIZE))


@mark_potential_cases()
def test_gradient_matches_central_differences(potential, rng):
    values = draw_arguments(potential, rng)
    expected = differentiate(lambda points: compute_energy(potential, points), values)
    assert_close(compute_gradient(potential, values), expected, 1e-7)


@mark_potential_cases()
def test_shape_flags_describe_the_energy(potential, rng):
    first, second = draw_arguments(potential, rng, 2, 500)
    energies = compute_energy(potential, first)
    chord_midpoints = (energies + compute_energy(potential, second)) / 2
    assert potential.is_convex == np.all(compute_energy(potential, (first + second) / 2) <= chord_midpoints + 1e-12)
    assert potential.is_homogeneous == np.allclose(compute_energy(potential, 3 * first), 3 * energies)
    assert potential.is_l1_norm == np.allclose(energies, abs(first).sum(axis=1))
    assert potential.is_heavy_tailed == (abs(compute_gradient(potential, np.full(SIZE, 1e8))).max() < 1e-3)
    assert potential.has_nonnegative_domain != np.isfinite(compute_energy(potential, -np.ones(SIZE)))
    if not potential.has_nonnegative_domain:
        assert potential.is_smooth == (abs(compute_gradient(potential, np.full(SIZE, 1e-9))).max() < 1e-6)


@mark_potential_cases("has_nonnegative_domain")
def test_strictly_positive_mask_marks_infinite_energy_at_zero(potential):
    energies = compute_energy(potential, 1 - np.eye(SIZE))
    np.testing.assert_array_equal(potential.strictly_positive_mask, ~np.isfinite(energies))


@mark_potential_cases("has_curvature")
def test_curvature_matches_central_differences(potential, rng):
    values = draw_arguments(potential, rng)
    hessian = differentiate(lambda points: compute_gradient(potential, points), values)
    gradient, curvature = potential.compute_curvature(values, safeguarded=False)
    assert_close(gradient, compute_gradient(potential, values))
    np.testing.assert_allclose(np.diag(curvature), hessian, atol=1e-5)
    safeguarded_gradient, safeguarded_curvature = potential.compute_curvature(values, safeguarded=True)
    assert_close(safeguarded_gradient, gradient)
    assert np.all(safeguarded_curvature >= np.maximum(curvature, 1e-9))


@mark_potential_cases("has_conjugate_prox")
def test_conjugate_prox_attains_the_fenchel_young_equality(potential, rng):
    values = draw_arguments(potential, rng)
    assert potential.evaluate(values) == pytest.approx(compute_energy(potential, values))
    assert potential.initial_dual_step > 0
    for step, point in zip(rng.lognormal(size=20), 2 * rng.normal(size=(20, SIZE)), strict=True):
        dual = potential.apply_conjugate_prox(point.copy(), step)
        primal = (point - dual) / step
        assert potential.evaluate(primal) + potential.evaluate_conjugate(dual) == pytest.approx(dual @ primal, abs=1e-9)


@mark_potential_cases("is_gaussian_mixture")
def test_mean_mixture_weight_gives_the_gradient(potential, rng):
    """Differentiating the mixture under its integral gives gradient = E[weight | v] v."""
    values = draw_arguments(potential, rng)
    products = potential.draw_mixture_weights(np.tile(values, (DRAW_COUNT, 1)), rng) * values
    standard_errors = products.std(axis=0) / np.sqrt(DRAW_COUNT) + 1e-9
    assert np.all(abs(products.mean(axis=0) - compute_gradient(potential, values)) < MAX_Z_SCORE * standard_errors)


@mark_potential_cases("supports_sure")
def test_dof_is_zero_for_a_constant_fit_and_the_data_count_for_interpolation(potential, rng):
    """The fit is the value of the variable `ARGUMENT`, or its negative if the argument is the residual of the data."""
    signs = rng.choice([-1.0, 1.0], SIZE)
    step = 1e-4
    perturbed = potential.perturb_data(signs, step)
    fitted, refitted = (
        -Program([ARGUMENT], [likelihood.build_residual()])(np.zeros(SIZE))[0] for likelihood in (potential, perturbed)
    )
    informative_count = np.count_nonzero(refitted != fitted)
    with np.errstate(all="ignore"):
        assert potential.estimate_dof(fitted, fitted, signs, step) == 0
        assert potential.estimate_dof(fitted, refitted, signs, step) == pytest.approx(informative_count, rel=1e-3)
    assert informative_count >= np.count_nonzero(COUNTS)


@mark_potential_cases("supports_batched_data")
def test_batched_energy_matches_the_energy_and_rejects_invalid_data(potential, rng):
    values = draw_arguments(potential, rng)
    data = make_variable((SIZE,))
    program = Program([ARGUMENT, data], [potential.build_batched_energy(data)[0]])
    stored_data = -Program([ARGUMENT], [potential.build_residual()])(np.zeros(SIZE))[0]
    assert program(values, stored_data)[0] == pytest.approx(compute_energy(potential, values))
    with np.errstate(all="ignore"):
        assert np.isnan(program(values, -1 - stored_data)[0])


@pytest.mark.parametrize(("sampler", "distribution"), SAMPLERS.values(), ids=SAMPLERS.keys())
def test_draws_have_the_marginal_distributions(sampler, distribution, rng):
    draws = sampler.draw_data(np.tile(CENTRES, (DRAW_COUNT, 1)), SCALES, rng)
    for probability in (0.02, 0.3, 0.5, 0.9):
        quantiles = distribution.ppf(probability)
        expected = distribution.cdf(quantiles)
        standard_errors = np.sqrt(expected * (1 - expected) / DRAW_COUNT)
        assert np.all(abs((draws <= quantiles).mean(axis=0) - expected) < MAX_Z_SCORE * standard_errors)


@pytest.mark.parametrize(("sampler", "distribution"), SAMPLERS.values(), ids=SAMPLERS.keys())
def test_centres_are_the_means_or_the_medians_of_multiplicative_noise(sampler, distribution):
    assert_close(CENTRES, distribution.median() if sampler.is_multiplicative else distribution.mean())


@pytest.mark.parametrize(("sampler", "distribution"), SAMPLERS.values(), ids=SAMPLERS.keys())
def test_stds_and_covariance_match_the_distribution(sampler, distribution):
    stds = sampler.compute_stds(CENTRES, SCALES)
    # The std of multiplicative noise is a first-order approximation.
    assert_close(stds, CENTRES * STDS if sampler.is_multiplicative else distribution.std())
    correlations = np.eye(SIZE) if sampler.is_independent else COVARIANCE * np.outer(SCALES / STDS, SCALES / STDS)
    assert_close(sampler.build_covariance(stds), correlations * np.outer(stds, stds))
    assert sampler.is_gaussian or sampler.is_independent
    if not sampler.is_gaussian:
        span = slice(2, 5)
        assert_close(sampler.select_data(span).compute_stds(CENTRES[span], SCALES[span]), stds[span])
