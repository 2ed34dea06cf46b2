"""Operations on pixel arrays that the PNG and TIFF readers have in common."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError

# The Orientation tag of TIFF 6.0 and Exif.
ORIENTATION_TAG = 274
DEFAULT_ORIENTATION = 1
_ROW_AXIS = -3
_COLUMN_AXIS = -2
# For each other orientation: whether rows and columns are transposed, and which axes are then reversed.
_ORIENTATIONS = {
    2: (False, (_COLUMN_AXIS,)),
    3: (False, (_ROW_AXIS, _COLUMN_AXIS)),
    4: (False, (_ROW_AXIS,)),
    5: (True, ()),
    6: (True, (_COLUMN_AXIS,)),
    7: (True, (_ROW_AXIS, _COLUMN_AXIS)),
    8: (True, (_ROW_AXIS,)),
}


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return `pixels`, of shape (..., rows, columns, channels), with row 0 at the top and column 0 at the left."""
    is_transposed, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    if is_transposed:
        pixels = pixels.swapaxes(_ROW_AXIS, _COLUMN_AXIS)
    return np.flip(pixels, reversed_axes)


def apply_palette(indices: Array, palette: Array) -> Array:
    """Look up `indices`, of shape (..., 1), in `palette`, of shape (colours, channels)."""
    if indices.max() >= len(palette):
        raise SpecError(
            f"a pixel has the colour index {indices.max()}, but the palette has {len(palette)} colours. "
            "Save the image again."
        )
    return np.take(palette, indices[..., 0], axis=0)


def drop_redundant_channels(pixels: Array, opaque_alpha: float | None) -> Array:
    """Remove a fully opaque alpha channel, and the channel axis of a greyscale image, even if it was saved as RGB.

    `opaque_alpha` is the alpha value of an opaque pixel, or None if the last channel is not alpha.
    """
    if opaque_alpha is not None and ((pixels[..., -1] == opaque_alpha) | np.isnan(pixels[..., -1])).all():
        pixels = pixels[..., :-1]
    first_channel = pixels[..., 0]
    channel_count = pixels.shape[-1]
    is_greyscale = channel_count in (1, 3) and all(
        np.array_equal(first_channel, pixels[..., channel], equal_nan=True) for channel in range(1, channel_count)
    )
    return first_channel if is_greyscale else pixels
