"""The checks `proper` and `tails` that do not rely on Markov chains reaching the tails of the posterior.

Chains agree with each other near a mode even if the density levels off at infinity, or has infinite mass at a bound.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.graph import Node, Program, find_variables
from bayescli.inference.applicability import MAX_MULTISTART_SIZE
from bayescli.inference.task import Task, UnknownValues
from bayescli.posterior.coordinates import Coordinates
from bayescli.posterior.objective import Objective
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Problem
from bayescli.result import Check, Estimate, Marginal, Note, NoteCode
from bayescli.solvers.optimize.basins import NEGLIGIBLE_ENERGY_DIFFERENCE
from bayescli.solvers.optimize.tail_probe import TailProbe

# A density that decays no faster than this power of the distance has no mean.
_NO_MEAN_POWER = 2.001
# In stds. Rays start this far from the mode, where a term may vanish by symmetry and hide its dependence on an element.
_JITTER = 1e-3
# The number of elements of a large field that are probed on each side, and the offsets in stds that select them.
_FIELD_RAY_COUNT = 8
_SELECTION_OFFSETS = np.geomspace(0.1, 1e3, 25)
# A scale with a relative std below this has a variance that is five standard errors from 0.
_MAX_RELATIVE_STD = 0.1
# An unknown is moved by this factor to find the scales that vanish, which must then shrink by its fourth root.
_VANISHING_FACTOR = 1e8
_HINT = "Give it bounds or a proper prior."


@dataclass
class ProprietyFindings:
    """Checks and notes on the propriety of a posterior."""

    checks: list[Check] = field(default_factory=list)
    # The messages of notes with the code `IMPROPER_REGION`. Checkpoints store them as plain strings.
    notes: list[str] = field(default_factory=list)

    def add_divergence(self, plateau_energies: Array, format_names: Callable[[Array], str]) -> None:
        """Report the elements along which the mass is infinite: as a failure, or as a note if that region is remote.

        `plateau_energies` is the energy above the mode's at which the infinite mass begins, or inf where there is none.
        """
        if plateau_energies.min() < NEGLIGIBLE_ENERGY_DIFFERENCE:
            names = format_names(plateau_energies < NEGLIGIBLE_ENERGY_DIFFERENCE)
            self.add_failure(f"the posterior is improper: its density has no finite integral along {names}. {_HINT}")
        elif np.isfinite(plateau_energies).any():
            names = format_names(np.isfinite(plateau_energies))
            self.notes.append(
                f"strictly, the posterior is improper: far along {names} its density levels off, at "
                f"exp(-{plateau_energies.min():.3g}) times that of the mode. The results omit that plateau. {_HINT}"
            )

    def add_failure(self, message: str) -> None:
        """Add a failed check `proper` with `message`."""
        self.checks.append(Check("proper", False, message))

    def add_to(self, estimate: Estimate) -> None:
        """Add the notes and checks to `estimate`. Of two checks with one name, the first that fails is kept."""
        checks: dict[str, Check] = {}
        for check in [*self.checks, *estimate.checks]:
            if check.name not in checks or (checks[check.name].passed and not check.passed):
                checks[check.name] = check
        names = dict.fromkeys(check.name for check in [*estimate.checks, *self.checks])
        estimate.checks = [checks[name] for name in names]
        if all(note.code != NoteCode.IMPROPER_REGION for note in estimate.notes):
            estimate.notes += [Note(NoteCode.IMPROPER_REGION, message) for message in self.notes]


def check_tails(
    task: Task,
    objective: Objective,
    coordinates: Coordinates,
    start: tuple[Array, Array],
    format_names: Callable[[Array], str],
) -> ProprietyFindings:
    """Probe `objective` along each axis. `start` is a point of high density and each element's approximate std."""
    problem = task.posterior.problem
    findings = ProprietyFindings()
    # A black box is called with extreme values only if the prior may be improper.
    if problem.has_black_box_model and problem.has_proper_prior:
        return findings
    point, stds = start
    stds = np.where(np.isfinite(stds) & (stds > 0), stds, np.where(point == 0, 1, abs(point)))
    distances_to_bounds = np.minimum(point - objective.lower, objective.upper - point)
    jittered = point + _JITTER * np.minimum(stds, distances_to_bounds) * task.create_rng("tails").standard_normal(
        point.size
    )
    if np.isfinite(objective.evaluate(jittered[None])[0]):
        point = jittered
    elements = _select_elements(problem, objective, coordinates, point, stds)
    tails = TailProbe(objective, point, stds).measure_tails(elements, problem.has_black_box_model)
    powers = tails.powers.min(axis=0)
    if powers.min() < _NO_MEAN_POWER:
        message = (
            f"the density decays along {format_names(powers < _NO_MEAN_POWER)} only as the power {powers.min():.2g}, "
            "so there is no mean. Use the credible interval, or a prior with lighter tails."
        )
        findings.checks.append(Check("tails", False, message, {"power": powers.min()}))
    # A normalised prior always has finite mass, although a search may end where its density is nearly divergent.
    conditional_names = {name for prior in problem.priors if prior.term.has_unknown_settings for name in prior.names}
    normalised_names = _list_proper_unknowns(problem, conditional_names - set(problem.hyperparameter_names))
    is_normalised = coordinates.get_mask(normalised_names)
    findings.add_divergence(np.where(is_normalised, np.inf, tails.divergence_heights.min(axis=0)), format_names)
    if tails.is_truncated.any():
        findings.add_failure(
            f"the posterior may be improper: along {format_names(tails.is_truncated.any(axis=0))}, overflow or "
            "rounding error makes the density undefined before it is negligible. Give it bounds or a narrower prior, "
            "or use functions that do not overflow, such as expit and logaddexp."
        )
    if not problem.has_proper_prior:
        findings.checks.append(
            Check("proper", True, "the density decays away from the mode in each direction that was tested")
        )
    return findings


