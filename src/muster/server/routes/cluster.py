"""Routes that show the cluster and its teams."""

from collections import Counter
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Response
from pydantic import BaseModel

from muster.core.api.lifecycle import JobState
from muster.core.api.policy.teams import lineage
from muster.policy import Policy
from muster.server import shapes
from muster.server.jobs.search import count_states
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.routes.bookings import BookingStatus, listing
from muster.server.shapes import about

router = APIRouter()

try:
    VERSION = version("gpu-muster")
except PackageNotFoundError:
    VERSION = "unknown"  # Run from a checkout that was never installed.


class ClassStatus(BaseModel):
    gpu_class: str
    installed: int
    down: int
    used: int | float
    free: int
    guaranteed: int = about("All teams' guarantees together.")
    spares: int
    shared_pool: int
    shared_used: int | float = about("The part of the shared pool that is taken.")
    fragmentation: float = about("The share of free GPUs that are on partly used nodes.")


class Family(BaseModel):
    under: list[str] = about("The teams under it, at any depth.")
    used: int | float
    by_tier: dict[str, int | float]
    waiting_jobs: int
    waiting_gpus: int | float
    recent_share: float


class TeamStatus(BaseModel):
    team: str
    gpu_class: str
    guarantee: int
    ceiling: int | None
    used: int | float
    by_tier: dict[str, int | float] = about("`used`, by tier.")
    waiting_jobs: int
    waiting_gpus: int | float
    fair_share: float = about("Its weight, as a share of all weights.")
    recent_share: float = about("Its decayed GPU time, as a share of everyone's.")
    family: Family | None = about("For a parent: the sums of it and all under it.", default=None)


class ResourceStatus(BaseModel):
    team: str
    resource: str = about("Amounts of `cpu` are in cores, and those of `memory` in bytes.")
    guarantee: int | float
    ceiling: int | float | None
    used: int | float
    borrowed: int | float = about("What interruptible jobs hold beyond the guarantee.")
    waiting: int | float = about("What waiting jobs ask for.")


class Status(BaseModel):
    driver: Literal["local", "kubernetes"]
    version: str
    now: float
    classes: list[ClassStatus]
    teams: list[TeamStatus] = about("One for each team and class.")
    resources: list[ResourceStatus] = about("One for each team and other resource with quota.")
    jobs: dict[JobState, int] = about("Unended jobs by state.")
    bookings: list[BookingStatus] = about("Those that are asked for, to come or open.")
    paused: list[shapes.Pause]
    notes: list[str] = about("What an operator should know.")
    stale_seconds: float = about("How long the cluster has been out of reach; 0 if it is not.")
    policy_error: str | None = about("Why the policy file, as it stands, is not in force.")


class Node(BaseModel):
    name: str
    gpu_class: str
    gpus: int
    path: list[str] = about("Its domain at each level of the topology.")
    health: str
    unhealthy_gpus: int = about("They count in `outside` too.")
    quarantined: bool
    rental: str
    free: int
    outside: int = about("GPUs taken by work that Muster does not manage.")
    jobs: dict[str, int | float] = about("GPUs by job.")
    held_for: list[str] = about("Waiting jobs that have room set aside here.")


class Nodes(BaseModel):
    topology: list[str]
    nodes: list[Node]


@router.get("/status")
async def status(server: Server, caller: Viewer) -> Status:
    """Show the cluster, and each team's use against its quota."""
    engine = server.engine
    engine.decide()
    states = await count_states(engine, engine.recorder.live.values())
    overview = msgspec.to_builtins(engine.scheduler.overview(engine.now()))
    return Status(
        driver=server.driver_name,
        version=VERSION,
        now=engine.now(),
        classes=overview["classes"],
        teams=_with_families(engine.policy, overview["teams"]),
        resources=overview["resources"],
        jobs={state: jobs for state, jobs in states.items() if not state.ended},
        bookings=listing(server),
        paused=engine.kept.get("paused", []),
        notes=[
            *filter(None, [server.staleness(), engine.journal.error]),
            *engine.damage.notes(),
            *engine.driver.notes(),
            *server.health.notes(),
        ],
        stale_seconds=engine.driver.stale_for(),
        policy_error=server.policies.error,
    )


def _with_families(policy: Policy, rows: list[dict[str, Any]]) -> list[TeamStatus]:
    under: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        for parent in lineage(policy.teams, row["team"])[1:]:
            under.setdefault((parent, row["gpu_class"]), []).append(row)
    for row in rows:
        if children := under.get((row["team"], row["gpu_class"])):
            keys, family = (
                ("used", "waiting_jobs", "waiting_gpus", "recent_share"),
                [row, *children],
            )
            row["family"] = {key: sum(each[key] for each in family) for key in keys} | {
                "under": [child["team"] for child in children],
                "by_tier": sum((Counter(each["by_tier"]) for each in family), Counter[str]()),
            }
    return [TeamStatus(**row) for row in rows]


@router.get("/nodes", response_model=Nodes, dependencies=LONG)
async def nodes(server: Server, caller: Viewer) -> Response:
    """Show every node and what it holds."""
    engine = server.engine
    listed = (
        Node(**msgspec.structs.asdict(view.spec), **msgspec.structs.asdict(view))
        for view in engine.scheduler.each_node()
    )
    topology = engine.policy.topology
    return answers.send(await answers.listing(engine.slices, "nodes", listed, topology=topology))
