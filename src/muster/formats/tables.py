"""CSV as spreadsheets save it: any delimiter, a title above the header, decimal commas."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from muster.errors import InvalidInput
from muster.formats.text import MIB, read_text, writing
from muster.formats.values import quote, unknown

MAX_TABLE_BYTES = 256 * MIB
MAX_LINES_ABOVE_HEADER = 50
_LONGEST_HEADER = 65_536

_FOR_PEOPLE = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
# A cell that a spreadsheet would run, or that would make its row a comment, gets a ' in front.
_ESCAPED = re.compile(r"'*[=+\-@#]")
_GROUPED = {
    ".": re.compile(r"[1-9][0-9]{0,2}(?:[, '\u2019\xa0\u202f][0-9]{3})+(?:\.[0-9]+)?"),
    ",": re.compile(r"[1-9][0-9]{0,2}(?:[. '\u2019\xa0\u202f][0-9]{3})+(?:,[0-9]+)?"),
}
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_DECIMAL_COMMA = re.compile(r"(?:[^,]*[^,0-9])?[0-9]+,[0-9]+(?:[^,0-9][^,]*)?")


class Column(NamedTuple):
    parse: Callable[[str], Any]
    help: str = ""
    required: bool = False
    numeric: bool = False  # Its cells may have decimal commas and thousands separators.


class Table:
    """Iterating gives each row's cells. `cell` and `error` speak of the row last given."""

    def __init__(self, path: Path, columns: Mapping[str, Column], hint: str = "") -> None:
        """`hint` is a sentence to add when a column is unknown."""
        self.path, self.columns, self._hint = path, columns, hint
        # Kept as bytes, since a StringIO would take four times the room.
        self._data = read_text(path, MAX_TABLE_BYTES).encode()
        self._header_line, self._delimiter = self._find_header()
        self._header = next(self._records())
        self.index = self._index()
        self._refuse_rows_above_header()

    def _text(self) -> Iterator[str]:
        return map(bytes.decode, io.BytesIO(self._data))

    def _records(self) -> Iterator[list[str]]:
        """From the header on. `line` is where the one last given begins."""
        lines = islice(self._text(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        self.line = self._header_line + 1
        try:
            for row in reader:
                yield row
                self.line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(f"not CSV: {error}. Check the quotes in this row.") from None

    def _find_header(self) -> tuple[int, str]:
        """The first line, and its delimiter, that names the most columns."""
        known = set(map(squash, self.columns))
        named = {
            (number, delimiter): len(known.intersection(map(squash, line.split(delimiter))))
            for number, line in enumerate(islice(self._text(), MAX_LINES_ABOVE_HEADER + 1))
            for delimiter in ",;\t|"
            if len(line) <= _LONGEST_HEADER
        }
        if not any(named.values()):
            wanted = ",".join(name for name, column in self.columns.items() if column.required)
            raise InvalidInput(f"{self.path}: no header found; begin with the line {wanted}")
        return max(named, key=named.__getitem__)

    def _refuse_rows_above_header(self) -> None:
        """Sorting a file moves its header down, and the rows above must not pass for a title."""
        required = [name for name, column in self.columns.items() if column.required]
        for number, line in enumerate(islice(self._text(), self._header_line), 1):
            try:
                row = next(csv.reader([line], delimiter=self._delimiter), [])
                if len(row) != len(self._header) or line.startswith("#"):
                    continue
                for name in required:
                    self.cell(row, name, ... if self.columns[name].numeric else None)
            except (csv.Error, InvalidInput):
                continue
            raise self.error("this row is above the header; move the header up.", line=number)

    def _index(self) -> dict[str, int]:
        """The position of each column that the header names."""
        names, index = {squash(name): name for name in self.columns}, {}
        for position, written in enumerate(self._header):
            if not written.strip() or squash(written) in _FOR_PEOPLE:
                continue
            if (name := names.get(squash(written))) is None:
                problem = unknown("column", written.strip(), self.columns)
                raise self.error(f"{problem} {self._hint}".strip())
            if name in index:
                raise self.error(f"the column {quote(name)} is given twice. Keep one.")
            index[name] = position
        for name, column in self.columns.items():
            if column.required and name not in index:
                raise self.error(f"the column {quote(name)} is missing; add it.")
        return index

    def __iter__(self) -> Iterator[list[str]]:
        header, width = self._header, len(self._header)
        # A first column with no name is the row numbers that pandas and R add.
        unnamed = {i for i in range(1, width) if not header[i].strip()}
        for row in self._records():
            if len(row) != width or unnamed or row[0].strip()[:1] in ("", "#"):
                row = self._tidy(row, unnamed)
            if row and row != header:
                yield row

    def _tidy(self, row: list[str], unnamed: set[int]) -> list[str]:
        """The row at the header's width, or nothing if it is empty or a comment."""
        width, filled = len(self._header), [i for i, cell in enumerate(row) if cell.strip()]
        if not filled:
            return []
        if row[0].startswith("#") and row != self._header:
            # In a first column of notes or row numbers, a # leaves the rest of its row as it is.
            is_data = 0 in self.index.values()
            if filled == [0] or (is_data and row[0].lstrip("#")[:1] in ("", " ")):
                return []
            if is_data:
                raise self.error(
                    f"{quote(row[0])} could begin a comment or be a name. For a comment, put a "
                    "space after the #; for a name, put a ' before it."
                )
        if stray := [i for i in filled if i >= width or i in unnamed]:
            raise self.error(
                f"{quote(row[stray[0]])} is under no column. Name the column, or put quotes "
                f"around a cell that contains {quote(self._delimiter)}."
            )
        return (row + [""] * width)[:width]

    def error(self, message: str, column: str = "", line: int = 0) -> InvalidInput:
        at = f"{column}: " if column else ""
        return InvalidInput(f"{self.path}, line {line or self.line}: {at}{message}")

    def twice(self, column: str, text: str, first_line: int) -> InvalidInput:
        return self.error(
            f"{quote(text)} is on line {first_line} too; change or remove one.", column
        )

    def text(self, row: list[str], name: str) -> str:
        return row[self.index[name]].strip() if name in self.index else ""

    def cell(self, row: list[str], name: str, default: Any = ...) -> Any:
        """The parsed cell. With no default, it may not be empty."""
        if not (text := self.text(row, name)):
            if default is ...:
                raise self.error("this cell is empty; it has no default.", name)
            return default
        if text[0] == "'" and _ESCAPED.match(text):
            text = text[1:]
        column = self.columns[name]
        try:
            return column.parse(self._plain_number(text) if column.numeric else text)
        except InvalidInput as error:
            raise self.error(str(error), name) from None

    def _plain_number(self, text: str) -> str:
        """With a decimal point and no thousands separators."""
        if _EITHER_WAY.fullmatch(text):
            usual = "." if "." in text and self._delimiter != ";" else None
            if not (mark := self._decimal_mark or usual):
                raise InvalidInput(
                    f"{quote(text)} could have a decimal mark or a thousands separator; "
                    f"write {re.sub('[.,]', '', text)} or {text}0."
                )
        else:
            mark = _decimal_mark_of(text)
        if mark and _GROUPED[mark].fullmatch(text):
            text = re.sub(f"[^0-9{mark}]", "", text)
        return text.replace(",", ".") if mark == "," else text

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The one that this file's unambiguous numbers agree on."""
        numeric = {i for name, i in self.index.items() if self.columns[name].numeric}
        line, marks = self.line, set()
        with suppress(InvalidInput):  # Reading the rows reports it, when its turn comes.
            for row in self._records():
                cells = (cell.strip() for i, cell in enumerate(row) if i in numeric)
                marks |= {_decimal_mark_of(c) for c in cells if "," in c or "." in c} - {None}
        self.line = line
        return marks.pop() if len(marks) == 1 else None


def _decimal_mark_of(text: str) -> str | None:
    if len(text) > 100 or _EITHER_WAY.fullmatch(text):
        return None
    if _GROUPED["."].fullmatch(text):
        return "."
    if _GROUPED[","].fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        return ","
    return "." if "." in text else None


def squash(name: str) -> str:
    """A header without what people vary: letter case, spaces, dashes and underscores."""
    return re.sub(r"[\W_]", "", name).lower()


def write_table(path: Path, rows: Iterable[Mapping[str, str]], always: Sequence[str]) -> None:
    """Write the columns in `always` and any other that has a value. No cell becomes a formula."""
    rows = list(rows)
    used = {name: None for row in rows for name, text in row.items() if text}
    names = list(dict.fromkeys(always) | used)
    with writing(path), path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(names)
        for row in rows:
            writer.writerow(as_text(row.get(name, "").replace("\0", "").strip()) for name in names)


def as_text(cell: str) -> str:
    """What keeps a spreadsheet from taking this cell for a formula."""
    return "'" + cell if _ESCAPED.match(cell.lstrip()) else cell
