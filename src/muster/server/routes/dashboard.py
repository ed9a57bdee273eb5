"""Routes for the dashboard alone. They change with it, so the API's reference leaves them out."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from muster.server import shapes
from muster.server.dashboard.assets import asset
from muster.server.dashboard.timeline import maintenance, reservations
from muster.server.dashboard.usage import read_usage
from muster.server.governance.authority import interest, may
from muster.server.governance.changes import OPEN
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer

router = APIRouter(prefix="/dashboard", include_in_schema=False)
public = APIRouter(include_in_schema=False)

DECIDED_SHOWN = 20


@public.get("/")
async def page(request: Request) -> Response:
    """Give the dashboard's page, which asks for a token."""
    return asset("index.html", request)


@public.get("/dashboard/{name}")
async def file(name: str, request: Request) -> Response:
    """Give one of the dashboard's scripts or style sheets."""
    return asset(name, request)


@router.get("/map")
async def cluster_map(server: Server, caller: Viewer) -> Response:
    """Show every node that has GPUs, with whose work is on it."""
    return answers.send(await server.cluster_map.get())


@router.get("/usage")
async def usage(
    server: Server,
    caller: Viewer,
    gpu_class: shapes.Name,
    seconds: Annotated[float, Query(ge=60, le=400 * 86400)],
) -> dict[str, Any]:
    """Show each team's use of a class over the last `seconds`."""
    now = server.engine.now()
    return await server.engine.queries.fetch(partial(read_usage, gpu_class, now - seconds, now))


@router.get("/timeline")
async def timeline(server: Server, caller: Viewer) -> dict[str, Any]:
    """Show the reservations and the maintenance. Bookings come with the status."""
    windows = await maintenance(server.engine)
    return {"reservations": reservations(server.engine), "maintenance": windows}


@router.get("/requests", dependencies=LONG)
async def requests(server: Server, caller: Viewer) -> Response:
    """Show open quota requests, with whether the caller may decide each, and the latest others."""
    quota, policy = server.quota_requests, server.engine.policy
    decided = [change for change in quota.changes.values() if change.state not in OPEN]
    decided.sort(key=lambda change: -change.history[-1].time)
    shown = (
        change.model_dump()
        | {
            "interest": interest(caller, change, policy),
            "may_decide": may(caller, "approve", change.team, policy),
        }
        for change in quota.in_state(*OPEN)
    )
    slices, latest = server.engine.slices, decided[:DECIDED_SHOWN]
    return answers.send(await answers.listing(slices, "open", shown, decided=latest))
