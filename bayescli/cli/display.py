"""The terminal output of `bayes check`, and of `bayes solve` for a single spec."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from bayescli.cli.ascii_plot import render_field_plot
from bayescli.cli.terminal import (
    format_note_count,
    format_with_std,
    get_plus_minus_sign,
    print_failure,
    print_line,
    print_note,
    print_success,
    print_table,
    supports_unicode_graphics,
)
from bayescli.core.arrays import Array, Shape, describe_shape, format_element_name
from bayescli.core.limits import format_bytes
from bayescli.core.number_format import format_to_std_precision, select_resolution
from bayescli.core.resources import get_peak_memory, get_resident_memory
from bayescli.inference.corrections.stage import describe_interval_treatment
from bayescli.output.interval_labels import describe_interval_source
from bayescli.result import Estimate, Marginal, Result
from bayescli.workflows.run import ProblemRun

_MAX_TABULATED_SIZE = 12  # Elements. A larger quantity gets one summary line, and a plot if it is a vector.
_MAX_PLOT_COUNT = 2  # Plots for each estimate.
_PLOT_MARGIN = 14  # Terminal columns that a plot needs for its axis and labels.
_MIN_PLOT_WIDTH = 20  # Data columns.
_MAX_PLOT_WIDTH = 100  # Data columns.
_MIN_PRINTED_STD_ERROR = 1e-3  # A smaller relative error would be printed as 0.0%.


def print_plan(run: ProblemRun, batch_sizes: dict[str, str]) -> None:
    """Print the problem's size, the rows `batch_sizes` of a sweep or `each`, and the method of each estimator."""
    print_line(run.spec.title or "The spec is valid.", bold=True)
    rows = [
        ["unknown", f"{name}: {describe_shape(unknown.node.shape)}"] for name, unknown in run.problem.unknowns.items()
    ]
    data_description = f"{run.sizes['observations']:,}"
    if run.sizes["missing"]:
        data_description += f", and {run.sizes['missing']:,} missing"
    rows.append(["data", data_description])
    rows += [[label, size] for label, size in batch_sizes.items()]
    print_table(rows)

    for plan in run.plans:
        print_line()
        print_line(f"{plan.task.estimator.type} by {plan.method.name}", bold=True)
        # The peak so far is that of loading, which includes the temporary arrays of input formulas.
        peak_bytes = max(get_peak_memory(), get_resident_memory() + plan.cost.memory_bytes)
        size = plan.task.posterior.size
        rows = [
            ["reason", plan.cost.reason],
            ["size", f"{size:,} free {'element' if size == 1 else 'elements'}"],
            ["memory", f"up to about {format_bytes(peak_bytes)}"],
        ]
        interval_treatment = describe_interval_treatment(plan.task, plan.method)
        if interval_treatment:
            rows.append(["intervals", interval_treatment])
        if plan.cost.disk_bytes:
            rows.append(["disk", f"about {format_bytes(plan.cost.disk_bytes)} for the draws"])
        print_table(rows)


def print_estimates(result: Result) -> None:
    """Print the values and the main diagnostics of each estimate to standard output."""
    if result.title:
        print_line(result.title, bold=True)
    is_each = result.trusted_mask is not None
    missing_count = result.sizes["missing"]
    if missing_count and not is_each:
        data_count = missing_count + result.sizes["observations"]
        print_line(f"{missing_count:,} of {data_count:,} data are missing, and were excluded.")
    for estimate_name, estimate in result.estimates.items():
        diagnostics = estimate.diagnostics
        method_description = diagnostics["method"] + _describe_sampling(diagnostics)
        print_line(f"{estimate_name} by {method_description} ({diagnostics['seconds']:.2f} s)", bold=True)
        if is_each:
            _print_each_summary(estimate_name, result)
        _print_small_quantities(estimate_name, result)
        _print_large_quantities(estimate, result.truth)
        interval_source = describe_interval_source(estimate_name, diagnostics)
        if interval_source:
            print_line(f"  the intervals are from {interval_source}")
        _print_diagnostics(estimate)
        print_line()


def print_status(result: Result, output_directory: Path, quiet: bool) -> None:
    """Print the notes, the failed checks and the overall status to standard error. `quiet` leaves only failures."""
    if not quiet:
        for message in result.notes:
            print_note(message)
    for estimate_name, check in result.checks:
        if not check.passed:
            print_failure(f"FAILED {check.name}: {estimate_name}: {check.message}")
    note_count = format_note_count(len(result.notes))
    if not result.is_trusted:
        print_failure(f"UNTRUSTED: the results in {output_directory} failed a check{note_count}.", bold=True)
    elif not quiet:
        check_names = ", ".join(dict.fromkeys(check.name for _, check in result.checks))
        print_success(f"All checks passed ({check_names}){note_count}. The results are in {output_directory}")


def _describe_sampling(diagnostics: dict[str, Any]) -> str:
    """Return the text that follows the method's name, which is empty if the estimate does not come from draws."""
    if "acceptance_rate" in diagnostics:
        return ": ESS {ess_min:,.0f}, R-hat {rhat_max:.3f}, {acceptance_rate:.0%} accepted".format_map(diagnostics)
    if "draws" in diagnostics:
        return f", with {diagnostics['chains'] * diagnostics['draws']:,} independent draws"
    return ""


def _print_each_summary(estimate_name: str, result: Result) -> None:
    """Print the number of problems of `each`, and the range of every scalar estimate over those problems."""
    individual_count = result.estimates[estimate_name].diagnostics["solved_alone"]
    print_line(f"  {result.sizes['each']:,} problems, of which {individual_count:,} were solved individually")
    suffix = f"_{estimate_name}"
    for key, values in result.named_arrays.items():
        if key.endswith(suffix) and not np.iscomplexobj(values):
            stds = result.named_arrays.get(f"{key}_std")
            print_line(f"  {key.removesuffix(suffix)}: {_describe_ranges(values, stds)}")


