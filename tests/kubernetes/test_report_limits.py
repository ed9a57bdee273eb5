"""Anyone who reaches the webhook can send a checkpoint report, so each may hold only so much."""

import asyncio

import pytest
from aiohttp import test_utils, web

from muster.kubernetes import checkpoints
from tests.server.harness import soon


class SlowCluster:
    def __init__(self):
        self.asked, self.back = 0, asyncio.Event()

    async def json(self, *_, **__):
        self.asked += 1
        await self.back.wait()
        return {}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
async def test_reports_are_limited_in_size_and_number(monkeypatch, anyio_backend):
    monkeypatch.setattr(checkpoints, "_MOST_WAITING", 2)
    cluster, app = SlowCluster(), web.Application(client_max_size=2**23)
    app.router.add_post("/", checkpoints.CheckpointReports(cluster, lambda: ()).answer)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:

        async def report(body):
            return (await client.post("/", data=body)).status

        assert [await report(body) for body in (b"x" * 20_000, b"\xff")] == [400, 400]
        waiting = [asyncio.create_task(report(b"token")) for _ in range(2)]
        await soon(lambda: cluster.asked == 2)
        assert await report(b"token") == 429
        cluster.back.set()
        assert [*await asyncio.gather(*waiting), await report(b"token")] == [403] * 3
