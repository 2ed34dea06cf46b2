"""The values of the reported quantities at draws of the coordinates. Importing this module loads no sampler."""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array, iter_blocks, iter_slices
from bayescli.graph import Program
from bayescli.graph.linear import concatenate, flatten
from bayescli.inference.task import Task
from bayescli.problem import Problem

# The number of elements in the largest array of one batch of evaluations.
_BLOCK_SIZE = 2**18
# Elements. The `auto` scales of a larger field mix several times more slowly than its elements, and explain little of
# their variance. Only the reported quantities must then converge, and their diagnostics include the scales' effect.
_MAX_MONITORED_SCALE_SIZE = 100


class QuantityMap:
    """The map from coordinates to the flattened and concatenated quantities."""

    def __init__(self, task: Task, names: list[str] | None = None, auto_keys: Sequence[str] = ()) -> None:
        """Evaluate the quantities `names`. The default is all of them, beginning with the unknowns.

        `auto_keys` are the dotted keys of the `auto` values that vary between draws, and follow their unknown scales.
        """
        posterior = task.posterior
        self._task = task
        self._auto_keys = auto_keys
        self._order = posterior.problem.order
        self._has_all_quantities = names is None
        self._quantities = {
            name: posterior.quantities[name] for name in names or _list_monitored_names(posterior.problem)
        }
        self._noise_models = {name: quantity.noise for name, quantity in self._quantities.items() if quantity.noise}
        concatenated = concatenate([flatten(quantity.node, self._order) for quantity in self._quantities.values()])
        outputs = [concatenated, *(flatten(noise.scale) for noise in self._noise_models.values())]
        self._program = Program([posterior.x, posterior.scale_coordinates.x], outputs)
        spans = iter_slices(quantity.node.size for quantity in self._quantities.values())
        self._spans = dict(zip(self._quantities, spans, strict=True))
        self.size = concatenated.size

    def __call__(self, points: Array, rng: np.random.Generator, scales: Array | None = None) -> Array:
        """Return the quantities at `points` along the last axis, with new noise in each prediction of new data.

        `scales` has a row of unknown scales for each point, if those are not among the coordinates.
        """
        if not self._program.call_count:
            return self._program(points, np.zeros(0))[0]
        rows = points.reshape(-1, points.shape[-1])
        if scales is None:
            scales = np.zeros((len(rows), 0))
        scales, auto_values = np.hsplit(scales, [scales.shape[1] - len(self._auto_keys)])
        values = np.empty((len(rows), self.size))
        for span in iter_blocks(len(rows), self._program.max_array_size, _BLOCK_SIZE):
            values[span], *all_noise_scales = self._program(rows[span], scales[span])
            for name, noise_scales in zip(self._noise_models, all_noise_scales, strict=True):
                self._add_noise(name, values[span, self._spans[name]], noise_scales, auto_values[span], rng)
        return values.reshape(*points.shape[:-1], self.size)

    def _add_noise(
        self, name: str, values: Array, noise_scales: Array, auto_values: Array, rng: np.random.Generator
    ) -> None:
        """Replace each row of `values`, a noise-free prediction, by a simulated measurement."""
        noise = self._noise_models[name]
        tuned_values = self._task.context.tuned_values
        scale_factor, sampler = self._task.get_or_compute(
            (name, *tuned_values.values()), lambda: noise.resolve_auto_values(tuned_values)
        )
        if noise.auto_scale_key in self._auto_keys:
            noise_scales = noise_scales * auto_values[:, [self._auto_keys.index(noise.auto_scale_key)]] / scale_factor
        shape = self._quantities[name].node.shape
        indices = np.arange(values.shape[1]).reshape(shape, order=self._order).ravel(noise.order)
        values[:, indices] = sampler.draw_data(values[:, indices], scale_factor * noise_scales, rng)


def _list_monitored_names(problem: Problem) -> list[str]:
    """Return the quantities whose draws are summarised and diagnosed."""
    omitted_names = problem.promoted_names if problem.size > _MAX_MONITORED_SCALE_SIZE else []
    return [name for name in problem.quantities if name not in omitted_names]
