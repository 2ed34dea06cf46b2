"""Terminal output that is safe for text from the user, such as titles and file names."""

import os
import sys
from typing import Any

import click

from bayescli.core.number_format import format_to_std_precision


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters by escape sequences, so that `text` cannot control the terminal or add a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_line(text: str = "", colour: str | None = None, to_stderr: bool = False, bold: bool = False) -> None:
    """Print `text` as one line. `colour` and `bold` apply only on a terminal, and not if NO_COLOR is set."""
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "ascii"
    text = escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
    if (colour or bold) and not os.environ.get("NO_COLOR"):
        text = click.style(text, fg=colour, bold=bold)
    write_output(text + "\n", to_stderr)


def print_failure(text: str, bold: bool = False) -> None:
    """Print an error or a failed check to standard error."""
    print_line(text, "red", to_stderr=True, bold=bold)


def print_success(text: str) -> None:
    """Print the closing line of a successful command to standard error."""
    print_line(text, "green", to_stderr=True)


def print_note(message: str) -> None:
    """Print a note to standard error."""
    print_line(f"note: {message}", "yellow", to_stderr=True)


def print_json(summary: dict[str, Any]) -> None:
    """Print `summary` to standard output as strict JSON."""
    from bayescli.output.directory import format_json

    write_output(format_json(summary))


def print_table(rows: list[list[str]]) -> None:
    """Print `rows` in aligned, indented columns. No cell is truncated, since that could remove an exponent."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print_line("  " + "  ".join(cells).rstrip())


def write_output(content: str | bytes, to_stderr: bool = False) -> None:
    """Write `content` to standard output, or to standard error if `to_stderr` is true.

    A reader that has closed its pipe, as `head` does, affects neither the computation nor the exit code. Any other
    failure of standard output, such as a full disk, raises OSError.
    """
    try:
        click.echo(content, nl=False, err=to_stderr)
    except OSError as error:
        # The text stays buffered, so every later write and the flush at exit would fail too.
        stream = sys.stderr if to_stderr else sys.stdout
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        if not to_stderr and not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "standard output") from None


def open_closed_streams() -> None:
    """Connect each standard stream that was closed at start-up, as by `>&-`, to the null device.

    Otherwise the next file to be opened would get its descriptor, and receive what a library prints.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, encoding="utf-8")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def supports_unicode_graphics() -> bool:
    """Return whether standard output is a terminal with a Unicode encoding."""
    return sys.stdout.isatty() and "utf" in (sys.stdout.encoding or "").lower()


def get_plus_minus_sign() -> str:
    """Return the plus-minus sign on a Unicode terminal, and its ASCII spelling elsewhere."""
    return "\u00b1" if supports_unicode_graphics() else "+/-"


def format_with_std(value: float | None, std: float | None = None, resolution: float | None = None) -> str:
    """Format `value` and `std` to the precision that `resolution` warrants, which is `std` by default.

    None stands for a value that is not finite.
    """
    if value is None:
        return "not finite"
    text = format_to_std_precision(value, resolution or std or 0)
    return text if std is None else f"{text} {get_plus_minus_sign()} {format_to_std_precision(std, std)}"


def format_note_count(note_count: int) -> str:
    """Return the clause with which the last line of a run counts its notes. It is empty if there are none."""
    if not note_count:
        return ""
    return f", with {note_count:,} {'note' if note_count == 1 else 'notes'}"
