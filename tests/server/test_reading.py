"""Reads are answered in slices and in other processes, within bounds, and each user in turn."""

import asyncio
import gc
import os
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from muster.errors import InvalidInput, MusterError
from muster.server.garbage import Freezer
from muster.server.reading import answers, turns, workers
from muster.server.routes import jobs as job_routes
from tests.server.harness import POLICY, Process, World, embedded, eventually, soon

pytestmark = pytest.mark.anyio


@pytest.fixture
def as_if_many(monkeypatch):
    """Has a few jobs treated as a great many are, with a new slice for each item."""

    def begin():
        monkeypatch.setattr(turns, "FEW_JOBS", 0)
        monkeypatch.setattr(turns, "SLICE_SECONDS", 0)

    return begin


async def pages(server, path, name="jobs", **query):
    found = [await server.get(path, **query)]
    while found[-1]["next"]:
        found.append(await server.get(path, **query, after=found[-1]["next"]))
    return [page[name] for page in found]


async def test_a_page_of_a_large_array_with_a_long_command_is_cut_by_its_size(server):
    command = ["train", "x" * 50_000]
    await server.submit(array="0-999", command=command, hold=True)
    answer = await server.http.get("/jobs", params={"limit": 10_000})
    assert answers.PAGE_BYTES <= len(answer.content) < answers.PAGE_BYTES + 60_000
    page = answer.json()
    assert all(job["command"] == command for job in page["jobs"])
    following = await server.get("/jobs", limit=1, after=page["next"])
    assert following["jobs"][0]["array_index"] == len(page["jobs"])


async def test_pages_that_are_cut_short_lose_nothing(tmp_path, database, monkeypatch):
    async with embedded(tmp_path, database=database) as server:
        commands = [["train", "x" * size] for size in (1, 20_000, 2, 20_000, 20_000, 3)]
        for command in commands:
            await server.submit(command=command, hold=True)
        for job in "1235":
            await server.http.post(f"/jobs/{job}/cancel")
        [trail] = await pages(server, "/audit", "entries")
        monkeypatch.setattr(answers, "PAGE_BYTES", 15_000)
        listed = await pages(server, "/jobs", all=True)
        assert [[job["id"] for job in page] for page in listed] == [[*"12"], [*"34"], ["5"], ["6"]]
        assert [job["command"] for page in listed for job in page] == commands
        for_slurm = await pages(server, "/slurm/jobs", since=0)
        assert [[job["id"] for job in page] for page in for_slurm] == [
            [job["id"] for job in page] for page in listed
        ]
        monkeypatch.setattr(answers, "PAGE_BYTES", 1)
        assert await pages(server, "/audit", "entries") == [*([entry] for entry in trail), []]


async def test_a_list_without_pages_keeps_its_latest_entries_and_says_so(server, monkeypatch):
    for user in "ann", "bob", "cy":
        await server.client_for(user)
    whole = await server.get("/tokens")
    monkeypatch.setattr(answers, "PAGE_BYTES", 1)
    answer = await server.http.get("/tokens")
    assert answer.json() == whole[-1:]
    assert f"first {len(whole) - 1} entries are left out" in answer.headers["Muster-Warning"]


async def test_a_very_long_story_keeps_its_latest_steps(server, monkeypatch):
    job = await server.submit(hold=True)
    for name in "abcd":
        await server.http.post(f"/jobs/{job}/edit", json={"name": name})
    whole = (await server.get(f"/jobs/{job}/story"))["story"]
    monkeypatch.setattr(job_routes, "LONGEST_STORY", 2)
    first, gap, *rest = (await server.get(f"/jobs/{job}/story"))["story"]
    assert (first, gap["event"], rest) == (whole[0], "omitted", whole[-2:])


def test_a_report_that_is_too_large_is_refused_before_it_is_finished(monkeypatch):
    monkeypatch.setattr(answers, "REPORT_BYTES", 1000)
    with pytest.raises(InvalidInput, match="shorter period"):
        answers.whole("rows", iter(lambda: "without end", None))


