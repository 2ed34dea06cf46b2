"""The `convolution` forward model, for deconvolution and deblurring."""

import math
from functools import cached_property, reduce
from typing import Annotated, Any, Literal, NamedTuple, override

import numpy as np
from pydantic import PlainValidator

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.core.limits import MAX_ARRAY_ELEMENTS, check_shape
from bayescli.forward.base import ForwardOperator
from bayescli.geometry.grid import Grid
from bayescli.graph import Node
from bayescli.graph.linear import flatten, reshape
from bayescli.linalg.bases import Basis, CosineBasis, FourierBasis, count_fft_workers
from bayescli.linalg.operators import LinearOperator, SparseArray
from bayescli.linalg.strips import BandStrips
from bayescli.settings import (
    ArraySetting,
    ArraySource,
    BuildContext,
    Settings,
    broadcast_to_axes,
    validate_array_source,
)

# A Gaussian PSF is truncated at this many standard deviations, as in `scipy.ndimage.gaussian_filter`.
_TRUNCATION_STDS = 4.0
# The cost of one FFT convolution, for each element of the padded array.
_FFT_COST_PER_ELEMENT_NS = 15
# A separable PSF is applied by one band matrix per axis, instead of an FFT, if no axis has more elements than this.
_MAX_BAND_AXIS_LENGTH = 300
# Longer axes qualify too, if the PSF is within that length and the image has at least this many rows and columns.
_MIN_BAND_LINE_COUNT = 6
# A PSF axis of up to this many elements is transformed by a dense DFT matrix, if it has more lines than this.
_MAX_DIRECT_DFT_LENGTH = 100
# Rounding tolerances, relative to the largest PSF value, for treating a PSF as separable or as symmetric.
_SEPARABILITY_TOLERANCE = 1e-15
_SYMMETRY_TOLERANCE = 1e-14
# The `numpy.pad` mode for each boundary condition that copies elements of the array.
_PAD_MODES: dict[str, Literal["symmetric", "wrap"]] = {"reflect": "symmetric", "periodic": "wrap"}


class GaussianPsfSettings(Settings):
    """A Gaussian point spread function, truncated at 4 standard deviations and normalised to sum to 1."""

    type: Literal["gaussian"]
    """The type of the PSF. Give any other PSF as an array."""
    std: ArraySetting
    """The standard deviation, in the units of the unknown's `extent`: one number, or one for each axis."""


def _validate_psf(value: object) -> object:
    if isinstance(value, dict) and "type" in value:
        return GaussianPsfSettings.model_validate(value)
    return validate_array_source(value)


class ConvolutionModel(ForwardOperator):
    """Convolution with a point spread function in 1 to 3 dimensions: h(f) = `scipy.ndimage.convolve(f, psf)`."""

    psf: Annotated[GaussianPsfSettings | ArraySource, PlainValidator(_validate_psf)]
    """The point spread function (PSF). An array is used without normalisation."""
    boundary: Literal["reflect", "zero", "periodic", "valid"] = "reflect"
    """The boundary condition, which extends f by its mirror image (`reflect`), by `zero`, or by repetition
    (`periodic`). `valid` assumes nothing: f is larger than the data by the size of the PSF minus one. Use `valid` for a
    photograph, whose scene continues beyond the frame.
    """

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        if self.boundary != "valid":
            return data_shape
        psf = self._build_psf(context, Grid.with_unit_cells(data_shape))
        return tuple(length + width - 1 for length, width in zip(data_shape, psf.shape, strict=True))

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        psf = self._build_psf(context, context.get_grid(unknown))
        if self.boundary == "valid" and any(np.greater(psf.shape, unknown.shape)):
            raise SpecError(
                f"the PSF is {describe_shape(psf.shape)}, which is larger than the unknown. "
                "Enlarge the unknown's shape.",
                "psf",
            )
        operator = ConvolutionOperator(unknown.shape, psf, self.boundary)
        return reshape(operator.apply_to(flatten(unknown)), operator.output_shape)

    def _build_psf(self, context: BuildContext, grid: Grid) -> Array:
        """Return the PSF sampled on the cells of `grid`, with as many axes as the grid."""
        axis_count = len(grid.shape)
        if not 1 <= axis_count <= 3:
            raise SpecError(
                f"the convolution model needs an unknown with 1 to 3 axes, not {describe_shape(grid.shape)}. "
                "Give its shape."
            )
        with attach_key("psf"):
            if isinstance(self.psf, GaussianPsfSettings):
                with attach_key("std"):
                    stds = broadcast_to_axes(context.read_array(self.psf.std), axis_count, allow_zero=True)
                    return _build_gaussian_psf(stds / grid.cell_sizes)
            if grid.declared_grid:
                raise SpecError(
                    "an array PSF is sampled on the unknown's grid, but the truth has a finer grid. Use a gaussian psf."
                )
            psf = context.read_array(self.psf, squeeze=axis_count == 1)
            if psf.ndim == axis_count:
                return psf
            if psf.size > 1:
                raise SpecError(
                    f"the PSF is {describe_shape(psf.shape)}, but the unknown is {describe_shape(grid.shape)}. "
                    f"Give the PSF {axis_count} axes."
                )
            return psf.reshape((1,) * axis_count)


