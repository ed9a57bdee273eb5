"""The route that recommends smaller requests."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.errors import InvalidInput
from muster.formats.values import unknown
from muster.server import shapes
from muster.server.jobs.rightsizer import recommendations
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.shapes import about

router = APIRouter()


class Recommendation(BaseModel):
    team: str
    user: str
    name: str = about("The jobs' name, without a serial number.")
    pods: int
    runs: int = about("The measured runs that it rests on.")
    asked: dict[str, int | None] = about("`gpus`, `cpu_millis` and `memory_bytes` of each pod.")
    used: dict[str, int | None] = about("The highest use, or null if too few runs were measured.")
    recommended: dict[str, int | None]
    applied: bool = about("Whether the team has chosen to have recommendations applied.")


class RightsizingFilter(shapes.Request):
    team: shapes.Name = about("By default, all.", default="")


@router.get("/rightsizing", response_model=list[Recommendation], dependencies=LONG)
async def rightsizing(
    server: Server, caller: Viewer, query: Annotated[RightsizingFilter, Query()]
) -> Response:
    """List work that has been asking for more than it uses."""
    policy, team = server.engine.policy, query.team
    if team and team not in policy.teams:
        raise InvalidInput(unknown("team", team, policy.teams))
    found = await recommendations(server.engine, (team,) if team else ())
    listed = [
        Recommendation(
            team=work.team,
            user=work.user,
            name=work.name,
            pods=work.pods,
            asked=work.asked._asdict(),
            runs=advice.runs,
            used=advice.used._asdict(),
            recommended=advice.size._asdict(),
            applied=work.team in policy.rightsizing.apply,
        )
        async for work, advice in server.engine.slices.each(sorted(found.items()))
    ]
    return await answers.latest(server.engine.slices, listed)
