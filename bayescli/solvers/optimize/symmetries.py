"""Candidates for further modes, from the symmetries that known modes commonly have."""

from functools import cache

import numpy as np

from bayescli.core.arrays import Array

# Components are exchanged in problems of up to this many elements. Each has up to this many elements.
_MAX_EXCHANGE_SIZE = 24
_MAX_COMPONENT_SIZE = 6


def list_signed_permutations(size: int) -> tuple[Array, Array]:
    """Return indices and signs, both shaped (map, `size`), such that `signs * x[indices]` may be as probable as x.

    The maps negate all elements or one of them, or exchange two components such as the terms of a sum of peaks.
    """
    exchanges = _list_exchanges(size) if size <= _MAX_EXCHANGE_SIZE else np.zeros((0, size), int)
    flips = np.vstack([-np.ones(size), 1 - 2 * np.eye(size)])
    identities = np.broadcast_to(np.arange(size), flips.shape)
    return np.vstack([identities, exchanges]), np.vstack([flips, np.ones(exchanges.shape)])


@cache
def _list_exchanges(size: int) -> Array:
    """Return the permutations that exchange two equally spaced sets of elements.

    That covers components that are declared in turn, as in a1, k1, a2, k2, and as vectors, as in a1, a2, k1, k2.
    """
    permutations = []
    for length in range(1, _MAX_COMPONENT_SIZE + 1):
        strides = range(1, size // length + 1) if length > 1 else [1]
        for stride in strides:
            offsets = range(1, stride) if stride > 1 else range(length, size, length)
            for offset in offsets:
                for first in range(size - offset - (length - 1) * stride):
                    members = first + stride * np.arange(length)
                    permutation = np.arange(size)
                    permutation[members] = members + offset
                    permutation[members + offset] = members
                    permutations.append(permutation)
    return np.array(permutations, int).reshape(-1, size)


def combine_modes(points: Array, stds: Array, max_count: int) -> Array:
    """Return up to about `max_count` sums of a row of `points` and a difference between the first row and another.

    They are modes if the density is periodic, or is a product of factors. The shortest differences in `stds` are used.
    """
    differences = points[1:] - points[0]
    lengths = np.log1p(abs(differences) / stds).sum(axis=1)
    differences = differences[np.argsort(lengths, kind="stable")[: max(max_count // (2 * len(points)), 1)]]
    return (points[:, None] + np.vstack([differences, -differences])).reshape(-1, points.shape[1])
