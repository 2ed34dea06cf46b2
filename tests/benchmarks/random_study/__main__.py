"""Compare MAP and CM with quadrature on random problems: `python -m benchmarks.random_study SEED [INDEX...]`.

The exit code is 1 if a run with exit code 0 has a wrong interval, a run raises an exception, or more than 1% of the
runs fail a check.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks.random_study.oracle import build_case, draw_problem
from benchmarks.random_study.runs import ESTIMATORS, MAX_MASS, MAX_MEAN_ERROR, MAX_STD_ERROR, MIN_MASS, run_case

MAX_UNTRUSTED_FRACTION = 0.01
SLOW_CPU_SECONDS = 5
# The number of elements that are listed for one run, unless --verbose is given.
MAX_LISTED_ELEMENTS = 4


def parse_arguments():
    """Return the options of the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_study", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("indices", type=int, nargs="*", help="the cases to run, instead of the first COUNT")
    parser.add_argument("--count", type=int, default=300, help="the number of cases (default: 300)")
    parser.add_argument("--match", action="append", default=[], help="keep the cases whose description has this text")
    parser.add_argument("--estimator", choices=ESTIMATORS, help="run only this estimator")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes, or 0 for all cores (default: 1)")
    parser.add_argument("--max-time", type=float, help="set `max_time`, which replaces the default budget")
    parser.add_argument("--verbose", action="store_true", help="list every run and element, not only the faults")
    parser.add_argument("--write", type=Path, metavar="DIRECTORY", help="write the specs instead of solving them")
    return parser.parse_args()


def write_spec(seed, index, estimators, output_directory):
    """Write one case as a spec file, and print its path."""
    problem = build_case(seed, index).problem
    spec = {"title": ", ".join(problem.features)} | problem.spec | {"estimator": list(estimators)}
    yaml.SafeDumper.add_representer(np.ndarray, lambda dumper, array: dumper.represent_list(array.tolist()))
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"case_{seed}_{index}.yaml"
    path.write_text(yaml.safe_dump(spec, sort_keys=False, default_flow_style=None))
    print(path)


def format_element(element):
    """Return the mass of an element's interval and the errors of its moments, as far as they are available."""
    figures = {
        f"mass {element.closed_mass:.1%}": element.closed_mass,
        f"std {element.std_error:+.0%}": element.std_error,
        f"CM {element.mean_error:+.2f} std": element.mean_error,
    }
    return f"{element.name}: {', '.join(text for text, value in figures.items() if not np.isnan(value))}"


def print_case(report, is_verbose):
    """Print the runs of one case that have a fault, or all of them."""
    lines = []
    for run in report.runs:
        faults = {
            "WRONG": run.is_wrong,
            "inaccurate": run.is_inaccurate and not run.is_wrong,
            "EXIT 3": run.failed_checks,
            f"ERROR {run.error}": run.error,
            "slow": run.cpu_seconds > SLOW_CPU_SECONDS,
            f"omitted {' '.join(run.omitted_names)}": run.omitted_names,
        }
        outcome = ", ".join(label for label, is_present in faults.items() if is_present)
        if not outcome and not is_verbose:
            continue
        details = ", ".join(
            filter(None, [run.method, run.interval_method, f"{run.cpu_seconds:.2f} s", *run.note_codes])
        )
        lines.append(f"  {run.estimator} ({details}): {outcome or 'ok'}")
        lines += [f"    {code}: {message}" for code, message in run.failed_checks.items()]
        faulty = [element for element in run.elements if element.is_interval_wrong or element.is_moment_inaccurate]
        faulty.sort(key=lambda element: not element.is_interval_wrong)
        listed = run.elements if is_verbose else faulty[:MAX_LISTED_ELEMENTS]
        lines += [f"    {format_element(element)}" for element in listed]
    if lines:
        print(f"case {report.index}: {report.description}", *lines, sep="\n", flush=True)


def format_counts(labels):
    """Return the number of occurrences of each label, in descending order."""
    return ", ".join(f"{label} {count}" for label, count in Counter(labels).most_common()) or "none"


def format_percentiles(values, percentiles, format_spec):
    """Return percentiles of the `values` that are not NaN."""
    values = [value for value in values if not np.isnan(value)]
    if not values:
        return ""
    return ", ".join(f"{value:{format_spec}}" for value in np.percentile(values, percentiles, method="nearest"))


