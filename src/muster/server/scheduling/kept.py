"""Reads the small values that the last server kept, without those that are damaged."""

from typing import Any, TypedDict

import msgspec
import sqlalchemy as sa

from muster.core.api.events import Remembered
from muster.core.api.model import Seconds
from muster.core.api.policy.site import Window
from muster.core.scheduler import Scheduler
from muster.policy import Policy
from muster.server.store import tables
from muster.server.store.columns import Damaged
from muster.server.store.damage import Damage
from muster.server.store.database import rows_of
from muster.server.store.journal import Journal


class _Pause(TypedDict):
    team: str
    admission: bool
    preemption: bool


_IN_DOUBT = {"paused": [_Pause(team="", admission=True, preemption=True)]}
_CONSEQUENCES = {
    "paused": "It said what was paused, so now everything is. `muster resume` lifts that.",
    "drains": "No node is drained now. Give `muster drain` again for any that should be.",
    "memory": "Teams' past use, quarantines, spending and learned run times begin anew.",
}


def load(
    connection: sa.Connection, policy: Policy, now: Seconds, journal: Journal, damage: Damage
) -> dict[str, Any]:
    kept = {}
    for row in rows_of(connection, tables.kept.select()):
        name, value = row["name"], row["value"]
        try:
            kept[name] = _checked(name, value, policy, now)
        except Exception:  # The core trusts what it is given, so it may fail in any way.
            consequence = _CONSEQUENCES.get(name, "")
            damage.note_row(tables.kept, name, f"{consequence} The audit trail has its text.")
            text = value.text if isinstance(value, Damaged) else msgspec.json.encode(value).decode()
            who = {"time": now, "user": "", "issuers": (), "team": ""}
            what = {"action": "damage", "subject": name, "details": {"text": text}}
            journal.add(tables.audit, who | what)
            kept[name] = _IN_DOUBT.get(name, [])
            journal.keep(name, {} if name == "memory" else kept[name])
    return kept


def _checked(name: str, value: Any, policy: Policy, now: Seconds) -> Any:
    if isinstance(value, Damaged):
        raise ValueError
    if name == "paused":
        return msgspec.convert(value, list[_Pause])
    if name == "drains":
        for window in msgspec.convert(value, list[Window]):
            window.occurrence(now)
    if name == "memory":
        trial = Scheduler(policy)
        trial.handle(Remembered(value), now)
        trial.memory(now)
    return value
