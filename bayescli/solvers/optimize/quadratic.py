"""The minima of a batch of quadratics g @ s + s @ H @ s / 2, without constraints or within a box."""

import numpy as np

from bayescli.core.arrays import Array

_MAX_ROUNDS = 30
# The fractions of a Newton step that the projected line search tries.
_STEP_FRACTIONS = 0.5 ** np.arange(24)
# The step to the nearest bound is lengthened by this factor and then clipped, so that it lands exactly on the bound.
_BOUND_OVERSHOOT = 1 + 1e-12


def solve_batch(matrices: Array, vectors: Array) -> Array:
    """Solve systems shaped (member, size, size) and (member, size). The solution is NaN for a singular matrix."""
    try:
        return np.linalg.solve(matrices, vectors[..., None])[..., 0]
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full(vectors.shape, np.nan)
        systems = zip(matrices, vectors, strict=True)
        return np.concatenate([solve_batch(matrix[None], vector[None]) for matrix, vector in systems])


def minimise_in_box(hessians: Array, gradients: Array, lower: Array, upper: Array) -> Array:
    """Return the steps s, shaped (member, size), by projected Newton iterations from s = 0, which must be in the box.

    An element that reaches a bound stays there until the free elements have converged. That prevents the zigzag
    between faces that slows plain projection. A member's step is NaN if no descent was found because its quadratic is
    not convex, which tells the caller to increase the damping.
    """
    all_steps = np.zeros(gradients.shape)
    identity = np.eye(gradients.shape[1])
    members = np.arange(len(all_steps))
    # Whether a member is at the minimum on its current face of the box.
    is_face_optimal = np.ones(len(all_steps), bool)
    for _ in range(_MAX_ROUNDS):
        hessian = hessians[members]
        steps = all_steps[members]
        min_steps = lower[members]
        max_steps = upper[members]
        gradient = gradients[members] + (hessian @ steps[..., None])[..., 0]
        must_stay = ~is_face_optimal[members, None]
        is_at_lower = steps <= min_steps
        is_at_upper = steps >= max_steps
        is_active = (is_at_lower & ((gradient >= 0) | must_stay)) | (is_at_upper & ((gradient <= 0) | must_stay))
        reduced_hessian = np.where(is_active[:, :, None] | is_active[:, None, :], identity, hessian)
        newton_steps = solve_batch(reduced_hessian, np.where(is_active, 0, -gradient))

        trials = steps + newton_steps
        is_feasible = ((trials >= min_steps) & (trials <= max_steps)).all(axis=1)
        # A feasible Newton step that descends is the minimum along its direction, so it needs no line search.
        has_decreased = is_feasible & (np.vecdot(gradient, newton_steps) < 0) & np.isfinite(trials).all(axis=1)
        if not has_decreased.all():
            trials, has_decreased = _search_projected_path(hessian, gradient, steps, newton_steps, min_steps, max_steps)
        all_steps[members[has_decreased]] = trials[has_decreased]
        gradient += (hessian @ (trials - steps)[..., None])[..., 0]
        points_inward = np.where(is_at_lower, gradient < 0, gradient > 0)
        can_release = (is_active & (min_steps < max_steps) & points_inward).any(axis=1)
        should_continue = np.where(is_feasible, can_release, has_decreased | ~is_face_optimal[members])
        is_face_optimal[members] = is_feasible | ~has_decreased
        members = members[should_continue]
        if not members.size:
            break
    can_descend = ((gradients < 0) & (upper > 0)) | ((gradients > 0) & (lower < 0))
    all_steps[~all_steps.any(axis=1) & can_descend.any(axis=1)] = np.nan
    return all_steps


def _search_projected_path(
    hessians: Array, gradients: Array, origins: Array, directions: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Return each member's best trial along its projected direction, and whether that lowers its quadratic."""
    offsets_to_bounds = np.where(directions < 0, lower - origins, upper - origins)
    breakpoints = offsets_to_bounds / np.where(directions == 0, np.nan, directions)
    breakpoints = np.where(breakpoints > 0, np.minimum(breakpoints * _BOUND_OVERSHOOT, 1), 1)
    fixed_fractions = np.broadcast_to(_STEP_FRACTIONS, (len(origins), _STEP_FRACTIONS.size))
    fractions = np.hstack([fixed_fractions, breakpoints.min(axis=1, keepdims=True)])
    trials = np.clip(origins[:, None] + fractions[..., None] * directions[:, None], lower[:, None], upper[:, None])
    moves = trials - origins[:, None]
    changes = np.einsum("pki,pki->pk", moves, gradients[:, None] + moves @ hessians / 2)
    best = np.arange(len(origins)), np.nan_to_num(changes, nan=np.inf).argmin(axis=1)
    return trials[best], changes[best] < 0
