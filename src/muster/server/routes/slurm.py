"""Routes for Slurm's commands: what the policy makes of its names, and jobs as they need them."""

import math
import re
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.core.api.model import PodGroup
from muster.core.api.views import NodeView
from muster.formats.kubernetes.nodes import real_name
from muster.local.slurm import CLUSTER, host_name
from muster.policy.slurm import Meaning
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.history.record import ARRAY_NUMBERS, JobRecord
from muster.server.jobs.presentation import show_jobs
from muster.server.jobs.search import KEYS, Found, cursor, own_id, stored, unended
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.scheduling.engine import Engine
from muster.server.shapes import about
from muster.server.store import tables

router = APIRouter(prefix="/slurm")

PAGE = 1000
_PUBLIC_DETAILS = ("partition", "qos", "tasks", "requeue", "batch")


class SlurmName(BaseModel):
    gpu_classes: list[str]
    priority: str | None
    interruptible: bool | None
    time_limit: float | None


class SlurmNode(BaseModel):
    name: str = about("A node is listed once for each class of its GPUs.")
    gpu_class: str
    gpus: int
    free_gpus: int
    cpus: int
    used_cpus: int
    memory_mib: int
    used_memory_mib: int
    jobs: int
    open: bool = about("Whether it takes jobs.")


class SlurmSite(BaseModel):
    cluster: str
    partitions: dict[str, SlurmName] = about("Those in the policy. The first is the default.")
    qos: dict[str, SlurmName]
    accounts: dict[str, str] = about("The team of each account, every team's own name included.")
    nodes: list[SlurmNode]
    kubernetes: bool = about("If so, a job may have several nodes.")


class SlurmQuery(shapes.Request):
    job: list[shapes.Name] = about(
        "Ids, arrays' ids or `number`s. May be repeated.", default=[], max_length=500
    )
    user: list[shapes.Name] = about("May be repeated.", default=[], max_length=500)
    name: list[shapes.Name] = about("May be repeated.", default=[], max_length=500)
    since: float | None = about("Include jobs that ended at this time or later.", default=None)
    estimates: bool = about("Add expected start times.", default=False)
    after: int = about("The `next` of the page before.", default=0, ge=0, lt=2**63)


class SlurmJob(BaseModel):
    job: shapes.Job
    id: str = about("As Slurm's commands write it. On Kubernetes that is not the job's own id.")
    array: str = about("Likewise.")
    number: int = about("Its `SLURM_JOB_ID`.")
    cpus: int = about("On all its nodes together.")
    memory_mib: int = about("On each node.")
    held: bool
    begin: float | None
    after_ok: list[str]
    after_any: list[str]
    array_limit: int
    cancelled_by: str | None
    details: dict[str, Any] = about("As submitted. Its comment and files are for its team only.")


class SlurmJobPage(BaseModel):
    jobs: list[SlurmJob]
    next: int | None = about("Pass it as `after` for the next page.")


@router.get("", response_model=SlurmSite, dependencies=LONG)
async def site(server: Server, caller: Viewer) -> Response:
    """Show the partitions, QOS names and accounts, and the nodes."""
    engine, policy = server.engine, server.engine.policy
    engine.decide()
    body = await answers.listing(
        engine.slices,
        "nodes",
        (_node(engine, view) for view in engine.scheduler.each_node()),
        cluster=CLUSTER,
        partitions={name: _shown(each) for name, each in policy.slurm.partitions.items()},
        qos={name: _shown(each) for name, each in policy.slurm.qos.items()},
        accounts={team: team for team in policy.teams} | policy.slurm.accounts,
        kubernetes=engine.driver.keeps_jobs,
    )
    return answers.send(body)


@router.get("/jobs", response_model=SlurmJobPage, dependencies=LONG)
async def jobs(server: Server, caller: Viewer, query: Annotated[SlurmQuery, Query()]) -> Response:
    """List jobs, oldest first, with what Slurm's commands show beyond the usual."""
    engine = server.engine
    query.job = [await own_id(engine, job) for job in query.job]
    engine.decide()
    found = await (_unended if query.since is None else _stored)(engine, query)
    shown = show_jobs(engine, found, caller, False, query.estimates)
    listed = ((record.number, _job(engine, caller, record, job)) async for record, job in shown)
    return await answers.page("jobs", listed, cursor(found, PAGE))


