"""The HTTP routes. Each module here is found by itself, and may have:

- `router`: routes under `/api/v1`. Each takes one of the callers below, which names the least role.
- `public`: a router at the root whose GET routes need no identity, and so must show no data.
"""

from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Path, Request

from muster.server.callers import Caller, Role
from muster.server.errors import Forbidden
from muster.server.jobs.search import own_id
from muster.server.reading.turns import reader
from muster.server.service import Service


class AtLeast:
    def __init__(self, role: Role) -> None:
        self.role = role

    async def __call__(self, request: Request) -> Caller:
        caller: Caller = request.state.caller
        if caller.role < self.role:
            raise Forbidden(
                f"That takes the role {self.role}, and {caller.user} has the role {caller.role}."
            )
        reader.set(caller.user)
        if request.method == "GET":
            await request.app.state.service.engine.slices.turn()
        return caller


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _long_answer(request: Request) -> AsyncIterator[None]:
    reader.set(request.state.caller.user)
    async with request.app.state.service.long_answers.own():
        yield


async def _job_id(
    request: Request, job: Annotated[str, Path(description="A job's or an array's id.")]
) -> str:
    service: Service = request.app.state.service
    await service.submitter.arrival_of(job := unquote(job))
    return await own_id(service.engine, job)


LONG = [Depends(_long_answer)]
"""The `dependencies` of a route whose answer may be long. They last until it has been sent."""
Server = Annotated[Service, Depends(_service)]
JobId = Annotated[str, Depends(_job_id)]
Viewer = Annotated[Caller, Depends(AtLeast(Role.VIEWER))]
Member = Annotated[Caller, Depends(AtLeast(Role.MEMBER))]
Administrator = Annotated[Caller, Depends(AtLeast(Role.ADMINISTRATOR))]


async def _array_turn(request: Request, server: Server, job: JobId) -> AsyncIterator[None]:
    reader.set(request.state.caller.user)
    is_array = job in server.engine.recorder.arrays
    async with server.array_turns.own() if is_array else nullcontext():
        yield


ARRAYS_IN_TURN = [Depends(_array_turn)]
"""For a route that works on each job of an array: a user's such requests go one at a time."""
