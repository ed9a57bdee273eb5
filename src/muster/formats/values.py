"""Single values as people write them. A parser raises InvalidInput; its caller adds the place."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from enum import Enum
from typing import TypeVar

from muster.errors import InvalidInput

E = TypeVar("E", bound=Enum)
T = TypeVar("T")

MAX_COUNT = 10**9
MAX_NUMBER = 1e15
MAX_SECONDS = 100 * 365 * 86400
MAX_VALUE_LENGTH = 100
_FIRST_MOMENT, _LAST_MOMENT = -62135596800, 253402300799  # Of the years 1 and 9999.

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_DECIMAL = re.compile(rf"[+-]?{_NUMBER}(?:[eE][+-]?[0-9]{{1,3}})?")
_AMOUNT = re.compile(rf"({_NUMBER}(?:[eE][+-]?[0-9]{{1,2}})?) *([a-zA-Z]*)")
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+)[ ,]*")
_CLOCK = re.compile(rf"(?:([0-9]+)(?:-| days?,? ))?([0-9]+)(?::([0-5][0-9]))?(?::({_NUMBER}))?")
_DATE = re.compile(r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}")
_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "f", "0"), False
)


def quote(text: str) -> str:
    """Someone's text as it is safe to show: quoted, escaped and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space; empty if nothing is close."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word[:MAX_VALUE_LENGTH].lower(), by_lower, n=1)
    return f" Did you mean {quote(by_lower[close[0]])}?" if close else ""


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    """Say that `word` is no known `what`, and name the closest or else the choices."""
    names = list(known)
    choices = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    fix = did_you_mean(word, names) or (f" Choose from: {choices}." if names else "")
    return f"{quote(word)} is not a known {what}.{fix}"


def parsed(place: str, parse: Callable[[str], T], text: str) -> T:
    """Parse the value of a flag or a key, and name that if it fails."""
    try:
        return parse(text)
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None


def _trim(text: str) -> str:
    if len(text := text.strip()) > MAX_VALUE_LENGTH:
        raise InvalidInput(f"{quote(text)} is longer than {MAX_VALUE_LENGTH} characters.")
    return text


def _decimal(text: str, kind: str) -> Decimal:
    if not _DECIMAL.fullmatch(text := _trim(text)):
        commas = ", with a decimal point and no separators" if "," in text else ""
        raise InvalidInput(f"{quote(text)} is not {kind}{commas}.")
    if abs(number := Decimal(text)) > MAX_NUMBER:
        raise InvalidInput(f"{quote(text)} is too large; the limit is {MAX_NUMBER:.0e}.")
    return number


def parse_number(text: str) -> float:
    return float(_decimal(text, "a number"))


def parse_integer(text: str) -> int:
    number = _decimal(text, "a whole number")
    if number != int(number):
        raise InvalidInput(f"{quote(text)} is not a whole number.")
    return int(number)


def parse_count(text: str) -> int:
    """A whole number, zero or more."""
    if not 0 <= (count := parse_integer(text)) <= MAX_COUNT:
        raise InvalidInput(f"{quote(text)} is out of range; write 0 to {MAX_COUNT:,}.")
    return count


def parse_positive(text: str) -> float:
    if (number := parse_number(text)) < 1 / MAX_NUMBER:
        raise InvalidInput(f"{quote(text)} must be more than 0.")
    return number


def parse_fraction(text: str) -> float:
    """`0.25` or `25%`."""
    text = text.strip()
    share = parse_number(text[:-1]) / 100 if text.endswith("%") else parse_number(text)
    if not 0 <= share <= 1:
        raise InvalidInput(f"{quote(text)} is out of range; write 0 to 1, or 0% to 100%.")
    return share


def parse_money(text: str) -> Decimal:
    amount = _decimal(text, "an amount of money; write a number such as 12.50 and no currency")
    if amount < 0:
        raise InvalidInput(f"{quote(text)} is negative; an amount of money is 0 or more.")
    return amount