async def test_an_arrays_first_job_answers_for_it_after_an_edit(server):
    await server.submit(array="0-2", hold=True)
    await server.http.post("/jobs/1_0/edit", json={"name": "first"})
    assert (await server.get("/jobs/1/why"))["id"] == "1_0"


async def test_charts_are_read_while_the_database_cannot_be_written(server, monkeypatch):
    monkeypatch.setattr(type(server.engine.journal), "error", "The disk is full.")
    await server.get("/dashboard/usage", gpu_class="h100", seconds=3600)


async def test_only_a_star_is_special_in_a_name(tmp_path, database):
    names = ["a_b", "a%b", "a?b", "a[b]", "a/b", "a\\b", "axb", "AXB"]
    async with embedded(tmp_path, database=database) as server:
        for name in names:
            await server.submit(name=name, hold=True)
        for ended_too in False, True:
            for name in names:
                found = await server.get("/jobs", all=ended_too, name=f"*{name}*")
                assert [job["name"] for job in found["jobs"]] == [name]


async def test_answers_in_slices_are_those_that_are_made_in_one_piece(tmp_path, as_if_many):
    async def everything():
        paths = "/status /nodes /slurm /dashboard/map /jobs/1 /jobs/1/why /jobs/3/why".split()  # noqa: SIM905
        found = [await server.get(path) for path in paths]
        for query in {}, {"all": True}, {"collapse": True}, {"collapse": True, "newest": True}:
            found.append(await pages(server, "/jobs", estimates=True, limit=2, **query))
        return [*found, (await server.try_submit(dry_run=True, gpus=2)).json()]

    async with embedded(tmp_path, clock=lambda: 1e9) as server:
        await server.submit(array="0-5", gpus=2)
        await server.submit(team="speech", options={"priority": "high"})
        await server.submit(after_ok=["1"])
        await server.world.finish("1_0")
        await soon(lambda: server.world.started[2:])
        server.engine.decide()
        await server.engine.journal.committed()
        in_one_piece = await everything()
        assert in_one_piece[-1]["estimate"] and in_one_piece[-1]["ahead"]
        as_if_many()
        assert await everything() == in_one_piece


async def test_a_long_queue_is_played_once_for_many_questions(server, as_if_many, monkeypatch):
    await server.submit(array="0-19", gpus=2)
    as_if_many()
    scheduler, plays = server.engine.scheduler, []
    play = scheduler.play
    monkeypatch.setattr(scheduler, "play", lambda *given: plays.append(1) or play(*given))
    monkeypatch.setattr("muster.server.reading.reused.REST_FACTOR", 1e9)
    monkeypatch.setattr("muster.server.reading.reused.LONGEST_SECONDS", 1e9)
    await server.get("/jobs/1_9/story", estimates=False)
    assert not plays
    whys = await asyncio.gather(*(server.get(f"/jobs/1_{n}/why") for n in range(10, 20)))
    assert [why["ahead"] for why in whys] == list(range(8, 18))
    listed = await server.get("/jobs", state="queued", estimates=True)
    assert all(job["estimate"] for job in [*whys, *listed["jobs"]]) and len(plays) == 1
    await server.http.post("/jobs/1_19/hold")
    assert (await server.get("/jobs/1_19"))["estimate"] is None
    newcomer = await server.get(f"/jobs/{await server.submit(gpus=2)}/why")
    assert newcomer["estimate"]["likely"] > whys[0]["estimate"]["likely"] and len(plays) == 2


async def test_one_users_stuck_queries_hold_up_no_submission_and_nobody_else(server, monkeypatch):
    await server.submit()
    greedy, stuck, free = await server.client_for("greedy"), [], threading.Event()
    read = server.service.database.read

    async def slow_for_one(query):
        if turns.reader.get() == "greedy":
            stuck.append(query)
            await read(lambda connection: free.wait())
        return await read(query)

    monkeypatch.setattr(server.service.database, "read", slow_for_one)
    paths = ["/jobs?all=true", "/report", "/jobs/1/story", "/jobs/404"] * 5
    crowd = [asyncio.create_task(greedy.get(path)) for path in paths]
    try:
        await soon(lambda: stuck)
        async with asyncio.timeout(60):
            await server.submit(key="looked up in the database")
            assert len((await server.get("/jobs", all=True))["jobs"]) == 2
            assert (await server.get("/report"))["total"]["submitted"] == 2
    finally:
        free.set()
    assert [each.status_code for each in await asyncio.gather(*crowd)] == [200, 200, 200, 404] * 5


