"""Every command handles a std or an interval that is omitted or infinite, and an interval without its estimate."""

import numpy as np
import pytest
from support.reports import CM_SPEC, build_section, get_panels

import bayescli
from bayescli.report.estimates import build_estimates_section
from bayescli.result import Marginal
from bayescli.workflows import run

# The std and the bounds of an estimate of 1.5, the terminal's cells for them, and the report's.
CASES = {
    "outside": ((0.5, 2, 4), "1.500 +/- 0.500 2.000 to 4.000", ["1.500", "0.500", "2.000 to 4.000"]),
    "infinite_std": ((np.inf, 1, 3), "1.50 +/- inf 1.00 to 3.00", ["1.50", "inf", "1.00 to 3.00"]),
    "large_std": ((1e4, 1, 3), "1.50 +/- 10000 1.00 to 3.00", ["1.50", "10000", "1.00 to 3.00"]),
    "unbounded": ((0.5, 1, np.inf), "1.500 +/- 0.500 1.000 to inf", ["1.500", "0.500", "1.000 to inf"]),
    "no_std": ((None, 1, 3), "1.50 1.00 to 3.00", ["1.50", "1.00 to 3.00"]),
    "no_interval": ((0.5, None, None), "1.500 +/- 0.500", ["1.500", "0.500"]),
    "neither": ((None, None, None), "1.5", ["1.5"]),
}


@pytest.mark.parametrize(("uncertainty", "terminal_cells", "report_cells"), CASES.values(), ids=CASES)
def test_commands_show_what_there_is(workspace, monkeypatch, uncertainty, terminal_cells, report_cells):
    def replace_marginals(task, estimate):
        for name, marginal in estimate.marginals.items():
            numbers = (1.5, *uncertainty)
            arrays = [None if number is None else np.full(marginal.value.shape, float(number)) for number in numbers]
            estimate.marginals[name] = Marginal(*arrays)

    monkeypatch.setattr(run, "compare_with_truth", replace_marginals)
    result = workspace.solve(CM_SPEC | {"data": np.ones(5), "derived": {"u": "sum(f)"}})
    assert f"u {terminal_cells}" in [" ".join(line.split()) for line in result.stdout.splitlines()]

    section = build_section(build_estimates_section, bayescli.load(result.directory))
    assert section[0].rows[-1] == ["u", "CM", *report_cells]
    if uncertainty[1] is not None:
        (axes,) = get_panels(section, "estimates")
        assert list(axes.lines[1].get_xdata()) == [uncertainty[1], 1.5 if np.isinf(uncertainty[2]) else uncertainty[2]]
    for arguments in (["export", "a.csv"], ["export", "a.mat"], ["compare", result.directory, "--json"], ["compare"]):
        assert workspace.run_command(arguments[0], result.directory, *arguments[1:]).exit_code == 0


def test_terminal_and_report_name_the_interval_method(workspace):
    result = workspace.solve(CM_SPEC | {"estimator": ["ML", "MCMC"]})
    assert workspace.run_command("report", result.directory).exit_code == 0
    for text in (result.stdout, (result.directory / "report.html").read_text()):
        assert "intervals are from Wald" in text
        assert "intervals are from posterior draws" in text
