"""The elements of which a section of the report consists. Their text is plain, and is escaped by the template."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from bayescli.core.errors import format_list


@dataclass
class ReportPlot:
    """A figure with its caption. `name` determines the file name under `--figures`."""

    name: str
    caption: str
    figure: Figure


@dataclass
class ReportTable:
    """A table of text cells. If `header` is empty, each row is a name and a value, shown as a definition list."""

    header: list[str]
    rows: list[list[str]]


# A string is a paragraph.
type ReportElement = str | ReportTable | ReportPlot


def describe_omitted(names: list[str]) -> list[ReportElement]:
    """Return a paragraph that lists the omitted `names`, or no element if there are none."""
    return [f"The following are omitted to limit the size of the page: {format_list(names)}."] if names else []
