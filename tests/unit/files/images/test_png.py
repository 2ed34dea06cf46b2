"""PNG images give their stored samples in every pixel format."""

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support.data_files import (
    COLOUR_PIXELS,
    GREY_PIXELS,
    PIXELS_8_BIT,
    PIXELS_16_BIT,
    assert_reads,
    assert_reads_exactly,
    get_read_error,
    write_png,
)

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("pixels", [PIXELS_8_BIT, PIXELS_16_BIT], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize(("channel_count", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_samples_have_their_full_bit_depth(pixels, channel_count, colour_type):
    pixels = pixels[..., :channel_count]
    stored = pixels.astype(pixels.dtype.newbyteorder(">"))
    write_png("a.png", stored, pixels.shape, 8 * pixels.itemsize, colour_type)
    assert_reads_exactly("a.png", pixels.squeeze())
    # Two horizontally adjacent pixels are in different Adam7 passes.
    write_png("a.png", stored[0, :2], (1, 2), 8 * pixels.itemsize, colour_type, is_interlaced=True)
    assert_reads_exactly("a.png", pixels.squeeze()[:1, :2])


def test_low_bit_depths_and_palettes_are_not_rescaled():
    for bit_depth, expected in {1: [True, True, False, True], 2: [3, 1, 2, 0], 4: [13, 8]}.items():
        write_png("a.png", np.uint8([[0b11011000]]), (1, len(expected)), bit_depth, 0)
        assert_reads_exactly("a.png", [expected])
    write_png("a.png", np.uint8([[1, 0, 1]]), (1, 3), 8, 3, bytes([200, 200, 200, 7, 7, 7]))
    assert_reads_exactly("a.png", [[7, 200, 7]])
    write_png("a.png", np.uint8([[1, 0]]), (1, 2), 8, 3, bytes([1, 2, 3, 4, 5, 6]))
    assert_reads_exactly("a.png", [[[4, 5, 6], [1, 2, 3]]])


def test_text_chunks_are_ignored():
    text = PngImagePlugin.PngInfo()
    text.add_text("Description", "x" * 2_000_000, zip=True)
    text.add_text("interlace", "no")
    Image.fromarray(GREY_PIXELS).save("a.png", pnginfo=text)
    assert_reads("a.png", GREY_PIXELS)


def test_transparent_colour_becomes_an_alpha_channel():
    alpha = np.where(GREY_PIXELS == 7, 0, 255)
    Image.fromarray(GREY_PIXELS).save("a.png", transparency=7)
    assert_reads("a.png", np.dstack([GREY_PIXELS, alpha]))
    Image.fromarray(COLOUR_PIXELS).save("a.png", transparency=(7, 57, 107))
    assert_reads("a.png", np.dstack([COLOUR_PIXELS, alpha]))
    Image.fromarray(GREY_PIXELS).convert("P").save("a.png", transparency=7)
    assert_reads("a.png", np.dstack([GREY_PIXELS, GREY_PIXELS, GREY_PIXELS, alpha]))
    Image.fromarray(GREY_PIXELS).save("a.png", transparency=200)
    assert_reads("a.png", GREY_PIXELS)


@pytest.mark.parametrize(("row_count", "palette_size", "expected"), [(4, 30, "truncated"), (5, 29, "palette has 29")])
def test_incomplete_image_data_or_palette_is_rejected(row_count, palette_size, expected):
    write_png("a.png", GREY_PIXELS[:row_count], GREY_PIXELS.shape, 8, 3, bytes(3 * palette_size))
    assert expected in get_read_error("a.png")
