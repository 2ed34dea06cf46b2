"""The figures of each section show the values of the result."""

import base64
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import ROOT, assert_close, make_formula_model, make_gaussian
from support.reports import (
    CM_SPEC,
    ML_SPEC,
    build_section,
    get_artists,
    get_panels,
    get_pixels,
    get_plot,
    get_text,
    solve_and_load,
)

from bayescli.core.limits import MAX_PLOT_ELEMENTS
from bayescli.output.stored_result import load_results
from bayescli.report.chains import build_chains_section
from bayescli.report.draws import build_draws_section
from bayescli.report.estimates import build_estimates_section
from bayescli.report.fits import build_fit_section
from bayescli.report.page import Report
from bayescli.report.plotting import plot_histogram
from bayescli.report.quantities import collect_quantities
from bayescli.report.rendering import encode_data_url


def test_curve_is_plotted_with_its_interval_fit_and_draws(workspace, rng):
    times = rng.permutation(np.geomspace(0.01, 100, 20))
    data = rng.normal(size=20)
    data[3] = np.nan
    spec = CM_SPEC | {"inputs": {"t": times}, "data": data, "forward": make_formula_model("f + t"), "truth": {"f": 0.5}}
    results = solve_and_load(workspace, spec | {"unknowns": {"f": {"shape": 20, "extent": [0, 2]}}})
    sections = Report(results).sections

    artists = get_artists(*get_panels(sections["Estimates"], "estimate-f"))
    assert_close(artists["CM"].get_xydata(), np.column_stack([np.arange(0.05, 2, 0.1), results["f_CM"]]))
    band_vertices = artists["CM, 95% credible interval"].get_paths()[0].vertices
    assert set(band_vertices[:, 1]) == {*results["f_CM_lower"], *results["f_CM_upper"]}
    assert set(artists["truth"].get_ydata()) == {0.5}

    fit_axes, residual_axes = get_panels(sections["Data, fit and residuals"], "fit-data")
    assert (fit_axes.get_xlabel(), fit_axes.get_xscale()) == ("t", "log")
    assert_close(get_artists(fit_axes)["model at CM"].get_xdata(), np.sort(times))
    np.testing.assert_allclose(residual_axes.lines[-1].get_ydata(), 0.2 * (data - times), atol=1e-12)

    draw_panels = get_panels(sections["Prior and posterior draws"], "draws-f")
    prior_draws, posterior_draws = (np.array([line.get_ydata() for line in axes.lines]) for axes in draw_panels)
    assert prior_draws.std() == pytest.approx(1, rel=0.2)
    assert np.delete(posterior_draws - results["f_CM"], 3, axis=1).std() == pytest.approx(0.2**0.5, rel=0.2)
    assert "no trace plot" in get_text(sections["Corner and trace plots"])


def test_radon_image_has_y_up_and_masks_the_outside(workspace, rng):
    spec = CM_SPEC | {"forward": {"type": "radon", "angles": [0, 30, 60, 90, 120]}, "data": rng.random((5, 8))}
    results = solve_and_load(workspace, spec | {"unknowns": {"f": {"shape": [6, 8], "extent": [[-3, 3], [-4, 4]]}}})
    inside_mask = rng.random((6, 8)) > 0.2
    results.estimates["f_inside"] = inside_mask
    value_axes, std_axes = get_panels(build_section(build_estimates_section, results), "estimate-f")
    np.testing.assert_array_equal(get_pixels(value_axes), np.where(inside_mask, results["f_CM"], np.nan))
    np.testing.assert_array_equal(get_pixels(std_axes), np.where(inside_mask, results["f_CM_std"], np.nan))
    image = value_axes.images[0]
    assert (image.origin, list(image.get_extent())) == ("upper", [-4, 4, -3, 3])


def test_volume_is_sliced_through_its_centre(workspace, rng):
    data = rng.normal(size=(5, 6, 7))
    results = solve_and_load(workspace, CM_SPEC | {"data": data})
    value_panels = get_panels(build_section(build_estimates_section, results), "estimate-f")[::2]
    assert [axes.get_title() for axes in value_panels] == ["f[2, :, :]: CM", "f[:, 3, :]: CM", "f[:, :, 3]: CM"]
    assert_close(get_pixels(value_panels[1]), 0.8 * data[:, 3])
    assert_close(get_pixels(get_panels(build_fit_section(results), "fit-data")[-1]), 0.2 * data[:, :, 3])


def test_numbered_and_complex_observations_are_plotted_for_two_estimators(workspace):
    noise = make_gaussian(std=1)
    observations = [
        {"data": 3, "forward": make_formula_model("a"), "noise": noise},
        {"data": np.array([1 + 2j, 3 + 4j]), "forward": make_formula_model("a + 1j * b * ones(2)"), "noise": noise},
    ]
    spec = {"unknowns": ["a", "b"], "observations": observations, "derived": {"z": "a + 1j * b"}}
    results = solve_and_load(workspace, spec | {"prior": make_gaussian(std=1), "estimator": ["ML", "MAP"]})
    ml_row, map_row = build_section(build_estimates_section, results)[0].rows[-2:]
    assert ml_row[:3] == ["imag(z)", "ML", "3.000"]
    assert ml_row[4].endswith("(95% confidence interval)")
    assert map_row[4].endswith("(95% credible interval)")

    fit_section = build_fit_section(results)
    imaginary_axes = get_panels(fit_section, "fit-data_1")[2]
    assert imaginary_axes.get_title() == "imag(data_1)"
    plotted_values = [list(line.get_ydata()) for line in imaginary_axes.lines]
    assert plotted_values == [[2, 4], pytest.approx([3, 3]), pytest.approx([2, 2])]
    assert get_artists(get_panels(fit_section, "fit-data_0")[0])["model at ML"].get_ydata() == pytest.approx([7 / 3])


