"""The distance over which a function varies with each element, where that is far less than the element's magnitude.

The magnitude of an element normally indicates its scale. That fails for a position on an axis with a distant origin,
such as the centre of a peak in Julian days.
"""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.finite_differences import BatchFunction

# The trial displacements, as fractions of the element's magnitude. The first is several hundred ulps.
_FRACTIONS = 10.0 ** np.arange(-13, 0)
# A function has saturated once its change is this fraction of the largest change over all trials.
_SATURATION_FRACTION = 0.3
# A length counts as short below this fraction of the element's magnitude. Elements without an offset are far above it.
_MAX_SHORT_FRACTION = 3e-3
# With more elements than this, all are displaced at once and get one common fraction.
_MAX_ELEMENTWISE_SIZE = 40


def measure_length_scales(function: BatchFunction, point: Array, displacements: Array) -> Array:
    """Return `displacements`, each shortened to the distance at which the change in `function` saturates.

    `function` maps points, shaped (point, element), to a value or a row of values for each. `displacements` are signed
    and about as large as the elements of `point`. The lengths are accurate to a factor of about 10.
    """
    directions = np.diag(displacements) if point.size <= _MAX_ELEMENTWISE_SIZE else displacements[None]
    trial_points = point + _FRACTIONS[:, None, None] * directions
    values = function(np.vstack([point, *trial_points]))
    values = values.reshape(len(values), -1)
    differences = abs(values[1:] - values[0])[:, np.isfinite(values[0])]
    changes = np.fmax.reduce(differences, axis=1, initial=0).reshape(trial_points.shape[:2])
    changes[~np.isfinite(changes)] = 0
    is_saturated = changes > _SATURATION_FRACTION * changes.max(axis=0)
    fractions = np.where(is_saturated.any(axis=0), _FRACTIONS[is_saturated.argmax(axis=0)], 1)
    return np.where(fractions < _MAX_SHORT_FRACTION, fractions * displacements, displacements)
