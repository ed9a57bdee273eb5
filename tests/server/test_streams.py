"""In a cluster, a stream also costs a connection for each pod that it reads."""

import asyncio

import pytest
from msgspec.structs import replace

from muster import descriptors
from muster.core.api import events
from muster.core.api.model import PodGroup
from tests.server.harness import World, embedded, soon, spec

pytestmark = pytest.mark.anyio


class Endless(World):
    reading = 0

    async def logs(self, job, follow):
        self.reading += 1
        yield b"up"
        if follow:
            await asyncio.Future()


async def test_followers_of_a_gang_count_for_each_of_its_pods(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "limit", lambda: 8 * 12)  # 12 connections for one user.
    async with embedded(tmp_path, world := Endless(keeps_jobs=True)) as server:
        gang = replace(spec("gang"), groups=(PodGroup(pods=4, gpus=1),))
        server.engine.post(events.JobSubmitted(gang))
        follow = "/jobs/gang/logs?follow=true"
        followers = [asyncio.create_task(server.http.get(follow)) for _ in range(2)]
        await soon(lambda: world.reading == 2)
        refused = await server.http.get(follow)
        assert refused.status_code == 429 and "open files" in refused.json()["error"]
        assert (await server.http.get("/jobs/gang/logs")).content == b"up"  # One pod at a time.
        for follower in followers:
            follower.cancel()
        await asyncio.wait(followers)
