"""A job's output, from its pods, and the end of it from pods that are about to be deleted."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress

from muster import polling
from muster.driver import MOST_PODS_FOLLOWED
from muster.formats.kubernetes.objects import Pod
from muster.formats.kubernetes.requests import GPU_RESOURCE
from muster.kubernetes.connection.api import Api, ApiError
from muster.kubernetes.state.tracked import Member, Tracked
from muster.kubernetes.writing.writes import pod_path

KEPT_BYTES = 2**18  # Of one run, shared between its first pods.
_KEPT_PODS = 16
_KEPT_LINES = 4096
_DRAIN_SECONDS = 2
_LONGEST_LINE = 2**16
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


async def job_logs(api: Api, tracked: Tracked, follow: bool) -> AsyncIterator[bytes]:
    """With several pods, each line begins with its pod's name."""
    shown: set[Member] = set()
    chunks: asyncio.Queue[bytes] = asyncio.Queue(64)
    readers: list[asyncio.Task[None]] = []

    async def read(members: list[Member], named: bool) -> None:
        for member in members:
            try:
                async for chunk in _pod_log(api, member, named, follow=str(follow).lower()):
                    await chunks.put(chunk)
            except ApiError as error:
                await chunks.put(_prefix(member) + f"The log cannot be read. {error}\n".encode())

    try:
        while True:
            finished = tracked.over or tracked.rejected or not follow
            started = [member for member in _started(tracked) if member not in shown]
            shown.update(started)
            named = len(shown) > 1 or _is_gang(tracked)
            readers = [reader for reader in readers if not reader.done()]
            if len(started) > (room := max(0, MOST_PODS_FOLLOWED - len(readers))):
                yield f"[{len(started) - room} more pods: use kubectl logs]\n".encode()
                started = started[:room]
            batches = [[member] for member in started] if follow else [started] * bool(started)
            readers += [asyncio.create_task(read(batch, named)) for batch in batches]
            if finished and not readers and chunks.empty():
                return
            if chunks.empty():
                await polling.pause()
            while not chunks.empty():
                yield chunks.get_nowait()
    finally:
        for reader in readers:
            reader.cancel()


async def last_output(
    api: Api, tracked: Tracked, exists: Callable[[str], bool]
) -> AsyncIterator[bytes]:
    """Follow a run that is being stopped, and yield the end of each pod's log once it is gone."""
    members = [member for member in _started(tracked) if not member.pod.finished][:_KEPT_PODS]

    async def until_gone(member: Member) -> bytes:
        tail, size = bytearray(), KEPT_BYTES // len(members)
        reading = asyncio.create_task(_read_tail(api, member, _is_gang(tracked), tail, size))
        try:
            while exists(member.pod.metadata.uid):
                if member.pod.finished and not member.leaving:
                    return b""  # It ended by itself first, so it stays, and its log with it.
                await asyncio.sleep(0.2)
            await asyncio.wait([reading], timeout=_DRAIN_SECONDS)
            return bytes(tail)
        finally:
            reading.cancel()

    waits = [asyncio.create_task(until_gone(member)) for member in members]
    try:
        for wait in asyncio.as_completed(waits):
            if output := await wait:
                yield output
    finally:
        for task in waits:
            task.cancel()


async def _read_tail(api: Api, member: Member, named: bool, tail: bytearray, size: int) -> None:
    with suppress(ApiError):  # Its node may be why it is being stopped.
        async for chunk in _pod_log(api, member, named, follow="true", tailLines=_KEPT_LINES):
            tail += chunk
            if (excess := len(tail) - size) > 0:
                # Up to the start of a line, unless that would leave nothing.
                del tail[: max(excess, tail.find(b"\n", excess - 1, -1) + 1)]


async def _pod_log(
    api: Api, member: Member, named: bool, **options: str | int
) -> AsyncIterator[bytes]:
    metadata = member.pod.metadata
    container = main_container(member.pod)
    query, prefix, rest = {"container": container, **options}, _prefix(member), b""
    failure = None
    try:
        async with aclosing(api.stream(f"{pod_path(metadata)}/log", query)) as stream:
            async for chunk in stream:
                if named:
                    *lines, rest = (rest + chunk).split(b"\n")
                    if len(rest) > _LONGEST_LINE:
                        lines, rest = [*lines, rest], b""
                    chunk = b"".join(prefix + line + b"\n" for line in lines)
                if chunk:
                    yield chunk
    except ApiError as error:
        failure = error
    if rest:
        yield prefix + rest + b"\n"
    if failure:
        raise failure


def main_container(pod: Pod) -> str:
    """An injected proxy can be the first, so the one with GPUs is a better guess."""
    containers = pod.spec.containers
    with_gpus = (
        c
        for c in containers
        if c.resources and any(map(GPU_RESOURCE.fullmatch, c.resources.limits))
    )
    return pod.metadata.annotations.get(_DEFAULT_CONTAINER) or next(with_gpus, containers[0]).name


def _started(tracked: Tracked) -> list[Member]:
    """In order of rank, as far as their names tell it."""
    started = (member for member in tracked.members if member.pod.phase != "Pending")
    return sorted(started, key=lambda m: (len(m.pod.metadata.name), m.pod.metadata.name))


def _is_gang(tracked: Tracked) -> bool:
    return sum(group.pods for group in tracked.workload.groups) > 1


def _prefix(member: Member) -> bytes:
    return f"[{member.pod.metadata.name}] ".encode()