def test_trace_and_corner_plots_show_the_stored_draws(workspace):
    result = workspace.run_command("solve", ROOT / "specs" / "two_dimensional.yaml", "-o", "out")
    results = load_results(result.directory)
    section = build_chains_section(collect_quantities(results), ["f"])
    draws = results.views["draws_CM_f"]
    assert_close([line.get_ydata() for line in get_panels(section, "traces")[1].lines], draws[..., 1])
    assert_close(get_panels(section, "corner")[1].lines[0].get_xydata(), draws.reshape(-1, 2))
    assert "There are no data" in get_text(build_fit_section(results))
    assert "There are no data" in get_text(build_section(build_draws_section, results))


@pytest.mark.parametrize("shape", [(), (40,), (6, 7), (2, 1, 3, 2)])
def test_non_finite_estimates_are_rendered(workspace, shape):
    spec = ML_SPEC | {"data": np.ones(shape).tolist(), "unknowns": {"f": {"shape": list(shape)}}}
    results = solve_and_load(workspace, spec)
    arrays = {
        key: np.full(values.shape, np.inf if key.endswith(("std", "upper")) else np.nan)
        for key, values in results.items()
    }
    arrays["f_truth"] = np.full(shape, 1e308)
    html = Report(replace(results, estimates=arrays, views={})).render_html()
    assert "undetermined" in html
    assert "data:image/png" in html
    assert "The data were not stored" in html


def test_histogram_of_non_finite_draws_shows_a_message():
    axes = Figure().add_subplot()
    plot_histogram(axes, np.array([np.nan, np.inf]), "black")
    assert [text.get_text() for text in axes.texts] == ["no finite draws"]


def test_quantities_of_each_are_plotted_against_the_problem_index(workspace, rng):
    results = solve_and_load(workspace, CM_SPEC | {"data": np.ones(8), "derived": {"level": "mean(f)"}})
    data = rng.normal(size=(50, 8))
    arrays = {"f_CM": 0.8 * data, "f_CM_std": data**2, "level_CM": data.mean(axis=1), "CM_prediction": 0.8 * data}
    arrays["trusted"] = np.arange(50) != 17
    summary = results.summary | {"spec": results.summary["spec"] | {"each": ["data"]}}
    views = {"data_0": data, "step_0": np.ones(2, int)}
    report = Report(replace(results, summary=summary, estimates=arrays, views=views))
    assert_close(get_pixels(get_panels(report.plots, "estimate-f")[0]), 0.8 * data.T)
    artists = get_artists(*get_panels(report.plots, "estimate-level"))
    assert_close(artists["CM"].get_ydata(), data.mean(axis=1))
    assert list(artists["untrusted"].get_xdata()) == [17]
    assert_close(get_panels(report.plots, "fit-data of problem 17")[1].lines[-1].get_ydata(), 0.2 * data[17])
    assert sum(plot.caption.endswith("This problem is UNTRUSTED.") for plot in report.plots) == 1
    for name in ("estimate-f", "estimate-level"):
        assert encode_data_url(get_plot(report.plots, name), 400_000).startswith("data:image/png")


def test_page_of_a_large_noisy_image_with_a_long_title_is_small(workspace, rng):
    data = rng.normal(size=(520, 520))
    assert data.size > MAX_PLOT_ELEMENTS
    results = solve_and_load(workspace, CM_SPEC | {"data": data})
    title = {"title": "<" * 1_000_000}
    report = Report(replace(results, summary=results.summary | title | {"spec": results.summary["spec"] | title}))
    assert len(report.render_html().encode()) < 3e6
    row_stride, column_stride = results.views["step_0"]
    assert_close(get_pixels(get_panels(report.plots, "fit-data")[2]), 0.2 * data[::row_stride, ::column_stride])


def test_image_is_compressed_to_its_size_limit(workspace, rng):
    results = solve_and_load(workspace, ML_SPEC | {"data": rng.normal(size=(40, 40))})
    plot = get_plot(build_section(build_estimates_section, results), "estimate-f")
    media_type, content = encode_data_url(plot, 20_000).split(",")
    assert media_type == "data:image/jpeg;base64"
    assert 10_000 < len(base64.b64decode(content)) <= 20_000


def test_envelope_of_a_long_curve_preserves_a_spike(workspace):
    data = np.zeros(10_000)
    data[2346] = 10
    section = build_section(build_estimates_section, solve_and_load(workspace, CM_SPEC | {"data": data}))
    curve = get_artists(*get_panels(section, "estimate-f"))["CM"].get_ydata()
    assert (curve.size, curve.max()) == (4000, pytest.approx(8))
