"""The general Gaussian distribution, for noise and for priors."""

import math
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
from pydantic import model_validator

from bayescli.core.arrays import Array, Order, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError, attach_key, format_key_path
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.covariance.dense import DenseWhitening, from_covariance, from_precision, marginalise
from bayescli.covariance.kernels import KernelCovariance
from bayescli.distributions.distribution import DistributionTarget, build_missing_value_error
from bayescli.distributions.field import GaussianField, build_hyperparameter
from bayescli.distributions.kernel import KernelSettings
from bayescli.distributions.noise_sampler import NoiseModel, NoiseSampler
from bayescli.distributions.terms import GaussianTerm, Hyperparameter, Term
from bayescli.graph import Node, make_constant, substitute
from bayescli.graph.elementwise import sqrt
from bayescli.linalg.operators import SparseArray, SparseOperator
from bayescli.settings import (
    ArraySetting,
    ArraySource,
    BuildContext,
    build_validation_error,
    require_positive,
    require_positive_scalar,
)

_MATRIX_KEYS = ("covariance", "precision", "whitening")
# A sparse matrix with at most this many columns is converted to a dense one, which is faster at that size.
_MAX_DENSIFIED_SIZE = 500


class Gaussian(GaussianField):
    """A Gaussian distribution whose covariance Γ is specified in one of six ways. The matrices may be sparse."""

    std: ArraySetting | None = None
    """The standard deviation of independent elements: one number, an array or
    [`auto`](hyperparameters.md#the-rules-for-auto). With a matrix it must be one number, and multiplies Γ by std².
    With a kernel it is the standard deviation of each element.
    """
    variance: ArraySetting | None = None
    """The variance of independent elements, as an alternative to `std`. It cannot be `auto`."""
    covariance: ArraySetting | None = None
    """The covariance matrix Γ. In a prior it may be singular."""
    precision: ArraySetting | None = None
    """The precision matrix Γ⁻¹. In a prior it may be singular."""
    whitening: ArraySetting | None = None
    """A matrix L with LᵀL = Γ⁻¹. In a prior it may have any number of rows and any rank."""
    kernel: KernelSettings | None = None
    """A correlation function that decreases with distance."""

    @model_validator(mode="after")
    def _check_covariance_keys(self) -> Self:
        keys = [key for key in ("std", "variance", *_MATRIX_KEYS, "kernel") if getattr(self, key) is not None]
        if not keys:
            raise build_validation_error(
                "a gaussian needs one of std, variance, covariance, precision, whitening or kernel."
            )
        is_scaled_matrix = len(keys) == 2 and keys[0] == "std" and keys[1] != "variance"
        if len(keys) > 1 and not is_scaled_matrix:
            raise build_validation_error(
                f"{keys[-2]} and {keys[-1]} both specify the covariance. Remove one of them.", keys[-1]
            )
        return self

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> GaussianTerm:
        matrix_key = next((key for key in _MATRIX_KEYS if getattr(self, key) is not None), None)
        if self.kernel and target.is_complex:
            raise SpecError(
                "a kernel applies only to real data. Give a covariance, which the real and imaginary parts both have.",
                "kernel",
            )
        # The rows of a matrix or of `points` follow the flattening order of the spec.
        if matrix_key or (self.kernel and self.kernel.points is not None):
            target = replace(target, order=context.order if len(squeeze_shape(target.node.shape)) > 1 else "C")
        scale_hyperparameter = self._build_scale_hyperparameter(context, target, is_scalar=bool(matrix_key))
        length_hyperparameter = None
        scale = 1.0
        if matrix_key:
            with attach_key(matrix_key):
                matrix = _read_matrix(matrix_key, getattr(self, matrix_key), context, target)
                covariance = _build_matrix_covariance(matrix_key, matrix, target)
            if self.std is not None and not scale_hyperparameter:
                with attach_key("std"):
                    scale = require_positive_scalar(context.read_array(self.std))
        elif self.kernel:
            length_hyperparameter = build_hyperparameter(context, target, self.kernel.length, "kernel", "length")
            stds = self._read_stds(context, target, scale_hyperparameter)
            with attach_key("kernel"):
                covariance = self.kernel.build_covariance(
                    context, target, stds, is_length_known=not length_hyperparameter
                )
        else:
            covariance = DiagonalCovariance(self._read_stds(context, target, scale_hyperparameter))
        term = self.build_centred_term(context, target, covariance)
        term = replace(
            term, scale=scale, scale_hyperparameter=scale_hyperparameter, length_hyperparameter=length_hyperparameter
        )
        return self.add_truncation_normaliser(term, target)

    @override
    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        return build_gaussian_noise_model(term, residual, order, is_multiplicative=False)

    def _build_scale_hyperparameter(
        self, context: BuildContext, target: DistributionTarget, is_scalar: bool
    ) -> Hyperparameter | None:
        if self.variance is None or self.variance == "auto":
            return build_hyperparameter(context, target, self.std, "std", is_scalar=is_scalar)
        variance = build_hyperparameter(context, target, self.variance, "variance", is_scalar=is_scalar)
        if variance is None:
            return None
        assert variance.node
        return Hyperparameter(variance.key, sqrt(variance.node))

    def _read_stds(
        self, context: BuildContext, target: DistributionTarget, scale_hyperparameter: Hyperparameter | None
    ) -> Array:
        """Return the standard deviation of each element, which is 1 if a hyperparameter sets the scale."""
        key = "std" if self.variance is None else "variance"
        source = getattr(self, key)
        with attach_key(key):
            values = require_positive(
                target.read_setting(context, 1 if scale_hyperparameter or source is None else source)
            )
        return values if key == "std" else np.sqrt(values)


