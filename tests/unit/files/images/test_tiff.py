"""TIFF images and stacks give the same array in every storage layout."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.data_files import (
    COLOUR_PIXELS,
    GREY_PIXELS,
    PIXELS_8_BIT,
    PIXELS_16_BIT,
    SMALL_MATRIX,
    assert_reads,
    assert_reads_exactly,
    get_read_error,
)

pytestmark = pytest.mark.usefixtures("workspace")


GDAL_METADATA_TAG = 42112
GDAL_NODATA_TAG = 42113


def write_tiff(pixels, text_tags=(), **options):
    tags = [(code, "s", 0, text, True) for code, text in dict(text_tags).items()]
    tifffile.imwrite("a.tif", pixels, **{"metadata": None, "extratags": tags} | options)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize(
    "stack", [PIXELS_16_BIT, PIXELS_8_BIT, np.float32(PIXELS_16_BIT) / -7, PIXELS_8_BIT[None, ..., :3]]
)
def test_stack_is_read_under_each_compression(stack, compression):
    first_page, *other_pages = map(Image.fromarray, stack)
    first_page.save("a.tif", save_all=True, append_images=other_pages, compression=compression)
    assert_reads_exactly("a.tif", stack.squeeze())


def test_files_written_by_tifffile_are_read():
    tifffile.imwrite("a.tif", SMALL_MATRIX, byteorder=">", bigtiff=True, compression="zlib")
    assert_reads_exactly("a.tif", SMALL_MATRIX)
    tifffile.imwrite("a.tif", SMALL_MATRIX[:1], append="force")
    assert "Select one with key" in get_read_error("a.tif")
    assert_reads_exactly("a.tif", SMALL_MATRIX[:1], key="1")
    tifffile.imwrite("a.tif", PIXELS_16_BIT[..., :3], photometric="rgb")
    assert_reads_exactly("a.tif", PIXELS_16_BIT[..., :3])
    tifffile.imwrite(
        "a.tif", PIXELS_8_BIT[0], imagej=True, colormap=np.arange(768, dtype=np.uint16).reshape(3, 256) * 80
    )
    assert_reads_exactly("a.tif", PIXELS_8_BIT[0])
    for page in PIXELS_16_BIT:
        tifffile.imwrite("pages.tif", page, append=True)
    assert_reads_exactly("pages.tif", PIXELS_16_BIT)


def test_truncated_stack_is_rejected():
    first_page, *other_pages = map(Image.fromarray, PIXELS_16_BIT)
    first_page.save("a.tif", save_all=True, append_images=other_pages)
    with tifffile.TiffFile("a.tif") as file:
        Path("cut.tif").write_bytes(Path("a.tif").read_bytes()[: file.pages[3].offset])
    assert "truncated" in get_read_error("cut.tif")


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_planar_tiff_has_channels_last(photometric):
    planes = np.moveaxis(COLOUR_PIXELS, -1, 0)
    write_tiff(planes, photometric=photometric, planarconfig="separate")
    assert_reads("a.tif", COLOUR_PIXELS)
    write_tiff(np.stack([planes, planes + 1]), photometric=photometric, planarconfig="separate")
    assert_reads("a.tif", [COLOUR_PIXELS, COLOUR_PIXELS + 1])


def test_array_from_tifffile_keeps_its_shape():
    stack = np.moveaxis(COLOUR_PIXELS, -1, 0)
    tifffile.imwrite("a.tif", stack, photometric="rgb", planarconfig="separate")
    assert_reads("a.tif", stack)


def test_saturated_band_is_not_dropped_as_alpha():
    bands = np.dstack([GREY_PIXELS, np.full_like(GREY_PIXELS, 255)])
    write_tiff(bands, photometric="minisblack", planarconfig="contig", extrasamples=["unspecified"])
    assert_reads("a.tif", bands)


def test_min_is_white_gives_the_stored_values():
    write_tiff(GREY_PIXELS, photometric="miniswhite")
    assert_reads("a.tif", GREY_PIXELS)


def test_palette_is_applied_per_page():
    ramp = np.tile(np.arange(256, dtype=np.uint16), (3, 1))
    for colormap in (ramp * 257, ramp[:, ::-1] * 256, ramp):
        write_tiff(GREY_PIXELS, colormap=colormap, append=True)
    assert_reads("a.tif", [GREY_PIXELS, 255 - GREY_PIXELS, GREY_PIXELS])


def test_pages_keep_their_order_under_mixed_compression():
    for index, compression in enumerate([None, "zlib", None, "zlib"]):
        write_tiff(GREY_PIXELS + index, compression=compression, append=True)
    assert_reads("a.tif", [GREY_PIXELS + index for index in range(4)])


@pytest.mark.parametrize(
    ("dtype", "nodata", "text"),
    [("i2", -9999, "-9999"), ("f4", -999.9, "-999.9"), ("f4", np.finfo("f4").min, "-3.40282e+38"), ("u1", 0, "0")],
)
def test_geotiff_nodata_scale_and_offset_are_applied(dtype, nodata, text):
    items = '<Item sample="0" role="scale">0.5</Item><Item sample="0" role="offset">-3</Item>'
    tags = {GDAL_NODATA_TAG: text, GDAL_METADATA_TAG: f"<GDALMetadata>{items}</GDALMetadata>"}
    write_tiff(np.array([[10, nodata], [20, 30]], dtype), tags)
    assert_reads("a.tif", [[2, np.nan], [7, 12]])


def test_mask_page_marks_missing_pixels():
    write_tiff(GREY_PIXELS)
    write_tiff(GREY_PIXELS > 3, subfiletype=4, photometric="mask", append=True)
    assert_reads("a.tif", np.where(GREY_PIXELS > 3, GREY_PIXELS, np.nan))


def test_imagej_calibration_is_applied_only_if_linear():
    signed = GREY_PIXELS.astype(int) - 10
    write_tiff(np.uint16(signed + 32768), imagej=True, metadata={"cf": 0, "c0": -32768.0, "c1": 1.0})
    assert_reads("a.tif", signed)
    write_tiff(GREY_PIXELS, imagej=True, metadata={"cf": 4, "c0": 1.0, "c1": 1.0})
    assert "nonlinear" in get_read_error("a.tif")


def test_tiff_that_would_be_misread_is_rejected():
    Image.fromarray(COLOUR_PIXELS).convert("CMYK").save("a.tif")
    assert "CMYK" in get_read_error("a.tif")
    write_tiff(iter([np.ones((16, 16), np.uint8), None]), shape=(16, 32), dtype=np.uint8, tile=(16, 16))
    assert "never written" in get_read_error("a.tif")
    write_tiff(GREY_PIXELS)
    Path("a.tif.aux.xml").write_text("<PAMDataset><PAMRasterBand><Scale>2</Scale></PAMRasterBand></PAMDataset>")
    assert "a.tif.aux.xml" in get_read_error("a.tif")
