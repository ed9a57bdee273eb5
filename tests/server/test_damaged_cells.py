"""One damaged cell, of any table, stops nothing else, loses nothing, and is named."""

import asyncio
import shutil
import time

import pytest

from muster.core.api import events
from muster.core.api.lifecycle import JobState
from muster.server.store import damage, tables
from muster.server.store.columns import Json
from tests.server.harness import POLICY, World, embedded, soon, spec
from tests.server.test_damage import run, sql

pytestmark = pytest.mark.anyio

NOT_UTF_8 = "CAST(x'7b2261ff223a317d' AS TEXT)"
GARBAGE = ['\'{"id":"1\'', "'[[1]]'", "'null'", NOT_UTF_8]
ENDED, RUNS, WAITS, FOLLOWS, ARRAY = "12345"
LISTINGS = [
    "/jobs?all=true",
    "/jobs?all=true&collapse=true",
    *(f"/jobs/{job}{part}" for job in (ENDED, RUNS, WAITS) for part in ("", "/why", "/story")),
    "/report?by=class&by=priority",
    "/export",
    "/audit",
    "/tokens",
    "/quota/requests",
    "/bookings",
    "/rightsizing",
    "/slurm/jobs?since=1",
    "/status",
]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(damage, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(damage, "REST", 0)


async def fill(folder):
    async with embedded(folder) as server:
        await server.world.finish(await server.submit(), JobState.FAILED)
        await server.submit(gpus=4, options={"time_limit": "1d"})
        await server.submit(gpus=2, environment={"A": "b"})
        await server.submit(after_ok=[WAITS])
        await server.submit(array="0-1", slurm={"partition": "p"})
        ann = await server.client_for("ann", "owner", "vision")
        (folder / "ann.token").write_text(ann.headers["Authorization"].split()[1])
        booking = {"team": "vision", "gpus": 1, "start": time.time() + 864_000, "reason": "a talk"}
        for path, body in (
            ("/quota/requests", {"team": "vision", "ceiling": {"h100": 8}, "reason": "a paper"}),
            ("/bookings", booking | {"duration": 3600}),
        ):
            assert (answer := await ann.post(path, json=body)).is_success, answer.text
        server.engine.keep("drains", [])
        await server.http.post("/pause", json={"team": "speech"})


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    asyncio.run(fill(folder := tmp_path_factory.mktemp("filled")))
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "state")


async def notes(server):
    return " ".join((await server.get("/status"))["notes"])


@pytest.mark.parametrize("garbage", GARBAGE)
async def test_with_every_json_cell_damaged_a_server_starts_answers_and_names_them(folder, garbage):
    cells = [c for t in tables.metadata.sorted_tables for c in t.c if isinstance(c.type, Json)]
    sql(folder, *(f'UPDATE {cell.table} SET "{cell.name}" = {garbage}' for cell in cells))
    async with embedded(folder) as server:
        for path in LISTINGS:
            assert (answer := await server.http.get(path)).is_success, (path, answer.text)
        named = {"jobs", "submissions", "arrays", "runs", "stories", "nodes", "policies", "audit"}
        named |= {"tokens", "quota_requests", "kept"}
        await soon(lambda: {each.split()[0] for each in server.engine.damage.found} >= named)
        listed = (await server.get("/jobs", all=True))["jobs"]
        assert [job["state"] for job in listed] == ["failed", "running", *["queued"] * 4]
        assert "damaged" in listed[0]["reason"]["text"]
        assert "damaged" in (await server.http.post(f"/jobs/{ENDED}/retry")).text
        assert "more that are damaged" in await notes(server)
        await server.http.post("/resume", json={})
        await server.world.finish(await server.submit(gpus=0))
    run("backup", folder / "copy", "--state", folder)
    run("restore", folder / "copy", "--state", folder, "--replace")


@pytest.mark.parametrize(
    ("table", "column", "garbage"),
    [
        ("jobs", "spec", "'{}'"),
        ("jobs", "facts", "'{\"number\":[]}'"),
        ("jobs", "placement", '\'{"gpu_class":"h100","nodes":[]}\''),
        ("jobs", "state", "'runnjng'"),
        ("jobs", "runs", "'x'"),
        ("submissions", "request", "'{}'"),
    ],
)
async def test_a_job_is_set_aside_until_it_is_mended_and_keeps_its_gpus_and_followers(
    folder, table, column, garbage
):
    def rows(job):
        return f"{table} SET {column} = {{}} WHERE id = '{job}'"

    [(sound,)] = sql(folder, f"SELECT quote({column}) FROM {table} WHERE id = '{WAITS}'")
    sql(folder, *(f"UPDATE {rows(job).replace('{}', garbage)}" for job in (RUNS, WAITS)))
    async with embedded(folder) as server:
        said = await notes(server)
        assert f"Job {RUNS} is set aside" in said and f"Job {WAITS} is set aside" in said
        assert [(run.job, run.run) for run in server.world.restored] == [(RUNS, 1)]
        assert (await server.get("/status"))["classes"][0]["free"] == 0
        server.engine.post(events.PodsGone(RUNS, JobState.SUCCEEDED))
        await soon(lambda: len(server.world.started) == 2)
        assert server.world.started == [f"{ARRAY}_0", f"{ARRAY}_1"]
        assert "set aside" in (await server.get(f"/jobs/{WAITS}/why"))["reason"]["text"]
        assert "set aside" in (await server.http.post(f"/jobs/{WAITS}/hold")).text
        assert f"Job {RUNS} is set aside" not in await notes(server)
    if garbage.startswith("'{"):
        kept = sql(folder, f"SELECT quote({column}) FROM {table} WHERE id IN ('{RUNS}', '{WAITS}')")
        assert kept == [(garbage,)] * 2
    sql(folder, f"UPDATE {rows(WAITS).replace('{}', sound)}")
    async with embedded(folder) as server:
        await server.world.finish(WAITS)
        await server.world.finish(FOLLOWS)
        assert await server.state_of(RUNS) == "succeeded"


