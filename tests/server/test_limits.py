"""Input past a limit is refused with nothing stored, and a flood leaves room for others."""

import asyncio
import json

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from muster.core.api.events import JobSubmitted, PodsGone
from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput
from muster.server import tokens, upkeep
from muster.server.api import allowances, measuring
from muster.server.governance import quota_requests
from muster.server.jobs import submission
from muster.server.routes import drains
from muster.server.scheduling import pacing
from muster.server.store import tables
from tests.server.harness import POLICY, World, embedded, soon, spec
from tests.server.releases import THEN, clock_at

pytestmark = pytest.mark.anyio

JSON = {"content-type": "application/json"}
CLUSTER = POLICY + "kubernetes: {default_image: python, shared_folders: {/home: {claim: home}}}\n"


def limits(text):
    return f"server: {{limits: {{{text}}}}}"


async def rows_in(server, *names):
    await server.engine.journal.committed()
    counts = (sa.select(sa.func.count()).select_from(tables.metadata.tables[n]) for n in names)
    return await server.service.database.read(lambda connection: [*map(connection.scalar, counts)])


def labels(count):
    return ",".join(f"k{n}=v" for n in range(count))


async def test_input_past_a_limit_is_refused_briefly_and_nothing_is_stored(server):
    refused = [
        ("/jobs", {"command": [1] * 200_000}, "125,000 JSON values"),
        ("/jobs", {"command": [""] * 200_000}, "125,000 JSON values"),
        ("/jobs", {"command": [1] * 50_000}, "command.0"),
        ("/jobs", {"command": ["x"] * 100_001}, "100,000 items"),
        ("/jobs", {"command": [[]] * 200}, "100 JSON lists and objects"),
        ("/jobs", {f"k{n}": 1 for n in range(20_000)}, "11,000 JSON keys"),
        ("/jobs", {"x" * 100_000: 1}, "no such field"),
        ("/jobs", {"environment": {f"V{n}": "" for n in range(10_001)}}, "10,000 items"),
        ("/jobs", {"directory": "/" * 5000}, "4,096 characters"),
        ("/jobs", {"settings": {"output": "x" * 5000}}, "4,096 characters"),
        ("/jobs", {"array": "1," * 100_000}, "131,072 characters"),
        ("/jobs", {"array": "0-999", "options": {"labels": labels(5000)}}, "32,768 characters"),
        ("/jobs", {"options": {"labels": labels(257)}}, "256 labels"),
        ("/jobs", {"options": {"booking": "x" * 513}}, "512 characters"),
        ("/jobs", {"after_ok": ["1"] * 1001}, "at most 1,000"),
        ("/jobs/1/edit", {"gpu_class": "x" * 3000}, "2,048 characters"),
        ("/tokens", {"teams": ["vision"] * 1001}, "1,000 items"),
        ("/drain", {"nodes": ["n1"] * 20_001}, "20,000 items"),
        ("/drain", {"nodes": ["n*"] * 101}, "100 patterns"),
        ("/unquarantine", {"nodes": ["n1"] * 20_001}, "20,000 items"),
        ("/pause?" + "a=1&" * 2000, {}, "2,000 parameters"),
        ("/pause?" + "&".join(map(str, range(33))), {}, "32 different parameters"),
        (f"/tokens/{'x' * 50_000}/revoke", {}, "There is no token"),
    ]
    watched = "submissions", "arrays", "jobs", "tokens", "audit"
    before = await rows_in(server, *watched)
    for path, body, words in refused:
        usual = {"team": "vision", "command": ["train"]} if path == "/jobs" else {}
        answer = await server.http.post(path, json=usual | body)
        assert answer.is_client_error and words in answer.text, answer.text[:300]
        assert len(answer.content) < 2100
    for content in b"[" * 100_000, '{"team": "vision"}'.encode("utf-16"):
        assert (await server.http.post("/jobs", content=content, headers=JSON)).is_client_error
    assert await rows_in(server, *watched) == before


async def test_real_use_is_within_the_limits(server):
    environment = {f"MODULE_{n}": '[{"a": "\\\\", "b": [1, 2]}]:' * 20 for n in range(2000)}
    script = "#!/bin/bash\n" + 'echo "${steps[@]}" {a,b}\n' * 2000
    command = ["wc", *(f"shard-{n}.tar" for n in range(50_000))]
    job = await server.submit(
        command=command, script=script, environment=environment, options={"labels": labels(256)}
    )
    launch = server.engine.launch(job)
    assert (launch.script, launch.environment) == (script, environment)


@given(st.lists(st.text('\\",:[]{}é\n')), st.booleans())
def test_what_is_inside_a_text_is_not_counted(texts, ascii_only):
    body = json.dumps(texts, ensure_ascii=ascii_only).encode()
    assert measuring.weigh(body) == len(body) + max(len(texts) - 1, 0) * measuring.VALUE_BYTES
    with pytest.raises(InvalidInput):
        measuring.weigh(json.dumps([*texts, *[[]] * 100]).encode())


