"""The scales, offsets and no-data values that GDAL and ImageJ record in a TIFF file."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.arrays.cf_conventions import find_sentinel

# ImageJ's code for the calibration function c0 + c1 * x.
_IMAGEJ_STRAIGHT_LINE = 0
# Programs print the extreme float32 with too few digits to identify it exactly. A no-data value within this relative
# tolerance of it marks every sample beyond the following fraction of it.
_EXTREME_NODATA_TOLERANCE = 1e-5
_EXTREME_SAMPLE_FRACTION = 0.9999


def find_nodata(page: Any, samples: Array) -> Array | None:
    """Return a mask of the `samples` that equal the GDAL_NODATA tag of `page`, or None if there is no such tag."""
    text = page.tags.valueof("GDAL_NODATA")
    if text is None:
        return None
    nodata = float(str(text).replace(",", "."))
    max_float32 = np.finfo(np.float32).max
    if samples.dtype == np.float32 and np.isclose(abs(nodata), max_float32, rtol=_EXTREME_NODATA_TOLERANCE):
        return (abs(samples) > _EXTREME_SAMPLE_FRACTION * max_float32) & (np.sign(samples) == np.sign(nodata))
    return find_sentinel(samples, nodata)


def apply_calibration(page: Any, samples: Array) -> Array:
    """Return `samples * scale + offset`, of shape (..., channels), with the calibration that `page` records."""
    scales = np.ones(samples.shape[-1])
    offsets = np.zeros(samples.shape[-1])
    gdal_metadata = page.tags.valueof("GDAL_METADATA")
    if gdal_metadata:
        coefficients_by_role = {"scale": scales, "offset": offsets}
        for item in ElementTree.fromstring(gdal_metadata):
            role = item.get("role", "")
            if role in coefficients_by_role:
                coefficients_by_role[role][int(item.get("sample", 0))] = float(item.findtext(".", ""))
    imagej_metadata = page.parent.imagej_metadata
    if imagej_metadata and "cf" in imagej_metadata:
        if imagej_metadata["cf"] != _IMAGEJ_STRAIGHT_LINE:
            raise SpecError(
                "the image has a nonlinear ImageJ calibration. Convert it to 32-bit in ImageJ, which applies it."
            )
        # ImageJ also uses this calibration to store signed 16-bit values as unsigned ones, with an offset of -32768.
        offsets[:] = imagej_metadata["c0"]
        scales[:] = imagej_metadata["c1"]
    if offsets.any() or (scales != 1).any():
        return samples * scales + offsets
    return samples


def check_sidecar_files(path: Path) -> None:
    """Raise SpecError if the values of the image depend on one of GDAL's sidecar files."""
    metadata_path = path.with_name(f"{path.name}.aux.xml")
    mask_path = path.with_name(f"{path.name}.msk")
    bands = ElementTree.parse(metadata_path).findall("PAMRasterBand") if metadata_path.is_file() else []
    has_metadata = any(item.tag in ("NoDataValue", "Scale", "Offset") for band in bands for item in band)
    if has_metadata or mask_path.is_file():
        sidecar_path = metadata_path if has_metadata else mask_path
        raise SpecError(
            f"the missing values or the scale are stored in another file, {sidecar_path.name}. "
            "Copy the image with gdal_translate, which stores them in the image itself."
        )