async def test_users_take_slices_in_turn_however_many_requests_each_has():
    slices, order = turns.Slices(lambda: 0), []

    async def read(user):
        turns.reader.set(user)
        slices._ends = 0  # Or it might share the slice of the one before.
        await slices.turn()
        slices._ends = 0
        order.append(user)

    await asyncio.gather(*map(read, ["greedy"] * 10 + ["modest"]))
    assert order.index("modest") <= 2


async def test_reads_go_on_while_submissions_never_let_up(as_if_many):
    as_if_many()
    slices = turns.Slices(lambda: 1)
    with slices.giving_way():
        assert [item async for item in slices.each(range(5))] == [0, 1, 2, 3, 4]


async def test_a_long_pass_costs_no_request_and_goes_on_beside_submissions(
    server, as_if_many, monkeypatch
):
    await server.submit()
    as_if_many()
    engine, decisions = server.engine, []
    engine.on_decision = decisions.append
    monkeypatch.setattr(type(engine.scheduler), "next_wakeup", 0)  # A pass that never ends.
    engine.decide()
    assert not decisions
    with engine.slices.giving_way():
        await soon(lambda: len(decisions) > 3)


def test_the_rest_after_a_decision_is_longer_while_a_submission_is_under_way(monkeypatch):
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: 10.0))
    many, few = turns.Slices(lambda: 50_000), turns.Slices(lambda: 50)
    assert many.rest_after(9.99, 10) == pytest.approx(0.0025)
    with many.giving_way(), few.giving_way():
        assert many.rest_after(9.99, 10) == pytest.approx(0.03)
        assert many.rest_after(0, 10) == pytest.approx(0.05)
        assert many.rest_after(0, 9) == few.rest_after(9.99, 10) == 0


async def test_a_worker_that_runs_out_of_memory_is_replaced():
    first = await workers.run(os.getpid)
    assert first != os.getpid() and await workers.run(os.getpid) == first
    with pytest.raises(MusterError, match="at most 1,024 MiB"):
        await workers.run(partial(bytearray, 2 * workers.MOST_BYTES))
    assert await workers.run(os.getpid) != first
    with pytest.raises(RuntimeError):  # A bug is answered 500, and is not blamed on the request.
        await workers.run(partial(int, "x"))


async def test_the_server_goes_on_if_no_worker_can_start(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone"))
    async with embedded(tmp_path, policy=POLICY + "rightsizing: {apply: [vision]}") as server:
        await soon(lambda: "Rightsizing is held up" in caplog.text)
        assert (await server.http.get("/report")).status_code == 503
        await server.submit()


def test_a_worker_ends_with_a_server_that_is_killed(tmp_path):
    with Process(tmp_path) as server:
        assert server.http.get("/report").json()["total"]["submitted"] == 0
        children = psutil.Process(server.process.pid).children()
        [worker] = [child for child in children if workers.__name__ in child.cmdline()]
        server.process.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)
    assert "Traceback" not in server.log.read_text()


def test_frozen_garbage_is_collected_once_memory_has_doubled(monkeypatch):
    class Circle:
        def __init__(self):
            self.itself = self

    blocks = [100]
    monkeypatch.setattr("sys.getallocatedblocks", lambda: blocks[0])
    circle, freezer = Circle(), Freezer()
    remains = weakref.ref(circle)
    gc.callbacks.append(freezer)
    try:
        gc.collect()
        del circle
        gc.collect()
        assert remains()
        blocks[0] = 201
        gc.collect()
        assert not remains()
    finally:
        gc.callbacks.remove(freezer)
        gc.unfreeze()


@pytest.mark.parametrize("keeps_jobs", [False, True])
async def test_whoami_names_the_driver(tmp_path, keeps_jobs):
    async with embedded(tmp_path, World(keeps_jobs)) as server:
        assert (await server.get("/whoami"))["driver"] == ("kubernetes" if keeps_jobs else "local")
