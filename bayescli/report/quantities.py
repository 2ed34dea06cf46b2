"""The unknowns, derived quantities and predictions of a stored result, as real arrays that can be plotted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array, Shape, format_element_name
from bayescli.output.contents import find_quantity_keys, has_problem_axis, list_observation_suffixes, list_unknown_names
from bayescli.output.stored_result import Results
from bayescli.report.abscissas import Abscissa, find_prediction_abscissa
from bayescli.report.slices import ArraySlice, build_slices
from bayescli.result import Marginal

# A quantity with at most this many elements is listed in the table of estimates.
_MAX_TABULATED_SIZE = 12
# A quantity with at most this many elements gets one panel for each element, instead of a curve or an image.
_MAX_ELEMENTWISE_SIZE = 4
# The forward models whose images have the y axis pointing up.
_Y_UP_MODEL_TYPES = ("radon", "eit")


@dataclass
class ReportQuantity:
    """A real quantity, or one part of a complex quantity. Under `each`, `shape` is its shape in one problem."""

    name: str
    shape: Shape
    # The keys of both mappings are estimators.
    marginals: dict[str, Marginal]
    # Shape (chain, draw, *shape). An estimator without draws has no entry.
    draws: dict[str, Array]
    truth: Array | None
    extent: Array | None
    inside_mask: Array | None
    # Whether row 0 lies at the upper end of the extent.
    is_y_up: bool
    abscissa: Abscissa | None
    # Whether this is a prediction of new data, which includes the observation noise.
    is_predictive: bool

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(np.prod(self.shape))

    @property
    def is_tabulated(self) -> bool:
        """Whether the table of estimates lists every element."""
        return self.size <= _MAX_TABULATED_SIZE

    @property
    def is_field(self) -> bool:
        """Whether the quantity is plotted as curves or images, instead of element by element."""
        return self.size > _MAX_ELEMENTWISE_SIZE

    @property
    def has_std(self) -> bool:
        """Whether any estimator has a standard deviation for the quantity."""
        return any(marginal.std is not None for marginal in self.marginals.values())

    @property
    def has_interval(self) -> bool:
        """Whether any estimator has intervals for the quantity."""
        return any(marginal.lower is not None for marginal in self.marginals.values())

    def format_element(self, flat_index: int) -> str:
        """Return the name of an element, such as `f[2, 0]`."""
        return format_element_name(self.name, self.shape, flat_index)

    def list_slices(self) -> list[ArraySlice]:
        """Return the lines or planes that represent the quantity in a figure."""
        slices = build_slices(self.name, self.shape, self.extent, self.inside_mask, self.is_y_up)
        return [array_slice.with_abscissa(self.abscissa) for array_slice in slices]


def collect_quantities(results: Results) -> list[ReportQuantity]:
    """Return every quantity of `results`. A complex quantity gives one for its real and one for its imaginary part."""
    y_up_names = _find_y_up_unknowns(results)
    abscissas = _find_prediction_abscissas(results)
    predictive_names = {f"predict_data{suffix}" for suffix in list_observation_suffixes(results)}
    quantities = []
    for name, keys_by_estimator in find_quantity_keys(results).items():
        value_key = next(iter(keys_by_estimator.values()))["value"]
        values = results[value_key]
        truth = results.estimates.get(f"{name}_truth")
        draw_keys = {estimator: f"draws_{estimator}_{name}" for estimator in keys_by_estimator}
        draws = {estimator: results.views[key] for estimator, key in draw_keys.items() if key in results.views}
        for label, get_part in list_real_parts(name, values):
            marginals = {
                estimator: Marginal(**{field: get_part(results[key]) for field, key in keys.items()})
                for estimator, keys in keys_by_estimator.items()
            }
            quantity = ReportQuantity(
                name=label,
                shape=values.shape[1:] if has_problem_axis(results, value_key) else values.shape,
                marginals=marginals,
                draws={estimator: get_part(estimator_draws) for estimator, estimator_draws in draws.items()},
                truth=None if truth is None else get_part(truth),
                extent=results.estimates.get(f"{name}_extent"),
                inside_mask=results.estimates.get(f"{name}_inside"),
                is_y_up=name in y_up_names,
                abscissa=abscissas.get(name),
                is_predictive=name in predictive_names,
            )
            quantities.append(quantity)
    return quantities


def list_real_parts(name: str, values: Array) -> list[tuple[str, Callable[[Array], Array]]]:
    """Return a label and an extracting function for each real part of `values`: two if it is complex, else one."""
    if np.iscomplexobj(values):
        return [(f"real({name})", np.real), (f"imag({name})", np.imag)]
    return [(name, np.real)]


def map_marginal(marginal: Marginal, function: Callable[[Array], Array]) -> Marginal:
    """Apply `function` to every array of `marginal`."""
    return Marginal(**{field: function(values) for field, values in vars(marginal).items() if values is not None})


def _find_prediction_abscissas(results: Results) -> dict[str, Abscissa | None]:
    if "predict" not in results.summary["spec"]:
        return {}
    abscissas: dict[str, Abscissa | None] = {}
    for index, suffix in enumerate(list_observation_suffixes(results)):
        abscissa = find_prediction_abscissa(results, index)
        abscissas |= dict.fromkeys([f"predict{suffix}", f"predict_data{suffix}"], abscissa)
    return abscissas


def _find_y_up_unknowns(results: Results) -> set[str]:
    spec = results.summary["spec"]
    models = [settings["forward"] for settings in [spec, *spec.get("observations", [])] if "forward" in settings]
    default_name = list_unknown_names(results)[0]
    return {model.get("acts_on", default_name) for model in models if model["type"] in _Y_UP_MODEL_TYPES}
