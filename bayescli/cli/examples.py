"""The example specs of `bayes new`. They are in specs/, which a wheel includes inside the package."""

import os
import shlex
from operator import methodcaller
from pathlib import Path

from bayescli.cli.terminal import print_line, print_table, write_output
from bayescli.core.errors import SpecError, suggest_name

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_PITFALL_DIRECTORY_NAME = "pitfalls"


def print_examples() -> None:
    """Print the name and the title of each example."""
    example_rows = []
    pitfall_rows = []
    for name, path in _find_examples().items():
        if path.parent.name == _PITFALL_DIRECTORY_NAME:
            pitfall_rows.append([name, _read_title(path)])
        else:
            example_rows.append([name, _read_title(path)])
    for heading, rows in (("Examples:", example_rows), ("Pitfalls, which fail a check on purpose:", pitfall_rows)):
        print_line(heading, bold=True)
        print_table(rows)
        print_line()
    print_line("Write one with: bayes new NAME -o FILE")


def write_example(name: str, output_path: Path | None, force: bool) -> None:
    """Write the example `name` to `output_path`, with its Python file if it has one, or print it if that is None."""
    examples = _find_examples()
    name = Path(name).name.removesuffix(".yaml")
    if name not in examples:
        raise SpecError(f"there is no example '{name}'. {suggest_name(name, examples)}")
    spec_path = examples[name]
    model_path = spec_path.with_suffix(".py")
    if output_path is None:
        write_output(spec_path.read_bytes())
        if model_path.exists():
            print_line(
                f"This example needs {model_path.name} in the same directory. With -o FILE, both are written.",
                to_stderr=True,
            )
        return
    sources = {output_path: spec_path}
    if model_path.exists():
        sources[output_path.with_name(model_path.name)] = model_path
    _copy_files(sources, force)
    written_files = " and ".join(map(str, sources))
    print_line(f"Wrote {written_files}. Solve it with: bayes solve {shlex.quote(str(output_path))}", to_stderr=True)


def _find_examples() -> dict[str, Path]:
    """Return the path of each example by its name, from an installed wheel or from a checkout."""
    directory = _PACKAGE_DIRECTORY / "specs"
    if not directory.is_dir():
        directory = _PACKAGE_DIRECTORY.parent / "specs"
    paths = sorted(directory.glob("*.yaml")) + sorted(directory.glob(f"{_PITFALL_DIRECTORY_NAME}/*.yaml"))
    return {path.stem: path for path in paths}


def _read_title(path: Path) -> str:
    """Return the title of an example without importing the YAML parser."""
    lines = path.read_text("utf-8").splitlines()
    return next(line.removeprefix("title:").strip(' "') for line in lines if line.startswith("title:"))


def _copy_files(sources: dict[Path, Path], force: bool) -> None:
    """Copy the file `sources[target]` to each target, after checking that all of the targets may be written."""
    from bayescli.output.atomic_write import check_writable, write_atomically

    for target in sources:
        if not force and os.path.lexists(target):
            raise SpecError(
                "the file exists. Choose another name or directory, or overwrite it with --force.", location=str(target)
            )
        check_writable(target, lambda _: False, force)
    for target, source in sources.items():
        write_atomically(target, methodcaller("write", source.read_bytes()))
