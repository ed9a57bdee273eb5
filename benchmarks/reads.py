"""A submission's latency while others read, against an idle server's: `python benchmarks/reads.py`.

A real server with imaginary pods starts on a database of 100,000 ended and 50,000 waiting jobs.
Submissions fall due at random, and each is timed from then, so a stall counts for all that it holds
up. Quiet spells alternate with spells in which every kind of reader asks again as soon as it has
its answer. Each reader is a process and a user of its own.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from msgspec.structs import replace

from muster.client import Client
from muster.core.api.events import NodeUpdated
from muster.core.api.lifecycle import JobState
from muster.core.api.model import Placement
from muster.formats.policy import dump_policy
from muster.server.history.record import JobRecord, whole_gpus
from muster.server.process import Settings, serve
from muster.server.shapes import Submission
from muster.server.store import tables
from muster.server.store.database import Database, locate
from muster.simulator.generate import DAY, Dimensions, generate
from tests.server.harness import World

SUBMISSIONS_PER_SECOND = 25
LIMITS = "server: {limits: {waiting_jobs: 1000000, requests_per_second: 10000}}\n"


class Cluster(World):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    async def start(self, host):
        self.host = host
        for node in self.nodes:
            host.post(NodeUpdated(node))
        host.restore()


def fill(url, scenario, ended, waiting):
    """Write the rows that a month of the scenario's jobs would have left."""
    now, node, rows = time.time(), scenario.nodes[0], defaultdict(list)
    request = Submission(command=["python", "train.py"]).model_dump()
    for number, job in enumerate(itertools.islice(itertools.cycle(scenario.jobs), ended + waiting)):
        number += 1
        at = now - 29 * DAY * (1 - number / ended) - 3600 if number <= ended else now - 60
        spec = replace(job.spec, id=str(number), submitted=at)
        record = JobRecord(number, spec, gpus=whole_gpus(spec), submission=number, code="no-room")
        if number <= ended:
            record = dataclasses.replace(
                record,
                state=JobState.SUCCEEDED,
                runs=1,
                facts={"exit_status": 0},
                first_started=at + 60,
                started=at + 60,
                ended=min(at + 60 + job.duration, now),
                placement=Placement(node.gpu_class, (node.name,)),
            )
            run = {"job": number, "run": 1, "gpu_class": node.gpu_class, "gpus": record.gpus}
            run |= {"nodes": [node.name], "waited": 60, "lost_gpu_seconds": 0}
            rows[tables.runs].append(run | {"started": record.started, "ended": record.ended})
            for event in "start", "succeeded":
                line = {"event": event, "code": event, "text": "So it went.", "details": {}}
                rows[tables.stories].append({"job": number, "time": at, **line})
        rows[tables.jobs].append(record.to_row())
        launch = {"command": request["command"], "directory": "/", "request": request}
        who = {"user": spec.user, "uid": os.getuid()}
        rows[tables.submissions].append({"id": number, "time": at, **who, **launch})
    with closing(Database(url)) as database:
        database.upgrade()
        with database.transaction() as connection:
            for table, some in rows.items():
                connection.execute(table.insert(), some)


def run_server(folder, nodes, database):
    @asynccontextmanager
    async def assemble(host):
        yield Cluster(nodes), None

    files = {"state": folder, "policy": folder / "policy.yaml"}
    serve(Settings(**files, database=database, listen="127.0.0.1:0", local=False), assemble)


def readers(waiting, gpu_class):
    """Each yields after every answer."""

    def asking(*requests):
        def read(client):
            job = random.choice(waiting)
            for path, query in requests:
                yield client.request("GET", path.format(job=job), query=query)

        return read

    frame = [("/status", {}), ("/whoami", {}), ("/dashboard/requests", {})]
    queue = "/jobs", {"state": "queued", "estimates": True, "collapse": True, "limit": 50}
    usage = "/dashboard/usage", {"gpu_class": gpu_class, "seconds": DAY}
    return {
        "report": asking(("/report", {}), ("/report", {"by": ["user", "month", "priority"]})),
        "export and rightsizing": asking(("/export", {}), ("/rightsizing", {})),
        "queue --all": lambda client: itertools.islice(
            client.jobs(all=True, estimates=True, collapse=True), 999, None, 1000
        ),
        "queue": lambda client: itertools.islice(
            client.jobs(estimates=True, collapse=True), 999, None, 1000
        ),
        "why": asking(("/jobs/{job}/why", {})),
        "dashboard": asking(
            *(*frame, ("/dashboard/map", {}), queue),
            *(*frame, ("/jobs/{job}/story", {}), ("/jobs/{job}/why", {})),
            *(*frame, usage, ("/dashboard/timeline", {})),
        ),
    }