def parse_bool(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise InvalidInput(f"{quote(text)} is not true or false.")
    return value


def member_name(member: Enum) -> str:
    """How files spell a member of an enum."""
    return member.value if isinstance(member.value, str) else member.name.lower()


def parse_member(kind: type[E], text: str) -> E:
    wanted = re.sub("[ _]", "-", text.strip().lower())
    for member in kind:
        if member_name(member).lower().replace("_", "-") == wanted:
            return member
    raise InvalidInput(f"{quote(text)} is not one of {', '.join(map(member_name, kind))}.")


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `1h30m`, `7d`, `36:00:00` or Slurm's `1-12:00:00`."""
    text = _trim(text)
    seconds = float(text) if _DECIMAL.fullmatch(text) else _spelled_duration(text)
    if seconds < 0:
        raise InvalidInput(f"{quote(text)} is negative; a duration is 0 or more.")
    if seconds > MAX_SECONDS:
        raise InvalidInput(f"{quote(text)} is more than 100 years; a bare number is seconds.")
    return seconds


def _spelled_duration(text: str) -> float:
    lower = text.lower()
    if (clock := _CLOCK.fullmatch(lower)) and not (clock[4] and not clock[3]):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        if not clock[1] and not clock[4]:
            raise InvalidInput(
                f"{quote(text)} could be hours and minutes or minutes and seconds; "
                f"write {hours:g}h{minutes:g}m or {hours:g}m{minutes:g}s."
            )
        if seconds < 60 and (hours < 24 or not clock[1]):
            return days * 86400 + hours * 3600 + minutes * 60 + seconds
    total, at = 0.0, 0
    while (term := _TERM.match(lower, at)) and term[2] in _UNITS:
        total, at = total + float(term[1]) * _UNITS[term[2]], term.end()
    if not at or at < len(lower):
        raise InvalidInput(
            f"{quote(text)} is not a duration; write seconds, or 90s, 1h30m, 7d or 1-12:00:00."
        )
    return total


def parse_positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) < 1e-6:
        raise InvalidInput(f"{quote(text)} must be more than 0.")
    return seconds


def is_timestamp(text: str) -> bool:
    return _DATE.match(text.lstrip()) is not None


def parse_datetime(text: str) -> datetime:
    """From RFC 3339, or from a part of it with no offset or no time."""
    spelled = _trim(text).upper().replace("/", "-").replace(" UTC", "Z")
    try:
        return datetime.fromisoformat(spelled)
    except ValueError:
        raise InvalidInput(f"{quote(text)} is not a time; write 2026-03-01T18:00:00Z.") from None


def parse_timestamp(text: str, zone: tzinfo | None = None) -> float:
    """Unix time, from RFC 3339. A time with no offset is in `zone`, and refused without one."""
    if (moment := parse_datetime(text)).tzinfo or zone:
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    raise InvalidInput(f"{quote(text)} names no time zone; end it with Z or an offset like +02:00.")


def parse_moment(text: str, since: float = 0, zone: tzinfo | None = None) -> float:
    """An RFC 3339 time, or a duration after `since`."""
    if is_timestamp(text):
        return parse_timestamp(text, zone)
    if re.match(r"\s*[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2}", text):
        raise InvalidInput(
            f"{quote(text)} could have its day or its month first; write 2026-03-01T18:00:00Z."
        )
    if re.search(r"[a-zA-Z]{3}.*\b[0-9]{4}\b", text[:MAX_VALUE_LENGTH]):
        return parse_timestamp(text, zone)  # A month by name, which this refuses as a time.
    return since + parse_duration(text)


def parse_time_of_day(text: str) -> float:
    """Seconds after midnight, from `18:30`."""
    if clock := re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?", text.strip()):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3] or 0)
        if seconds <= 86400:
            return seconds
    raise InvalidInput(f"{quote(text)} is not a time of day; write 00:00 to 24:00.")


