"""The route that streams a job's output."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from muster.driver import MOST_PODS_FOLLOWED
from muster.errors import MusterError
from muster.local import logs as local_logs
from muster.server import shapes
from muster.server.history.record import JobRecord
from muster.server.jobs.search import members_of
from muster.server.routes import JobId, Member, Server
from muster.server.service import Service
from muster.server.shapes import about

router = APIRouter(prefix="/jobs")

_BYTES = "application/octet-stream"


class LogQuery(shapes.Request):
    follow: bool = about("Go on until the job has ended.", default=False)
    offset: int = about("Bytes to skip.", default=0, ge=0)


class _Stream(StreamingResponse):
    """Lets go of what it holds however it ends, even if its client hangs up before it begins."""

    def __init__(self, chunks: AsyncIterator[bytes], held: ExitStack) -> None:
        super().__init__(chunks, media_type=_BYTES)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)


@router.get("/{job}/logs", response_class=StreamingResponse)
async def logs(
    server: Server, caller: Member, job: JobId, query: Annotated[LogQuery, Query()]
) -> StreamingResponse:
    """Stream the output of a job of the caller's team. A log that is gone is answered 409."""
    record = (await members_of(server.engine, job))[0]
    caller.must_belong_to(record.spec.team)
    if record.id != job:
        raise MusterError(f"{job} is an array. Name one of its jobs, such as {record.id}.")
    server.engine.decide()
    in_cluster = server.engine.driver.keeps_jobs
    with ExitStack() as held:
        pods = _pods_read(record, query.follow) if in_cluster else 0
        held.enter_context(server.streams.hold(caller.user, pods))
        kept = await server.outputs.of(record) if in_cluster else {}
        try:
            present = _present(server, job, query.follow)
        except MusterError:
            if record.runs:
                raise
            return StreamingResponse([], media_type=_BYTES)  # It never ran, so nothing is missing.
        chunks = _skipping(query.offset, _after(kept, present, record.runs))
        # A refusal can only be sent before the stream begins, so give the driver time to raise one.
        first = asyncio.ensure_future(anext(chunks, b""))
        held.callback(first.cancel)
        await asyncio.wait([first], timeout=1 if query.follow else None)
        if first.done():
            first.result()

        async def stream() -> AsyncIterator[bytes]:
            yield await first
            async for chunk in chunks:
                yield chunk

        return _Stream(stream(), held.pop_all())


def _pods_read(record: JobRecord, follow: bool) -> int:
    """How many pods' logs may be open at once."""
    pods = max(sum(group.pods for group in record.spec.groups), record.spec.max_pods)
    return min(pods, MOST_PODS_FOLLOWED) if follow else 1


def _present(server: Service, job: str, follow: bool) -> AsyncIterator[bytes]:
    """A state folder that came from a single machine still has that machine's logs."""
    earlier = server.state / "logs" / f"{job}.log"
    if server.engine.driver.keeps_jobs and "/" not in job and earlier.exists():
        return local_logs.read(earlier, lambda: False)
    return server.engine.driver.logs(job, follow)


async def _after(
    kept: dict[int, bytes], present: AsyncIterator[bytes], runs: int
) -> AsyncIterator[bytes]:
    for run, output in kept.items():
        yield output.removesuffix(b"\n") + f"\n[Run {run} was stopped here.]\n".encode()
    try:
        async for chunk in present:
            yield chunk
    except MusterError as error:
        if not kept:
            raise
        if runs not in kept:
            yield f"[{error}]\n".encode()


async def _skipping(offset: int, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        if len(chunk) > offset:
            yield chunk[offset:]
        offset = max(offset - len(chunk), 0)
