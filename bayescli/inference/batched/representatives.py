"""The selection of the problems of a batch that represent all others, including the rare and extreme ones.

Up to noise, the estimate and the inputs of a problem determine its local minima. Problems that are close in both
therefore have nearby minima.
"""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node, find_variables, sort_topologically
from bayescli.inference.batched.base import evaluate_rows
from bayescli.inference.batched.descent import BatchModes
from bayescli.problem import ProblemStack

# In a batch of up to this many problems, each represents itself.
_MAX_EXHAUSTIVE_COUNT = 128
# Otherwise this many are selected in addition to those with an extreme element.
_REPRESENTATIVE_COUNT = 24
# An input with more columns is projected onto this many random directions.
_PROJECTED_COLUMN_COUNT = 3
# A column is constant if its std is below this fraction of its greatest magnitude.
_MIN_RELATIVE_STD = 1e-12


def compute_input_features(stack: ProblemStack, rows: Array, rng: np.random.Generator) -> Array:
    """Return a few columns for each input and each mask of missing data that differs between the problems `rows`."""
    observations = stack.problem.observations
    data_nodes = [observation.stacked_nodes[0] for observation in observations if observation.stacked_nodes]
    model_nodes: list[Node] = [observation.prediction.node for observation in observations]
    model_nodes += [
        node
        for term in stack.problem.terms
        for node in term.nodes
        if not set(data_nodes) & set(sort_topologically(node))
    ]
    input_nodes = [
        node
        for node in sort_topologically(*model_nodes)
        if stack.row in node.args and find_variables(node) == {stack.row}
    ]
    tables = [np.nan_to_num(table, posinf=0, neginf=0) for table in evaluate_rows(stack, input_nodes, rows)]
    tables += [mask for mask in map(np.isnan, evaluate_rows(stack, data_nodes, rows)) if mask.any()]
    features = [np.zeros((len(rows), 0))]
    for table in tables:
        columns = _standardise_columns(table.reshape(len(rows), -1).astype(float))
        if columns.shape[1] > _PROJECTED_COLUMN_COUNT:
            projections = columns @ rng.standard_normal((columns.shape[1], _PROJECTED_COLUMN_COUNT))
            columns = np.column_stack([projections, np.linalg.norm(columns, axis=1)])
        features.append(columns)
    return np.hstack(features)


def assign_representatives(modes: BatchModes, input_features: Array) -> Array:
    """Return for each of the regular `modes` the index of the nearest representative.

    They are selected by farthest-point traversal (Gonzalez, 1985) of the estimates, their log stds and the inputs.
    """
    if len(modes.points) <= _MAX_EXHAUSTIVE_COUNT:
        return np.arange(len(modes.points))
    points = modes.points[:, :-1]
    log_stds = np.log(np.linalg.norm(modes.axes, axis=1))
    features = _standardise_columns(np.hstack([points, log_stds, input_features]))
    squared_norms = np.vecdot(features, features)
    extreme_indices = np.unique([points.argmin(axis=0), points.argmax(axis=0)])
    representatives = np.zeros(len(points), int)
    min_distances = np.full(len(points), np.inf)
    for step in range(extreme_indices.size + _REPRESENTATIVE_COUNT):
        index = extreme_indices[step] if step < extreme_indices.size else min_distances.argmax()
        distances = squared_norms - 2 * (features @ features[index]) + squared_norms[index]
        distances[index] = -np.inf
        representatives[distances < min_distances] = index
        np.minimum(min_distances, distances, out=min_distances)
    return representatives


def _standardise_columns(table: Array) -> Array:
    """Return the columns of `table` that are not constant, with a mean of 0 and a std of 1."""
    stds = table.std(axis=0)
    is_varying = stds > _MIN_RELATIVE_STD * abs(table).max(axis=0)
    return (table - table.mean(axis=0))[:, is_varying] / stds[is_varying]
