import asyncio

import pytest

from muster.core.api.events import JobSubmitted
from muster.core.api.lifecycle import JobState
from tests.server.harness import POLICY, World, embedded, soon, spec

pytestmark = pytest.mark.anyio


async def ids(server, **query):
    return [job["id"] for job in (await server.get("/jobs", **query))["jobs"]]


async def test_a_jobs_story_tells_of_its_wait_its_recall_and_its_end(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        borrower = await server.submit(team="speech", gpus=4, options={"interruptible": "yes"})
        await server.get(f"/jobs/{borrower}/wait", until="started")
        owner = await server.submit(gpus=2)
        await soon(lambda: owner in server.world.started)
        await server.get(f"/jobs/{borrower}/story")
        await server.world.finish(owner)
        await soon(lambda: server.world.started.count(borrower) == 2)
        await server.world.finish(borrower)
        told = await server.get(f"/jobs/{borrower}/story")
    happened = [line["event"] for line in told["story"]]
    assert [event for event in happened if event != "wait"] == [
        *("submit", "start", "notice", "stop", "requeue", "start", "succeeded")
    ]
    assert "wait" in happened[happened.index("requeue") :]
    assert all(line["text"].endswith(".") for line in told["story"])
    assert [(run["tier"], run["outcome"]) for run in told["runs"]] == [
        ("borrowed", "queued"),
        ("borrowed", "succeeded"),
    ]
    assert told["job"]["runs"] == 2 and told["job"]["command"] == ["train"]


async def test_a_waiting_job_has_a_reason_with_numbers(server):
    await server.submit(gpus=4, options={"time_limit": "1h"})
    waiting = await server.submit(gpus=3)
    why = await server.get(f"/jobs/{waiting}/why")
    assert why["state"] == "queued" and why["reason"]["details"]
    [_, row] = (await server.get("/jobs", estimates=True))["jobs"]
    assert row["reason"]["code"] == why["reason"]["code"]
    assert row["estimate"]["likely"] > server.engine.now()


async def test_an_impossible_job_is_refused_and_recorded(server):
    answer = await server.try_submit(gpus=5)
    assert answer.status_code == 409 and "5 h100" in answer.json()["error"]
    assert await server.state_of(answer.json()["id"]) == "rejected"


async def test_a_dry_run_submits_nothing(server):
    assert (await server.try_submit(dry_run=True, gpus=5)).json()["rejected"]
    assert not (await server.try_submit(dry_run=True)).json()["rejected"]
    assert await ids(server, all=True) == []


async def test_a_repeated_request_makes_one_job(server):
    answers = await asyncio.gather(*(server.submit(key="k", array="0-2") for _ in range(3)))
    assert answers == ["1", "1", "1"]
    assert await ids(server, all=True) == ["1_0", "1_1", "1_2"]


async def test_an_array_is_one_row_and_is_cancelled_and_retried_whole(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        array = await server.submit(array="0-5%2")
        await server.world.finish(f"{array}_0")
        await server.world.finish(f"{array}_1", JobState.FAILED)
        await server.world.finish(f"{array}_2")
        await soon(lambda: f"{array}_4" in server.world.started)
        for query in {}, {"all": True}:
            [row] = (await server.get("/jobs", collapse=True, **query))["jobs"]
            assert (row["id"], row["state"], row["ended"]) == (array, "running", None)
            assert row["counts"] == {"succeeded": 2, "failed": 1, "running": 2, "queued": 1}
        assert (await server.http.post(f"/jobs/{array}/cancel")).json() == {"cancelled": 3}
        assert (await server.get(f"/jobs/{array}/wait"))["state"] == "failed"
        assert f"{array}_5" not in server.world.started
        again = (await server.http.post(f"/jobs/{array}/retry")).json()["id"]
        assert await ids(server) == [f"{again}_{index}" for index in (1, 3, 4, 5)]
        assert server.engine.launch(f"{again}_3").array_index == 3


async def test_a_job_waits_for_a_whole_array_and_not_for_what_has_ended(server):
    array = await server.submit(array="1-2")
    await server.world.finish(f"{array}_1")
    after = await server.submit(after_ok=[array])
    assert await server.state_of(after) == "queued"
    await server.world.finish(f"{array}_2")
    await server.world.finish(after, JobState.FAILED)
    assert await server.state_of(await server.submit(after_ok=[after])) == "cancelled"
    await server.world.finish(await server.submit(after_any=[after]))


async def test_jobs_are_filtered_and_paged(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        for team in "vision", "speech", "vision", "speech", "vision":
            await server.submit(team=team, gpus=0, name=f"of-{team}")
        await server.world.finish("1")
        assert await ids(server, team="vision") == ["3", "5"]
        assert await ids(server, name="of-vision", all=True, newest=True) == ["5", "3", "1"]
        assert await ids(server, state="succeeded") == ["1"]
        assert await ids(server, user="someone-else") == []
        for query, expected in ({}, ["2", "3", "4", "5"]), ({"all": True}, list("12345")):
            seen, cursor = [], {}
            while True:
                page = await server.get("/jobs", limit=2, **query, **cursor)
                seen += [job["id"] for job in page["jobs"]]
                if not page["next"]:
                    break
                cursor = {"after": page["next"]}
            assert seen == expected


async def test_logs_resume_from_an_offset(server):
    job = await server.submit()
    assert (await server.http.get(f"/jobs/{job}/logs?offset=8")).text == f"f {job}"


async def test_bad_input_is_refused_with_its_cause_and_makes_no_job(server):
    for fields, cause in [
        ({"command": []}, "needs a command"),
        ({"command": "train"}, "command"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"environment": {"A=B": "c"}}, "="),
        ({"gpus": -1}, "gpus"),
        ({"gpus": 1.5}, "whole GPUs"),
        ({"gpu": 1}, "no such field"),
        ({"team": ""}, "--team: one of vision, speech"),
        ({"options": {"priorty": "high"}}, "Did you mean '--priority'"),
        ({"options": {"time_limit": "soon"}}, "--time-limit"),
        ({"options": {"user": "root"}}, "--user"),
        ({"options": {"array": "1"}}, "field of the request"),
        ({"memory": "lots"}, "--memory"),
        ({"array": "0-999999999"}, "limit"),
        ({"after_ok": ["99"]}, "no job '99'"),
    ]:
        answer = await server.try_submit(**fields)
        assert (answer.status_code, cause in answer.json()["error"]) == (400, True), answer.text
    json = {"content-type": "application/json"}
    for body in b"{", b"[" * 100_000, b"\xff", b'{"gpus": NaN}', b'{"name": "\\ud800"}', b"[]":
        answer = await server.http.post("/jobs", content=body, headers=json)
        assert answer.status_code == 400 and answer.json()["error"]
    for path in "/jobs?limit=0", "/jobs?state=asleep", "/jobs?teem=a", "/jobs/1/wait?timeout=nan":
        assert (await server.http.get(path)).status_code == 400
    assert (await server.http.get("/jobs/%00%ff")).status_code == 404
    assert await ids(server, all=True) == []


async def test_a_command_that_is_not_utf8_is_kept_exactly(tmp_path, database):
    body = b'{"team": "vision", "command": ["cat", "\\udcff"], "directory": "/\\udcfe"}'
    async with embedded(tmp_path, database=database) as server:
        await server.http.post("/jobs", content=body, headers={"content-type": "application/json"})
    async with embedded(tmp_path, database=database) as server:
        assert server.engine.launch("1").command == ("cat", "\udcff")
        assert (await server.get("/jobs/1"))["command"] == ["cat", "\\udcff"]


async def test_the_queue_has_a_limit(tmp_path):
    async with embedded(tmp_path, policy=POLICY + "server: {limits: {waiting_jobs: 5}}") as server:
        await server.submit(array="1-5")
        assert "waiting_jobs" in (await server.try_submit()).text


async def test_a_cluster_takes_no_submissions_and_its_ids_may_hold_slashes(tmp_path):
    async with embedded(tmp_path, World(keeps_jobs=True)) as server:
        assert "kubectl" in (await server.try_submit()).text
        server.engine.post(JobSubmitted(spec("vision/why")))
        assert (await server.get("/jobs/vision%2Fwhy"))["id"] == "vision/why"
        assert (await server.get("/jobs/vision%2Fwhy/why"))["id"] == "vision/why"


async def test_a_misspelt_parameter_is_never_ignored(server):
    job = await server.submit()
    for path in "/jobs", f"/jobs/{job}/wait", f"/jobs/{job}/logs", "/rightsizing", "/audit":
        answer = await server.http.get(path, params={"tiemout": 0})
        assert answer.json() == {"error": "tiemout: there is no such field."}
