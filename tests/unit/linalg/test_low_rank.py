"""The randomised search for a dominant eigenspace."""

import numpy as np

from bayescli.linalg.low_rank import find_dominant_subspace


def test_dominant_subspace_contains_every_copy_of_a_repeated_eigenvalue(rng):
    eigenvalues = np.append(np.full(70, 50.0), np.full(230, 1e-4))
    subspace = find_dominant_subspace(lambda rows: rows * eigenvalues, np.zeros((0, 300)), 0.04, 250, rng)
    assert subspace.max_remaining_eigenvalue < 0.04
    assert np.sum(np.linalg.eigvalsh(subspace.projected_matrix) > 49.9) == 70
