"""Routes that take nodes out of use for maintenance, and give them back."""

import math
from dataclasses import replace

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel

from muster.core.api.events import DrainsChanged
from muster.core.api.model import NODE_LEVEL
from muster.core.api.policy.site import Selection, Window
from muster.errors import InvalidInput, MusterError
from muster.formats import values
from muster.server import shapes
from muster.server.routes import Administrator, Server, Viewer
from muster.server.scheduling.engine import Engine
from muster.server.shapes import about

router = APIRouter()

MAX_PATTERNS = 100  # Each is tried on every node.
MAX_DRAINS = 2_000


class NodeChoice(shapes.Request):
    nodes: list[shapes.Name] = shapes.listing(
        "Names, or patterns such as `gpu-1*`.", shapes.MAX_NAMES, default=[]
    )
    domain: dict[shapes.Name, shapes.Name] = about(
        "Such as `rack`: `r1`.", default={}, max_length=64
    )
    reason: shapes.Text = about("For owners and the audit trail.", default="", max_length=200)


class DrainRequest(NodeChoice):
    at: shapes.Name = about(
        "When jobs are stopped: `now`, a duration from now or an RFC 3339 time. "
        "By default none is, and the nodes take no new work from now on.",
        default="",
    )
    duration: shapes.Name = about("By default, until the drain is lifted.", default="")


class Drain(BaseModel):
    source: str = about("`drain`, or `policy` for a window in the policy.")
    nodes: list[str]
    start: float = about("Of its present or next occurrence.")
    end: float | None
    stop_jobs: bool
    reason: str
    jobs: list[str] = about("The jobs that are on its nodes now.")


@router.get("/drains")
async def drains(server: Server, caller: Viewer) -> list[Drain]:
    """Show the drains and maintenance windows that are in force or to come."""
    return await _listing(server.engine)


@router.post("/drain")
async def drain(server: Server, caller: Administrator, request: DrainRequest) -> list[Drain]:
    """Take nodes out of use, now or at a set time. Answer with all drains and windows."""
    engine = server.engine
    now = engine.now()
    at, length = "0" if request.at in ("", "now") else request.at, request.duration
    start = values.parsed("at", lambda text: values.parse_moment(text, now), at)
    duration = values.parsed("duration", values.parse_positive_duration, length) if length else None
    if start < now:
        raise InvalidInput(f"at: {values.quote(request.at)} has passed. To drain now, say `now`.")
    if len(engine.drains()) >= MAX_DRAINS:
        raise MusterError(f"There are {MAX_DRAINS:,} drains. Lift some, or drain by domain.")
    names = _chosen(engine, request)
    window = Window(
        nodes=tuple(names),
        start=start,
        duration=duration,
        stop_jobs=bool(request.at),
        reason=request.reason,
    )
    details = {"reason": request.reason, "at": request.at, "duration": request.duration}
    engine.audit(caller, "drain", ", ".join(names), **details)
    return await _set(engine, (*engine.drains(), window))


@router.post("/undrain")
async def undrain(server: Server, caller: Administrator, request: NodeChoice) -> list[Drain]:
    """Lift every drain of these nodes, begun or not. Windows in the policy stay."""
    engine = server.engine
    before = engine.drains()
    drained = {name for window in before for name in window.nodes}
    # A node that has left the cluster can still be named.
    gone = [name for name in request.nodes if name in drained]
    names = gone if gone and gone == request.nodes else _chosen(engine, request)
    lifted = drained.intersection(names)
    if not lifted:
        raise MusterError("None of those nodes is drained. A window is lifted in the policy.")
    left = [replace(w, nodes=tuple(n for n in w.nodes if n not in lifted)) for w in before]
    engine.audit(caller, "undrain", ", ".join(names), reason=request.reason)
    return await _set(engine, tuple(window for window in left if window.nodes))


def _chosen(engine: Engine, request: NodeChoice) -> list[str]:
    """Drains name their nodes one by one, so that any of them can be given back alone."""
    levels = engine.policy.topology
    if not (request.nodes or request.domain):
        raise InvalidInput("Name the nodes, or a domain such as rack=r1.")
    for level in request.domain:
        if level not in (*levels, NODE_LEVEL):
            raise InvalidInput(values.unknown("level", level, (*levels, NODE_LEVEL)))
    specs = {view.spec.name: view.spec for view in engine.scheduler.nodes()}
    if sum(Selection.is_pattern(name) for name in request.nodes) > MAX_PATTERNS:
        raise InvalidInput(f"nodes: over the limit of {MAX_PATTERNS} patterns.")
    found: dict[str, None] = {}
    for pattern in request.nodes or ["*"]:
        candidates = [specs[pattern]] if pattern in specs else specs.values()
        selection = Selection(nodes=(pattern,), domain=request.domain)
        names = [spec.name for spec in candidates if selection.matches(spec, levels)]
        if not names and request.domain:
            raise InvalidInput(f"No node matches {values.quote(str(selection))}.")
        if not names:
            raise InvalidInput(values.unknown("node", pattern, specs))
        found |= dict.fromkeys(names)
    return list(found)


async def _set(engine: Engine, windows: tuple[Window, ...]) -> list[Drain]:
    engine.post(DrainsChanged(windows))
    engine.keep("drains", msgspec.to_builtins(windows))
    await engine.committed_or_say("That is in force, but a restart would undo it.")
    return await _listing(engine)


async def _listing(engine: Engine) -> list[Drain]:
    engine.decide()
    now, policy = engine.now(), engine.policy
    views = [view async for view in engine.slices.each(engine.scheduler.each_node())]
    listed = []
    sources = {"drain": engine.drains(), "policy": policy.site.maintenance.windows}
    for source, windows in sources.items():
        async for window in engine.slices.each(windows):
            start, end = window.occurrence(now)
            inside = [view for view in views if window.matches(view.spec, policy.topology)]
            if end > now:
                listed.append(
                    Drain(
                        source=source,
                        nodes=[view.spec.name for view in inside] or list(window.nodes),
                        start=start,
                        end=end if end < math.inf else None,
                        stop_jobs=window.stop_jobs,
                        reason=window.reason,
                        jobs=list({job: None for view in inside for job in view.jobs}),
                    )
                )
    return sorted(listed, key=lambda each: each.start)