async def test_a_large_request_counts_as_several_against_the_rate(tmp_path):
    async with embedded(tmp_path, policy=POLICY + limits("requests_per_second: 0.2")) as server:
        await server.submit(environment={"A": "x" * 3 * 2**20})
        assert (await server.http.get("/whoami")).status_code == 429


async def test_a_user_has_only_so_much_in_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(allowances, "MAX_IN_PROGRESS", 3)
    monkeypatch.setattr(allowances, "LARGEST_AT_ONCE", 1)
    done, begun = asyncio.Event(), []

    async def stalling(size):
        yield b" " * size
        begun.append(size)
        await done.wait()
        yield b"{}"

    async def begin(size):
        task = asyncio.create_task(ann.post("/jobs", content=stalling(size), headers=JSON))
        await soon(lambda: size in begun or task.done())
        return task

    async with embedded(tmp_path) as server:
        ann = await server.client_for("ann", "member", "vision")
        stalled = [await begin(3 * 2**20)]
        assert "4 MiB" in (await (await begin(2 * 2**20))).text
        stalled += [await begin(1), await begin(2)]
        assert "3 requests in progress" in (await ann.get("/whoami")).text
        await server.get("/whoami")
        done.set()
        await asyncio.gather(*stalled)
        assert (await ann.get("/whoami")).status_code == 200


async def test_a_full_queue_refuses_only_those_who_hold_more_than_an_equal_share(tmp_path):
    policy = POLICY + limits("waiting_jobs: 30")
    async with embedded(tmp_path, policy=policy) as server:
        await server.submit(team="speech", array="1-30", gpus=2)
    async with embedded(tmp_path, policy=policy) as server:
        before = await rows_in(server, "jobs", "submissions")
        assert "waiting_jobs" in (await server.try_submit(team="speech", array="1-9")).text
        assert await rows_in(server, "jobs", "submissions") == before
        guaranteed = await server.submit(team="vision", gpus=2)
        await soon(lambda: guaranteed in server.world.started)
        await server.submit(team="vision", array="1-14")
        assert (await server.try_submit(team="vision")).status_code == 409
        colleague = server.client(uid=65534)
        assert (await server.try_submit(colleague, team="speech")).status_code == 201
        await server.http.post("/jobs/1/cancel")
        await server.submit(team="vision", array="1-14")


async def test_a_users_unended_jobs_take_only_so_much_memory(tmp_path):
    policy, large = POLICY + limits("waiting_mib: 1"), {"A": "x" * 400_000}
    async with embedded(tmp_path, policy=policy) as server:
        await server.submit(environment=large, array="1-50", hold=True)
        await server.submit(environment=large, hold=True)
    async with embedded(tmp_path, policy=policy) as server:
        assert "waiting_mib" in (await server.try_submit(environment=large)).text
        assert "waiting_mib" in (await server.try_submit(array="1-40", after_ok=["1"])).text
        nobody = server.client(uid=65534)
        assert (await server.try_submit(nobody, environment=large)).status_code == 201
        await server.http.post("/jobs/1/cancel")
        await server.submit(environment=large)


async def test_a_rejected_array_is_one_job_whose_retry_is_the_array(tmp_path, database):
    async with embedded(tmp_path, database=database) as server:
        for _ in range(2):
            answer = await server.try_submit(array="0-9999", gpus=5, key="once")
            assert (answer.status_code, answer.json()["id"]) == (409, "1")
        assert await rows_in(server, "jobs", "stories", "submissions") == [1, 1, 1]
        assert (await server.try_submit(array="0-2", gpus=5)).json()["id"] == "2"
        assert await server.state_of(await server.submit(after_ok=["2"])) == "cancelled"
    async with embedded(tmp_path, World(gpus=8), database=database) as server:
        assert await server.state_of("1") == "rejected" and not server.world.started
        assert (await server.http.post("/jobs/2/retry")).json()["jobs"] == 3
        stage = (await server.http.post("/jobs/3/retry")).json()["id"]
        assert server.engine.recorder.live[stage].spec.after_ok == ("4_0", "4_1", "4_2")


async def test_the_server_goes_on_while_it_takes_in_an_array(server, monkeypatch):
    monkeypatch.setattr(pacing, "WORK_SECONDS", -1)
    first, live = await server.submit(), server.engine.recorder.live
    await soon(lambda: server.world.started)
    arrived = []

    def watch(event, post=server.engine.post):
        post(event)
        if isinstance(event, JobSubmitted) and event.job.id == "2_5":
            post(PodsGone(first, JobState.SUCCEEDED))
            arrived.append(asyncio.create_task(server.http.post("/jobs/2/cancel")))

    monkeypatch.setattr(server.engine, "post", watch)
    receipt = (await server.try_submit(array="1-60", after_ok=[first])).json()
    assert (receipt["jobs"], receipt["rejected"]) == (60, 0)
    assert (await arrived[0]).json() == {"cancelled": 60}
    await soon(lambda: not live)
    assert server.world.started == [first, "2_1", "2_2", "2_3", "2_4"]


