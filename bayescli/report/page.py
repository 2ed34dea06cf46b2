"""Assembly of the report's sections, and their rendering with the template page.html."""

from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from bayescli.output.contents import get_trusted_mask, list_unknown_names
from bayescli.output.stored_result import Results
from bayescli.report.chains import build_chains_section
from bayescli.report.draws import build_draws_section
from bayescli.report.elements import ReportElement, ReportPlot, ReportTable
from bayescli.report.estimates import build_estimates_section
from bayescli.report.fits import build_fit_section
from bayescli.report.plotting import use_report_style
from bayescli.report.problems import build_problems_section
from bayescli.report.provenance import MAX_ROW_COUNT, build_methods_section, build_provenance_section, format_spec
from bayescli.report.quantities import collect_quantities
from bayescli.report.rendering import encode_data_url, save_plots

# The page must stay under 5 MB. Base64 enlarges the images by a third, which leaves over 1 MB for the text.
_MAX_TOTAL_IMAGE_BYTES = 2_800_000
_MAX_IMAGE_BYTES = 400_000


class Report:
    """The report of `results`. `sections` maps each heading to its elements, and `plots` lists all figures."""

    def __init__(self, results: Results) -> None:
        self._results = results
        with use_report_style():
            self.sections = _build_sections(results)
        self.plots = [
            element for elements in self.sections.values() for element in elements if isinstance(element, ReportPlot)
        ]

    def render_html(self) -> str:
        """Return the page, with every figure embedded."""
        summary = self._results.summary
        environment = Environment(
            loader=PackageLoader("bayescli.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        environment.tests["plot"] = lambda element: isinstance(element, ReportPlot)
        environment.tests["table"] = lambda element: isinstance(element, ReportTable)
        max_image_bytes = min(_MAX_TOTAL_IMAGE_BYTES // max(len(self.plots), 1), _MAX_IMAGE_BYTES)
        with use_report_style():
            html = environment.get_template("page.html").render(
                title=summary["title"] if summary.get("title") else Path(summary.get("spec_file", "result")).name,
                sizes=summary["problem"],
                is_trusted=self._results.trusted,
                failed_checks=[check for check in summary["checks"] if not check["passed"]][:MAX_ROW_COUNT],
                notes=summary["notes"][:MAX_ROW_COUNT],
                sections=self.sections,
                encode_data_url=partial(encode_data_url, max_bytes=max_image_bytes),
                spec=format_spec(summary),
                provenance=build_provenance_section(summary),
            )
        # A file name that is not valid UTF-8 contains lone surrogates, which cannot be encoded.
        return html.encode(errors="backslashreplace").decode()

    def save_figures(self, directory: Path, file_format: str = "png", force: bool = False) -> list[Path]:
        """Save every figure in `directory` as "png" or "pdf", and return the paths."""
        with use_report_style():
            return save_plots(self.plots, directory, file_format, force, self._results.trusted)


def _build_sections(results: Results) -> dict[str, list[ReportElement]]:
    quantities = collect_quantities(results)
    trusted_mask = get_trusted_mask(results)
    sections = {}
    if trusted_mask is None:
        sections["Estimates"] = build_estimates_section(results, quantities)
    else:
        sections["Estimates"] = build_problems_section(results, quantities, trusted_mask)
    sections["Data, fit and residuals"] = build_fit_section(results)
    if trusted_mask is None:
        sections["Prior and posterior draws"] = build_draws_section(results, quantities)
        sections["Corner and trace plots"] = build_chains_section(quantities, list_unknown_names(results))
    sections["Methods and checks"] = build_methods_section(results.summary)
    return sections
