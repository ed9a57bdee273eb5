"""The route that shows each GPU class with its nodes and quotas."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter
from pydantic import BaseModel

from muster.core.api.policy.teams import lineage
from muster.policy import Policy
from muster.server.routes import Server, Viewer
from muster.server.shapes import about
from muster.simulator.check import check

router = APIRouter()


class Quota(BaseModel):
    team: str = about("Empty for a limit on every team or user.")
    kind: str = about("guarantee, window, ceiling, burst, lend, limit or limit per user.")
    gpus: int
    work: str = about("The work that it is for; empty for all.", default="")
    hours: str = about("When it holds; empty for always.", default="")
    owner: str = about("The team's, or else that of the nearest team above it.", default="")


class GpuClass(BaseModel):
    gpu_class: str
    installed: int
    down: int
    guaranteed: int
    spares: int
    shared_pool: int
    gpu_memory_mib: list[int] = about("The sizes that its nodes report.")
    node_sizes: dict[int, int] = about("How many nodes have each number of GPUs.")
    nodes: dict[str, list[str]] = about("Their names, by domain.")
    survives: dict[str, bool] = about("Whether the guarantees outlast a domain of each level.")
    quotas: list[Quota]


@router.get("/classes")
async def classes(server: Server, caller: Viewer) -> list[GpuClass]:
    """Show each unit of quota: its nodes, and the quota that is written in it."""
    engine = server.engine
    views = engine.slices.each(engine.scheduler.each_node())
    nodes = [view.spec async for view in views if not view.spec.rental]
    checked = await engine.queries.apart(partial(check, engine.policy, nodes))
    survives = {found.gpu_class: found.survives for found in checked.classes}
    await engine.slices.turn()
    listed = []
    for view in engine.scheduler.overview(engine.now()).classes:
        own = [node for node in nodes if node.gpu_class == view.gpu_class and node.gpus]
        by_domain: dict[str, list[str]] = {}
        for node in own:
            by_domain.setdefault("/".join(node.path), []).append(node.name)
        totals = ("gpu_class", "installed", "down", "guaranteed", "spares", "shared_pool")
        listed.append(
            GpuClass(
                **{name: getattr(view, name) for name in totals},
                gpu_memory_mib=sorted({n.gpu_memory_mib for n in own if n.gpu_memory_mib}),
                node_sizes=Counter(node.gpus for node in own),
                nodes=by_domain,
                survives=survives.get(view.gpu_class, {}),
                quotas=[_owned(engine.policy, q) for q in _quotas(engine.policy, view.gpu_class)],
            )
        )
    return listed


def _owned(policy: Policy, quota: Quota) -> Quota:
    owners = (policy.teams[name].owner for name in lineage(policy.teams, quota.team))
    return quota.model_copy(update={"owner": next(filter(None, owners), "")})


def _quotas(policy: Policy, gpu_class: str) -> Iterator[Quota]:
    limits = [("", limit) for limit in policy.governance.limits]
    for name, team in policy.teams.items():
        limits += [(name, limit) for limit in team.limits]
        work = team.guarantee_for.work() if team.guarantee_for else ""
        for kind in ("guarantee", "ceiling", "burst", "lend"):
            if (gpus := getattr(team, kind).get(gpu_class)) is not None:
                yield Quota(team=name, kind=kind, gpus=gpus, work=work * (kind == "guarantee"))
        for window in team.windows:
            if gpus := window.guarantee.get(gpu_class):
                only = f"interruptible {work or 'work'}"
                yield Quota(team=name, kind="window", gpus=gpus, work=only, hours=str(window))
    for name, limit in limits:
        if (gpus := limit.ceiling.get(gpu_class)) is not None:
            kind = "limit per user" if limit.per == "user" else "limit"
            work = "" if limit.work() == "work" else limit.work()
            yield Quota(team=name, kind=kind, gpus=gpus, work=work, hours=str(limit.hours or ""))
