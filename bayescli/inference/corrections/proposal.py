"""The proposal of importance sampling: a heavy-tailed mixture with a component for each mode, and its adaptation."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.diagnostics.importance import (
    compute_effective_count,
    compute_proposal_log_density,
    draw_standard_proposal,
    normalise_weights,
)
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform

# Moments are matched to at least this many effective draws for each coordinate, plus the second number. The weights are
# raised to the first of these powers that leaves so many.
_MATCHED_DRAWS_PER_ELEMENT = 4
_MIN_MATCHED_DRAW_COUNT = 20
_TEMPERING_POWERS = 0.7 ** np.arange(30)
# In stds. A more distant bound is not transformed away, since it removes few draws.
_NEAR_BOUND_DISTANCE = 10


@dataclass(frozen=True)
class Component:
    """A location `mean`, and a square matrix `root` for which `root.T @ root` is the scale matrix."""

    mean: Array
    root: Array

    @property
    def stds(self) -> Array:
        """The std of each coordinate under the Gaussian with this location and scale."""
        return np.sqrt(compute_squared_norms(self.root.T))

    @property
    def log_determinant(self) -> float:
        """The log of the absolute determinant of `root`."""
        stds = self.stds
        return float(np.linalg.slogdet(self.root / stds)[1] + np.log(stds).sum())

    def compute_squared_distances(self, points: Array) -> Array:
        """Return the squared Mahalanobis distance of each row of `points`."""
        stds = self.stds
        return compute_squared_norms((points - self.mean) / stds @ np.linalg.inv(self.root / stds))


class Sample(NamedTuple):
    """Draws shaped (draw, coordinate), with their log importance ratios and the proposal's log-densities."""

    points: Array
    log_ratios: Array
    log_densities: Array

    def join(self, other: Sample) -> Sample:
        """Return these draws followed by those of `other`, which come from the same proposal."""
        return Sample(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))


@dataclass(frozen=True)
class MixtureProposal:
    """A mixture of standard proposals for the density exp(-`objective`).

    `components` are in the coordinates of `transform`, if there is one. All points are in those of `objective`.
    """

    objective: Objective
    components: list[Component]
    # The fraction of the draws that each component makes.
    fractions: Array
    transform: UnconstrainingTransform | None = None

    def draw_sample(self, rng: np.random.Generator, count: int) -> Sample:
        """Return an even number `count` of draws."""
        counts = 2 * np.diff(np.round(np.cumsum(self.fractions) * count / 2), prepend=0).astype(int)
        points = np.vstack(
            [
                component.mean + draw_standard_proposal(rng, component_count, component.mean.size) @ component.root
                for component, component_count in zip(self.components, counts, strict=True)
            ]
        )
        log_ratios, log_densities = self._evaluate(points)
        return Sample(self.transform.to_declared(points) if self.transform else points, log_ratios, log_densities)

    def compute_log_ratios(self, points: Array) -> Array:
        """Return the log-ratio that a draw at each row of `points` would have."""
        return self._evaluate(self.transform.from_declared(points) if self.transform else points)[0]

    def adapt(self, sample: Sample) -> MixtureProposal | None:
        """Return the proposal whose components match the moments of `sample`, or None if it has too few valid draws.

        Each draw counts for the components in proportion to their densities. Near bounds are transformed away.
        """
        is_valid = np.isfinite(sample.log_ratios)
        points = sample.points[is_valid]
        log_terms = self._compute_log_terms(self.transform.from_declared(points) if self.transform else points)
        log_responsibilities = log_terms - np.logaddexp.reduce(log_terms, axis=0)
        transform = self.transform or self._create_transform()
        if transform:
            points = transform.from_declared(points)
        components = []
        for responsibilities in np.exp(log_responsibilities):
            component = _match_moments(points, sample.log_ratios[is_valid], responsibilities)
            if component is None:
                return None
            components.append(component)
        return replace(self, components=components, transform=transform)

    def _create_transform(self) -> UnconstrainingTransform | None:
        objective = self.objective
        is_near = np.zeros(objective.size, bool)
        for component in self.components:
            distances = np.minimum(component.mean - objective.lower, objective.upper - component.mean)
            is_near |= distances < _NEAR_BOUND_DISTANCE * component.stds
        return UnconstrainingTransform(objective, is_near) if is_near.any() else None

    def _evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the log-ratios and the proposal's log-densities, at `points` in the components' coordinates."""
        log_densities = np.logaddexp.reduce(self._compute_log_terms(points), axis=0)
        objective = self.transform.objective if self.transform else self.objective
        return -objective.evaluate(points) - log_densities, log_densities

    def _compute_log_terms(self, points: Array) -> Array:
        """Return the log of each component's term in the density, shaped (component, point)."""
        return np.array(
            [
                compute_proposal_log_density(component.compute_squared_distances(points), points.shape[1])
                + (np.log(fraction) - component.log_determinant)
                for component, fraction in zip(self.components, self.fractions, strict=True)
            ]
        )


def _match_moments(points: Array, log_ratios: Array, responsibilities: Array) -> Component | None:
    """Return the mean and covariance of `points` under their weights times `responsibilities`."""
    min_count = _MATCHED_DRAWS_PER_ELEMENT * points.shape[1] + _MIN_MATCHED_DRAW_COUNT
    if len(points) < min_count:
        return None
    for power in _TEMPERING_POWERS:
        weights = normalise_weights(power * log_ratios + np.log(responsibilities))
        if compute_effective_count(weights) >= min_count:
            # Subtracting one draw first preserves the digits of a coordinate with a large offset.
            origin = points[weights.argmax()]
            offset = weights @ (points - origin)
            root = np.linalg.qr(np.sqrt(weights)[:, None] * (points - origin - offset), mode="r")
            return Component(origin + offset, root) if np.all(abs(root.diagonal()) > 0) else None
    return None