def _build_gaussian_psf(stds: Array) -> Array:
    """Return a Gaussian PSF with the standard deviations `stds`, in cells. An axis with std 0 is not blurred."""
    radii = [int(_TRUNCATION_STDS * std + 0.5) for std in stds]
    if math.prod(2 * radius + 1 for radius in radii) > MAX_ARRAY_ELEMENTS:
        raise SpecError(
            f"the std is {stds.max():.3g} cells, so the PSF exceeds the limit on array size. "
            "Give the std in the units of `extent`."
        )
    profiles = []
    for radius, std in zip(radii, stds, strict=True):
        offsets = np.arange(-radius, radius + 1) / (std or 1)
        profile = np.exp(-(offsets**2) / 2)
        profiles.append(profile / profile.sum())
    return reduce(np.multiply.outer, profiles)


class _SeparableFactors(NamedTuple):
    """The band matrix of a separable convolution along each axis, and the transpose of each."""

    forward: list[BandStrips]
    adjoint: list[BandStrips]


class ConvolutionOperator(LinearOperator):
    """The convolution of a flattened array of shape `input_shape` with `psf`.

    The array is padded according to `boundary`, and the valid part of the padded convolution is retained. Products use
    the FFT, or band matrices if the PSF is separable and those are faster.
    """

    psf: Array

    def __init__(self, input_shape: Shape, psf: Array, boundary: str) -> None:
        self.psf = psf
        self._input_shape = input_shape
        self._boundary = boundary
        self._axes = range(-len(input_shape), 0)
        self._pad_widths = [(0, 0) if boundary == "valid" else ((width - 1) // 2, width // 2) for width in psf.shape]
        self._padded_shape = tuple(
            length + sum(widths) for length, widths in zip(input_shape, self._pad_widths, strict=True)
        )
        check_shape(self._padded_shape)
        valid_slices = [slice(width - 1, length) for width, length in zip(psf.shape, self._padded_shape, strict=True)]
        self._valid_index: tuple[Any, ...] = (..., *valid_slices)
        self.output_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in valid_slices)
        self.shape = (math.prod(self.output_shape), math.prod(input_shape))
        self.cost_ns = _FFT_COST_PER_ELEMENT_NS * math.prod(self._padded_shape)
        self.nonzeros_per_row = int(np.count_nonzero(psf))

    @override
    def matvec(self, x: Array) -> Array:
        if self._separable_factors:
            return _apply_axis_factors(x, self._input_shape, self._separable_factors.forward)
        padded = self._pad(x.reshape(x.shape[:-1] + self._input_shape))
        return self._convolve_by_fft(padded, is_adjoint=False)[self._valid_index].reshape(*x.shape[:-1], -1)

    @override
    def rmatvec(self, y: Array) -> Array:
        if self._separable_factors:
            return _apply_axis_factors(y, self.output_shape, self._separable_factors.adjoint)
        embedded = np.zeros(y.shape[:-1] + self._fft_shape)
        embedded[self._valid_index] = y.reshape(y.shape[:-1] + self.output_shape)
        correlated = self._convolve_by_fft(embedded, is_adjoint=True)
        return self._fold_padding(correlated).reshape(*y.shape[:-1], -1)

    @override
    def to_sparse(self) -> SparseArray:
        from scipy import sparse

        columns, weights = self._build_stencils()
        row_starts = np.arange(len(columns) + 1) * columns.shape[1]
        matrix = sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), self.shape)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    @override
    def restrict_to_grid(self, shape: Shape) -> LinearOperator | None:
        if len(shape) != len(self._input_shape):
            return None
        contains_psf = all(np.greater_equal(shape, np.minimum(self.psf.shape, self._input_shape)))
        return ConvolutionOperator(shape, self.psf, self._boundary) if contains_psf else None

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        is_circulant = (
            isinstance(basis, FourierBasis) and self._boundary == "periodic" and basis.shape == self._input_shape
        )
        return self._power_spectrum if is_circulant or self.get_eigenvalues(basis) is not None else None

    @override
    def get_eigenvalues(self, basis: Basis) -> Array | None:
        # The DCT diagonalises a convolution with reflecting boundaries only if the PSF is symmetric along every axis.
        if not (isinstance(basis, CosineBasis) and self._boundary == "reflect" and basis.shape == self._input_shape):
            return None
        tolerance = _SYMMETRY_TOLERANCE * abs(self.psf).max()
        is_symmetric = all(
            self.psf.shape[axis] % 2 and abs(self.psf - np.flip(self.psf, axis)).max() <= tolerance
            for axis in self._axes
        )
        return self._transfer_function if is_symmetric else None

    @cached_property
    def _fft_shape(self) -> Shape:
        from scipy import fft

        # Circular wrap-around affects only the part that is discarded, so no further padding is needed.
        return tuple(fft.next_fast_len(length, real=True) for length in self._padded_shape)

    @cached_property
    def _psf_transform(self) -> Array:
        from scipy import fft

        return fft.rfftn(self.psf, self._fft_shape)

    def _convolve_by_fft(self, arrays: Array, is_adjoint: bool) -> Array:
        """Return the circular convolution of `arrays` with the PSF, or the circular correlation for the adjoint."""
        from scipy import fft

        worker_count = count_fft_workers(arrays)
        coefficients = fft.rfftn(arrays, self._fft_shape, self._axes, workers=worker_count)
        coefficients *= self._psf_transform.conj() if is_adjoint else self._psf_transform
        return fft.irfftn(coefficients, self._fft_shape, self._axes, overwrite_x=True, workers=worker_count)

    def _pad(self, arrays: Array, fill_value: float = 0) -> Array:
        """Extend the trailing axes of `arrays` by the boundary condition. The `zero` condition uses `fill_value`."""
        if self._boundary == "valid":
            return arrays
        pad_widths = [(0, 0)] * (arrays.ndim - len(self._pad_widths)) + self._pad_widths
        if self._boundary == "zero":
            return np.pad(arrays, pad_widths, constant_values=fill_value)
        return np.pad(arrays, pad_widths, _PAD_MODES[self._boundary])

    def _fold_padding(self, arrays: Array) -> Array:
        """Apply the adjoint of `_pad` in place: add each padding element to its source, and crop the padding.

        Because of this step, the adjoint is not simply a convolution with the flipped PSF.
        """
        for axis, length, (before, after) in zip(self._axes, self._input_shape, self._pad_widths, strict=True):
            lines = np.moveaxis(arrays, axis, 0)
            interior = lines[before : before + length]
            if self._boundary in _PAD_MODES:
                source_indices = np.pad(np.arange(length), (before, after), _PAD_MODES[self._boundary])
                padding_indices = np.r_[:before, before + length : before + length + after]
                np.add.at(interior, source_indices[padding_indices], lines[padding_indices])
            arrays = np.moveaxis(interior, 0, axis)
        return arrays

    @cached_property
    def _separable_factors(self) -> _SeparableFactors | None:
        """The band matrices along each axis, or None if the PSF is not separable or the FFT is faster."""
        psf = self.psf
        max_length = max(self._input_shape)
        has_many_lines = self.shape[1] >= _MIN_BAND_LINE_COUNT * max_length and max(psf.shape) <= _MAX_BAND_AXIS_LENGTH
        if psf.ndim > 2 or not psf.any() or not (max_length <= _MAX_BAND_AXIS_LENGTH or has_many_lines):
            return None
        # A PSF of rank one is the outer product of the column and the row through its peak.
        psf_matrix = np.atleast_2d(psf)
        row, column = np.unravel_index(abs(psf_matrix).argmax(), psf_matrix.shape)
        profiles = [psf_matrix[:, column] / psf_matrix[row, column], psf_matrix[row]]
        if abs(np.outer(*profiles) - psf_matrix).max() > _SEPARABILITY_TOLERANCE * abs(psf_matrix).max():
            return None
        factors = _SeparableFactors([], [])
        for length, profile in zip(self._input_shape, profiles[-psf.ndim :], strict=True):
            axis_operator = ConvolutionOperator((length,), profile, self._boundary)
            stencil_columns, weights = axis_operator._build_stencils()
            rows = np.nonzero(weights)[0]
            columns = stencil_columns[weights != 0]
            values = weights[weights != 0]
            factors.forward.append(BandStrips(rows, columns, values, axis_operator.shape))
            factors.adjoint.append(BandStrips(columns, rows, values, axis_operator.shape[::-1]))
        return factors

    def _build_stencils(self) -> tuple[Array, Array]:
        """Return the input indices that each output reads and their weights, both of shape (output, PSF nonzero)."""
        indices = self._pad(np.arange(self.shape[1]).reshape(self._input_shape), fill_value=-1)
        flipped_psf = np.flip(self.psf)
        windows = np.lib.stride_tricks.sliding_window_view(indices, flipped_psf.shape)
        columns = windows[..., flipped_psf != 0].reshape(self.shape[0], -1)
        return np.maximum(columns, 0), np.where(columns < 0, 0, flipped_psf[flipped_psf != 0])

    @cached_property
    def _power_spectrum(self) -> Array:
        return abs(self._transfer_function) ** 2

    @cached_property
    def _transfer_function(self) -> Array:
        """The flattened DFT of the centred PSF. Reflection doubles the period and makes the result real."""
        is_periodic = self._boundary == "periodic"
        transform = self.psf
        for axis, length in enumerate(self._input_shape):
            period = length if is_periodic else 2 * length
            lines = np.moveaxis(transform, axis, 0)
            lags = np.arange(len(lines)) - len(lines) // 2
            if len(lines) <= _MAX_DIRECT_DFT_LENGTH < lines[0].size:
                dft_matrix = np.exp(-2j * np.pi / period * np.outer(np.arange(length), lags))
                lines = np.tensordot(dft_matrix if is_periodic else dft_matrix.real, lines, 1)
            else:
                wrapped = np.zeros((period, *lines.shape[1:]), transform.dtype)
                np.add.at(wrapped, lags % period, lines)
                lines = np.fft.fft(wrapped, axis=0) if is_periodic else np.fft.rfft(wrapped, axis=0)[:length].real
            transform = np.moveaxis(lines, 0, axis)
        return transform.ravel()


def _apply_axis_factors(vectors: Array, shape: Shape, factors: list[BandStrips]) -> Array:
    """Reshape each of `vectors` to `shape`, apply one band matrix along each axis, and flatten the result."""
    arrays = factors[-1].apply_along_rows(vectors.reshape(*vectors.shape[:-1], *shape))
    if len(factors) > 1:
        arrays = factors[0].apply_along_columns(arrays)
    return arrays.reshape(*vectors.shape[:-1], -1)
