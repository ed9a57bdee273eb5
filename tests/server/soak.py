"""A seeded soak of a real server and database in this process, over stand-in machines.

    python -m tests.server.soak SEED FAULTS

A crash here costs a small part of what a killed process does. From one moment on, the server can
neither commit nor reach its machines, and another then starts from the database. Each round of
faults has a new database, and ends in a calm in which every job must end.
"""

import asyncio
import contextlib
import functools
import gc
import logging
import random
import sqlite3
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from muster.core.api import events
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Health
from muster.formats import policy
from muster.server.api import app
from muster.server.store import journal
from muster.server.store.database import StoreUnavailable
from tests.governance.serving import Calendar
from tests.server.harness import embedded, soon
from tests.server.machines import Machines, MachinesDriver

ROUND = 250
POLICY = """
version: 1
preemption: {notice: 30s, min_runtime: 0s, restart_cost: 0s}
site: {health: {quarantine: 20m, max_share: 0.4}}
governance: {bookings: {gpus: {h100: 4}}}
server: {limits: {requests_per_second: 100000}}
teams:
  a: {guarantee: {h100: 4}, resources: {guarantee: {cpu: 12}}}
  b: {guarantee: {h100: 2}, resources: {ceiling: {cpu: 20}}}
  c: {parent: a, ceiling: {h100: 8}}
"""
STRICTER = POLICY.replace("h100: 8", "h100: 1").replace("cpu: 20", "cpu: 2")


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.random, self.clock = folder, random.Random(seed), Calendar()
        self.machines = Machines(self.clock, self.may_begin)
        self.policy, self.mishap, self.dead = POLICY, None, False
        self.faults, self.acts = Counter(), Counter()
        self.jobs, self.asked, self.bookings = [], {}, []
        self.held, self.cancelled, self.names = set(), set(), {}  # As acknowledged.
        self.may_repeat, self.may_end = set(), set()

    async def run(self, faults):
        kinds = {self.crash: 2, self.crash_at_a_commit: 3, self.damage_a_cell: 0.5}
        kinds |= {self.fail_commits: 5, self.lose_an_answer: 5, self.hang_up: 5}
        kinds |= {self.fail_a_node: 4, self.fail_a_gpu: 4, self.kill_a_job: 4}
        kinds |= {self.refuse_a_start: 4, self.intrude: 3, self.jump_clock: 3, self.swap_policy: 2}
        await self.start()
        try:
            while self.faults.total() < faults:
                if self.random.random() < 0.5:
                    await self.act()
                [fault] = self.random.choices(list(kinds), list(kinds.values()))
                if await fault() is not False:
                    self.faults[fault.__name__] += 1
                await self.pass_time(self.random.choice([0, 5, 40, 120]))
            await self.calm()
            await self.check()
        finally:
            await self.stop()

    async def start(self):
        self.dead, self.mishap, self.stack = False, None, contextlib.AsyncExitStack()
        driver = MachinesDriver(self.machines)
        serving = embedded(self.folder, driver, self.policy, clock=self.clock)
        self.server = await self.stack.enter_async_context(serving)
        self.engine, database = self.server.engine, self.server.service.database
        database.write = functools.partial(self.write, database.write)

    async def stop(self):
        self.dead, self.machines.driver = True, None
        await self.stack.aclose()

    async def write(self, commit, change):
        """`mishap` is what befalls the next commit, and whether the server then dies."""
        what, fatal = ("fails", False) if self.dead else self.mishap or ("", False)
        if what != "keeps failing":
            self.mishap = None
        if what in ("", "goes unanswered"):
            result = await commit(change)
        if fatal:
            self.dead, self.machines.driver = True, None
        if what:
            raise StoreUnavailable(f"The commit {what}.")
        return result

    async def post(self, path, **body):
        """Return the answer, if the server lived to agree."""
        answer = await self.server.http.post(path, json=body)
        assert answer.status_code in (200, 201, 400, 404, 409, 503), answer.text
        return answer.json() if answer.is_success and not self.dead else None

    async def pass_time(self, seconds):
        self.clock.now += seconds
        self.machines.advance()
        self.server.service.quota_requests._follow_clock()
        for _ in range(3):
            self.engine.decide()
            if self.engine._held:
                with contextlib.suppress(StoreUnavailable):
                    await self.engine.journal.committed()
        if self.random.random() < 0.3:
            for record in self.engine.recorder.live.values():
                self.engine.recorder.note_wait(record, self.clock())
        if self.random.random() < 0.1:
            self.engine.remember()
        assert not self.machines.wrongs, self.machines.wrongs

    # What users do.

    async def act(self):
        acts = {self.submit: 12 if len(self.engine.recorder.live) < 9 else 2, self.cancel: 1}
        acts |= {self.edit: 2, self.hold: 2, self.unhold: 3, self.requeue: 1, self.retry: 1}
        acts |= {self.book: 1, self.report_a_checkpoint: 2}
        [act] = self.random.choices(list(acts), list(acts.values()))
        self.acts[act.__name__] += 1
        await act()

    def some_job(self):
        return self.random.choice([*self.engine.recorder.live] or ["none"])

    async def submit(self):
        choose, chance = self.random.choice, self.random.random
        options = {"interruptible": choose(["yes", "no"]), "retries": choose("001")}
        options |= {"priority": choose(["low", "normal", "high"]), "time_limit": choose(["", "1h"])}
        habits = {"WORK": choose(["10", "100", "300", "900"]), "FAILURES": choose("0001")}
        body = {"team": choose("abc"), "gpus": choose([0, 0.5, 1, 1, 2, 4]), "cpus": choose("148")}
        body |= {"array": choose(["", "", "", "0-2", "0-3%2"]), "hold": chance() < 0.1}
        if self.jobs and chance() < 0.25:
            body[choose(["after_ok", "after_any"])] = [choose(self.jobs[-8:])]
        if self.bookings and chance() < 0.2:
            body["team"], options["booking"] = choose(self.bookings[-2:])
        if chance() < 0.2:
            body["slurm"] = {"partition": "gpu"}
        body |= {"options": {k: v for k, v in options.items() if v}, "environment": habits}
        self.note(await self.post("/jobs", command=["train"], **body), body)

    def note(self, receipt, body):
        if receipt:
            first, count = receipt["id"], receipt["jobs"]
            assert first not in self.asked, "an id was given twice"
            self.asked[first] = count, body
            ids = [f"{first}_{n}" for n in range(count)] if body.get("array") else [first]
            self.jobs += ids if body else ()
            self.held.update(ids if body.get("hold") else ())

    async def cancel(self):
        self.may_end.add(job := self.some_job())
        if await self.post(f"/jobs/{job}/cancel"):
            self.cancelled.add(job)

    async def edit(self):
        job, name = self.some_job(), f"edit{self.acts.total()}"
        change = self.random.choice([{}, {"priority": "high"}, {"gpus": 2}, {"time_limit": "2h"}])
        self.names.pop(job, None)
        if await self.post(f"/jobs/{job}/edit", name=name, **change):
            self.names[job] = name

    async def hold(self):
        if await self.post(f"/jobs/{(job := self.some_job())}/hold"):
            self.held.add(job)

    async def unhold(self, job=None):
        held = [record.id for record in self.engine.recorder.live.values() if record.spec.held]
        self.held.discard(job := job or self.random.choice(held or ["none"]))
        await self.post(f"/jobs/{job}/unhold")

    async def requeue(self):
        self.may_repeat.add(job := self.random.choice([*self.machines.runs] or ["none"]))
        await self.post(f"/jobs/{job}/requeue")

    async def retry(self):
        failed = sorted(self.machines.ran_out - self.machines.succeeded | self.cancelled)
        self.note(await self.post(f"/jobs/{self.random.choice(failed or ['none'])}/retry"), {})

    async def book(self):
        team, start = self.random.choice("ab"), self.clock() + self.random.choice([0, 600, 4000])
        wish = {"team": team, "gpus": self.random.choice([1, 2]), "start": start, "duration": 1800}
        if booked := await self.post("/bookings", **wish):
            self.bookings.append((team, str(booked["id"])))

    async def report_a_checkpoint(self):
        self.machines.post(events.CheckpointSaved(self.some_job()))

    # What goes wrong. A fault that finds nothing to befall returns False.

    async def crash(self):
        await self.act()
        await self.stop()
        self.clock.now += self.random.choice([0, 30, 600])
        self.machines.advance()
        await self.start()

    async def crash_at_a_commit(self):
        await self.befall(self.random.choice(["fails", "goes unanswered"]), fatal=True)
        await self.stop()
        await self.start()

    async def lose_an_answer(self):
        await self.befall("goes unanswered")
        await self.recover()

    async def befall(self, what, fatal=False):
        self.mishap = what, fatal
        await self.act()
        await self.pass_time(20)
        self.engine.remember()  # In case nothing else had to be committed.
        await soon(lambda: not self.mishap)

    async def fail_commits(self):
        self.mishap = "keeps failing", False
        self.engine.remember()
        await soon(lambda: self.engine.journal.error)
        for _ in range(self.random.choice([1, 1, 2])):
            await self.act()
            await self.pass_time(40)
        self.mishap = None
        await self.recover()

    async def recover(self):
        await soon(lambda: not self.engine.journal.error)

    async def hang_up(self):
        request = asyncio.create_task(self.act())
        for _ in range(self.random.randint(1, 6)):
            await asyncio.sleep(0)
        cut = request.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await request
        async with self.server.service.submitter._one_at_a_time:
            return cut

    async def damage_a_cell(self):
        """The job is set aside for a while, and then an operator mends it."""
        await self.recover()
        await self.engine.journal.committed()
        if not (record := self.engine.recorder.live.get(self.some_job())):
            return False
        table, column, row = self.random.choice(
            [("jobs", column, f"number = {record.number}") for column in ("spec", "facts")]
            + [("submissions", "request", f"id = {record.submission}")]
        )
        await self.stop()
        with contextlib.closing(sqlite3.connect(self.folder / "muster.db")) as connection:
            [(sound,)] = connection.execute(f"SELECT {column} FROM {table} WHERE {row}")
        for text in self.random.choice([sound[:-1], "[]"]), sound:
            with contextlib.closing(sqlite3.connect(self.folder / "muster.db")) as file, file:
                file.execute(f"UPDATE {table} SET {column} = ? WHERE {row}", [text])
            await self.start()
            if text is not sound:
                assert f"Job {record.id} is set aside" in str(self.engine.damage.found)
                await self.pass_time(self.random.choice([0, 200]))
                await self.stop()
        return True

    def some_node(self):
        return self.random.choice(list(self.machines.nodes))

    def mend_nodes(self):
        machines = self.machines
        machines.faults, machines.outside = {}, {}
        for name, node in machines.nodes.items():
            machines.nodes[name] = replace(node, health=Health.UP)
            machines.describe(name)

    async def fail_a_node(self):
        self.mend_nodes()
        nodes, name = self.machines.nodes, self.some_node()
        nodes[name] = replace(nodes[name], health=self.random.choice([Health.DOWN, Health.SILENT]))
        self.machines.describe(name)

    async def fail_a_gpu(self):
        self.mend_nodes()
        name = self.some_node()
        hit = [job for job, run in self.machines.runs.items() if run.node == name][:1]
        self.machines.faults[name] = {f"Xid 79 at {self.clock()}": tuple(hit)}
        self.machines.describe(name)
        self.kill(hit)

    async def kill_a_job(self):
        return self.kill([job for job, run in self.machines.runs.items() if not run.over][:1])

    def kill(self, jobs):
        for run in map(self.machines.runs.get, jobs):
            if not run.over:
                run.ends, run.outcome = 0, run.outcome and JobState.FAILED
        return bool(jobs)

    async def refuse_a_start(self):
        if self.machines.refusals:
            return False
        self.machines.refusals = 1
        return True

    async def intrude(self):
        self.mend_nodes()
        self.machines.outside[name := self.some_node()] = 2
        self.machines.describe(name)

    async def jump_clock(self):
        await self.pass_time(self.random.choice([900, 4000]))

    async def swap_policy(self, text=None):
        """The stricter one rules out jobs that are waiting, which must wait for the change back."""
        self.policy = text or (STRICTER if self.policy is POLICY else POLICY)
        self.server.policy.write_text(self.policy)
        self.server.service.policies.reload()

    # What must hold.

    def may_begin(self, spec):
        job, machines = spec.id, self.machines
        live = {other for other, run in machines.runs.items() if not run.over}
        _, asked = self.asked.get(spec.array or job, (1, {}))
        siblings = sum(other.startswith(f"{spec.array}_") for other in live)
        wrongs = {
            "it ran again after success": job in machines.succeeded - self.may_repeat,
            "it began on hold": job in self.held,
            "it began after a cancellation": job in self.cancelled,
            "it passed a job that it needs": set(asked.get("after_ok", ())) - machines.succeeded,
            "it passed a job that it follows": set(asked.get("after_any", ())) & live,
            "it passed its array's limit": "%" in asked.get("array", "") and siblings >= 2,
        }
        return [what for what, wrong in wrongs.items() if wrong]

    async def calm(self):
        self.mend_nodes()
        await self.swap_policy(POLICY)
        live = self.engine.recorder.live
        for job in [job for job, record in live.items() if record.spec.held]:
            await self.unhold(job)
        deadline = self.clock() + 3 * 86400
        while live and self.clock() < deadline:
            await self.recover()  # Or days could pass within one retry of a lost answer.
            await self.pass_time(600)
        assert not live, {job: record.text for job, record in live.items()}

    async def check(self):
        await self.crash_quietly()
        listed = (await self.server.get("/jobs", all=True, limit=10_000))["jobs"]
        counts = Counter(job["array"] or job["id"] for job in listed)
        assert {first: counts[first] for first in self.asked} == {
            first: count for first, (count, _) in self.asked.items()
        }, "a job was lost"
        assert {job for job, _ in self.machines.begun} <= {job["id"] for job in listed}
        for job in listed:
            name, state, code = job["id"], job["state"], job["reason"]["code"]
            assert job["name"] == self.names.get(name, job["name"]), job
            if state == "succeeded":
                assert name in self.machines.succeeded, job
            elif name not in self.may_end | self.may_repeat:
                assert name not in self.machines.succeeded, job
                untried = state == "rejected" and not job["runs"] and await self.just_came(name)
                own_end = name in self.machines.ran_out or code == "timeout"
                assert own_end or untried or "dependency" in code or "booking" in code, job
        self.acts["jobs"], self.acts["runs"] = len(listed), len(self.machines.begun)

    async def crash_quietly(self):
        await self.engine.journal.committed()
        await self.stop()
        await self.start()

    async def just_came(self, job):
        return len((await self.server.get(f"/jobs/{job}/story"))["story"]) == 2


def soak(seed, faults, report=lambda met, acts: None):
    """Return how many faults and acts there were of each kind."""
    met, acts = Counter(), Counter()
    with (
        patch.object(app, "create_api", functools.cache(app.create_api)),
        patch.object(policy, "parse_policy", functools.cache(policy.parse_policy)),
        patch.object(journal, "RETRY_SECONDS", 0.002),
    ):
        for number, done in enumerate(range(0, faults, ROUND), seed):
            with tempfile.TemporaryDirectory(prefix="muster-soak-") as folder:
                played = Soak(Path(folder), number)
                try:
                    asyncio.run(played.run(min(ROUND, faults - done)))
                except BaseException as error:
                    error.add_note(f"In the round of seed {number}, after {met.total()} faults.")
                    raise
            met, acts = met + played.faults, acts + played.acts
            report(met, acts)
    return met, acts


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    gc.freeze()
    soak(
        *map(int, sys.argv[1:]),
        lambda met, acts: print(f"{met.total()} faults: {dict(met)}\n{dict(acts)}", flush=True),
    )
