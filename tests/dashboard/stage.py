"""A real server on a loopback port, over made-up nodes and jobs, for a browser to look at."""

import asyncio
import math
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import httpx
from msgspec.structs import replace

from muster.core.api import events
from muster.core.api.instructions import StartPods
from muster.core.api.lifecycle import JobState
from muster.server import upkeep
from muster.server.api import listeners
from tests.server.harness import World, bearer, embedded


class Clock:
    """Real time, less a lag that a played history uses up."""

    def __init__(self, lag):
        self.lag = lag

    def __call__(self):
        return time.time() - self.lag

    def not_before(self, moment):
        pass


class Cluster(World):
    def __init__(self, nodes):
        super().__init__(keeps_jobs=True)
        self.nodes, self.work, self.due = nodes, {}, {}

    async def start(self, host):
        self.host = host
        for node in self.nodes:
            host.post(events.NodeUpdated(node))

    def carry_out(self, instructions):
        super().carry_out(instructions)
        self.carried_out.clear()
        for order in instructions:
            if isinstance(order, StartPods) and order.job in self.work:
                left = self.work[order.job] - self.host.recorder.live[order.job].saved
                self.due[order.job] = self.host.now() + left

    def finish_due(self):
        for job in [job for job, due in self.due.items() if due <= self.host.now()]:
            del self.due[job]
            if (view := self.host.scheduler.job(job)) and view.state is JobState.RUNNING:
                self.host.post(events.PodsGone(job, JobState.SUCCEEDED))


class Stage:
    def __init__(self, server, clock, url):
        self.server, self.engine, self.clock, self.url = server, server.engine, clock, url
        self.loop = asyncio.get_running_loop()
        self.token = (server.service.state / "admin.token").read_text().strip()

    def call(self, action):
        """Run a function on the server's own thread."""

        async def there():
            return action()

        return asyncio.run_coroutine_threadsafe(there(), self.loop).result()

    def post(self, *facts):
        """Tell the server of events, and let it decide."""
        self.call(lambda: ([self.engine.post(fact) for fact in facts], self.engine.decide()))

    def submit(self, *specs):
        self.post(*map(events.JobSubmitted, specs))

    def api(self, path, body=None, token=None):
        url, headers = f"{self.url}/api/v1/{path}", bearer(token or self.token)
        method = "GET" if body is None else "POST"
        answer = httpx.request(
            method, url, json=body, headers=headers, timeout=120, trust_env=False
        )
        return answer.raise_for_status().json()

    def token_for(self, user, role, *teams):
        return self.api("tokens", {"user": user, "role": role, "teams": teams})["token"]

    def play(self, jobs, minutes=math.inf):
        """Go through the clock's lag a minute at a time, with a scenario's jobs."""
        engine, world, began, waiting = self.engine, self.server.world, self.clock(), jobs[::-1]

        def minute():
            self.clock.lag = max(self.clock.lag - 60, 0)
            world.finish_due()
            while waiting and began + waiting[-1].spec.submitted <= engine.now():
                job = waiting.pop()
                world.work[job.spec.id] = job.duration
                engine.post(events.JobSubmitted(replace(job.spec, submitted=engine.now())))
            engine.decide()
            engine.decide()
            for record in engine.recorder.waits_to_note():
                engine.recorder.note_wait(record, engine.now())
            upkeep._sample_usage(engine, int(engine.now() // 60) * 60)

        while self.clock.lag and (minutes := minutes - 1) >= 0:
            self.call(minute)
        asyncio.run_coroutine_threadsafe(engine.journal.committed(), self.loop).result()


@contextmanager
def staged(folder, policy, nodes, lag=0, database=None):
    ready, done, clock = Future(), threading.Event(), Clock(lag)

    async def serve():
        with listeners.bind_tcp("127.0.0.1:0") as port:
            async with embedded(folder, Cluster(nodes), policy, database, clock) as server:
                listening = asyncio.create_task(listeners.listen(server.app, [port]))
                ready.set_result(Stage(server, clock, f"http://127.0.0.1:{port.getsockname()[1]}"))
                await asyncio.to_thread(done.wait)
                listening.cancel()
                await asyncio.wait([listening])

    def run():
        try:
            asyncio.run(serve())
        except BaseException as error:
            if ready.done():
                raise
            ready.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    try:
        yield ready.result()
    finally:
        done.set()
        thread.join()


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
