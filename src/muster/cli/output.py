"""How commands print: tables, JSON and times, with users' text made safe for terminals."""

import codecs
import os
import re
import sys
import textwrap
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_NARROWEST = 12
_NUMBER = re.compile(r"-|[-+$]?[\d,.]+%?|(\d+[dhms])+")
_CONTROL = r"(?P<harmless>\x1b\[[0-9;]*[mKA])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_UNFINISHED = r"\x1b(\[[0-9;]{0,32})?\Z"


class Coloured(NamedTuple):
    """A table cell with one of click's colours."""

    text: object
    colour: str | None


def print_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))


def plain(text: object) -> str:
    """Spell out control characters, so that text can neither move the cursor nor forge a line."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def styled(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    """Add colour unless NO_COLOR is set. `click.echo` drops it again if output is no terminal."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not (colour or bold):
        return text
    return click.style(text, fg=colour, bold=bold or None)


def note(*lines: str) -> None:
    """Tell the person something without touching standard output, which scripts read."""
    # While `muster shell` has the terminal in raw mode, a line feed alone does not return.
    end = "\r\n" if sys.stderr.isatty() else "\n"
    click.echo(f"muster: {end.join(map(plain, lines))}{end}", nl=False, err=True)


def write_output(chunks: Iterable[bytes], *, own: bool = False) -> None:
    """Copy a job's output as it comes.

    A log may be a colleague's, so on a terminal it may colour text and redraw a progress bar, and
    do no more. The output of the user's `own` command is left as it is.
    """
    if sys.stdout.isatty() and not own:
        chunks = (text.encode() for text in _without_controls(chunks))
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, cut: bool = False) -> str:
    """Lay out columns, numbers to the right. On a terminal the last wraps, or is `cut`, to fit."""
    cells = [[c if isinstance(c, Coloured) else Coloured(c, None) for c in row] for row in rows]
    texts = [[_cell_text(cell.text) for cell in row] for row in cells]
    columns = list(zip(headers, *texts, strict=True))
    widths = [max(map(_width, column)) for column in columns]
    numeric = [all(_NUMBER.fullmatch(text) for text in column[1:]) for column in columns]
    indent = sum(widths[:-1]) + 2 * (len(widths) - 1)
    room = _terminal_columns() - indent

    def fit(text: str, column: int) -> str:
        padding = " " * (widths[column] - _width(text))
        if numeric[column]:
            return padding + text
        if column < len(widths) - 1:
            return text + padding
        if len(text) <= room or room < _NARROWEST:
            return text
        return shorten(text, room) if cut else f"\n{'':{indent}}".join(textwrap.wrap(text, room))

    lines = [styled("  ".join(fit(text, i) for i, text in enumerate(headers)), bold=True)]
    for row, row_texts in zip(cells, texts, strict=True):
        lines.append("  ".join(styled(fit(t, i), row[i].colour) for i, t in enumerate(row_texts)))
    return "\n".join(lines)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    click.echo(table(headers, rows))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def moment(unix_time: float) -> str:
    """Local time, with the date unless it is today."""
    then = time.localtime(unix_time)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", then)


def issuer_chain(issuers: Iterable[str]) -> str:
    """Who made a token, who made theirs and so on, first to last."""
    return " > ".join(issuers)


def _without_controls(chunks: Iterable[bytes]) -> Iterator[str]:
    """Spell out control sequences, but for harmless ones, even if a chunk ends inside one."""
    held = ""
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        text = held + text
        cut = unfinished.start() if (unfinished := re.search(_UNFINISHED, text)) else len(text)
        held = text[cut:]
        yield re.sub(_CONTROL, lambda found: found["harmless"] or plain(found[0]), text[:cut])
    yield plain(held)


def _cell_text(value: object) -> str:
    if value is None or value == "":
        return "-"
    return f"{value:.2f}".rstrip("0").rstrip(".") if isinstance(value, float) else plain(value)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def _terminal_columns() -> int:
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or sys.maxsize
    except (OSError, ValueError):
        return sys.maxsize
