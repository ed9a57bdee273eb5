"""Reads a scenario folder: a policy, nodes, jobs and what befalls them."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC
from difflib import get_close_matches
from functools import partial
from operator import attrgetter
from os import PathLike
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from muster.core.api.model import NodeSpec, Seconds
from muster.errors import InvalidInput
from muster.formats import columns
from muster.formats.policy import load_policy
from muster.formats.scenario_bookings import ScenarioBooking, read_bookings
from muster.formats.scenario_clock import ScenarioClock
from muster.formats.scenario_jobs import JobReader, with_groups
from muster.formats.scenario_jobs import ScenarioJob as ScenarioJob
from muster.formats.tables import Table
from muster.formats.text import MIB, read_text
from muster.formats.values import parse_timestamp, parsed, quote, unknown
from muster.policy import Policy

REQUIRED_FILES = ("policy.yaml", "nodes.csv", "jobs.csv")
FILES = (*REQUIRED_FILES, "pod_groups.csv", "outages.csv", "spot.csv", "bookings.csv", "origin.txt")


class Outage(Struct, frozen=True):
    node: str
    start: Seconds
    end: Seconds


class SpotSupply(Struct, frozen=True):
    offer: str
    start: Seconds
    machines: int


@dataclass(frozen=True, repr=False)
class Scenario:
    policy: Policy
    nodes: list[NodeSpec]
    jobs: list[ScenarioJob]  # In order of submission.
    outages: list[Outage] = field(default_factory=list)  # By start; those of a node never overlap.
    spot: list[SpotSupply] = field(default_factory=list)  # By start.
    bookings: list[ScenarioBooking] = field(default_factory=list)  # In order of submission.


def load_scenario(
    folder: str | PathLike[str],
    *,
    policy: str | PathLike[str] | None = None,
    nodes: str | PathLike[str] | None = None,
) -> Scenario:
    """Read and check a scenario folder. The files `policy` and `nodes` stand in for its own."""
    files = _find_files(Path(folder))
    policy_file = policy or files["policy.yaml"]
    rules = load_policy(policy_file)
    cluster = load_nodes(Path(nodes or files["nodes.csv"]), rules.topology)
    clock = ScenarioClock(_read_origin(files.get("origin.txt")))
    with _collector_paused():
        jobs = JobReader(files["jobs.csv"], rules.topology, clock).read()
        if "pod_groups.csv" in files:
            jobs = with_groups(jobs, files["pod_groups.csv"])
    outages = []
    if "outages.csv" in files:
        outages = _read_outages(files["outages.csv"], cluster, clock, own_nodes=not nodes)
    if clock.origin:
        rules = load_policy(policy_file, clock.origin)  # Its dates can only now be placed.
    spot = _read_spot(files["spot.csv"], rules, clock, not policy) if "spot.csv" in files else []
    bookings = []
    if "bookings.csv" in files:
        bookings = read_bookings(files["bookings.csv"], clock, None if policy else rules.teams)
    return Scenario(rules, cluster, jobs, outages, spot, bookings)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes no garbage, and collections of a growing heap would take half of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _find_files(folder: Path) -> dict[str, Path]:
    needs = f"A scenario is a folder with {', '.join(REQUIRED_FILES)}."
    try:
        present = sorted(folder.iterdir())
    except OSError as error:
        raise InvalidInput(f"{folder}: cannot be read: {error.strerror}. {needs}") from None
    found: dict[str, Path] = {}
    for path in present:
        name = path.name.lower().replace(".yml", ".yaml").replace(".tsv", ".csv")
        if name in FILES and found.setdefault(name, path) != path:
            raise InvalidInput(f"{folder}: has both {found[name].name} and {path.name}. Keep one.")
    missing = [name for name in FILES if name not in found]
    for path in present:
        if close := get_close_matches(path.name.lower(), missing, n=1, cutoff=0.84):
            raise InvalidInput(f"{path}: not a file of a scenario. Did you mean {quote(close[0])}?")
    if absent := [name for name in REQUIRED_FILES if name in missing]:
        raise InvalidInput(f"{folder}: {absent[0]} is missing. {needs}")
    return found


def _read_origin(path: Path | None) -> float | None:
    in_utc = partial(parse_timestamp, zone=UTC)
    return parsed(f"{path}, line 1", in_utc, read_text(path, MIB)) if path else None


def load_nodes(path: Path, levels: tuple[str, ...]) -> list[NodeSpec]:
    """In order of domain and name, since the order breaks ties and that of the rows must not."""
    if clash := [level for level in levels if level.lower() in columns.NODE_COLUMNS]:
        raise InvalidInput(f"{path}: {quote(clash[0])} is a column; give the level another name.")
    known = columns.NODE_COLUMNS | dict.fromkeys(levels, columns.LEVEL_COLUMN)
    table = Table(path, known, hint="If it is a level, list it in the policy's `topology`.")
    nodes: list[NodeSpec] = []
    lines: dict[str, int] = {}
    for row in table:
        name, gpus = table.cell(row, "name"), table.cell(row, "gpus")
        if lines.setdefault(name, table.line) != table.line:
            raise table.twice("name", name, lines[name])
        node = NodeSpec(
            name=name,
            gpus=gpus,
            gpu_class=table.cell(row, "gpu_class", ... if gpus else ""),
            path=tuple(table.cell(row, level, "") for level in levels),
            gpu_memory_mib=table.cell(row, "gpu_memory", None),
            cpu_millis=table.cell(row, "cpu", None),
            memory_bytes=table.cell(row, "memory", None),
            pods=table.cell(row, "max_pods", None),
            labels=table.cell(row, "labels", {}),
        )
        nodes.append(node)
    return sorted(nodes, key=lambda node: [_natural(word) for word in (*node.path, node.name)])


def _natural(name: str) -> tuple[str, str]:
    """A key that puts n2 before n10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _read_outages(
    path: Path, nodes: list[NodeSpec], clock: ScenarioClock, own_nodes: bool
) -> list[Outage]:
    """When other nodes stand in for the folder's own, outages of absent ones are left out."""
    table = Table(path, columns.OUTAGE_COLUMNS)
    names, outages = dict.fromkeys(node.name for node in nodes), []
    for row in table:
        if (node := table.cell(row, "node")) not in names and own_nodes:
            raise table.error(unknown("node", node, names), "node")
        start, end = (clock.seconds(table, table.cell(row, c), c) for c in ("start", "end"))
        if end <= start:
            raise table.error(
                "an outage must end after it starts; this is a time, not a length.", "end"
            )
        if end > 0 and node in names:
            outages.append(Outage(node, max(start, 0), end))
    return merge_outages(outages)


