"""Reads `sacct`'s text: with any delimiter, in fixed columns, or saved again by a spreadsheet."""

import csv
import re
from collections.abc import Iterator
from datetime import UTC

from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.imported import Skip
from muster.formats.sacct.record import COMMAND, Record, gpus_in
from muster.formats.tables import MAX_LINES_ABOVE_HEADER, squash

Row = tuple[int, list[str]]  # With its line.

_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("Submit",),
    ("Elapsed", "ElapsedRaw", "End"),
    ("AllocTRES", "ReqTRES"),
)
_FREE_TEXT = ("constraints", "submitline", "jobname", "comment", "admincomment", "workdir")
_NO_VALUE = {"", "unknown", "none", "unlimited", "partition_limit", "invalid", "infinite", "n/a"}
_MAX_LINES_IN_A_ROW = 200
_MAX_FIELDS = 300  # sacct has about 120.


def read_text_form(text: str, source: str) -> Iterator[tuple[str, Record | Skip]]:
    lines = text.split("\n")
    at, header, rows = _split(lines, source)
    names = [squash(name) for name in header]
    if len(header) > _MAX_FIELDS:
        raise InvalidInput(f"{source}, line {at + 1}: over the limit of {_MAX_FIELDS} fields.")
    for choices in _NEEDED:
        if not any(choice.lower() in names for choice in choices):
            problem = f"the field {' or '.join(choices)} is missing"
            raise InvalidInput(f"{source}, line {at + 1}: {problem}. Get it with: {COMMAND}")
    for line, cells in rows:
        if any(map(str.strip, cells)) and cells != header:
            try:
                yield f"line {line}", _fitted(names, cells)
            except Skip as skip:
                yield f"line {line}", skip


def _split(lines: list[str], source: str) -> tuple[int, list[str], Iterator[Row]]:
    for at, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1]):
        words = set(re.findall("[a-z]+", re.sub("(?<=job)[ _-]", "", line.lower())))
        if not words & {"jobid", "jobidraw"} or "sacct" in words or len(words) < 2:
            continue
        if at + 1 < len(lines) and re.fullmatch(r"-+(?: -+)+ *", lines[at + 1]):
            spans = [slice(*dashes.span()) for dashes in re.finditer("-+", lines[at + 1])]
            body = enumerate(lines[at + 2 :], at + 3)
            return at, [line[s] for s in spans], ((n, [row[s] for s in spans]) for n, row in body)
        if not (found := re.search(r"""[^\w "'-]+""", line)):
            continue
        if (delimiter := found[0]) in (",", ";", "\t") or (len(delimiter) == 1 and '"' in line):
            rows = _quoted_rows(lines, at, delimiter, source)
            return at, next(rows)[1], rows
        header = line.split(delimiter)
        return at, header, _joined_rows(lines, at + 1, delimiter, len(header))
    raise InvalidInput(f"{source}: no header with JobID found. Make the file with: {COMMAND}")


def _quoted_rows(lines: list[str], at: int, delimiter: str, source: str) -> Iterator[Row]:
    ended = (line + "\n" for line in lines[at:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield at + reader.line_num, cells
    except csv.Error as error:
        raise InvalidInput(f"{source}, line {at + reader.line_num}: not CSV: {error}.") from None


def _joined_rows(lines: list[str], at: int, delimiter: str, width: int) -> Iterator[Row]:
    """sacct quotes nothing, so a line break in a comment or a command splits its row."""
    while at < len(lines):
        first, cells, at = at + 1, lines[at].split(delimiter), at + 1
        while (
            cells != [""]
            and len(cells) < width
            and at < min(len(lines), first + _MAX_LINES_IN_A_ROW)
        ):
            more = lines[at].split(delimiter)
            if len(more) >= width:  # A whole row: the one before was cut short.
                break
            cells[-1:], at = [f"{cells[-1]}\n{more[0]}", *more[1:]], at + 1
        yield first, cells


def _fitted(names: list[str], cells: list[str]) -> Record:
    """A delimiter inside free text makes extra cells; find the field that they belong to."""
    if (extra := len(cells) - len(names)) < 0:
        raise Skip("fewer fields than the header has")
    if not any(cells[len(names) :]) and not (extra and names[-1] == ""):
        try:
            return _record(dict(zip(names, cells, strict=False)))
        except Skip:
            if not extra:
                raise
    readings = set()
    for at in (names.index(name) for name in _FREE_TEXT if name in names):
        try:
            readings.add(
                _record(dict(zip(names, cells[: at + 1] + cells[at + 1 + extra :], strict=True)))
            )
        except Skip:
            continue
    if len(readings) != 1:
        raise Skip("more fields than the header has; give sacct another --delimiter")
    return readings.pop()


def _record(row: dict[str, str]) -> Record:
    def cell(*names: str) -> str:
        texts = (row.get(name, "").strip() for name in names)
        return next((text for text in texts if text.lower() not in _NO_VALUE), "")

    job, resources_text = cell("jobid", "jobidraw"), cell("alloctres", "reqtres")
    if "." in job:
        raise Skip("a step of a job, and not a job")
    if job.endswith("+") or resources_text.endswith("+"):
        raise Skip("a value was cut to fit its column; give sacct --parsable2")
    if not job[:1].isdigit():
        raise Skip("a value cannot be read", f"{values.quote(job)} is not a job's id")
    try:
        resources = {
            name: _count(count)
            for name, count in values.parse_pairs(resources_text.lower()).items()
            if name in ("node", "gres/gpu") or name.startswith("gres/gpu:")
        }
        gpus, gpu_type = gpus_in(resources)
        start, end = _moment(cell("start")), _moment(cell("end"))
        elapsed = _duration(cell("elapsedraw", "elapsed"))
        limit = _duration(
            cell("timelimit") or (cell("timelimitraw") and cell("timelimitraw") + "m")
        )
        submit = _moment(cell("submit"))
        if "start" not in row and elapsed:
            start = end - elapsed if end else submit
        return Record(
            id=job,
            account=cell("account"),
            user=cell("user"),
            partition=cell("partition"),
            qos=cell("qos"),
            state=cell("state").upper().partition(" ")[0],
            submit=submit,
            eligible=_moment(cell("eligible")),
            start=start,
            elapsed=end - start if elapsed is None and start and end else elapsed,
            time_limit=limit or None,
            nodes=resources.get("node") or _count(cell("nnodes", "allocnodes", "reqnodes") or "1"),
            node_list=cell("nodelist"),
            gpus=gpus,
            gpu_type=gpu_type,
        )
    except InvalidInput as error:
        raise Skip("a value cannot be read", str(error)) from None


def _count(text: str) -> int:
    """sacct shortens 2048 to 2K."""
    if text[-1:] in ("k", "K"):
        return round(values.parse_number(text[:-1]) * 1024)
    return values.parse_count(text)


def _moment(text: str) -> float | None:
    if not text:
        return None
    return values.parse_timestamp(text, UTC) if not text.isdigit() else values.parse_duration(text)


def _duration(text: str) -> float | None:
    """In Slurm, `05:30` is minutes and seconds."""
    if not text:
        return None
    return values.parse_duration(f"0:{text}" if text.count(":") == 1 and "-" not in text else text)