async def test_one_users_requests_on_an_array_go_one_at_a_time(server, monkeypatch):
    await server.submit(array="1-5", hold=True)
    monkeypatch.setattr(pacing, "WORK_SECONDS", -1)
    names = []

    async def edit(before, after, real=server.world.edit):
        names.append(after.name)
        await real(before, after)

    monkeypatch.setattr(server.world, "edit", edit)
    await asyncio.gather(*(server.http.post("/jobs/1/edit", json={"name": n}) for n in "ab"))
    assert "".join(names) in ("aaaaabbbbb", "bbbbbaaaaa")


async def test_a_job_waits_for_only_so_many_others(server, monkeypatch):
    monkeypatch.setattr(submission, "MAX_AWAITED", 5)
    arrays = [await server.submit(array="1-3") for _ in range(2)]
    assert "at most 5" in (await server.try_submit(after_any=arrays, dry_run=True)).text


async def test_what_was_stored_past_the_limits_opens_whole(tmp_path, monkeypatch):
    environment = {f"V{n}": "" for n in range(20_000)}
    async with embedded(tmp_path) as server:
        request = submission.Submission(command=["train"], team="vision", array="0-1", hold=True)
        request.environment, request.options = environment, {"labels": labels(300)}
        with monkeypatch.context() as earlier:
            earlier.setattr("muster.formats.job_options.MAX_LABELS", 300)
            caller = server.service.tokens.caller((tmp_path / "admin.token").read_text().strip())
            await server.service.submitter.submit(request, caller)
    async with embedded(tmp_path, policy=POLICY + limits("waiting_mib: 1")) as server:
        assert (await server.http.post("/jobs/1/edit", json={"priority": "high"})).is_success
        await server.http.post("/jobs/1/unhold")
        assert server.engine.launch("1_1").environment == environment
        await server.world.finish("1_1", JobState.FAILED)
        assert len((await server.get("/jobs/1_1"))["labels"]) == 300
        assert "10,000 items" in (await server.http.post("/jobs/1/retry")).json()["error"]


async def test_tickets_that_nobody_uses_are_limited_and_forgotten(tmp_path, database):
    def cluster(now):
        policy = CLUSTER + limits("waiting_mib: 1")
        return embedded(tmp_path, World(keeps_jobs=True), policy, database, clock_at(now))

    async def ticket(**fields):
        body = {"team": "vision", "command": ["train"], "array": "1-300"} | fields
        return await server.http.post("/jobs/tickets", json=body)

    def create(array, index):
        job = spec(f"{array}-{index}", array=array, submitted=THEN, labels={"a": "shared-label"})
        server.engine.post(JobSubmitted(job))

    async with cluster(THEN) as server:
        used = (await ticket(slurm={"comment": "shared-comment"})).json()["id"]
        assert "never created" in (await ticket()).text
        create(used, 1)
        assert (await ticket()).status_code == 201
    async with cluster(THEN + 1) as server:
        assert "never created" in (await ticket()).text
        create(used, 2)
        assert await rows_in(server, "arrays") == [1]
        assert "shared-" not in str(await server.service.database.rows(tables.jobs.select()))
        for job in (await server.get("/jobs", all=True))["jobs"]:
            assert job["labels"] == {"a": "shared-label"}
            assert job["facts"]["slurm"]["comment"] == "shared-comment"
    async with cluster(THEN + 2 * 86400) as server:
        assert (await ticket()).json()["number"] == 900
        await upkeep.forget_history(server.engine)
        left = await server.service.database.rows(sa.select(tables.submissions.c.id))
        assert sorted(row["id"] for row in left) == [300, 900]


async def test_what_is_kept_for_good_can_be_made_only_so_often(server, monkeypatch):
    monkeypatch.setattr(tokens, "MOST_A_DAY", 2)
    monkeypatch.setattr(quota_requests, "MOST_STEPS_A_DAY", 4)
    monkeypatch.setattr(drains, "MAX_DRAINS", 2)
    nobody, olga = server.client(uid=65534), await server.client_for("olga", "owner", "vision")
    asked = {"team": "vision", "ceiling": {"h100": 8}, "reason": "a deadline"}
    for made in True, True, False:
        assert (await nobody.post("/tokens", json={})).is_success == made
        assert (await server.http.post("/drain", json={"nodes": ["n1"]})).is_success == made
        answer = await olga.post("/quota/requests", json=asked)
        assert answer.is_success == made
        if made:
            withdraw = f"/quota/requests/{answer.json()['id']}/revoke"
            (await olga.post(withdraw, json={"reason": "no"})).raise_for_status()
    assert "within a day" in answer.text
    assert (await server.http.post("/quota/requests", json=asked)).is_success


async def test_a_team_holds_only_so_many_bookings(tmp_path, monkeypatch):
    monkeypatch.setattr(quota_requests, "MOST_STANDING", 2)
    async with embedded(tmp_path, policy="version: 1\nteams: {vision: {}}") as server:
        wish = {"gpus": 1, "duration": 3600}
        answers = [await server.http.post("/bookings", json=wish) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [201, 201, 429]