def summarise_runs(runs):
    """Return the table column of one estimator's runs, by row label."""
    elements = [element for run in runs if run.is_trusted for element in run.elements]
    continuous_masses = [element.closed_mass for element in elements if element.closed_mass == element.open_mass]
    return {
        "runs": len(runs),
        "intervals with exit code 0": sum(not np.isnan(element.closed_mass) for element in elements),
        f"runs with exit code 0 and a mass outside {MIN_MASS:.0%} to {MAX_MASS:.0%}": sum(run.is_wrong for run in runs),
        "mass of a continuous quantity: minimum, median, maximum": format_percentiles(
            continuous_masses, [0, 50, 100], ".1%"
        ),
        "error of a std: median, 99th percentile, maximum": format_percentiles(
            [abs(element.std_error) for element in elements], [50, 99, 100], ".1%"
        ),
        "error of a CM in stds: median, 99th percentile, maximum": format_percentiles(
            [abs(element.mean_error) for element in elements], [50, 99, 100], ".3f"
        ),
        f"runs with an error over {MAX_STD_ERROR:.0%} in a std or {MAX_MEAN_ERROR} stds in a CM": sum(
            run.is_inaccurate for run in runs
        ),
        "runs with exit code 3": sum(bool(run.failed_checks) for run in runs),
        "failed checks": format_counts(code for run in runs for code in run.failed_checks),
        "runs with an exception": sum(bool(run.error) for run in runs),
        "runs with an omitted interval": sum(bool(run.omitted_names) for run in runs),
        "interval methods": format_counts(run.interval_method for run in runs if run.interval_method),
        "notes": format_counts(code for run in runs for code in run.note_codes),
        "CPU seconds: median, 90th percentile, maximum": format_percentiles(
            [run.cpu_seconds for run in runs], [50, 90, 100], ".2f"
        ),
    }


def print_summary(seed, reports, estimators):
    """Print a Markdown table with a column for each estimator."""
    print(
        f"\nSeed {seed}: {len(reports)} problems, and {sum(report.redraw_count for report in reports)} more that were "
        "redrawn because their quadrature did not converge. The quadrature took "
        f"{np.mean([report.oracle_cpu_seconds for report in reports]):.2f} CPU seconds for each problem.\n"
    )
    columns = [summarise_runs(runs) for runs in zip(*(report.runs for report in reports), strict=True)]
    print(f"| | {' | '.join(estimators)} |\n|---|{'---|' * len(estimators)}")
    for label in columns[0]:
        print(f"| {label} | {' | '.join(str(column[label]) for column in columns)} |")


def generate_reports(run_index, indices, job_count):
    """Yield `run_index(index)` for each index in order, computed by `job_count` processes."""
    if job_count == 1:
        yield from map(run_index, indices)
        return
    with ProcessPoolExecutor(job_count or os.process_cpu_count()) as pool:
        yield from pool.map(run_index, indices)


def main():
    """Run the study, and return the exit code."""
    arguments = parse_arguments()
    estimators = [arguments.estimator] if arguments.estimator else ESTIMATORS
    indices = [
        index
        for index in arguments.indices or range(arguments.count)
        if all(text in ", ".join(draw_problem(arguments.seed, index).features) for text in arguments.match)
    ]
    if not indices:
        sys.exit("No case matches --match.")
    if arguments.write:
        for index in indices:
            write_spec(arguments.seed, index, estimators, arguments.write)
        return 0
    options = {"max_time": arguments.max_time} if arguments.max_time else {}
    run_index = partial(run_case, arguments.seed, estimators=estimators, options=options)
    reports = []
    for report in generate_reports(run_index, indices, arguments.jobs):
        print_case(report, arguments.verbose)
        reports.append(report)
    print_summary(arguments.seed, reports, estimators)
    runs = [run for report in reports for run in report.runs]
    untrusted_fraction = np.mean([not run.is_trusted for run in runs])
    return int(any(run.is_wrong or run.error for run in runs) or untrusted_fraction > MAX_UNTRUSTED_FRACTION)


if __name__ == "__main__":
    sys.exit(main())
