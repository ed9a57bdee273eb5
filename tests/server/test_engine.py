import asyncio
import sqlite3
from contextlib import closing, suppress
from itertools import pairwise
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from muster.core.api import events
from muster.core.api.instructions import StartPods, StopPods
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Health, NodeSpec, Placement
from muster.errors import MusterError
from muster.server import upkeep
from muster.server.reading import turns
from muster.server.scheduling.clock import SLEW, Clock
from muster.server.store import tables
from muster.server.store.database import StoreUnavailable
from tests.governance.serving import Calendar
from tests.server.harness import PATIENCE, POLICY, Lease, World, embedded, soon, spec

pytestmark = pytest.mark.anyio

ON_N1 = Placement("h100", ("n1",))


async def test_a_start_is_in_the_database_before_the_driver_hears_of_it(tmp_path):
    stored = []

    class Witness(World):
        def carry_out(self, instructions):
            with closing(sqlite3.connect(tmp_path / "muster.db")) as connection:
                stored.extend(connection.execute("SELECT id, state, runs FROM jobs"))
            super().carry_out(instructions)

    async with embedded(tmp_path, Witness()) as server:
        await server.submit()
        await soon(lambda: server.world.started)
    assert stored == [("1", "starting", 1)]


async def test_a_restart_adopts_running_jobs_and_queues_the_rest_again(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        failed = await server.submit()
        await server.world.finish(failed, JobState.FAILED)
        running = await server.submit(gpus=4, environment={"A": "b"})
        waiting = await server.submit(after_any=[failed], after_ok=[running])
    async with embedded(tmp_path, database=database) as server:
        assert [(run.job, run.run) for run in server.world.restored] == [(running, 1)]
        assert server.engine.launch(running).environment == {"A": "b"}
        assert await server.state_of(waiting) == "queued"
        server.engine.post(events.PodsGone(running, JobState.SUCCEEDED))
        await soon(lambda: server.world.started == [waiting])
        assert await server.submit() == "4"
        assert len((await server.get(f"/jobs/{running}/story"))["runs"]) == 1


async def test_a_requeued_jobs_wait_outlasts_restarts(tmp_path):
    clock = Calendar()
    async with embedded(tmp_path, clock=clock) as server:
        borrower = await server.submit(team="speech", gpus=4, options={"interruptible": "yes"})
        owner = await server.submit(gpus=2)
        await soon(lambda: owner in server.world.started)
    for waited in 600, 1200:
        clock.now += 600
        async with embedded(tmp_path, clock=clock) as server:
            assert (await server.get(f"/jobs/{borrower}"))["waited"] == waited
            assert server.engine.scheduler.job(borrower).past.waited == waited
            metrics = (await server.service.metrics.text.get()).decode()
            assert f'muster_oldest_pending_seconds{{team="speech"}} {waited}' in metrics
    async with embedded(tmp_path, clock=clock) as server:
        clock.now += 600
        server.engine.post(events.PodsGone(owner, JobState.SUCCEEDED))
        await soon(lambda: borrower in server.world.started)
        assert (await server.get(f"/jobs/{borrower}"))["waited"] == 1800


@pytest.mark.parametrize("path", ["/jobs?estimates=true", "/jobs/1_9/why", "/status"])
async def test_the_scheduler_gets_the_loop_between_the_answers_to_a_crowd(
    server, path, monkeypatch
):
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    await server.submit(array="0-9", gpus=4, options={"interruptible": "yes"})
    engine, order = server.engine, []
    decide = engine.decide

    def decide_and_note(**options):
        """Each slice of an answer calls this, which leaves the scheduler something to do."""
        decide(**options)
        if asyncio.current_task() in crowd:
            order.append(asyncio.current_task())
            engine.post(events.PauseChanged())
        else:
            order.append("scheduler")

    crowd = [asyncio.create_task(server.http.get(path)) for _ in range(20)]
    engine.decide = decide_and_note
    assert [answer.status_code for answer in await asyncio.gather(*crowd)] == [200] * 20
    assert set(order) == {*crowd, "scheduler"}
    assert all(one is other or "scheduler" in (one, other) for one, other in pairwise(order))


@pytest.mark.parametrize("action", ["hold", "unhold", "edit"])
async def test_a_repeated_change_is_not_confirmed_while_a_restart_could_undo_it(tmp_path, action):
    async def away(change):
        raise StoreUnavailable("The database is away.")

    async with embedded(tmp_path) as server:
        await server.submit(gpus=4)
        job = await server.submit(hold=action == "unhold")
        with patch.object(server.service.database, "write", away):
            for _ in range(2):
                answer = await server.http.post(f"/jobs/{job}/{action}", json={"name": "new"})
                assert answer.status_code == 503 and "could undo" in answer.text


async def test_a_cancellation_that_was_under_way_outlasts_a_restart(tmp_path):
    class Stubborn(World):
        def carry_out(self, instructions):
            super().carry_out([i for i in instructions if not isinstance(i, StopPods)])

    async with embedded(tmp_path, Stubborn()) as server:
        job = await server.submit()
        await server.http.post(f"/jobs/{job}/cancel")
    async with embedded(tmp_path) as server:
        assert (await server.get(f"/jobs/{job}/wait"))["state"] == "cancelled"
        assert server.world.started == []


async def test_past_use_outlasts_a_restart(tmp_path):
    clock = Clock()
    async with embedded(tmp_path, clock=clock) as server:
        job = await server.submit()
        clock.not_before(clock() + 3600)
        await server.world.finish(job)
    async with embedded(tmp_path, clock=clock) as server:
        shares = {t["team"]: t["recent_share"] for t in (await server.get("/status"))["teams"]}
        assert shares["vision"] == 1


async def test_a_pause_holds_starts_through_a_restart(tmp_path):
    async with embedded(tmp_path) as server:
        await server.http.post("/pause", json={"team": "vision", "reason": "upgrade"})
        held, free = await server.submit(), await server.submit(team="speech")
        assert (await server.http.post("/pause", json={"team": "vison"})).status_code == 400
    async with embedded(tmp_path) as server:
        assert [await server.state_of(job) for job in (held, free)] == ["queued", "running"]
        left = await server.http.post("/resume", json={"team": "vision", "admission": True})
        assert left.json() == [{"team": "vision", "admission": False, "preemption": True}]
        await soon(lambda: held in server.world.started)
        trail = await server.service.database.rows(tables.audit.select().order_by("id"))
        assert [entry["action"] for entry in trail] == ["policy", "pause", "resume"]


async def test_a_team_whose_preemption_is_paused_stops_nobody_but_can_be_stopped(server):
    for team in "vision", "speech":
        await server.http.post("/pause", json={"team": team, "preemption": True})
    borrower = await server.submit(team="speech", gpus=4, options={"interruptible": "yes"})
    owner = await server.submit(gpus=2)
    await soon(lambda: server.engine.recorder.live[borrower].state == "running")
    assert await server.state_of(owner) == "queued"
    await server.http.post("/resume", json={"team": "vision"})
    await soon(lambda: owner in server.world.started)


async def test_a_burst_of_events_is_decided_once(tmp_path):
    async with embedded(tmp_path, World(keeps_jobs=True, gpus=100)) as server:
        batches = []
        server.world.carry_out = batches.append
        for number in range(100):
            server.engine.post(events.JobSubmitted(spec(f"j{number}")))
        await soon(lambda: batches)
        assert [type(order) for order in batches[0]] == [StartPods] * 100


async def test_the_core_is_woken_when_it_asks(server):
    job = await server.submit(options={"time_limit": "0.05"})
    assert (await server.get(f"/jobs/{job}/wait"))["reason"]["code"] == "timeout"


async def test_a_clusters_record_is_reconciled_with_what_is_found(tmp_path):
    jobs = {name: spec(name) for name in ("kept", "done", "gone", "recreated")}

    def found(host):
        assert host.past("kept").runs == 1 and host.past("unknown") is None
        host.post(events.JobAdopted(jobs["kept"], ON_N1, host.now(), host.past("kept")))
        host.ended_meanwhile("done", JobState.SUCCEEDED)
        host.post(events.JobSubmitted(spec("recreated")))

    async with embedded(tmp_path, World(keeps_jobs=True)) as server:
        for job in jobs.values():
            server.engine.post(events.JobSubmitted(job))
        await soon(lambda: len(server.world.started) == 4)
    async with embedded(tmp_path, World(keeps_jobs=True, found=found)) as server:
        await soon(lambda: server.world.started)
        assert [(j["id"], j["state"]) for j in (await server.get("/jobs", all=True))["jobs"]] == [
            ("kept", "running"),
            ("done", "succeeded"),
            ("gone", "cancelled"),
            ("recreated", "cancelled"),
            ("recreated", "running"),
        ]


async def test_an_id_that_is_used_again_at_once_gets_its_own_record(tmp_path):
    async with embedded(tmp_path, World(keeps_jobs=True)) as server:
        server.engine.post(events.JobSubmitted(spec("a")))
        server.engine.post(events.JobCancelled("a"))
        server.engine.post(events.JobSubmitted(spec("a")))
        await soon(lambda: server.world.started)
        listed = (await server.get("/jobs", all=True))["jobs"]
        assert [job["state"] for job in listed] == ["cancelled", "running"]


async def test_a_machines_queue_is_not_thrown_away_by_a_clusters_server(tmp_path):
    async with embedded(tmp_path) as server:
        await server.submit()
    with pytest.raises(MusterError, match="its own --state"):
        async with embedded(tmp_path, World(keeps_jobs=True)):
            pass


async def test_a_leader_that_loses_its_lease_stops(tmp_path):
    lease = Lease()
    with pytest.raises(MusterError, match="lease"):
        async with embedded(tmp_path, World(keeps_jobs=True), lease=lease) as server:
            lease.valid = False
            await asyncio.sleep(PATIENCE)
    assert not server.engine.running


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_step_of_the_machines_clock_is_taken_up_slowly(step):
    times = {"wall": 1e9, "steady": 50.0}
    clock = Clock(lambda: times["wall"], lambda: times["steady"])
    times.update(wall=1e9 + 100 + step, steady=150)
    assert clock() - 1e9 == pytest.approx(100, abs=100 * SLEW + 0.001)
    times.update({name: time + abs(step) / SLEW for name, time in times.items()})
    assert clock() == pytest.approx(times["wall"], abs=0.001)


async def test_time_does_not_run_backwards_across_a_restart(tmp_path):
    async with embedded(tmp_path) as server:
        started = (await server.get(f"/jobs/{await server.submit()}"))["started"]
    async with embedded(tmp_path, clock=Clock(wall=lambda: started - 3600)) as server:
        assert server.engine.now() >= started


async def test_old_history_is_forgotten_and_ids_are_never_reused(tmp_path, database):
    clock, policy = Clock(), POLICY + "server: {retention: {history: 1h}}"
    async with embedded(tmp_path, policy=policy, database=database, clock=clock) as server:
        old, lasting = await server.submit(), await server.submit()
        follower, newest = await server.submit(after_ok=[old, lasting]), await server.submit()
        for job in old, newest:
            await server.world.finish(job)
        await server.engine.journal.committed()
        clock.not_before(clock() + 7200)
        await upkeep.forget_history(server.engine)
        assert (await server.http.get(f"/jobs/{old}")).status_code == 404
        for column in tables.stories.c.job, tables.runs.c.job, tables.submissions.c.id:
            assert not await server.service.database.rows(column.table.select().where(column == 1))
    async with embedded(tmp_path, policy=policy, database=database, clock=clock) as server:
        assert await server.submit() == "5"
        server.engine.post(events.PodsGone(lasting, JobState.SUCCEEDED))
        await soon(lambda: follower in server.world.started)


async def test_an_export_has_the_periods_jobs_runs_and_outages(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        await server.world.finish(await server.submit())
        since = server.engine.now()
        job = await server.submit(options={"priority": "high"})
        await soon(lambda: job in server.world.started)
        node = NodeSpec(name="n1", gpu_class="h100", gpus=4)
        server.engine.post(events.NodeUpdated(replace(node, health=Health.DOWN)))
        await soon(lambda: server.engine.recorder.live[job].state == "queued")
        server.engine.post(events.NodeUpdated(node))
        await soon(lambda: server.world.started.count(job) == 2)
        export = await server.get("/export", since=since)
    [exported], [(name, down, up)] = export["jobs"], export["outages"]
    [(_, stopped), (restarted, end)] = exported["runs"]
    assert (exported["spec"]["id"], name, end) == (job, "n1", None)
    assert down <= stopped <= up <= restarted
    assert export["policy"]["teams"]["vision"] == {"guarantee": {"h100": 2}}
    assert [(node["name"], node["gpus"]) for node in export["nodes"]] == [("n1", 4)]


async def test_a_decision_that_fails_inside_a_request_stops_the_server(tmp_path):
    def broken(now):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        async with embedded(tmp_path) as server:
            server.engine.scheduler.decide = broken
            server.engine.post(events.NodeRemoved("n1"))
            with suppress(ZeroDivisionError):
                server.engine.decide()
            await asyncio.sleep(PATIENCE)
