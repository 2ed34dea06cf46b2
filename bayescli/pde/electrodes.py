"""The complete electrode model of EIT (Somersalo, Cheney and Isaacson, 1992), as a network of conductances.

The degrees of freedom are the finite-element potentials in the body, followed by the potential of each electrode. A
contact layer connects each electrode to the boundary beneath it. The last electrode is grounded.
"""

import numpy as np
from scipy import sparse

from bayescli.core.arrays import Array
from bayescli.geometry.triangles import TriangleMesh
from bayescli.graph import Node
from bayescli.graph.linear import concatenate, reduce_sum
from bayescli.linalg.operators import SparseArray
from bayescli.pde.conduction import ConductionSystem

# This multiple of (electrode width / mean conductivity) is added to a contact impedance, so that it may be 0.
_CONTACT_IMPEDANCE_OFFSET = 1e-5
# This fraction of the mean conductivity is added everywhere, so that an insulator may lie on a lower bound of 0.
_CONDUCTIVITY_OFFSET = 1e-6
# A boundary segment shorter than this fraction of the perimeter is a rounding artefact, and is dropped.
_MIN_SEGMENT_FRACTION = 1e-10
# Three Gauss-Legendre points integrate the square of a quadratic potential exactly.
_GAUSS_POINT_COUNT = 3


def build_resistance_matrix(
    mesh: TriangleMesh, endpoints: Array, overlap_areas: SparseArray, conductivity: Node, contact_impedance: Node
) -> Node:
    """Return the graph of the matrix R that maps electrode currents to electrode potentials, U = R I.

    R has shape (L - 1, L - 1) for L electrodes: the last electrode is omitted, and potentials are relative to it.
    `endpoints` has shape (L, 2, 2), and gives the two ends of each electrode in anticlockwise order. `overlap_areas`
    maps the vector `conductivity` to the quadrature points, as `TriangleMesh.compute_overlap_areas` does.
    `contact_impedance` has shape (L,).
    """
    voltage_drops, contact_weights = _build_contact_matrices(mesh, endpoints)
    body_gradient = mesh.build_gradient()
    body_dof_count = body_gradient.shape[1]
    body_gradient.resize(body_gradient.shape[0], voltage_drops.shape[1])
    gradient_matrix = sparse.vstack([body_gradient, voltage_drops], format="csr")[:, :-1]
    # The areas appear twice, for ∂/∂x and for ∂/∂y.
    weight_matrix = sparse.block_diag([sparse.vstack([overlap_areas, overlap_areas]), contact_weights], format="csr")

    mean_conductivity = reduce_sum(conductivity) / conductivity.size
    widths = contact_weights.sum(axis=0)
    contact_impedance = contact_impedance + _CONTACT_IMPEDANCE_OFFSET * widths / mean_conductivity
    coefficient = concatenate([conductivity + _CONDUCTIVITY_OFFSET * mean_conductivity, 1 / contact_impedance])
    electrode_dofs = np.arange(body_dof_count, gradient_matrix.shape[1])
    return ConductionSystem(gradient_matrix, weight_matrix).build_resistances(coefficient, electrode_dofs)


def _build_contact_matrices(mesh: TriangleMesh, endpoints: Array) -> tuple[SparseArray, SparseArray]:
    """Return two matrices with a row for each quadrature point under an electrode.

    The first maps all degrees of freedom to the voltage drop across the contact layer. The second has the point's
    quadrature weight, a length, in the column of its electrode.
    """
    boundary = mesh.trace_boundary()
    starts, stops = boundary.project_points(endpoints.reshape(-1, 2)).reshape(-1, 2).T
    breakpoints = np.unique(np.concatenate([boundary.node_arc_lengths, starts, stops, [boundary.length]]))
    midpoints = (breakpoints[1:] + breakpoints[:-1]) / 2
    lengths = np.diff(breakpoints)
    is_covered = (midpoints[:, None] - starts) % boundary.length < (stops - starts) % boundary.length
    has_length = lengths[:, None] > _MIN_SEGMENT_FRACTION * boundary.length
    segment_indices, electrode_indices = np.nonzero(is_covered & has_length)

    gauss_points, gauss_weights = np.polynomial.legendre.leggauss(_GAUSS_POINT_COUNT)
    arc_lengths = midpoints[segment_indices, None] + np.outer(lengths[segment_indices], gauss_points / 2)
    weights = np.outer(lengths[segment_indices], gauss_weights / 2)
    body_potentials = mesh.build_boundary_interpolation(boundary, arc_lengths.ravel())
    electrode_rows = np.repeat(electrode_indices, _GAUSS_POINT_COUNT)
    electrode_potentials = sparse.eye_array(len(endpoints), format="csr")[electrode_rows]
    voltage_drops = sparse.hstack([body_potentials, -electrode_potentials])
    return voltage_drops, sparse.diags_array(weights.ravel()) @ electrode_potentials
