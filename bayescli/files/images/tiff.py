"""The reader for TIFF images and stacks. It returns the stored values, after any calibration that the file records."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPageSeries

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.files.conversion import convert_array
from bayescli.files.images.pixels import (
    DEFAULT_ORIENTATION,
    ORIENTATION_TAG,
    apply_orientation,
    apply_palette,
    drop_redundant_channels,
)
from bayescli.files.images.tiff_metadata import apply_calibration, check_sidecar_files, find_nodata
from bayescli.files.keys import select_name
from bayescli.files.selection import select_part
from bayescli.settings import FileArray

# The channels of these colour spaces are not red, green and blue.
_UNSUPPORTED_COLOUR_SPACES = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    **dict.fromkeys((PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB), "Lab"),
}
# Every other orientation is its own inverse.
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}
_BITS_PER_BYTE = 8


def read_tiff(path: Path, source: FileArray) -> Array:
    """Return the pixels, of shape (..., rows, columns), with a trailing channel axis if there are several channels."""
    check_sidecar_files(path)
    # Microscopy formats may reference other files, which these options leave unopened.
    with _raise_logged_errors(), TiffFile(path, _multifile=False, is_mmstack=False, is_ndtiff=False) as file:
        full_resolution = [series for series in file.series if not series.keyframe.is_reduced]
        images = [series for series in full_resolution if not series.keyframe.is_mask]
        masks = [series for series in full_resolution if series.keyframe.is_mask]
        if masks and sum(map(len, full_resolution)) != 2:
            raise SpecError("the stack contains mask pages. Save each image in a separate file.")
        # Pages that were appended one at a time form one series each, and are stacked if their shapes agree.
        if source.key is not None or len({series.shape for series in images}) != 1:
            selected_name = select_name([str(index) for index in range(len(images))], source.key)
            images = [images[int(selected_name)]]
        check_shape(images[0].shape if len(images) == 1 else (len(images), *images[0].shape))
        page_series = [part for series in images for part in _split_pages(series)]
        page_series.sort(key=lambda series: series.keyframe.index)
        frames = [_read_values(path, series) for series in page_series]
        pixels = np.stack(frames) if len(frames) > 1 else frames[0]
        if masks:
            pixels = np.where(_read_values(path, masks[0]), pixels, np.nan)
        pixels = drop_redundant_channels(pixels, _get_opaque_alpha(images[0]))
        return select_part(source, convert_array(pixels))


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise ValueError if tifffile logs an error, as it does for a truncated stack before it returns some pages."""
    error_records = []

    def record_error(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            error_records.append(record)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(record_error)
    try:
        yield
    finally:
        logger.removeFilter(record_error)
    if error_records:
        raise ValueError("it is damaged or truncated")


def _split_pages(series: Any) -> list[Any]:
    """Return one series per page, since palettes, orientations and scales may differ, unless metadata join them."""
    if series.kind not in ("generic", "uniform") or len(series) == 1:
        return [series]
    return [TiffPageSeries([page.aspage()]) for page in series]


def _get_channel_axis(series: Any) -> int | None:
    """Return the axis of the samples of a pixel, or None if there is none.

    tifffile stores any stack of three or four images as the planes of one colour image, and records the original
    shape. Such an array keeps that shape, so it has no channel axis.
    """
    if "S" not in series.axes or (series.kind == "shaped" and not series.axes.endswith("S")):
        return None
    return series.axes.index("S")


def _get_opaque_alpha(series: Any) -> int | None:
    """Return the alpha value of an opaque pixel, or None if the last channel is not an integer alpha channel."""
    page = series.keyframe
    has_alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    if has_alpha and page.dtype.kind == "u" and _get_channel_axis(series) is not None:
        return 2**page.bitspersample - 1
    return None


def _get_palette(page: Any) -> Array:
    """Return the palette, of shape (colours, 3), with 8-bit colours for an image of up to 8 bits.

    TIFF defines 16-bit colours, but some programs store 8-bit ones. Like libtiff, this detects them by their range.
    """
    colours = page.colormap.T
    if page.bitspersample <= _BITS_PER_BYTE and colours.max() > np.iinfo(np.uint8).max:
        return colours >> _BITS_PER_BYTE
    return colours


def _read_values(path: Path, series: Any) -> Array:
    """Return the values of `series`, of shape (..., rows, columns, channels), with NaN for missing ones."""
    page = series.keyframe
    # The JPEG decoder converts YCbCr to RGB.
    is_converted = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric in _UNSUPPORTED_COLOUR_SPACES and not is_converted:
        colour_space = _UNSUPPORTED_COLOUR_SPACES[page.photometric]
        raise SpecError(f"the image uses the {colour_space} colour space. Save it as RGB or greyscale.")
    samples = _decode_samples(path, series)
    channel_axis = _get_channel_axis(series)
    samples = samples[..., None] if channel_axis is None else np.moveaxis(samples, channel_axis, -1)
    if samples.ndim > 2:
        samples = apply_orientation(samples, page.tags.valueof(ORIENTATION_TAG, DEFAULT_ORIENTATION))
    # ImageJ uses a palette only for display.
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and not page.parent.is_imagej:
        values = np.concatenate([apply_palette(samples, _get_palette(page)), samples[..., 1:]], axis=-1)
        missing_mask = find_nodata(page, samples[..., :1])
    else:
        values = apply_calibration(page, samples)
        missing_mask = find_nodata(page, samples)
    return values if missing_mask is None else np.where(missing_mask, np.nan, values)


def _decode_samples(path: Path, series: Any) -> Array:
    """Return the stored samples, of shape `series.shape`."""
    page = series.keyframe
    check_shape(page.chunks)
    if series.dataoffset is None and any(frame is None for frame in series):
        raise SpecError("some pages of the stack are missing, or are stored in other files. Save it as one file.")
    # GDAL omits empty tiles deliberately. In any other file, tifffile would replace lost data by zeros.
    if 0 in (*page.dataoffsets, *page.databytecounts) and not page.is_geotiff and "GDAL_NODATA" not in page.tags:
        raise ValueError("some of its strips or tiles were never written")
    if page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS:
        # Some missing codecs raise only when they are called.
        with suppress(ImportError, NotImplementedError):
            return series.asarray()
    return _decode_with_pillow(path, series)


def _decode_with_pillow(path: Path, series: Any) -> Array:
    """Decode LZW or JPEG, for which tifffile needs the large package imagecodecs."""
    from PIL.TiffImagePlugin import TiffImageFile

    page = series.keyframe
    if not _can_pillow_preserve_values(page):
        raise SpecError(
            "this compression needs the package imagecodecs. Install it, or save the image with ZIP or no compression."
        )
    # Pillow applies the orientation, but the caller expects the stored order.
    orientation = page.tags.valueof(ORIENTATION_TAG, DEFAULT_ORIENTATION)
    inverse_orientation = _INVERSE_ORIENTATIONS.get(orientation, orientation)
    frames = []
    with TiffImageFile(path) as image:
        for frame in series:
            image.seek(frame.index)
            frames.append(apply_orientation(np.atleast_3d(image), inverse_orientation))
    return np.reshape(frames, series.shape)


def _can_pillow_preserve_values(page: Any) -> bool:
    """Return whether Pillow decodes the pixel format of `page` without changing the values."""
    greyscale_types = {"u8", "u16"}
    if page.parent.byteorder == "<":
        greyscale_types |= {"i16", "i32", "f32"}
    supported_types = {
        (PHOTOMETRIC.MINISBLACK, "YX"): greyscale_types,
        (PHOTOMETRIC.PALETTE, "YX"): {"u8"},
        (PHOTOMETRIC.RGB, "YXS"): {"u8"},
    }
    if page.extrasamples not in ((), (EXTRASAMPLE.UNASSALPHA,)):
        return False
    return f"{page.dtype.kind}{page.bitspersample}" in supported_types.get((page.photometric, page.axes), ())