def _read_spot(path: Path, policy: Policy, clock: ScenarioClock, own: bool) -> list[SpotSupply]:
    table, offers, supplies = Table(path, columns.SPOT_COLUMNS), policy.renting.offers, []
    lines: dict[tuple[str, Seconds], int] = {}
    for row in table:
        if (offer := table.cell(row, "offer")) not in offers and own:
            raise table.error(unknown("offer of the policy", offer, offers), "offer")
        start = clock.seconds(table, table.cell(row, "from"), "from")
        if (first := lines.setdefault((offer, start), table.line)) != table.line:
            raise table.twice("from", table.text(row, "from"), first)
        if offer in offers:
            supplies.append(SpotSupply(offer, start, table.cell(row, "machines")))
    supplies.sort(key=attrgetter("start"))
    return [replace(supply, start=max(supply.start, 0)) for supply in supplies]


def merge_outages(outages: list[Outage]) -> list[Outage]:
    """In order of start, with those of one node that overlap made one."""
    merged: list[Outage] = []
    latest: dict[str, int] = {}
    for outage in sorted(outages, key=attrgetter("start")):
        at = latest.get(outage.node)
        if at is not None and outage.start <= merged[at].end:
            merged[at] = replace(merged[at], end=max(outage.end, merged[at].end))
        else:
            latest[outage.node] = len(merged)
            merged.append(outage)
    return merged
