"""Single values as Slurm spells them, which is often not as Muster does."""

import itertools
import math
import re
from datetime import datetime, timedelta

from muster.errors import InvalidInput
from muster.formats.values import MAX_SECONDS, quote

MAX_HOSTS = 100_000
_LONGEST_HOST = 253
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidInput(f"{quote(text)} is not a whole number.")
    return int(text)


def positive(text: str) -> int:
    if not (number := count(text)):
        raise InvalidInput("it must be at least 1.")
    return number


def time_limit(text: str) -> int:
    """Seconds, rounded up to minutes, or 0 for no limit. A bare number is minutes."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    if not (found := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,8}(?::[0-9]{1,8}){0,2})", text)):
        raise InvalidInput(
            f"{quote(text)} is not a time limit; write MINUTES, MINUTES:SECONDS, "
            "HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]."
        )
    parts = found[2].split(":")
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 86400 + math.ceil(seconds / 60) * 60


def mebibytes(text: str) -> int:
    """A bare number is MiB, and units are powers of 1024."""
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)(?:([KMGT])I?B?)?", text.upper())):
        raise InvalidInput(f"{quote(text)} is not a size; write 4000, 4000M or 4G.")
    return math.ceil(float(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1))


def gpus(text: str) -> tuple[str, int]:
    """The type, which may be empty, and the number, from `2` or `a100:2`."""
    if "," in text:
        raise InvalidInput("a job's GPUs are all of one type.")
    kind, _, number = text.rpartition(":")
    return kind, count(number)


def gres(text: str) -> tuple[str, int]:
    """As `gpus`, from `gpu`, `gpu:2`, `gpu:a100` or `gpu:a100:2`."""
    if text.lower() == "none":
        return "", 0
    for item in text.split(","):
        name, _, rest = re.sub("^gres[:/]", "", item).partition(":")
        if name != "gpu":
            raise InvalidInput(f"{quote(name)} is not a resource here; the only one is gpu.")
    if "," in text:
        raise InvalidInput("a job's GPUs are all of one type.")
    return gpus(rest) if ":" in rest or rest.isdecimal() else (rest, 1)


def moment(text: str, now: float, *, future: bool) -> float:
    """Unix time, from local time. With `future`, a time of day that has passed is tomorrow's."""
    lower = text.lower()
    if found := re.fullmatch(r"now(?:([+-][0-9]{1,9}) *([a-z]*))?", lower):
        for name, seconds in _UNITS.items():
            if name.startswith(found[2] or "s"):
                if abs(offset := int(found[1] or 0) * seconds) > MAX_SECONDS:
                    raise InvalidInput(f"{quote(text)} is more than 100 years from now.")
                return now + offset
    today = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if lower in ("today", "tomorrow"):
        return (today + timedelta(days=lower == "tomorrow")).timestamp()
    spelled = f"{_NAMED_HOURS[lower]}:00" if lower in _NAMED_HOURS else text.upper()
    clocks = "%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p", "%I%p", "%H"
    days = "", "%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y", "%m/%d", "%m.%d", "%m%d"
    for day, joint, clock in itertools.product(days, ("", "T", "-"), ("", *clocks)):
        if bool(joint) != bool(day and clock) or (clock == "%H" and not day):
            continue
        try:
            # A day with no year is in this one.
            then = datetime.strptime(
                spelled.replace(" ", "") + ("" if "y" in day.lower() else f"|{today.year}"),
                day + joint + clock + ("" if "y" in day.lower() else "|%Y"),
            )
            if not day:
                then = datetime.combine(today, then.time())
                then += timedelta(days=future and then.timestamp() < now)
            return then.timestamp()
        except ValueError:
            continue
    raise InvalidInput(
        f"{quote(text)} is not a time; write 16:00, now+2hours, tomorrow or 2026-03-01T18:00."
    )


def items(text: str) -> list[str]:
    """`a` and `gpu[01-03,7]` from `a,gpu[01-03,7]`."""
    return re.findall(r"(?:[^,\s\[]|\[[^\]]*\]?)+", text)


def hosts(text: str, most: int = MAX_HOSTS) -> list[str]:
    """The names in `a,gpu[01-03,7]`."""
    names: list[str] = []
    for item in items(text):
        # Each name is a choice from every part. Sizes are checked before anything is spelled out.
        size, length, parts = 1, 0, []
        for part in filter(None, re.split(r"(\[[^\]]*\]?)", item)):
            spans = _spans(part) if part[0] == "[" else []
            size *= sum(len(span) for span, _ in spans) or 1
            length += max((width for _, width in spans), default=len(part))
            if len(names) + size > most:
                raise InvalidInput(f"{quote(text)} names over {most:,} hosts.")
            if length > _LONGEST_HOST:
                raise InvalidInput(f"{quote(item)} is longer than a host's name can be.")
            parts.append([f"{n:0{width}}" for span, width in spans for n in span] or [part])
        names += map("".join, itertools.product(*parts))
    return names


def hostlist(names: list[str]) -> str:
    """The reverse of `hosts`."""
    groups = []
    for stem, group in itertools.groupby(names, lambda name: name.rstrip("0123456789")):
        alike = list(group)
        numbers = [name.removeprefix(stem) for name in alike]
        width = min(map(len, numbers))
        if len(alike) > 1 and width and all(n == f"{int(n):0{width}}" for n in numbers):
            alike = [f"{stem}[{ranges(list(map(int, numbers)), width)}]"]
        groups += alike
    return ",".join(groups)


def counts(numbers: list[int]) -> str:
    """`2(x3),1`, as Slurm gives a number for each node."""
    runs = ((number, len(list(run))) for number, run in itertools.groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)


def _spans(ranges: str) -> list[tuple[range, int]]:
    """Those in `[01-03,7]`, each with its least number of digits."""
    ends = [part.partition("-") for part in ranges[1:].removesuffix("]").split(",")]
    spans = [(range(count(first), count(last or first) + 1), len(first)) for first, _, last in ends]
    if not (ranges.endswith("]") and all(span for span, _ in spans)):
        raise InvalidInput(f"{quote(ranges)} is not a range of hosts; write [1-4,7].")
    return spans


def ranges(numbers: list[int], width: int = 0) -> str:
    """`1-3,7` from sorted numbers."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([f"{number:0{width}}" for _, number in run] for _, run in runs)
    return ",".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
