"""The route that lists what needs an owner's attention."""

from functools import partial

from fastapi import APIRouter

from muster.server.governance import review
from muster.server.governance.changes import GRANTED
from muster.server.routes import Server, Viewer

router = APIRouter()


@router.get("/quota/review")
async def quota_review(server: Server, caller: Viewer) -> list[review.Finding]:
    """List what is overdue, has no owner, team or namespace, or would not hold."""
    engine = server.engine
    namespaces, activity = await engine.driver.namespaces(), server.activity
    nodes = [view.spec async for view in engine.slices.each(engine.scheduler.each_node())]
    policy, granted = engine.policy, server.quota_requests.in_state(*GRANTED)
    found = [*review.of_ownership(server.policies.written, granted, engine.now())]
    if namespaces is not None:
        found += review.of_namespaces(policy, namespaces)
    elif engine.driver.keeps_jobs:
        text = "Muster may not list namespaces, so it cannot check them against teams."
        found.append(review.Finding(kind="no-team", text=text))
    found += await engine.queries.apart(partial(review.of_capacity, policy, nodes))
    return [*found, *review.of_telemetry(policy, activity.error, activity.unmeasured)]