def _node(engine: Engine, view: NodeView) -> SlurmNode:
    records = [record for job in view.jobs if (record := engine.recorder.live.get(job))]
    pods = [pod for record in records for pod in _pods_on(record, view.spec.name)]
    return SlurmNode(
        name=real_name(view.spec.name) if engine.driver.keeps_jobs else host_name(),
        gpu_class=view.spec.gpu_class,
        gpus=view.spec.gpus,
        free_gpus=view.free,
        cpus=(view.spec.cpu_millis or 0) // 1000,
        used_cpus=math.ceil(sum(pod.cpu_millis for pod in pods) / 1000),
        memory_mib=(view.spec.memory_bytes or 0) >> 20,
        used_memory_mib=sum(pod.memory_bytes for pod in pods) >> 20,
        jobs=len(pods),
        open=view.spec.health == "up" and not view.quarantined,
    )


def _job(engine: Engine, caller: Caller, record: JobRecord, job: shapes.Job) -> SlurmJob:
    spec, details = record.spec, record.facts.get("slurm", {})
    own = caller.belongs_to(spec.team)
    return SlurmJob(
        job=job,
        id=_slurm_name(record),
        array=str(record.submission) if record.array_index is not None else "",
        number=record.slurm_id,
        cpus=sum(math.ceil(group.cpu_millis / 1000) * group.pods for group in spec.groups),
        memory_mib=spec.groups[0].memory_bytes >> 20,
        held=spec.held,
        begin=spec.begin,
        after_ok=_unended_of(engine, spec.after_ok),
        after_any=_unended_of(engine, spec.after_any),
        array_limit=spec.array_limit,
        cancelled_by=record.cancelled_by,
        details={k: v for k, v in details.items() if own or k in _PUBLIC_DETAILS},
    )


def _slurm_name(record: JobRecord) -> str:
    in_array = record.array_index is not None
    return f"{record.submission}_{record.array_index}" if in_array else str(record.slurm_id)


def _unended_of(engine: Engine, ids: tuple[str, ...]) -> list[str]:
    return [_slurm_name(record) for job in ids if (record := engine.recorder.live.get(job))]


def _pods_on(record: JobRecord, node: str) -> list[PodGroup]:
    pods = (group for group in record.spec.groups for _ in range(group.pods))
    nodes = record.placement.nodes if record.placement else ()
    return [pod for pod, there in zip(pods, nodes, strict=False) if there == node]


def _shown(meaning: Meaning) -> SlurmName:
    priority = None if meaning.priority is None else str(meaning.priority)
    return SlurmName.model_validate(vars(meaning) | {"priority": priority})


async def _unended(engine: Engine, query: SlurmQuery) -> Found:
    ids, users, names = set(query.job), set(query.user), set(query.name)

    def matches(record: JobRecord) -> bool:
        return (
            (not ids or not ids.isdisjoint((record.id, record.spec.array, str(record.slurm_id))))
            and (not users or record.spec.user in users)
            and (not names or record.spec.name in names)
        )

    return [*await unended(engine, matches, query.after, PAGE)]


async def _stored(engine: Engine, query: SlurmQuery) -> Found:
    table = tables.jobs
    wanted = KEYS.where(
        table.c.number > query.after, table.c.ended.is_(None) | (table.c.ended >= query.since)
    )
    if ids := query.job:
        numbers = [int(job) - ARRAY_NUMBERS for job in ids if re.fullmatch("1[0-9]{9}", job)]
        arrays = table.c.array.in_([job for job in ids if job])
        wanted = wanted.where(sa.or_(table.c.id.in_(ids), arrays, table.c.number.in_(numbers)))
    for column, values in (table.c.user, query.user), (table.c.name, query.name):
        wanted = wanted.where(column.in_(values)) if values else wanted
    return await stored(engine, wanted.order_by(table.c.number).limit(PAGE))
