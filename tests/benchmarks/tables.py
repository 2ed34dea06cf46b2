"""Benchmarks of reading text tables."""

import sys

import numpy as np

from benchmarks.measure import Comparison, ProcessCost, measure_command, select_median

# The script times only the reading, because start-up would hide the difference.
SCRIPT_TEMPLATE = """
import pathlib, time
import numpy as np
from bayescli.files import FileStore
from bayescli.files.tables import table
from bayescli.settings import FileArray
source = FileArray(file="table.csv")
start_time = time.perf_counter()
values = {}
pathlib.Path("seconds").write_text(str(time.perf_counter() - start_time))
np.save("values.npy", values)
"""
READ_EXPRESSION = "FileStore(pathlib.Path()).read_array(source)"
PEER_EXPRESSION = "np.loadtxt('plain.csv', delimiter=',')"
REPEAT_COUNT = 5


def measure_reading(directory, expression, expected):
    """Return the cost of evaluating `expression`, and assert that it gives the array `expected`."""
    megabytes = measure_command(directory, [sys.executable, "-c", SCRIPT_TEMPLATE.format(expression)]).megabytes
    np.testing.assert_array_equal(np.load(directory / "values.npy"), expected)
    return ProcessCost(float((directory / "seconds").read_text()), megabytes)


def format_csv(values):
    """Return the rows of `values` as comma-separated lines."""
    return "".join(",".join(map(str, row)) + "\n" for row in values.tolist())


def benchmark_tables(directory, row_count=10**6):
    """Compare reading tables in several dialects with `numpy.loadtxt` on the plain one."""
    rng = np.random.default_rng(3)
    values = rng.integers(-(10**6), 10**6, (row_count, 3)) / 1e4
    incomplete_values = np.where(rng.random(values.shape) < [0, 0.01, 0.01], np.nan, values)
    plain_text = format_csv(values)
    (directory / "plain.csv").write_text(plain_text)
    for dialect, text, expected in [
        ("plain", plain_text, values),
        ("title, header and CRLF line endings", f"Run 7\nt,y,z\n{plain_text}".replace("\n", "\r\n"), values),
        ("decimal commas", f"t,y,z\n{plain_text}".replace(",", ";").replace(".", ","), values),
        ("missing values", f"t,y,z\n{format_csv(incomplete_values)}".replace("nan", ""), incomplete_values),
    ]:
        (directory / "table.csv").write_bytes(text.encode())
        costs = []
        peer_costs = []
        for _ in range(REPEAT_COUNT):
            costs.append(measure_reading(directory, READ_EXPRESSION, expected))
            peer_costs.append(measure_reading(directory, PEER_EXPRESSION, values))
        yield Comparison(
            f"reading a {row_count:,} x 3 table: {dialect}",
            "`numpy.loadtxt` on the plain table",
            select_median(costs),
            select_median(peer_costs),
            min_speedup=0.5,
        )


BENCHMARKS = {"tables": benchmark_tables}
