"""Measure what the controller itself costs as a cluster grows, with no control plane to pay for.

    python -m benchmarks.race.made_up SCENARIO [--copies 1 10]

The real `muster serve --kubernetes` talks to a made-up API server. That sends the watch events of a
real one for Jobs that are admitted, and whose pods are created, bound and run. It checks nothing.
"""

import argparse
import asyncio
import copy
import gc
import itertools
import json
import ssl
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import psutil
from aiohttp import web

from benchmarks.race import contenders
from benchmarks.race.manifests import Object, job_manifest, node_manifest, side_by_side
from tests.kubernetes.control_plane import ControlPlane
from tests.referee.scenario import Scenario, load

LAG_SECONDS = 0.05  # Of each controller.
# Much of a real object is this, which a client must receive and skip.
MANAGED_FIELDS = msgspec.Raw(json.dumps([{"fieldsV1": {f"f:field{n}": {} for n in range(100)}}]))


class MadeUpCluster:
    def __init__(self) -> None:
        self.objects: dict[str, dict[str, Object]] = defaultdict(dict)  # By plural, then name.
        self.watchers: dict[str, list[asyncio.Queue[bytes]]] = defaultdict(list)
        self.versions = itertools.count(1)
        self.ready_jobs = 0

    def add(self, plural: str, item: Object) -> None:
        now = time.strftime("%FT%TZ", time.gmtime())
        item["metadata"] |= {"uid": str(uuid.uuid4()), "creationTimestamp": now, "generation": 1}
        item["metadata"]["managedFields"] = MANAGED_FIELDS
        self.objects[plural][item["metadata"]["name"]] = item
        self.publish(plural, item, "ADDED")

    def publish(self, plural: str, item: Object, change: str = "MODIFIED") -> None:
        item["metadata"]["resourceVersion"] = str(next(self.versions))
        for queue in self.watchers[plural]:
            queue.put_nowait(msgspec.json.encode({"type": change, "object": item}) + b"\n")

    def set_status(self, plural: str, item: Object, **status: object) -> None:
        item["status"] = item.get("status", {}) | status
        self.publish(plural, item)

    def submit(self, job: Object, namespace: str) -> None:
        job["metadata"]["namespace"] = namespace
        self.add("jobs", job)
        self.set_status("jobs", job, conditions=[{"type": "Suspended", "status": "True"}])

    def make_pods(self, job: Object) -> None:
        meta, pods = job["metadata"], job["spec"]["parallelism"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
        for rank in range(pods):
            pod = copy.deepcopy(job["spec"]["template"])
            pod["metadata"] |= {
                "name": f"{meta['name']}-{rank}",
                "namespace": meta["namespace"],
                "labels": {"batch.kubernetes.io/job-completion-index": str(rank)},
                "ownerReferences": [owner | {"name": meta["name"], "uid": meta["uid"]}],
            }
            self.add("pods", pod)
            if not pod["spec"].get("schedulingGates"):
                later(self.bind, pod)
        resumed = [{"type": "Suspended", "status": "False"}]
        start = meta["creationTimestamp"]
        self.set_status("jobs", job, conditions=resumed, startTime=start, active=pods, ready=0)

    def bind(self, pod: Object) -> None:
        pod["spec"]["nodeName"] = pod["metadata"]["annotations"]["status.muster/node"]
        self.set_status("pods", pod, conditions=[{"type": "PodScheduled", "status": "True"}])
        later(self.run, pod)

    def run(self, pod: Object) -> None:
        conditions = [*pod["status"]["conditions"], {"type": "Ready", "status": "True"}]
        self.set_status("pods", pod, phase="Running", conditions=conditions)
        job = self.objects["jobs"][pod["metadata"]["ownerReferences"][0]["name"]]
        job["status"]["ready"] += 1
        if job["status"]["ready"] == job["spec"]["parallelism"]:
            later(partial(self.publish, "jobs"), job)
            self.ready_jobs += 1

    async def answer(self, call: web.Request) -> web.StreamResponse:
        *_, before, last = call.path.split("/")
        if "watch" in call.query:
            return await self.watch(call, last)
        if call.method == "GET":
            first = int(call.query.get("continue") or 0)
            end, items = first + int(call.query["limit"]), self.objects[last].values()
            more = str(end) if end < len(items) else ""
            metadata = {"resourceVersion": str(next(self.versions)), "continue": more}
            item = {"metadata": metadata, "items": list(itertools.islice(items, first, end))}
        elif call.method == "PATCH":
            item = self.objects[before][last]
            (self.patch_job if before == "jobs" else self.ungate)(item, await call.json())
            self.publish(before, item)
        else:
            item = await call.json()
        return web.Response(body=msgspec.json.encode(item))

    def patch_job(self, job: Object, patch: list[Object]) -> None:
        for step in (step for step in patch if step["op"] == "add"):
            *parents, key = (part.replace("~1", "/") for part in step["path"].split("/")[1:])
            place = job
            for parent in parents:
                place = place[parent]
            place[key] = step["value"]
        job["metadata"]["generation"] += 1
        later(self.make_pods, job)

    def ungate(self, pod: Object, patch: Object) -> None:
        pod["metadata"]["annotations"] |= patch["metadata"]["annotations"]
        pod["spec"] |= patch["spec"] | {"schedulingGates": []}
        later(self.bind, pod)

    async def watch(self, call: web.Request, plural: str) -> web.StreamResponse:
        queue, reply = asyncio.Queue[bytes](), web.StreamResponse()
        self.watchers[plural].append(queue)
        try:
            await reply.prepare(call)
            while True:
                try:
                    async with asyncio.timeout(30):
                        line = await queue.get()
                except TimeoutError:
                    metadata = {"resourceVersion": str(next(self.versions))}
                    bookmark = {"type": "BOOKMARK", "object": {"metadata": metadata}}
                    line = msgspec.json.encode(bookmark) + b"\n"
                await reply.write(line)
        finally:
            self.watchers[plural].remove(queue)


def later(work: Callable[[Object], None], item: Object) -> None:
    asyncio.get_running_loop().call_later(LAG_SECONDS, work, item)


async def until(condition: Callable[[], object], process: contenders.Process, log: Path) -> None:
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(log.read_text()[-2000:])
        await asyncio.sleep(0.1)


async def measure(scenario: Scenario, policy: Path, rate: float, bed: ControlPlane) -> Object:
    cluster = MadeUpCluster()
    for node in scenario.nodes.values():
        cluster.add("nodes", node_manifest(node))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(bed.certificate, bed.key)
    server = web.Server(cluster.answer, access_log=None, handler_cancellation=True)
    runner, log = web.ServerRunner(server, shutdown_timeout=0.1), bed.folder / "contender.log"
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", bed.port, ssl_context=tls).start()
    with contenders.muster(bed, policy) as process:
        controller = psutil.Process(process.pid)
        await until(lambda: cluster.watchers["jobs"], process, log)
        start = sum(controller.cpu_times()[:2])
        for job in scenario.jobs.values():
            cluster.submit(job_manifest(job, suspend=True), job.team)
            await asyncio.sleep(1 / rate)
        await until(lambda: cluster.ready_jobs == len(scenario.jobs), process, log)
        await asyncio.sleep(2)  # For the record to be written.
        race, memory = sum(controller.cpu_times()[:2]) - start, controller.memory_info().rss
    while cluster.watchers["jobs"]:
        await asyncio.sleep(0.1)
    with contenders.muster(bed, policy) as process:
        await until(lambda: cluster.watchers["jobs"], process, log)
        restart = sum(psutil.Process(process.pid).cpu_times()[:2])
    await runner.cleanup()
    return {
        "nodes": len(scenario.nodes),
        "jobs": len(scenario.jobs),
        "cpu_seconds_to_start": round(start, 2),
        "cpu_ms_for_each_job": round(1000 * race / len(scenario.jobs), 2),
        "cpu_seconds_to_restart": round(restart, 2),
        "memory_mib": round(memory / 2**20),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", type=Path, help="one whose jobs all fit at once")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rate", type=float, default=100, help="jobs submitted each second")
    args = parser.parse_args()
    gc.disable()
    for copies in args.copies:
        with tempfile.TemporaryDirectory() as scratch:
            scenario, policy = (
                side_by_side(load(args.scenario), copies),
                args.scenario / "policy.yaml",
            )
            bed = ControlPlane(Path(scratch))  # For its address and certificate. It is not started.
            print(json.dumps(asyncio.run(measure(scenario, policy, args.rate, bed))), flush=True)


if __name__ == "__main__":
    main()
