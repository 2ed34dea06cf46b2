"""The projection operator of the `radon` model."""

import numpy as np
import pytest
from support import assert_close
from support.forward_models import assert_adjoint_identity

from bayescli.forward.radon import FanGeometry, build_projection
from bayescli.geometry import ray_integrals

# Rays that are parallel to an axis divide by zero, which a solve ignores.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("fan", [None, FanGeometry(7.0, 4.0)], ids=["parallel", "fan"])
def test_projection_satisfies_the_adjoint_identity(rng, fan):
    angles = np.array([0.0, 50, 90, 215])
    assert_adjoint_identity(build_projection((6, 9), np.array([0.5, 0.4]), angles, 7, 0.6, fan), rng)


def test_retraced_rays_match_the_stored_matrix(rng, monkeypatch):
    arguments = ((9, 8), np.ones(2), np.array([0.0, 33, 90]), 12, 1.0)
    stored = build_projection(*arguments)
    monkeypatch.setattr(ray_integrals, "MAX_STORED_NONZEROS", 0)
    retraced = build_projection(*arguments)
    assert_close(retraced.matvec(np.eye(72)).T, stored.to_sparse().toarray())
    assert_adjoint_identity(retraced, rng)
