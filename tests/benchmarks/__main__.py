"""Run the benchmarks that the arguments name, or all of them, and print a Markdown table."""

import math
import sys
import tempfile
from pathlib import Path

from benchmarks import batches, core, linear, memory, nonlinear, nonsmooth, release, sampling, tables

BENCHMARKS = {
    name: benchmark
    for module in (core, linear, sampling, nonlinear, nonsmooth, tables, batches, release)
    for name, benchmark in module.BENCHMARKS.items()
}


def format_cost(cost):
    """Return the time and the peak memory as text."""
    return f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB"


def format_row(comparison):
    """Return the table row of one comparison."""
    target = f"{comparison.min_speedup:.2g}"
    if math.isfinite(comparison.max_megabytes):
        target += f", {comparison.max_megabytes:.0f} MB"
    outcome = "met" if comparison.is_target_met else "MISSED"
    if comparison.note:
        outcome += f"; {comparison.note}"
    peer = f"{comparison.peer}: {format_cost(comparison.peer_cost)}"
    cells = [comparison.problem, format_cost(comparison.cost), peer, f"{comparison.speedup:.2f}", target, outcome]
    return f"| {' | '.join(cells)} |"


def main(names):
    """Run the benchmarks `names`, and return 1 if any of them misses its target."""
    known_names = [*BENCHMARKS, "memory"]
    if not set(names) <= set(known_names):
        sys.exit(f"Unknown benchmark. Choose from: {', '.join(known_names)}.")
    if not names:
        names = known_names
    print("| problem | bayescli | peer | peer's time / ours | target | outcome |\n|---|---|---|---|---|---|")
    are_targets_met = True
    for name in names:
        if name == "memory":
            continue
        with tempfile.TemporaryDirectory() as directory:
            for comparison in BENCHMARKS[name](Path(directory)):
                print(format_row(comparison), flush=True)
                are_targets_met &= comparison.is_target_met
    if "memory" in names:
        print()
        are_targets_met &= memory.print_table()
    return 0 if are_targets_met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
