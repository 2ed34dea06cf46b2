"""The factors of a covariance as linear maps, which `apply_linear_map` turns into graph operations."""

from typing import override

from bayescli.core.arrays import Array
from bayescli.covariance.base import Covariance
from bayescli.graph.linear import LinearMap


class WhiteningMap(LinearMap):
    """The whitening factor L of `covariance`, for which L.T @ L is the precision matrix."""

    def __init__(self, covariance: Covariance) -> None:
        self.covariance = covariance
        self.shape = (covariance.whitened_size, covariance.size)

    @override
    def matvec(self, x: Array) -> Array:
        return self.covariance.whiten(x)

    @override
    def rmatvec(self, y: Array) -> Array:
        return self.covariance.whiten_adjoint(y)


class ColouringMap(LinearMap):
    """The colouring factor C of `covariance`, with `column_count` columns, for which C @ C.T is the covariance."""

    def __init__(self, covariance: Covariance, column_count: int) -> None:
        self.covariance = covariance
        self.shape = (covariance.size, column_count)

    @override
    def matvec(self, x: Array) -> Array:
        return self.covariance.colour(x)

    @override
    def rmatvec(self, y: Array) -> Array:
        return self.covariance.colour_adjoint(y)
