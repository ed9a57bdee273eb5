"""Holds and edits: who may undo them, and jobs that start or end while an array is being held."""

import pytest

from muster.core.api.events import JobSubmitted
from tests.server.harness import World, embedded, soon, spec

pytestmark = pytest.mark.anyio


async def test_only_an_administrator_lifts_an_administrators_hold(tmp_path):
    async with embedded(tmp_path, World(keeps_jobs=True)) as server:
        server.engine.post(JobSubmitted(spec("running", user="ann", gpus=2)))
        server.engine.post(JobSubmitted(spec("waiting", user="ann", gpus=4, interruptible=True)))
        await soon(lambda: server.world.started)
        ann = await server.client_for("ann", "member", "vision")
        await ann.post("/jobs/waiting/hold")
        await server.http.post("/jobs/waiting/hold")
        await server.http.post("/jobs/running/requeue", json={"hold": True})
        for job in "waiting", "running":
            await ann.post(f"/jobs/{job}/hold")
            assert (await ann.post(f"/jobs/{job}/unhold")).status_code == 403
        server.engine.post(JobSubmitted(spec("other", gpus=2)))
        for who, action in (server.http, "unhold"), (ann, "hold"), (ann, "unhold"):
            assert (await who.post(f"/jobs/waiting/{action}")).json() == {"jobs": 1}


async def test_a_job_that_starts_while_its_array_is_being_held_is_not_held(server, monkeypatch):
    await server.submit(array="0-3", gpus=2, options={"interruptible": "true"})

    async def edit(before, after, real=server.world.edit):
        await real(before, after)
        await server.world.finish("1_0")
        await soon(lambda: "1_2" in server.world.started)

    monkeypatch.setattr(server.world, "edit", edit)
    assert (await server.http.post("/jobs/1/hold")).json() == {"jobs": 1}
    assert not (await server.get("/jobs/1_2"))["held"]


async def test_a_job_may_end_while_its_array_is_being_requeued(server, monkeypatch):
    await server.submit(array="0-1")

    async def edit(before, after, real=server.world.edit):
        await real(before, after)
        await server.world.finish("1_1")

    monkeypatch.setattr(server.world, "edit", edit)
    assert (await server.http.post("/jobs/1/requeue", json={"hold": True})).is_success


async def test_an_edit_names_the_default_that_it_replaces(server):
    job = await server.submit(hold=True)
    answer = await server.http.post(f"/jobs/{job}/edit", json={"interruptible": True})
    assert answer.json()["changes"] == {"interruptible": "the team's default to yes"}