async def test_a_running_job_whose_spec_is_lost_keeps_its_place_in_its_array(tmp_path):
    async with embedded(tmp_path) as server:
        await server.submit(array="0-1%1")
        await soon(lambda: server.world.started)
    sql(tmp_path, "UPDATE jobs SET spec = '[]' WHERE id = '1_0'")
    async with embedded(tmp_path) as server:
        assert (await server.get("/jobs/1_1/why"))["reason"]["code"] == "array-limit"
        server.engine.post(events.PodsGone("1_0", JobState.SUCCEEDED))
        await soon(lambda: server.world.started == ["1_1"])


async def test_a_job_that_is_set_aside_can_be_cancelled_and_retried(folder):
    sql(folder, f"UPDATE jobs SET spec = '' WHERE id = '{WAITS}'", "DELETE FROM arrays")
    async with embedded(folder) as server:
        assert f"Job {ARRAY}_1 is set aside" in await notes(server)
        assert b"muster_store_damaged 3" in (await server.http.get("http://m/metrics")).content
        await server.http.post(f"/jobs/{WAITS}/cancel")
        again = (await server.http.post(f"/jobs/{WAITS}/retry")).json()["id"]
        assert server.engine.launch(again).environment == {"A": "b"}


async def test_what_cannot_be_read_of_tokens_requests_and_pauses_errs_on_the_safe_side(folder):
    sql(
        folder,
        "UPDATE tokens SET role = 'onwer'",
        "UPDATE quota_requests SET request = json_set(request, '$.expires', NULL) WHERE id = 2",
        "UPDATE kept SET value = '{\"usage\":[[1]]}'",
    )
    async with embedded(folder) as server:
        token = (folder / "ann.token").read_text()
        assert (await server.client(token).get("/whoami")).status_code == 401
        assert list(server.service.quota_requests.changes) == [1]
        asked = {"team": "vision", "ceiling": {"h100": 9}, "reason": "more"}
        assert (await server.http.post("/quota/requests", json=asked)).json()["id"] == 3
        paused = (await server.get("/status"))["paused"]
        assert paused == [{"team": "", "admission": True, "preemption": True}]
        said = await notes(server)
        assert all(word in said for word in ("opens nothing", "booking", "resume", "drain", "use"))
        entries = (await server.get("/audit", action="damage"))["entries"]
        assert [entry["details"]["text"] for entry in entries] == ['{"usage":[[1]]}'] * 3


async def test_a_cell_that_is_damaged_under_a_running_server_is_named_once_it_is_read(
    tmp_path, database
):
    async with embedded(tmp_path, database=database) as server:
        await server.world.finish(job := await server.submit())
        await server.engine.journal.committed()
        await asyncio.to_thread(sql, tmp_path, "UPDATE runs SET nodes = '7'", address=database)
        assert (await server.get(f"/jobs/{job}/story"))["runs"][0]["nodes"] == []
        await soon(lambda: server.engine.damage.found)
        assert "The nodes of row 1/1 in the database's table runs" in await notes(server)
        await asyncio.to_thread(sql, tmp_path, "UPDATE jobs SET facts = '7'", address=database)
        await server.get("/report")  # Which another process reads.
        await soon(lambda: "jobs 1" in server.engine.damage.found)


async def test_a_damaged_cell_that_only_a_report_reads_is_named(server, tmp_path):
    await server.world.finish(await server.submit())
    await server.engine.journal.committed()
    await asyncio.to_thread(sql, tmp_path, "UPDATE jobs SET facts = '7'")
    assert (await server.get("/report"))["total"]["succeeded"] == 1
    await soon(lambda: server.engine.damage.found)
    assert "The facts of row 1 in the database's table jobs" in await notes(server)


async def test_a_cluster_replaces_the_damaged_record_of_its_job(tmp_path):
    job = spec("vision/train", gpus=8, labels={"project": "asr"}, held=True)

    def world():
        return World(True, 8, found=lambda host: host.post(events.JobSubmitted(job)))

    async with embedded(tmp_path, world()):
        pass
    sql(tmp_path, "UPDATE jobs SET spec = '3'")
    async with embedded(tmp_path, world()) as server:
        [listed] = (await server.get("/jobs", all=True))["jobs"]
        assert listed["labels"] == {"project": "asr"} and "table jobs" in await notes(server)
    assert "asr" in sql(tmp_path, "SELECT spec FROM jobs")[0][0]


async def test_a_job_that_a_change_has_ruled_out_outlasts_a_hold_and_a_restart(tmp_path):
    async with embedded(tmp_path) as server:
        await server.submit(gpus=4)
        job = await server.submit(gpus=4)
        await server.get(f"/jobs/{job}/story")
    for policy, gpus in (POLICY, 2), (POLICY.replace("vision", "robots"), 4):
        async with embedded(tmp_path, World(gpus=gpus), policy=policy) as server:
            for action in "hold", "unhold":
                assert (await server.http.post(f"/jobs/{job}/{action}")).is_success
            assert "rules it out" in (await server.get(f"/jobs/{job}/why"))["notes"][0]
    async with embedded(tmp_path, World(gpus=8)) as server:
        await server.world.finish(job)
