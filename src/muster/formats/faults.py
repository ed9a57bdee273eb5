"""Reads a log of a fleet's faults and repairs, and lays it over a scenario's nodes."""

import random
from collections import Counter
from pathlib import Path

from muster.errors import InvalidInput
from muster.formats import values
from muster.formats.columns import UNIX_TIMES_FROM
from muster.formats.scenario import Outage, merge_outages
from muster.formats.tables import Column, Table, squash

DAY = 86400.0
_STEPS = {"faultstart": 1, "faultend": -1}


def _step(text: str) -> int:
    if step := _STEPS.get(squash(text)):
        return step
    raise InvalidInput(values.unknown("event", text, ["fault_start", "fault_end"]))


COLUMNS = {
    "node": Column(str, required=True),
    "day": Column(values.parse_number, required=True, numeric=True),
    "event": Column(_step, required=True),
    **dict.fromkeys(("level", "kind", "detail"), Column(str)),
}


def read_faults(path: Path) -> list[Outage]:
    """A node is down while any of its faults is open, or until the log ends."""
    table = Table(path, COLUMNS)
    events = [
        (table.cell(row, "day") * DAY, -table.cell(row, "event"), table.cell(row, "node"))
        for row in table
    ]
    if not events:
        raise InvalidInput(f"{path}: has no faults.")
    since: dict[str, float] = {}
    open_faults, outages = Counter[str](), []
    for when, closes, node in sorted(events):
        since.setdefault(node, when if closes < 0 else 0)  # It may have begun before the log.
        open_faults[node] = max(0, open_faults[node] - closes)
        if not open_faults[node]:
            outages.append(Outage(node, since.pop(node), when))
    end = max(events)[0]
    return outages + [Outage(node, start, end) for node, start in since.items()]


def lay_over(
    faults: list[Outage], nodes: list[str], fleet: int = 0, start: float = 0, seed: int = 0
) -> list[Outage]:
    """Give each node the history of a server of the fleet, most of which may never have failed."""
    servers = sorted({fault.node for fault in faults})
    if 0 < fleet < len(servers):
        raise InvalidInput(f"The log names {len(servers)} servers, so the fleet cannot be {fleet}.")
    if set(servers) <= set(nodes):
        pairs = list(zip(servers, servers, strict=True))
    else:
        servers += [""] * (min(fleet, 10**6) - len(servers))
        random.Random(seed).shuffle(servers)
        pairs = [(node, servers[number % len(servers)]) for number, node in enumerate(nodes)]
    history: dict[str, list[Outage]] = {}
    for fault in faults:
        history.setdefault(fault.node, []).append(fault)
    outages = [
        Outage(node, began, max(began + 1, round(fault.end - start)))
        for node, server in pairs
        for fault in history.get(server, ())
        if fault.end > start
        for began in [max(0, round(fault.start - start))]
    ]
    if any(outage.end >= UNIX_TIMES_FROM for outage in outages):
        raise InvalidInput("The log goes on for over 30 years after day 0. Give --from-day.")
    return merge_outages(outages)
