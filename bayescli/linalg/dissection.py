"""Nested dissection (George, 1973): an elimination order for a sparse symmetric matrix, as levels of dense fronts.

The nodes of the matrix's graph are its rows. Each domain of nodes is bisected by a separator, which is eliminated after
both halves. A front consists of one separator, whose nodes are its pivots, and of its border: the nodes of earlier
separators that adjoin its domain. The fronts of a level are padded to one size, so that they form one batch.
"""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.linalg.operators import SparseArray

# Bisection ends when no domain has more nodes than this.
_MAX_LEAF_SIZE = 20
# A hub is a node whose degree exceeds this multiple of the median degree by this margin. Hubs are eliminated last.
_HUB_DEGREE_RATIO = 20
_HUB_DEGREE_MARGIN = 100
# The range of an additional coordinate that increases with the node index, so that coincident nodes can be separated.
_TIE_BREAKING_RANGE = 1e-6
# The number of landmark searches for graph coordinates. With fewer, large regions of a grid become collinear.
_LANDMARK_COUNT = 7
# The cost model of the factorisation: multiplications per nanosecond, and nanoseconds per entry, front and level.
_MULTIPLICATIONS_PER_NS = 20
_ENTRY_COST_NS = 12
_FRONT_COST_NS = 3000
_LEVEL_COST_NS = 2e5


@dataclass
class DissectionLevel:
    """The fronts at one depth of the dissection tree. A slot is a row or column of a front: pivots, then border."""

    # The nodes of each front, shaped (front, slot) and padded with the number of nodes.
    pivots: Array
    border: Array
    # For each front: its parent on the level above, which half (0 or 1) of the parent's domain it covers, and the slots
    # of its border in the parent.
    parents: Array
    halves: Array
    parent_slots: Array
    # The matrix entries in the pivot rows: their indices among the stored values, and their front, row and column.
    entry_indices: Array
    entry_positions: tuple[Array, Array, Array]

    @property
    def pivot_count(self) -> int:
        """The padded number of pivots in a front."""
        return self.pivots.shape[1]

    @property
    def front_size(self) -> int:
        """The padded number of slots in a front."""
        return self.pivot_count + self.border.shape[1]


class NestedDissection:
    """The symbolic factorisation of a sparsity pattern. `levels` starts at the root separator."""

    def __init__(self, pattern: SparseArray, coordinates: Array | None = None) -> None:
        """`pattern` is CSR with both triangles. `coordinates` has a row for each node, and guides the bisection."""
        size = pattern.shape[0]
        self.size = size
        self.levels: list[DissectionLevel] = []
        degrees = np.diff(pattern.indptr)
        is_hub = degrees > _HUB_DEGREE_RATIO * np.median(degrees) + _HUB_DEGREE_MARGIN
        if coordinates is None:
            coordinates = _compute_graph_coordinates(pattern, is_hub)
        coordinates = np.column_stack([coordinates, np.arange(size) * _TIE_BREAKING_RANGE / size])
        # These three arrays list the entries in the rows that are not yet in a separator.
        rows = np.repeat(np.arange(size), degrees)
        columns = pattern.indices
        entry_indices = np.arange(pattern.nnz)
        is_remaining = np.ones(size, bool)
        domains = np.zeros(size, np.int64)
        parent_layout = None
        while is_remaining.any():
            nodes = np.flatnonzero(is_remaining)
            # A label is twice the index of the parent domain, plus the half.
            labels, domains[nodes] = _compress_labels(domains[nodes])
            is_upper = np.zeros(size, bool)
            if np.bincount(domains[nodes]).max() <= _MAX_LEAF_SIZE:
                is_pivot = is_remaining.copy()
            else:
                is_upper[nodes] = _bisect_domains(coordinates[nodes], domains[nodes])
                is_pivot = is_remaining & is_hub
                is_pivot[rows[~is_upper[rows] & (is_upper & ~is_hub)[columns]]] = True
            is_border_entry = ~is_remaining[columns]
            layout = _FrontLayout(
                size,
                len(labels),
                pivot_keys=domains[is_pivot] * size + np.flatnonzero(is_pivot),
                border_keys=domains[rows[is_border_entry]] * size + columns[is_border_entry],
            )
            is_pivot_row = is_pivot[rows]
            assembled = np.flatnonzero(is_pivot_row & (is_pivot[columns] | is_border_entry))
            fronts = domains[rows[assembled]]
            positions = (
                fronts,
                layout.find_slots(fronts, rows[assembled]),
                layout.find_slots(fronts, columns[assembled]),
            )
            parents, halves = np.divmod(labels, 2)
            slots = parent_layout.find_slots(parents[:, None], layout.border) if parent_layout else layout.border
            self.levels.append(
                DissectionLevel(
                    layout.pivots, layout.border, parents, halves, slots, entry_indices[assembled], positions
                )
            )
            is_remaining &= ~is_pivot
            domains = 2 * domains + is_upper
            parent_layout = layout
            rows = rows[~is_pivot_row]
            columns = columns[~is_pivot_row]
            entry_indices = entry_indices[~is_pivot_row]

    @property
    def cost_ns(self) -> float:
        """The cost of the numerical factorisation in nanoseconds."""
        return sum(map(_estimate_level_cost, self.levels))

    @property
    def element_count(self) -> float:
        """The peak memory of the factorisation, in float64 elements."""
        stored_count = sum(level.pivots.size * level.front_size + 4 * level.entry_indices.size for level in self.levels)
        return stored_count + 4 * max(len(level.pivots) * level.front_size**2 for level in self.levels)


