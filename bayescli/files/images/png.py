"""The reader for PNG images. It returns the stored sample values, which Pillow would rescale to 8 bits."""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL.Image import Exif
from PIL.PngImagePlugin import PngImageFile, putchunk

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
from bayescli.files.keys import check_no_key
from bayescli.files.selection import select_part
from bayescli.settings import FileArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS_PER_BYTE = 8
# The number of samples in a pixel, for each colour type of the header.
_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_PALETTE_COLOUR_TYPE = 3
_OPAQUE_PALETTE_ALPHA = 255
# The first row, first column, row step and column step of each pass over the image.
_ADAM7_PASSES = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))
_NON_INTERLACED_PASSES = ((0, 0, 1, 1),)
# For these raw modes, Pillow multiplies 2-bit and 4-bit samples by a factor, so that they span 0 to 255.
_PILLOW_SCALE_FACTORS = {"L;2": 85, "L;4": 17}
# For these raw modes, Pillow returns only the high byte of a sample. The little-endian mode returns the low byte.
_LOW_BYTE_MODES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}


def read_png(path: Path, source: FileArray) -> Array:
    """Return the pixels, of shape (rows, columns) or (rows, columns, channels)."""
    chunks = _read_chunks(path.read_bytes())
    width, height, bit_depth, colour_type, is_interlaced = struct.unpack(">IIBB2x?", chunks[b"IHDR"])
    channel_count = _CHANNEL_COUNTS[colour_type]
    check_shape((height, width, channel_count) if channel_count > 1 else (height, width))
    _check_data_length(chunks[b"IDAT"], height, width, bit_depth * channel_count, is_interlaced)
    pixels = _decode_samples(chunks).reshape(height, width, channel_count)
    opaque_alpha = 2**bit_depth - 1
    if colour_type == _PALETTE_COLOUR_TYPE:
        opaque_alpha = _OPAQUE_PALETTE_ALPHA
        pixels = apply_palette(pixels, _read_palette(chunks))
    elif b"tRNS" in chunks and channel_count in (1, 3):
        is_transparent = (pixels == np.frombuffer(chunks[b"tRNS"], ">u2")).all(axis=-1)
        pixels = np.dstack([pixels, np.where(is_transparent, 0, opaque_alpha).astype(pixels.dtype)])
    if b"eXIf" in chunks:
        exif = Exif()
        exif.load(chunks[b"eXIf"])
        pixels = apply_orientation(pixels, exif.get(ORIENTATION_TAG, DEFAULT_ORIENTATION))
    has_alpha = pixels.shape[-1] in (2, 4)
    pixels = drop_redundant_channels(pixels, opaque_alpha if has_alpha else None)
    check_no_key(source.key)
    return select_part(source, convert_array(pixels))


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the data of each chunk before IEND, after verifying its CRC."""
    if not content.startswith(_SIGNATURE):
        raise ValueError("it is not a PNG image")
    stream = io.BytesIO(content[len(_SIGNATURE) :])
    while True:
        length = int.from_bytes(stream.read(4))
        chunk = stream.read(4 + length)
        if stream.read(4) != zlib.crc32(chunk).to_bytes(4):
            raise ValueError("it is damaged or truncated")
        if chunk == b"IEND":
            return
        yield chunk[:4], chunk[4:]


def _read_chunks(content: bytes) -> dict[bytes, bytes]:
    """Return the concatenated data of each chunk type."""
    data_by_type: dict[bytes, list[bytes]] = {}
    for chunk_type, data in _iterate_chunks(content):
        if chunk_type == b"fdAT":
            raise SpecError("the image is animated. Save a single frame, or save the stack as .tif.")
        is_critical = chunk_type[:1].isupper()
        if is_critical and chunk_type not in (b"IHDR", b"PLTE", b"IDAT"):
            raise ValueError(f"it has the non-standard critical chunk {chunk_type.decode('latin-1')}")
        data_by_type.setdefault(chunk_type, []).append(data)
    return {chunk_type: b"".join(data) for chunk_type, data in data_by_type.items()}


def _read_palette(chunks: dict[bytes, bytes]) -> Array:
    """Return the RGBA palette, of shape (colours, 4). A colour that tRNS does not list is opaque."""
    colours = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)
    alpha_bytes = chunks.get(b"tRNS", b"").ljust(len(colours), _OPAQUE_PALETTE_ALPHA.to_bytes())
    return np.column_stack([colours, np.frombuffer(alpha_bytes, np.uint8, len(colours))])


def _check_data_length(compressed: bytes, height: int, width: int, pixel_bits: int, is_interlaced: bool) -> None:
    """Raise EOFError if the image data do not fill the image, which Pillow would pad with zeros."""
    expected_bytes = 0
    passes = _ADAM7_PASSES if is_interlaced else _NON_INTERLACED_PASSES
    for first_row, first_column, row_step, column_step in passes:
        row_bits = len(range(first_column, width, column_step)) * pixel_bits
        row_bytes = (row_bits + _BITS_PER_BYTE - 1) // _BITS_PER_BYTE
        if row_bytes:
            # Each row begins with one byte for its filter type.
            expected_bytes += len(range(first_row, height, row_step)) * (1 + row_bytes)
    if len(zlib.decompressobj().decompress(compressed, expected_bytes)) < expected_bytes:
        raise EOFError("its image data are truncated")


def _decode_samples(chunks: dict[bytes, bytes]) -> Array:
    """Return the stored samples at their full bit depth."""
    # The ancillary chunks are withheld: Pillow rejects long text chunks, and interprets some as decoder settings.
    stream = io.BytesIO()
    stream.write(_SIGNATURE)
    for chunk_type in (b"IHDR", b"IDAT", b"IEND"):
        putchunk(stream, chunk_type, chunks.get(chunk_type, b""))
    stream.seek(0)
    decoder_arguments = PngImageFile(stream).tile[0].args
    # For an interlaced image, a flag follows the raw mode.
    raw_mode, *flags = decoder_arguments if isinstance(decoder_arguments, tuple) else (decoder_arguments,)

    def decode_as(mode: str) -> Array:
        stream.seek(0)
        image = PngImageFile(stream)
        image.tile = [image.tile[0]._replace(args=(mode, *flags))]
        return np.asarray(image)

    if raw_mode == "LA;16B":
        return decode_as("RGBA").view(">u2")
    if raw_mode in _LOW_BYTE_MODES:
        return decode_as(raw_mode).astype(np.uint16) << _BITS_PER_BYTE | decode_as(_LOW_BYTE_MODES[raw_mode])
    if raw_mode in _PILLOW_SCALE_FACTORS:
        return decode_as(raw_mode) // _PILLOW_SCALE_FACTORS[raw_mode]
    return decode_as(raw_mode)
