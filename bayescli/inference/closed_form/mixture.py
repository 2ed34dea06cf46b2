"""The moments and credible intervals of the Gaussian mixture that a rule over the hyperparameters defines."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node, Program
from bayescli.graph.derivatives import compute_degrees, find_dependents
from bayescli.graph.linear import flatten
from bayescli.inference.closed_form.hyperparameter_density import MIN_DECAY_RATE, HeavyTail, HyperparameterDensity
from bayescli.inference.closed_form.mixture_quantiles import summarise_gaussian_mixtures
from bayescli.inference.closed_form.quadrature import QuadratureRule
from bayescli.inference.summaries.uncertainty import (
    ALL_UNKNOWNS,
    GaussianUncertainty,
    add_std_error_diagnostics,
    compute_jacobians,
    compute_predictions,
    requires_derived_covariance,
)
from bayescli.inference.task import Task
from bayescli.result import Check, Estimate, Marginal

# The maximum relative error of a stochastic std at a single node.
_MAX_NODE_STD_ERROR = 0.1
# A solver's check may fail at nodes of up to this total weight.
_MAX_INACCURATE_WEIGHT = 0.01


def classify_quantities(task: Task) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return the quantities that are Gaussian given the hyperparameters, and those that depend on them alone.

    Under CM with unknown scales, new data are simulated instead, so that the result has their Monte Carlo errors.
    """
    posterior = task.posterior
    quantities = posterior.quantities
    nodes = [quantity.node for quantity in quantities.values()]
    coordinate_dependents = find_dependents(nodes, posterior.x)
    degrees = compute_degrees(nodes, [posterior.x, posterior.scale_coordinates.x])
    simulates_data = task.estimator.type != "MAP" and posterior.scale_coordinates.x.size > 0
    linear_nodes = {}
    scale_nodes = {}
    for (name, quantity), degree in zip(quantities.items(), degrees, strict=True):
        sampler = quantity.noise.sampler if quantity.noise else None
        has_gaussian_noise = sampler is not None and sampler.is_gaussian and not sampler.is_multiplicative
        if sampler is None and quantity.node not in coordinate_dependents:
            scale_nodes[name] = quantity.node
        elif degree <= 1 and (sampler is None or (has_gaussian_noise and not simulates_data)):
            linear_nodes[name] = quantity.node
    return linear_nodes, scale_nodes


@dataclass
class _Component:
    """One conditional posterior. Each array is flattened."""

    uncertainty: GaussianUncertainty
    # By the name of a linear quantity.
    means: dict[str, Array]
    variances: dict[str, Array]
    # By the name of a quantity whose covariance is written, in the order of that matrix.
    vectors: dict[str, Array]
    covariances: dict[str, Array]