def _estimate_level_cost(level: DissectionLevel) -> float:
    entry_count = level.front_size**2
    elimination_ns = level.pivot_count * entry_count / _MULTIPLICATIONS_PER_NS
    return len(level.pivots) * (elimination_ns + _ENTRY_COST_NS * entry_count + _FRONT_COST_NS) + _LEVEL_COST_NS


class _FrontLayout:
    """The assignment of nodes to slots in the fronts of one level. A key is front * node_count + node."""

    def __init__(self, node_count: int, front_count: int, pivot_keys: Array, border_keys: Array) -> None:
        self._node_count = node_count
        pivot_keys = np.sort(pivot_keys)
        border_keys = np.sort(border_keys)
        border_keys = border_keys[np.diff(border_keys, prepend=-1) > 0]
        self.pivots, pivot_slots = self._tabulate(pivot_keys, front_count)
        self.border, border_slots = self._tabulate(border_keys, front_count)
        keys = np.concatenate([pivot_keys, border_keys])
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._slots = np.concatenate([pivot_slots, border_slots + self.pivots.shape[1]])[order]

    def _tabulate(self, keys: Array, front_count: int) -> tuple[Array, Array]:
        """Return a padded table with the nodes of each front in a row, and the column of each of the sorted `keys`."""
        fronts, nodes = np.divmod(keys, self._node_count)
        lengths = np.bincount(fronts, minlength=front_count)
        slots = np.arange(len(keys)) - (np.cumsum(lengths) - lengths)[fronts]
        table = np.full((front_count, lengths.max(initial=1)), self._node_count)
        table[fronts, slots] = nodes
        return table, slots

    def find_slots(self, fronts: Array, nodes: Array) -> Array:
        """Return the slot of each node in its front. Padding maps to one spare slot after the last."""
        slots = np.append(self._slots, 0)[np.searchsorted(self._keys, fronts * self._node_count + nodes)]
        return np.where(nodes < self._node_count, slots, self.pivots.shape[1] + self.border.shape[1])


def _compress_labels(labels: Array) -> tuple[Array, Array]:
    """Return the distinct `labels` in increasing order, and the index of each label among them."""
    is_present = np.bincount(labels) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[labels]


def _bisect_domains(coordinates: Array, domains: Array) -> Array:
    """Return whether each node lies above the centroid of its domain, in the coordinate with the largest variance."""
    node_counts = np.bincount(domains)
    centred = np.array([values - (np.bincount(domains, values) / node_counts)[domains] for values in coordinates.T])
    widest_axes = np.array([np.bincount(domains, values**2) for values in centred]).argmax(axis=0)
    return centred[widest_axes[domains], np.arange(len(domains))] > 0


def _compute_graph_coordinates(pattern: SparseArray, is_hub: Array) -> Array:
    """Return coordinates for each node: its graph distances from well-separated landmarks, and its component."""
    from scipy import sparse
    from scipy.sparse import csgraph

    hub_filter = sparse.diags_array((~is_hub).astype(float))
    graph = (hub_filter @ abs(pattern) @ hub_filter).tocsr()
    graph.eliminate_zeros()
    _, components = csgraph.connected_components(graph, directed=False)
    nearest_distances = np.zeros(len(components))
    distances = []
    # The first search starts from an arbitrary node of each component, and serves only to find the first landmark.
    for search in range(_LANDMARK_COUNT):
        order = np.lexsort((nearest_distances, components))
        landmarks = order[np.diff(components[order], append=-1) != 0]
        distances.append(csgraph.dijkstra(graph, indices=landmarks, unweighted=True, min_only=True))
        nearest_distances = distances[-1] if search < 2 else np.minimum(nearest_distances, distances[-1])
    return np.column_stack([*distances[1:], components * float(len(components))])