def parse_bytes(text: str) -> int:
    """`512Mi`, `64GiB` or `64G`, with Kubernetes' meanings. A bare number is bytes."""
    amount = _AMOUNT.fullmatch(_trim(text))
    unit = re.fullmatch("(?:([kmgtp])(i?))?b?", amount[2].lower()) if amount else None
    if not amount or not unit:
        raise InvalidInput(f"{quote(text)} is not a size; write 512Mi or 64Gi.")
    scale: int = (1024 if unit[2] else 1000) ** ("kmgtp".index(unit[1]) + 1) if unit[1] else 1
    if (size := math.ceil(Decimal(amount[1]) * scale)) >= 2**62:
        raise InvalidInput(f"{quote(text)} is too large a size.")
    return size


def parse_mib(text: str) -> int:
    """GPU memory in whole MiB, from a size. A bare number is MiB, as nvidia-smi shows it."""
    return parse_count(text) if _DECIMAL.fullmatch(_trim(text)) else -(-parse_bytes(text) // 2**20)


def parse_cpu(text: str) -> int:
    """Thousandths of a core, from `4`, `0.5` or `500m`."""
    amount = _AMOUNT.fullmatch(_trim(text))
    if not amount or amount[2] not in ("", "m") or Decimal(amount[1]) > MAX_COUNT:
        raise InvalidInput(f"{quote(text)} is not a number of cores; write 4, 0.5 or 500m.")
    return math.ceil(Decimal(amount[1]) * (1 if amount[2] else 1000))


def parse_amount(text: str) -> float:
    """Of any resource: `96`, `500m` for a half, or a size such as `1.5Ti`."""
    amount = _AMOUNT.fullmatch(_trim(text))
    if not amount:
        raise InvalidInput(f"{quote(text)} is not an amount; write 96, 500m or 1.5Ti.")
    if amount[2] not in ("", "m"):
        return parse_bytes(text)
    if (number := Decimal(amount[1]) / (1000 if amount[2] else 1)) >= 2**62:
        raise InvalidInput(f"{quote(text)} is too large an amount.")
    return float(number)


def format_amount(amount: float) -> str | float:
    """The exact spelling that `parse_amount` reads back."""
    for power, unit in ((5, "Pi"), (4, "Ti"), (3, "Gi"), (2, "Mi")):
        if amount and not amount % 1024**power:
            return f"{int(amount) // 1024**power}{unit}"
    return amount if amount % 1 else int(amount)


def parse_names(text: str) -> tuple[str, ...]:
    """Names between commas, semicolons or bars, each kept once."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, re.split("[,;|]", text)))))


def parse_pairs(text: str) -> dict[str, str]:
    """`a=1,b=2`."""
    pairs: dict[str, str] = {}
    for item in filter(str.strip, re.split("[,;|]", text)):
        key, equals, value = map(str.strip, item.partition("="))
        if not key or not equals or "=" in value:
            raise InvalidInput(f"{quote(item)} is not NAME=VALUE; put commas between pairs.")
        if key in pairs:
            raise InvalidInput(f"{quote(key)} is given twice; keep one.")
        pairs[key] = value
    return pairs


def format_duration(seconds: float) -> str:
    """The exact spelling that `parse_duration` reads back, such as `1h30m`."""
    if seconds != int(seconds):
        return repr(seconds)
    text, left = "", int(seconds)
    for unit in "dhms":
        count, left = divmod(left, int(_UNITS[unit]))
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def round_duration(seconds: float) -> str:
    """For people: the two largest units, such as `45s`, `3m20s` or `2d4h`."""
    whole = max(round(seconds), 0)
    smallest = 3600 if whole >= 86400 else 60 if whole >= 3600 else 1
    return format_duration(whole - whole % smallest)


def format_timestamp(moment: float) -> str:
    # An offset or a time zone can carry the first or the last day off the calendar.
    moment = min(max(moment, _FIRST_MOMENT), _LAST_MOMENT)
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")