def _read_matrix(
    key: str, source: ArraySource, context: BuildContext, target: DistributionTarget
) -> Array | SparseArray:
    """Read the matrix of the setting `key`, and check that it matches `target`."""
    size = math.prod(target.shape)
    matrix = context.read_matrix(
        source, *target.unknown_shapes, allow_missing=key == "covariance" and target.observed_mask is not None
    )
    row_count = matrix.shape[0] if key == "whitening" else size
    if matrix.shape != (row_count, size):
        requirement = f"have {size} columns" if key == "whitening" else f"be {size} x {size}"
        hint = " For a diagonal covariance, use std or variance." if 1 in matrix.shape else ""
        elements = "data" if target.is_noise else "unknown elements"
        raise SpecError(
            f"the value is {describe_shape(matrix.shape)}, but must {requirement} for the {size} {elements}.{hint}"
        )
    if target.is_noise and len(squeeze_shape(target.shape)) > 1:
        context.require_order(f"this matrix describes data that are {describe_shape(target.shape)}")
    if size <= _MAX_DENSIFIED_SIZE and not isinstance(matrix, np.ndarray):
        matrix = matrix.toarray()
    return _repeat_for_complex_parts(matrix, target.order) if target.is_complex else matrix


def _repeat_for_complex_parts(matrix: Array | SparseArray, order: Order) -> Array | SparseArray:
    """Return the matrix that applies `matrix` to the real and the imaginary part of data flattened in `order`."""
    from scipy import sparse

    identity = sparse.eye_array(2)
    factors = (identity, matrix) if order == "C" else (matrix, identity)
    repeated = sparse.kron(*factors, format="csr")
    return repeated.toarray() if isinstance(matrix, np.ndarray) else repeated


def _build_matrix_covariance(key: str, matrix: Array | SparseArray, target: DistributionTarget) -> Covariance:
    """Return the covariance of the observed elements of `target`, from the `matrix` of the setting `key`."""
    observed_indices = target.observed_indices
    if key == "covariance" and observed_indices is not None:
        matrix = matrix[observed_indices][:, observed_indices]
        if np.isnan(matrix.sum()):
            raise build_missing_value_error("the matrix")
    covariance = _wrap_matrix(key, matrix, must_invert=target.shaped_bounds is not None)
    if target.is_noise and not (covariance.can_whiten and covariance.is_proper):
        raise SpecError("the matrix is singular, which is not allowed for noise. Add a small term to its diagonal.")
    if observed_indices is None or key == "covariance":
        return covariance
    # A missing datum removes a row and a column of the covariance, which differs from removing them from the precision.
    return marginalise(covariance, observed_indices)


def _wrap_matrix(key: str, matrix: Array | SparseArray, must_invert: bool) -> Covariance:
    if isinstance(matrix, np.ndarray):
        if key == "covariance":
            return from_covariance(matrix, must_invert)
        return from_precision(matrix) if key == "precision" else DenseWhitening(matrix)
    from bayescli.covariance.sparse_covariance import SparseCovariance, SparsePrecision, SparseWhitening, symmetrise

    if key == "whitening":
        return SparseWhitening(SparseOperator(matrix))
    return SparseCovariance(symmetrise(matrix)) if key == "covariance" else SparsePrecision(symmetrise(matrix))


@dataclass
class GaussianSampler(NoiseSampler):
    """Draws Gaussian noise, which is added to the centres or to their logarithms."""

    covariance: Covariance
    is_log_scale: bool

    @override
    def draw_data(self, centres: Array, scales: Array, rng: np.random.Generator) -> Array:
        errors = scales * self.covariance.draw(rng, len(centres))
        return centres * np.exp(errors) if self.is_log_scale else centres + errors

    @override
    def compute_stds(self, centres: Array, scales: Array) -> Array:
        stds = scales * np.sqrt(self.covariance.compute_variances())
        return stds * centres if self.is_log_scale else stds

    @override
    def build_covariance(self, stds: Array) -> Array:
        factors = stds / np.sqrt(self.covariance.compute_variances())
        return self.covariance.matvec(np.diag(factors)) * factors

    @property
    @override
    def is_gaussian(self) -> bool:
        return True

    @property
    @override
    def is_multiplicative(self) -> bool:
        return self.is_log_scale

    @property
    @override
    def is_independent(self) -> bool:
        return isinstance(self.covariance, DiagonalCovariance)

    @override
    def with_length(self, length: float) -> Self:
        assert isinstance(self.covariance, KernelCovariance)
        return replace(self, covariance=self.covariance.with_length(length))


def build_gaussian_noise_model(term: Term, residual: Node, order: Order, is_multiplicative: bool) -> NoiseModel:
    """Return the noise model of the Gaussian likelihood `term`, which is a graph of `residual`."""
    assert isinstance(term, GaussianTerm)
    (shift,) = substitute([-term.deviation], {residual: make_constant(np.zeros(residual.shape))})
    unknown_scale = term.scale_hyperparameter.node if term.scale_hyperparameter else None
    return NoiseModel(
        GaussianSampler(term.covariance, is_multiplicative),
        shift,
        scale=unknown_scale or make_constant(term.scale),
        order="C" if term.domain else order,
        auto_scale_key=_get_auto_key(term, term.scale_hyperparameter),
        auto_length_key=_get_auto_key(term, term.length_hyperparameter),
        length=term.length_hyperparameter.node if term.length_hyperparameter else None,
    )


def _get_auto_key(term: GaussianTerm, hyperparameter: Hyperparameter | None) -> str | None:
    if hyperparameter is None or hyperparameter.node:
        return None
    return format_key_path((*term.key, *hyperparameter.key))
