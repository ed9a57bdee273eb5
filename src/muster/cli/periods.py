"""Times as people type them, for commands that look back or ahead."""

import contextlib
import re
import time
from datetime import date, timedelta

import click

from muster.errors import InvalidInput
from muster.formats import values

since_option = click.option(
    "--since",
    metavar="TIME",
    help="A date, a time, or how long ago, such as 2026-03-01, today or 7d.",
)
until_option = click.option("--until", metavar="TIME", help="As --since. By default, now.")


def read_time(
    flag: str, text: str | None, sign: int, base: float | None = None, after: float | None = None
) -> float | None:
    """Read a date or time, local unless it has an offset, or a duration before or after `base`.

    A time of day is today's when looking back, and otherwise the next one `after`, or after `base`.
    """
    from muster.formats.sbatch import spellings

    if text is None:
        return None
    word, _, clock = (text := text.strip()).partition(" ")
    if (days := {"yesterday": -1, "today": 0, "tomorrow": 1}.get(word.lower())) is not None:
        text = (date.today() + timedelta(days)).isoformat() + (clock and f" {clock:0>5}")
    now = base or time.time()
    try:
        if values.is_timestamp(text):
            return max(0, values.parse_datetime(text).timestamp())
        return max(0, now + sign * values.parse_moment(text))
    except (InvalidInput, ValueError, OverflowError) as error:
        if not re.match("[0-9]{1,2}[/.]", text):  # Its day or its month may be first.
            with contextlib.suppress(InvalidInput):
                spelled = re.sub("(?<=-[0-9]{2}) +", "T", text)
                then = time.time() if word.lower().startswith("now") else after or now
                return max(0, spellings.moment(spelled, then, future=sign > 0))
        forms = "It also takes 18:00, tomorrow and 2026-03-01T18:00, which are local times."
        raise InvalidInput(f"{flag}: {str(error).rstrip('.')}. {forms}") from None


def day(unix_time: float | None) -> str:
    return "" if unix_time is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time))
