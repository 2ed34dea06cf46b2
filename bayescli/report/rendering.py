"""Rendering of figures, as size-limited data URLs for the page and as PNG or PDF files."""

import base64
import io
import re
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from bayescli.output.atomic_write import check_writable, write_atomically
from bayescli.report.elements import ReportPlot
from bayescli.report.plotting import UNTRUSTED_COLOUR

_PAGE_DPI = 130
_FILE_DPI = 200
# The JPEG quality of the first attempt, and of all later ones.
_HIGH_JPEG_QUALITY = 88
_LOW_JPEG_QUALITY = 70
# If an image is still too large, each side is repeatedly scaled by this factor.
_DOWNSCALE_FACTOR = 0.75
# This text in the metadata of a file identifies it as a figure that may be overwritten.
_CREATOR = "bayescli report figure"
# The stem of a figure's file name is truncated to this many characters.
_MAX_STEM_LENGTH = 60


def encode_data_url(plot: ReportPlot, max_bytes: int) -> str:
    """Return a data URL for an image of `plot` that has at most `max_bytes` before Base64 encoding.

    The image is a PNG if that fits. Noisy images compress poorly as PNG, so the fallback is JPEG.
    """
    image = _render_image(plot.figure)
    content = _encode_image(image, "png")
    image_format = "png" if len(content) <= max_bytes else "jpeg"
    for quality in (_HIGH_JPEG_QUALITY, _LOW_JPEG_QUALITY):
        if len(content) > max_bytes:
            content = _encode_image(image, "jpeg", quality=quality, subsampling=0)
    while len(content) > max_bytes:
        image = image.resize((int(image.width * _DOWNSCALE_FACTOR), int(image.height * _DOWNSCALE_FACTOR)))
        content = _encode_image(image, "jpeg", quality=_LOW_JPEG_QUALITY, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def save_plots(plots: list[ReportPlot], directory: Path, file_format: str, force: bool, is_trusted: bool) -> list[Path]:
    """Save each plot as "png" or "pdf", and return the paths. No file is written unless all of them may be."""
    paths = [directory / f"{stem}.{file_format}" for stem in _make_unique_stems(plots)]
    for path in paths:
        check_writable(path, _is_generated_figure, force)
    metadata = {"Software": _CREATOR} if file_format == "png" else {"Creator": _CREATOR, "CreationDate": None}
    for plot, path in zip(plots, paths, strict=True):
        # A saved figure is used without the page, so it needs the warning itself.
        warning = None
        if not is_trusted:
            warning = plot.figure.suptitle("UNTRUSTED: this result failed a check", color=UNTRUSTED_COLOUR)
        write_atomically(path, partial(plot.figure.savefig, format=file_format, dpi=_FILE_DPI, metadata=metadata))
        if warning:
            warning.set_text("")
    return paths


def _render_image(figure: Figure) -> Image.Image:
    figure.set_dpi(_PAGE_DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]
    # Attaching a new canvas frees the pixel buffer, which would otherwise live as long as the figure.
    FigureCanvasAgg(figure)
    return image


def _encode_image(image: Image.Image, image_format: str, **options: int) -> bytes:
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def _is_generated_figure(path: Path) -> bool:
    return _CREATOR.encode() in path.read_bytes()


def _make_unique_stems(plots: list[ReportPlot]) -> list[str]:
    """Return a file name stem for each plot. The stems are distinct even on a case-insensitive file system."""
    stems_by_folded_stem: dict[str, str] = {}
    for plot in plots:
        base_stem = re.sub(r"\W+", "-", plot.name)[:_MAX_STEM_LENGTH].rstrip("-")
        candidates = (f"{base_stem}-{number}" if number > 1 else base_stem for number in count(1))
        stem = next(candidate for candidate in candidates if candidate.casefold() not in stems_by_folded_stem)
        stems_by_folded_stem[stem.casefold()] = stem
    return list(stems_by_folded_stem.values())