def keep_reading(read, client, reading, answers):
    os.nice(10)  # Real readers have machines of their own.
    while True:
        for _ in read(client):
            answers.release()
            reading.wait()


def submit_for(seconds, client, teams):
    latencies, due = [], time.perf_counter()
    end = due + seconds
    while (due := due + random.expovariate(SUBMISSIONS_PER_SECOND)) < end:
        time.sleep(max(0, due - time.perf_counter()))
        client.submit(["train"], team=random.choice(teams), environment={})
        latencies.append(time.perf_counter() - due)
    return latencies


def milliseconds(latencies):
    cuts = statistics.quantiles(latencies, n=100)
    figures = {"median": cuts[49], "99th percentile": cuts[98], "longest": max(latencies)}
    return {name: round(1000 * seconds, 1) for name, seconds in figures.items()}


def measure(folder, options, start):
    size = Dimensions(gpus=options.gpus, teams=min(38, options.gpus // 4), period=2 * DAY)
    scenario = generate("steady", 0, size)
    (folder / "policy.yaml").write_text(dump_policy(scenario.policy) + LIMITS)
    # Enough more to fill the cluster, so that the number asked for is left waiting.
    unended = options.waiting + options.gpus // 2
    start(fill, locate(folder, options.database), scenario, options.ended, unended).join()
    server = start(run_server, folder, scenario.nodes, options.database)
    while not (folder / "server.json").exists():
        assert server.is_alive()
        time.sleep(0.1)
    url = json.loads((folder / "server.json").read_text())["url"]
    client = Client(url, (folder / "admin.token").read_text())
    teams = list(scenario.policy.teams)
    submit_for(options.seconds / 2, client, teams)  # While the server fills the empty cluster.
    jobs = client.request("GET", "/status")["jobs"]
    idle, busy, answers = [], [], {}
    waiting = range(options.ended + 1, options.ended + unended + 1)
    idle += submit_for(options.seconds / 2, client, teams)
    reading = multiprocessing.Event()
    reading.set()
    for number, (name, read) in enumerate(readers(waiting, scenario.nodes[0].gpu_class).items()):
        user = {"user": f"reader{number}", "role": "administrator"}
        own = Client(url, client.request("POST", "/tokens", user)["token"])
        answers[name] = multiprocessing.Semaphore(0)
        start(keep_reading, read, own, reading, answers[name])
    busy += submit_for(options.seconds, client, teams)
    answered = {name: count.get_value() for name, count in answers.items()}
    reading.clear()
    submit_for(10, client, teams)  # For what was being read to be finished.
    idle += submit_for(options.seconds / 2, client, teams)
    assert len(multiprocessing.active_children()) == 1 + len(answers), "A reader was refused."
    idle, busy = milliseconds(idle), milliseconds(busy)
    return {
        "unended jobs": jobs,
        "idle, ms": idle,
        "with readers, ms": busy,
        "answers to readers": answered,
        "ratio at the 99th percentile": round(busy["99th percentile"] / idle["99th percentile"], 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_000)
    parser.add_argument("--ended", type=int, default=100_000)
    parser.add_argument("--waiting", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=50, help="Both idle and with readers.")
    parser.add_argument("--database", help="An empty PostgreSQL database, in place of SQLite.")
    options = parser.parse_args()

    def start(work, *arguments):
        process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
        process.start()
        return process

    with tempfile.TemporaryDirectory() as folder:
        try:
            print(json.dumps(measure(Path(folder), options, start), indent=2))
        finally:
            for process in multiprocessing.active_children():
                process.kill()
                process.join()


if __name__ == "__main__":
    main()