def _select_elements(
    problem: Problem, objective: Objective, coordinates: Coordinates, point: Array, stds: Array
) -> Array:
    """Return the indices to probe: all of a small problem; else those of small unknowns, and a few of each field."""
    if point.size <= MAX_MULTISTART_SIZE:
        return np.arange(point.size)
    small_names = [name for name, unknown in problem.unknowns.items() if unknown.node.size <= MAX_LOW_DIMENSIONAL_SIZE]
    selected = coordinates.get_mask(small_names)
    candidates = coordinates.get_mask(problem.improper_names) & ~selected
    if candidates.any() and not problem.has_black_box_model:
        # All candidates move at once. Each one's contribution to the energy is the integral of its partial derivative.
        for sign, bounds in ((-1, objective.lower), (1, objective.upper)):
            indices = np.flatnonzero(candidates & np.isinf(bounds))
            if not indices.size:
                continue
            direction = np.zeros(point.size)
            direction[indices] = sign * stds[indices]
            energy_increases = np.zeros(point.size)
            for offset, step in zip(_SELECTION_OFFSETS, np.gradient(_SELECTION_OFFSETS), strict=True):
                _, gradients = objective.evaluate_with_gradients((point + offset * direction)[None])
                energy_increases += step * direction * gradients[0]
            selected[indices[np.argsort(energy_increases[indices])[:_FIELD_RAY_COUNT]]] = True
    return np.flatnonzero(selected)


def list_improper_scales(problem: Problem) -> list[str]:
    """Return the unknown scales and lengths that have no prior of a proper family, whatever their bounds."""
    proper = _list_proper_unknowns(problem, problem.hyperparameter_names)
    return [name for name in problem.hyperparameter_names if name not in proper]


def _list_proper_unknowns(problem: Problem, candidates: Collection[str]) -> list[str]:
    """Return those of `candidates` that have a prior of a proper family."""
    return [
        name
        for name in candidates
        if any(name in names and is_proper() for names, is_proper in problem.propriety_tests)
    ]


