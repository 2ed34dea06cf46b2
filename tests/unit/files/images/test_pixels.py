"""PNG and TIFF images are oriented and reduced to greyscale in the same way."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.data_files import COLOUR_PIXELS, GREY_PIXELS, PIXELS_8_BIT, assert_reads, assert_reads_exactly

pytestmark = pytest.mark.usefixtures("workspace")


ORIENTATION_TAG = 274


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pixels", [GREY_PIXELS, COLOUR_PIXELS], ids=["grey", "colour"])
def test_orientation_agrees_with_pillow(orientation, pixels):
    image = Image.fromarray(pixels)
    exif = image.getexif()
    exif[ORIENTATION_TAG] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    image.save("a.png", exif=exif)
    assert_reads("a.png", expected)
    for compression in (None, "tiff_lzw"):
        image.save("a.tif", tiffinfo={ORIENTATION_TAG: orientation}, compression=compression)
        assert_reads("a.tif", expected)


@pytest.mark.parametrize("name", ["a.png", "a.TIF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_greyscale_image_saved_in_colour_has_no_channel_axis(name, mode):
    Image.fromarray(PIXELS_8_BIT[..., 0]).convert(mode).save(name)
    assert_reads_exactly(name, PIXELS_8_BIT[..., 0])
