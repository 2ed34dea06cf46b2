"""Draws from the prior of a problem, or from the prior of the spec that a stored result was computed from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, create_random_stream
from bayescli.core.errors import SpecError, format_list
from bayescli.core.progress import ProgressCallback, ignore_progress
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Program, build_vjp, make_variable
from bayescli.inference.hyperpriors import format_auto_key
from bayescli.inference.prior_sampling import create_prior_sampler
from bayescli.inference.task import UnknownValues
from bayescli.output.stored_files import ResultFileStore
from bayescli.output.stored_result import Results
from bayescli.problem import Prior, Problem, Unknown
from bayescli.spec.build import build_problem
from bayescli.spec.document import Document
from bayescli.spec.schema import validate_spec
from bayescli.spec.scope import Scope

# Elements. A singular precision whose null space is not known needs a dense eigendecomposition, of cubic cost.
_MAX_EIGENDECOMPOSITION_SIZE = 4000


def draw_from_prior(
    problem: Problem,
    fixed_values: Mapping[str, Array],
    count: int,
    seed: int,
    progress: ProgressCallback = ignore_progress,
) -> tuple[UnknownValues, list[str]]:
    """Return `count` draws of each unknown along a first axis, and a message for each improper prior.

    The component of an unknown that an improper prior leaves undetermined is taken from `fixed_values`. For a flat
    prior that is the entire unknown.
    """
    problem = problem.extract_prior_subproblem({unknown.node for unknown in problem.unknowns.values()})
    _check_no_auto(problem)
    draws: UnknownValues = {}
    notes = []
    # The unknowns and priors that remain for the general sampler.
    unknowns = dict(problem.unknowns)
    priors = list(problem.priors)
    for name in problem.improper_names:
        unknown = unknowns[name]
        if np.array_equal(unknown.lower, unknown.upper):
            continue
        factors = [prior for prior in problem.priors if name in prior.names]
        if not factors:
            if name not in fixed_values:
                raise SpecError(f"'{name}' has no proper prior to draw it from. Give it one, or a `truth`.", "prior")
            unknowns[name] = replace(unknown, lower=fixed_values[name].ravel(), upper=fixed_values[name].ravel())
            notes.append(f"{name} has no proper prior, so it is fixed at its given value.")
        elif _has_linear_null_space(factors):
            draws[name] = _draw_improper(problem, factors[0], fixed_values.get(name), count, seed, progress)
            del unknowns[name]
            priors.remove(factors[0])
            value_source = "its given value" if name in fixed_values else "the prior mean"
            notes.append(f"the prior of {name} is improper, so its null-space component is fixed at {value_source}.")
    draw = create_prior_sampler(replace(problem, unknowns=unknowns, priors=priors), count, seed, progress)
    draws |= draw(count)
    return {name: draws[name] for name in problem.unknowns}, notes


def draw_from_stored_prior(results: Results, count: int) -> tuple[UnknownValues, list[str]]:
    """Call `draw_from_prior` for the prior of stored `results`, with each `auto` at its selected value.

    Only the result directory is read. No forward model is built, so none of the user's code is run.
    """
    values = _restore_infinities(results.summary["spec"])
    if "prior" not in values:
        raise SpecError("the spec has no prior.")
    if values.get("each"):
        raise SpecError("each problem may have a prior of its own.")
    tuned_values = {key: value for key, value in results.summary["tuned"].items() if key.startswith("prior")}
    document = Document(Path("spec"), values).with_changes(tuned_values)
    estimate_name = next(iter(results.summary["estimates"]))
    unknowns = {}
    estimates = {}
    for name, settings in values.get("unknowns", {"f": {}}).items():
        estimates[name] = results[f"{name}_{estimate_name}"]
        unknowns[name] = {key: settings[key] for key in ("lower", "upper") if key in settings}
        unknowns[name]["shape"] = list(estimates[name].shape)
        if f"{name}_extent" in results:
            unknowns[name]["extent"] = results[f"{name}_extent"].tolist()
    # A spec must name an estimator, and ML imposes no requirement on the prior.
    prior_values = {
        "unknowns": unknowns,
        "prior": document.values["prior"],
        "flatten": values["flatten"],
        "estimator": "ML",
    }
    spec = validate_spec(prior_values | {"inputs": document.find_required_inputs(prior_values)})
    with np.errstate(all="ignore"):
        problem = build_problem(spec, Scope(ResultFileStore(results), spec.flatten))
        return draw_from_prior(problem, estimates, count, seed=0)


def _check_no_auto(problem: Problem) -> None:
    for prior in problem.priors:
        for hyperparameter in prior.term.hyperparameters:
            if hyperparameter.node is None:
                key = format_auto_key(prior.term, hyperparameter)
                message = f"auto cannot be drawn from without data. Add the true value under `truth`, as in `{key}: 1`."
                raise SpecError(message, *prior.term.key, *hyperparameter.key)


def _has_linear_null_space(factors: list[Prior]) -> bool:
    """Return whether `factors` is one Gaussian or shift-invariant prior. MCMC may find any other to be proper."""
    if len(factors) > 1:
        return False
    term = factors[0].term
    return isinstance(term, GaussianTerm) or (term.potential is not None and term.potential.is_shift_invariant)


def _draw_improper(
    problem: Problem, prior: Prior, fixed_value: Array | None, count: int, seed: int, progress: ProgressCallback
) -> Array:
    """Return draws from an improper `prior`, whose null-space component is that of `fixed_value` or of the mean."""
    unknown = problem.unknowns[prior.names[0]]
    subproblem = problem.extract_prior_subproblem({unknown.node})
    if len(subproblem.unknowns) > 1 or unknown.is_bounded:
        raise SpecError(
            f"the prior of {format_list(prior.names)} is improper, and with bounds, unknown settings or other unknowns "
            "it cannot be drawn from. Use a proper one, as with `boundary: zero` or a kernel.",
            *prior.term.key,
        )
    if isinstance(prior.term, GaussianTerm):
        return _draw_improper_gaussian(prior.term, unknown, fixed_value, count, seed)
    # Total variation is invariant to adding a constant, so the first element is fixed at 0 and the mean is set later.
    bound = np.where(np.arange(unknown.node.size) > 0, np.inf, 0)
    pinned_unknowns = {unknown.name: replace(unknown, lower=-bound, upper=bound, start=None)}
    draw = create_prior_sampler(replace(subproblem, unknowns=pinned_unknowns), count, seed, progress)
    draws = draw(count)[unknown.name].reshape(count, -1)
    mean = 0 if fixed_value is None else fixed_value.mean()
    return (draws - draws.mean(axis=1, keepdims=True) + mean).reshape(-1, *unknown.node.shape)


def _draw_improper_gaussian(
    term: GaussianTerm, unknown: Unknown, fixed_value: Array | None, count: int, seed: int
) -> Array:
    centre = term.mean if fixed_value is None else Program([unknown.node], [term.node])(fixed_value)[0]
    draws, null_basis = _draw_with_null_basis(term, create_random_stream(seed, unknown.name), count)
    # `term.node` is a permutation of the unknown, so its transpose restores the unknown's shape.
    vector = make_variable(term.node.shape)
    to_unknown = Program([vector], [build_vjp(term.node, unknown.node, vector)])
    return to_unknown(draws + (centre - draws) @ null_basis @ null_basis.T)[0]


def _draw_with_null_basis(term: GaussianTerm, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """Return draws of shape (count, size), and orthonormal columns that span the null space of the precision."""
    null_space = term.covariance.get_null_space()
    if null_space is not None:
        return term.draw(rng, count), np.linalg.qr(null_space.T)[0]
    size = term.mean.size
    if size > _MAX_EIGENDECOMPOSITION_SIZE:
        raise SpecError(
            f"a singular precision matrix can be drawn from only up to {_MAX_EIGENDECOMPOSITION_SIZE:,} elements. "
            "Make the prior proper.",
            *term.key,
        )
    eigenvalues, eigenvectors = np.linalg.eigh(term.covariance.solve(np.eye(size)))
    nullity = size - term.covariance.rank
    coefficients = rng.standard_normal((count, size - nullity)) / np.sqrt(eigenvalues[nullity:])
    deviations = coefficients @ eigenvectors[:, nullity:].T
    return term.mean + term.scale * deviations, eigenvectors[:, :nullity]


def _restore_infinities(value: Any) -> Any:
    """Convert back the strings that `dump_with_defaults` writes for infinite numbers."""
    if isinstance(value, dict):
        return {key: _restore_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_infinities(item) for item in value]
    return float(value) if value in ("inf", "-inf") else value
