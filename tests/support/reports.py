"""Build sections of a report, and inspect the data in their figures."""

import numpy as np

from bayescli.output.stored_result import load_results
from bayescli.report.elements import ReportPlot
from bayescli.report.plotting import use_report_style
from bayescli.report.quantities import collect_quantities
from support.specs import make_gaussian

# The ML estimate of this spec equals the data, and with the prior the posterior mean is 0.8 times the data.
ML_SPEC = {"data": [2, 1], "forward": {"type": "identity"}, "noise": make_gaussian(std=0.5), "estimator": "ML"}
CM_SPEC = ML_SPEC | {"prior": make_gaussian(std=1), "estimator": "CM"}


def solve_and_load(workspace, spec):
    """Solve `spec`, and return the stored results."""
    return load_results(workspace.solve(spec).directory)


def build_section(build_function, results, *arguments):
    """Call `build_function(results, quantities, *arguments)` in the style of the report."""
    with use_report_style():
        return build_function(results, collect_quantities(results), *arguments)


def get_plot(section, name):
    """Return the only plot called `name` in `section`."""
    (plot,) = (element for element in section if isinstance(element, ReportPlot) and element.name == name)
    return plot


def get_panels(section, name):
    """Return the axes of the plot called `name`, without its colour bars."""
    return [axes for axes in get_plot(section, name).figure.axes if axes.get_label() != "<colorbar>"]


def get_artists(axes):
    """Return the lines and collections of `axes`, keyed by their labels."""
    return {artist.get_label(): artist for artist in [*axes.lines, *axes.collections]}


def get_pixels(axes):
    """Return the image in `axes`, with NaN for masked pixels."""
    return axes.images[0].get_array().filled(np.nan)


def get_text(section):
    """Return the paragraphs of `section` as one string."""
    return " ".join(element for element in section if isinstance(element, str))