class MixtureSummariser:
    """The estimate of the quantities that `classify_quantities` returns.

    An element without a finite variance has an infinite std.
    """

    def __init__(self, task: Task, density: HyperparameterDensity, rule: QuadratureRule) -> None:
        posterior = task.posterior
        self._task = task
        self._density = density
        self._rule = rule
        self._linear_nodes, self._scale_nodes = classify_quantities(task)
        self._covariance_nodes = {
            name: flatten(node, posterior.problem.order)
            for name, node in (self._linear_nodes | self._scale_nodes).items()
            if requires_derived_covariance(task, name)
        }
        if task.estimator.requires_covariance(posterior.problem.size):
            self._covariance_nodes[ALL_UNKNOWNS] = posterior.unknown_vector
        self._scales = density.compute_scales(rule.centre[None])[0]
        nodes = [*self._linear_nodes.values(), *self._covariance_nodes.values()]
        self._jacobians = compute_jacobians(task, nodes, density.get_solution(rule.centre).gaussian.mean, self._scales)
        self._program = Program([posterior.x, posterior.scale_coordinates.x], list(self._jacobians))
        # The quantities of which an element has no mean.
        self.names_without_mean: set[str] = set()

    def summarise(self, points: Array, weights: Array) -> Estimate:
        """Return the estimate under the mixture whose components are at `points`."""
        task = self._task
        estimate, covariances = self._summarise_linear_quantities(points, weights)
        estimate.marginals |= {name: self._summarise_scale_function(node) for name, node in self._scale_nodes.items()}
        for tail in self._density.heavy_tails if self._rule.may_have_heavy_tails else []:
            self._mark_divergent_moments(tail, estimate, covariances)
        estimate.covariance = covariances.pop(ALL_UNKNOWNS, None)
        for name, marginal in estimate.marginals.items():
            quantity = task.posterior.quantities[name]
            parts = (marginal.value, marginal.std, marginal.lower, marginal.upper)
            estimate.marginals[name] = Marginal(*(quantity.mask_missing(np.asarray(part)) for part in parts))
            if name in covariances:
                order = task.posterior.problem.order
                estimate.marginals[name].covariance = quantity.mask_missing_covariance(covariances[name], order)
        return estimate

    def _iter_components(self, points: Array, groups: list[Array], std_error: float) -> Iterator[_Component]:
        """Yield the conditional posterior of the solve that each of `groups` of `points` shares."""
        task = self._task
        density = self._density
        first_points = points[[group[0] for group in groups]]
        rows = zip(first_points, density.compute_scales(first_points), strict=True)
        for index, (point, scales) in enumerate(rows):
            task.context.progress("averaging over the scales", index / len(groups))
            solution = density.get_solution(point)
            uncertainty = GaussianUncertainty(solution.gaussian, solution.system)
            values = dict(zip(self._jacobians, self._program(solution.gaussian.mean, scales), strict=True))
            component = _Component(uncertainty, {}, {}, {}, {})
            for name, node in self._covariance_nodes.items():
                component.vectors[name] = values[node]
                component.covariances[name] = uncertainty.compute_covariance(self._jacobians[node])
            for name, node in self._linear_nodes.items():
                component.means[name] = values[node].ravel()
                jacobian = self._jacobians[node]
                component.variances[name] = uncertainty.compute_variances(
                    task, name, jacobian, node.shape, std_error, index
                )
                if task.posterior.quantities[name].noise:
                    self._add_predictive_noise(component, name, point, scales)
            yield component

    def _add_predictive_noise(self, component: _Component, name: str, point: Array, scales: Array) -> None:
        """Add the noise of a new measurement at the hyperparameters of `point` to the quantity `name`."""
        task = self._task
        model = self._density.model
        quantity = task.posterior.quantities[name]
        noise = quantity.noise
        assert noise
        log_auto_values = np.log(self._density.compute_solved_values(point)[model.is_auto])
        factor, sampler = noise.resolve_auto_values(
            task.context.tuned_values | model.label_auto_values(log_auto_values)
        )
        noise_scales = factor * task.evaluate(noise.scale, component.uncertainty.gaussian.mean, scales)
        stds = sampler.compute_stds(component.means[name], noise_scales)
        indices = np.arange(stds.size).reshape(quantity.node.shape, order=noise.order)
        component.variances[name] = component.variances[name] + stds[indices.ravel()] ** 2
        if name in component.covariances:
            indices = indices.ravel(task.posterior.problem.order)
            component.covariances[name] += sampler.build_covariance(stds)[np.ix_(indices, indices)]

    def _summarise_linear_quantities(self, points: Array, weights: Array) -> tuple[Estimate, dict[str, Array]]:
        """Return the estimate of the linear quantities, and each covariance that is written."""
        task = self._task
        groups = self._density.group_by_solve(points)
        group_weights = np.array([weights[group].sum() for group in groups])
        factors = np.exp(self._density.compute_log_factors(points))
        # The errors of stochastic variances average out over the solves.
        std_error = min(task.estimator.std_error / float(np.linalg.norm(group_weights)), _MAX_NODE_STD_ERROR)
        means = {name: np.empty((weights.size, node.size)) for name, node in self._linear_nodes.items()}
        stds = {name: np.empty((weights.size, node.size)) for name, node in self._linear_nodes.items()}
        vectors = {name: np.empty((len(groups), node.size)) for name, node in self._covariance_nodes.items()}
        covariances = {name: np.zeros((node.size, node.size)) for name, node in self._covariance_nodes.items()}
        mean_point = np.zeros(task.posterior.size)
        centre_gaussian = self._density.get_solution(self._rule.centre).gaussian
        weighted_errors = []
        failures: list[tuple[float, Check]] = []
        for index, component in enumerate(self._iter_components(points, groups, std_error)):
            group = groups[index]
            weight = group_weights[index]
            gaussian = component.uncertainty.gaussian
            mean_point += weight * gaussian.mean
            for name in self._linear_nodes:
                means[name][group] = component.means[name]
                stds[name][group] = np.outer(factors[group], np.sqrt(component.variances[name]))
            for name in self._covariance_nodes:
                vectors[name][index] = component.vectors[name]
                covariances[name] += weights[group] @ factors[group] ** 2 * component.covariances[name]
            # Only the error estimates are stored, so that each component's factorisation is released.
            errors = GaussianUncertainty(centre_gaussian, variance_estimates=component.uncertainty.variance_estimates)
            weighted_errors.append((weight, errors))
            failures += [(weight, check) for check in gaussian.get_checks() if not check.passed]
        for name, rows in vectors.items():
            deviations = np.sqrt(group_weights)[:, None] * (rows - group_weights @ rows)
            covariances[name] += deviations.T @ deviations
        marginals = {
            name: summarise_gaussian_mixtures(weights, means[name], stds[name], task.estimator.level, node.shape)
            for name, node in self._linear_nodes.items()
        }
        estimate = Estimate(marginals, predictions=compute_predictions(task, mean_point, self._scales))
        add_std_error_diagnostics(estimate, weighted_errors, std_error)
        if sum(weight for weight, _ in failures) > _MAX_INACCURATE_WEIGHT:
            estimate.checks.append(failures[0][1])
        return estimate, covariances

    def _summarise_scale_function(self, node: Node) -> Marginal:
        """Return the moments and the credible interval of `node`, which depends only on the unknown scales."""
        level = self._task.estimator.level
        if not self._density.has_unknown_scales:
            (value,) = self._evaluate_scale_function(node, self._rule.centre[None])
            return Marginal(value, np.zeros(node.shape), value, value)
        points, weights = self._rule.get_moment_points()
        values = self._evaluate_scale_function(node, points)
        mean = np.average(values, 0, weights)
        std = np.sqrt(np.average((values - mean) ** 2, 0, weights))
        points, weights = self._rule.get_fine_points()
        values = self._evaluate_scale_function(node, points)
        probabilities = [(1 - level) / 2, (1 + level) / 2]
        return Marginal(mean, std, *np.quantile(values, probabilities, axis=0, weights=weights, method="inverted_cdf"))

    def _evaluate_scale_function(self, node: Node, points: Array) -> Array:
        values = self._task.evaluate(node, np.zeros(self._task.posterior.size), self._density.compute_scales(points))
        return np.broadcast_to(values, (len(points), *node.shape))

    def _mark_divergent_moments(self, tail: HeavyTail, estimate: Estimate, covariances: dict[str, Array]) -> None:
        """Make the variance infinite for each element whose second moment grows as fast as `tail` decays."""
        squared_factors = np.exp(2 * self._density.compute_log_factors(tail.points))[:, None]
        components = list(self._iter_components(tail.points, [np.array([0]), np.array([1])], _MAX_NODE_STD_ERROR))
        posterior = self._task.posterior
        masks = {}
        for name, marginal in estimate.marginals.items():
            if name in self._scale_nodes:
                means = self._evaluate_scale_function(self._scale_nodes[name], tail.points).reshape(2, -1)
                variances = np.zeros(means.shape)
            else:
                means = np.array([component.means[name] for component in components])
                variances = squared_factors * np.array([component.variances[name] for component in components])
            near, far = np.log(variances + (means - np.ravel(marginal.value)) ** 2)
            growth_rates = ((far - near) / tail.distance).reshape(np.shape(marginal.value))
            masks[name] = growth_rates > max(tail.decay_rate - MIN_DECAY_RATE, MIN_DECAY_RATE)
            marginal.std = np.where(masks[name], np.inf, np.asarray(marginal.std))
            if np.any(masks[name] & (growth_rates / 2 > tail.decay_rate - MIN_DECAY_RATE)):
                self.names_without_mean.add(name)
        for name, covariance in covariances.items():
            names = posterior.problem.unknowns if name == ALL_UNKNOWNS else [name]
            is_divergent = np.concatenate([masks[part].ravel(posterior.problem.order) for part in names])
            covariance[is_divergent] = np.nan
            covariance[:, is_divergent] = np.nan
            covariance[is_divergent, is_divergent] = np.inf