def check_vanishing_scales(task: Task, estimate: Estimate) -> ProprietyFindings:
    """Find the unknown scales whose prior has infinite mass where the marginal likelihood levels off.

    That happens as the scale of a prior tends to 0, and as that of the noise does if the model can fit every datum.
    `estimate` has the posterior mean and std of each unknown.
    """
    problem = task.posterior.problem
    findings = ProprietyFindings()
    # The default priors of promoted unknowns have finite mass near 0, and their values matter to no other prior's.
    promoted = dict.fromkeys(problem.promoted_names, Marginal(np.zeros(()), np.ones(())))
    marginals = estimate.marginals | promoted
    means = {name: _choose_finite_centre(marginals[name]) for name in problem.unknowns}
    stds = {name: np.asarray(marginals[name].std) for name in problem.unknowns}
    # The probes need a finite step, also for an unknown without a variance.
    stds = {name: np.where(np.isinf(std), abs(means[name]), std) for name, std in stds.items()}
    for name in list_improper_scales(problem):
        if name in promoted:
            continue
        is_divergent = _find_divergent_elements(problem, name, means, stds)
        if not is_divergent.any():
            continue
        cause = f"the prior of {name} has infinite mass where a scale tends to 0"
        is_precise = (stds[name] < _MAX_RELATIVE_STD * abs(means[name])).ravel()
        if is_precise[is_divergent].all() and all(check.passed for check in estimate.checks):
            findings.notes.append(
                f"strictly, the posterior is improper: {cause}. The data put the scale far from 0, so the results "
                f"omit that region. {_HINT}"
            )
        else:
            findings.add_failure(f"the posterior is improper: {cause}, and the likelihood is positive there. {_HINT}")
    return findings


def _choose_finite_centre(marginal: Marginal) -> Array:
    """Return the mean, or the nearer limit of the interval where the sum of diverging draws has overflowed."""
    if marginal.lower is None or marginal.upper is None:
        return np.asarray(marginal.value)
    return np.where(np.isinf(marginal.value), np.clip(0, marginal.lower, marginal.upper), marginal.value)


def _find_divergent_elements(problem: Problem, name: str, means: UnknownValues, stds: UnknownValues) -> Array:
    """Return a mask of the elements of `name` whose prior has infinite mass at an end where a scale vanishes."""
    unknown = problem.unknowns[name]
    hyperpriors = [prior for prior in problem.priors if name in prior.names]
    prior_problem = replace(problem, observations=[], priors=hyperpriors, derived={})
    posterior = Posterior(prior_problem, with_prior=True, is_joint=True)
    coordinates = posterior.coordinates
    indices = np.flatnonzero(coordinates.get_mask([name]))[:MAX_MULTISTART_SIZE]
    probe = TailProbe(posterior.objective, coordinates.to_point(means), coordinates.to_point(stds))
    tails = probe.measure_tails(indices)
    scales = _list_plateau_scales(problem, unknown.node)
    free_elements = np.flatnonzero(unknown.lower < unknown.upper)
    is_divergent = np.zeros(unknown.node.size, bool)
    for side, index in np.argwhere(np.isfinite(tails.divergence_heights[:, indices])):
        element = free_elements[index]
        moved = np.array(means[name])
        bound = (unknown.lower, unknown.upper)[side][element]
        if np.isinf(bound):
            moved.flat[element] += np.sign(bound) * _VANISHING_FACTOR * (abs(moved) + stds[name]).flat[element]
        else:
            moved.flat[element] = bound + (moved.flat[element] - bound) / _VANISHING_FACTOR
        before = _evaluate_nodes(problem, scales, means)
        after = _evaluate_nodes(problem, scales, means | {name: moved})
        is_divergent[element] |= np.any(after < before * _VANISHING_FACTOR**-0.25)
    return is_divergent


def _list_plateau_scales(problem: Problem, variable: Node) -> list[Node]:
    """Return the scales that depend on `variable`, and at whose limit 0 the marginal likelihood is positive."""
    model_variables = find_variables(*(observation.prediction.node for observation in problem.observations))
    fitted_unknowns = [unknown for unknown in problem.unknowns.values() if unknown.node in model_variables]
    fitted_count = sum(np.count_nonzero(unknown.lower < unknown.upper) for unknown in fitted_unknowns)
    terms = [prior.term for prior in problem.priors]
    terms += [observation.term for observation in problem.observations if observation.data_count <= fitted_count]
    return [scale for term in terms for scale in term.scale_nodes if variable in find_variables(scale)]


def _evaluate_nodes(problem: Problem, nodes: list[Node], values: Mapping[str, Array]) -> Array:
    if not nodes:
        return np.zeros(0)
    program = Program([unknown.node for unknown in problem.unknowns.values()], nodes)
    outputs = program(*(np.asarray(values[name]) for name in problem.unknowns))
    return np.concatenate([output.ravel() for output in outputs])
