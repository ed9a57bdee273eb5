"""What is set aside, and for when: beside bookings, blocked jobs' reservations and maintenance."""

import math
from typing import Any

import msgspec

from muster.server.scheduling.engine import Engine


def reservations(engine: Engine) -> list[dict[str, Any]]:
    engine.decide()
    return [msgspec.structs.asdict(view) for view in engine.scheduler.reservations()]


async def maintenance(engine: Engine) -> list[dict[str, Any]]:
    """The present or next occurrence of each drain and window, by start."""
    now, policy, found = engine.now(), engine.policy, []
    windows = engine.drains() + policy.site.maintenance.windows
    views = engine.scheduler.each_node() if windows else ()
    specs = [view.spec async for view in engine.slices.each(views)]
    async for window in engine.slices.each(sorted(windows, key=lambda w: w.occurrence(now))):
        start, end = window.occurrence(now)
        nodes = [spec.name for spec in specs if window.matches(spec, policy.topology)]
        if nodes and end > now:
            times = {"start": start, "end": end if end < math.inf else None}
            found.append({"reason": window.reason, "nodes": nodes} | times)
    return found
