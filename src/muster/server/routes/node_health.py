"""Routes that show faulty nodes, and release them from quarantine."""

import msgspec
from fastapi import APIRouter
from pydantic import BaseModel

from muster.core.api.health import NodeReleased
from muster.errors import MusterError
from muster.formats import values
from muster.server import shapes
from muster.server.routes import Administrator, Server, Viewer
from muster.server.scheduling.engine import Engine
from muster.server.shapes import about

router = APIRouter()


class NodeHealth(BaseModel):
    node: str
    gpu_class: str
    gpus: int
    unhealthy_gpus: int
    faults: list[str] = about("Those that stand now.")
    last_fault: str
    last_fault_at: float | None
    quarantined: bool
    outlook: str = about("What will end its quarantine.")


class Release(shapes.Request):
    nodes: list[shapes.Name] = shapes.listing("Their names.", shapes.MAX_NAMES, min_length=1)
    reason: shapes.Text = about("For the audit trail.", default="", max_length=200)


@router.get("/node-health")
async def node_health(server: Server, caller: Viewer) -> list[NodeHealth]:
    """Show the nodes that are faulty, in quarantine or lately repaired."""
    return _listing(server.engine)


@router.post("/unquarantine")
async def unquarantine(server: Server, caller: Administrator, request: Release) -> list[NodeHealth]:
    """End the quarantine of these nodes. Only a new fault puts one back."""
    engine = server.engine
    held = {each.node for each in _listing(engine) if each.quarantined}
    for name in request.nodes:
        if name not in held:
            hint = values.did_you_mean(name, held)
            raise MusterError(f"Node {values.quote(name)} is not in quarantine.{hint}")
    for name in dict.fromkeys(request.nodes):
        engine.post(NodeReleased(name))
        engine.audit(caller, "unquarantine", name, reason=request.reason)
    engine.decide()
    engine.remember()
    await engine.committed_or_say("That is in force, but a restart would undo it.")
    return _listing(engine)


def _listing(engine: Engine) -> list[NodeHealth]:
    engine.decide()
    return [
        NodeHealth(**each) for each in msgspec.to_builtins(engine.scheduler.health(engine.now()))
    ]