def _print_small_quantities(estimate_name: str, result: Result) -> None:
    """Print a table with one row for each element of the quantities that are small enough to list."""
    estimate = result.estimates[estimate_name]
    marginals = {name: marginal for name, marginal in estimate.marginals.items() if not _is_large(marginal)}
    if not marginals:
        return
    header = ["", "estimate", "", ""]
    if any(marginal.std is not None for marginal in marginals.values()):
        header[1] = f"estimate {get_plus_minus_sign()} std"
    if any(marginal.lower is not None for marginal in marginals.values()):
        interval_type = "confidence" if estimate_name == "ML" else "credible"
        header[2] = f"{100 * estimate.diagnostics['level']:g}% {interval_type} interval"
    if marginals.keys() & result.truth:
        header[3] = "truth"
    rows = [header]
    for name, marginal in marginals.items():
        for index in range(marginal.value.size):
            label = _format_element_label(name, marginal.value.shape, index, name in result.complex_keys)
            truth = f"{result.truth[name].flat[index]:.6g}" if name in result.truth else ""
            rows.append([label, *_format_estimate_cells(marginal, index), truth])
    print_table(rows)


def _print_large_quantities(estimate: Estimate, truth: dict[str, Array]) -> None:
    """Print the range of each quantity that is too large to list, and plot the first vectors on a terminal."""
    plot_count = 0
    for name, marginal in estimate.marginals.items():
        if not _is_large(marginal):
            continue
        shape = " x ".join(map(str, marginal.value.shape))
        print_line(f"  {name} ({shape} elements): {_describe_ranges(marginal.value, marginal.std)}")
        if marginal.value.ndim == 1 and supports_unicode_graphics() and plot_count < _MAX_PLOT_COUNT:
            plot_count += 1
            width = int(np.clip(shutil.get_terminal_size().columns - _PLOT_MARGIN, _MIN_PLOT_WIDTH, _MAX_PLOT_WIDTH))
            for line in render_field_plot(marginal, truth.get(name), width):
                print_line(line)


def _print_diagnostics(estimate: Estimate) -> None:
    diagnostics = estimate.diagnostics
    for key, value in estimate.tuned.items():
        print_line(f"  {key} = {value:.6g} (auto)")
    if "dofs" in diagnostics and any(map(_is_large, estimate.marginals.values())):
        print_line(f"  the data determine {diagnostics['dofs']:,.1f} degrees of freedom{_describe_misfit(diagnostics)}")
    if "std_error" in diagnostics:
        relative_error = max(diagnostics["std_error"], _MIN_PRINTED_STD_ERROR)
        print_line(f"  the std is estimated, with an rms error of {relative_error:.1%}")
    for name, errors in diagnostics.get("truth", {}).items():
        if _is_large(estimate.marginals[name]):
            line = f"  the rms error of {name} is {errors['rms_error']:.3g}"
            if "coverage" in errors:
                line += f", and the intervals cover {errors['coverage']:.0%} of the truth"
            print_line(line)
    if estimate.log_evidence is not None:
        line = f"  log marginal likelihood {estimate.log_evidence:.3f}"
        if "log_evidence_error" in diagnostics:
            line += f" {get_plus_minus_sign()} {diagnostics['log_evidence_error']:.2g}"
        print_line(line)
    if diagnostics.get("undefined"):
        print_line(f"  proposals rejected where the model or an energy is undefined: {diagnostics['undefined']:,}")


def _is_large(marginal: Marginal) -> bool:
    return marginal.value.size > _MAX_TABULATED_SIZE


def _describe_misfit(diagnostics: dict[str, Any]) -> str:
    if "chi_squared" not in diagnostics:
        return ""
    lower, upper = diagnostics["chi_squared_range"]
    return f"; chi-squared is {diagnostics['chi_squared']:,.0f}, and {lower:,.0f} to {upper:,.0f} is expected"


def _describe_ranges(values: Array, stds: Array | None) -> str:
    if stds is None:
        return _format_range(values)
    return f"{_format_range(values)}, std {_format_range(stds)}"


def _format_range(values: Array) -> str:
    """Return the minimum and the maximum of `values`, ignoring NaN, or one number if they print alike."""
    minimum = f"{np.fmin.reduce(values, axis=None):.3g}"
    maximum = f"{np.fmax.reduce(values, axis=None):.3g}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def _format_element_label(name: str, shape: Shape, index: int, is_complex: bool) -> str:
    """Name the element at the flat `index`. A complex quantity has its real and imaginary parts on its first axis."""
    if not is_complex:
        return format_element_name(name, shape, index)
    part_index, element_index = divmod(index, math.prod(shape[1:]))
    part_name = ("real", "imag")[part_index]
    return f"{part_name}({format_element_name(name, shape[1:], element_index)})"


def _format_estimate_cells(marginal: Marginal, index: int) -> list[str]:
    """Return the estimate with its std, and the interval, of the element at the flat `index`."""
    arrays = (marginal.std, marginal.lower, marginal.upper)
    std, lower, upper = (None if values is None else float(values.flat[index]) for values in arrays)
    resolution = select_resolution(std, lower, upper)
    estimate_text = format_with_std(marginal.value.flat[index], std, resolution)
    if lower is None or upper is None:
        return [estimate_text, ""]
    return [estimate_text, " to ".join(format_to_std_precision(bound, resolution) for bound in (lower, upper))]
