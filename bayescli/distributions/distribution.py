"""The interface of the `noise` and `prior` types of a spec."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayescli.core.arrays import Array, Order, Shape, flatten_array
from bayescli.core.errors import SpecError
from bayescli.distributions.noise_sampler import NoiseModel
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.geometry.domain import Domain
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import broadcast, flatten, take
from bayescli.settings import ArraySource, BuildContext, Settings


@dataclass(eq=False)
class DistributionTarget:
    """The random variable that a distribution describes: an unknown, several joined unknowns, or a residual.

    Its vector holds the observed elements of `node`. They are in row-major order, unless a matrix from the spec acts
    on them.
    """

    node: Node
    grid: Grid
    # The shapes of the unknowns that are joined in `node`. It is empty for noise.
    unknown_shapes: tuple[Shape, ...] = ()
    # In the shape of `node`, or None if no datum is missing.
    observed_mask: Array | None = None
    order: Order = "C"
    # For noise: the prediction h, in the shape of `node`.
    prediction: Node | None = None
    # For noise: the data in the shape of `node`, or None if they are yet to be drawn.
    data: Array | None = None
    # For a prior on bounded unknowns: the lower and upper bounds, in the shape of `node`.
    shaped_bounds: tuple[Array, Array] | None = None
    # For noise: whether the first axis of `node` holds a real and an imaginary part. `prediction` is then complex.
    is_complex: bool = False

    @property
    def shape(self) -> Shape:
        """The shape that a setting must broadcast to."""
        return self.node.shape[1:] if self.is_complex else self.node.shape

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """The lower and upper bound of each element of the vector, or None if there are no bounds."""
        if self.shaped_bounds is None:
            return None
        lower, upper = self.shaped_bounds
        return lower.ravel(self.order), upper.ravel(self.order)

    @property
    def is_noise(self) -> bool:
        """Whether the variable is the residual of an observation."""
        return not self.unknown_shapes

    @property
    def observed_indices(self) -> Array | None:
        """The flat indices of the observed data, or None if no datum is missing."""
        return None if self.observed_mask is None else np.flatnonzero(self.observed_mask.ravel(self.order))

    @property
    def domain(self) -> Domain | None:
        """The locations of the elements of `vector`, or None if it is flattened in column-major order."""
        return self.grid.select_cells(self.observed_indices) if self.order == "C" else None

    def build_vector(self, node: Node | None = None) -> Node:
        """Return the vector of observed elements of the variable, or of a `node` that broadcasts to its shape."""
        elements = flatten(broadcast(node or self.node, self.node.shape), self.order)
        observed_indices = self.observed_indices
        return elements if observed_indices is None else take(elements, observed_indices)

    def get_observed_data(self) -> Array:
        """Return the datum of each element of the vector. They are zeros if the data are yet to be drawn."""
        data = np.zeros(self.node.shape) if self.data is None else self.data
        return np.asarray(self.build_vector(make_constant(data)).value)

    def read_setting(self, context: BuildContext, source: ArraySource) -> Array:
        """Return the value of a constant setting for each element of the vector."""
        values = context.read_broadcast_array(source, self.shape, allow_missing=self.observed_mask is not None)
        values = flatten_array(np.broadcast_to(values, self.node.shape), self.order)
        observed_indices = self.observed_indices
        if observed_indices is None:
            return values
        values = values[observed_indices]
        if np.isnan(values).any():
            raise build_missing_value_error("the array")
        return values


class Distribution(Settings):
    """The base class of all noise and prior types. Its fields are the settings in the spec."""

    type: str

    # For noise: whether the residual is log g - log h rather than g - h.
    is_multiplicative: ClassVar[bool] = False
    # For noise: whether the potential stores the data and is a function of the prediction, not of the residual.
    embeds_data: ClassVar[bool] = False

    def build_term(self, context: BuildContext, target: DistributionTarget) -> Term | None:
        """Return this distribution's factor of the posterior, or None if it is constant on its support."""
        return None

    def get_support(self, context: BuildContext, target: DistributionTarget) -> tuple[Array | float, Array | float]:
        """Return the lower and upper bound of the support, for each element of the vector of `target`."""
        return -np.inf, np.inf

    def is_proper(self, term: Term | None) -> bool:
        """Return whether the density of `term` is known to have a finite integral, even without bounds."""
        return not isinstance(term, GaussianTerm) or term.covariance.is_proper

    def check_data(self, data: Array) -> None:
        """Raise a `SpecError` if this noise cannot produce `data`, in which missing values are NaN."""

    def list_data_warnings(self, data: Array) -> list[str]:
        """Return a message for each suspicious property of `data`, which becomes a note of the result."""
        return []

    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        """Return the model that draws new data from the likelihood `term`, which is a graph of `residual`.

        `order` is the flattening order of the spec. By default, data can be neither simulated nor predicted.
        If the mean of the data is not the prediction h, pass its graph as `shift`, with `shift_includes_prediction`.
        """
        raise SpecError(f"data cannot be drawn from noise of the type {self.type}. Use another type.")


def build_missing_value_error(description: str) -> SpecError:
    """Return the error for an array, named by `description`, that is NaN for an observed datum."""
    return SpecError(f"{description} has a missing value (NaN) where no datum is missing. Fill in that value.")
