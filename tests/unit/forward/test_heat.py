"""The linear operator of the `heat` model."""

import numpy as np
import pytest
from support.forward_models import assert_adjoint_identity

from bayescli.forward.heat import HeatPropagator
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import CosineBasis, FourierBasis, HalfCellSineBasis


@pytest.mark.parametrize("basis_class", [CosineBasis, HalfCellSineBasis, FourierBasis])
def test_propagator_satisfies_the_adjoint_identity(rng, basis_class):
    propagator = HeatPropagator(Grid.with_unit_cells((4, 5)), basis_class((4, 5)), np.array([0.1, 0.4]))
    assert_adjoint_identity(propagator, rng)
