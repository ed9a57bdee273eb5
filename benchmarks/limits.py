"""What careless input costs a server: `python benchmarks/limits.py [CASE...] [--source FOLDER]`.

Each case gets a real server of its own, with 1.5 GB of address space and 120 CPU seconds, which is
then restarted. `--source` is the `src` folder of another checkout, to measure that one instead.
"""

import argparse
import os
import resource
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.server.harness import POLICY, Process

MEMORY, CPU_SECONDS, MIB = 1_500_000_000, 120, 2**20
WAITING_JOBS = 20_000


def submit(server, **fields):
    return server.submit("true", **{"hold": True} | fields).status_code


def labels(count, value="v"):
    return {"labels": ",".join(f"k{n}={value}" for n in range(count))}


def two_million_items(server):
    body = b'{"command":[' + b"1," * 1_999_999 + b"1]}"
    headers = {"content-type": "application/json"}
    yield server.http.post("/jobs", content=body, headers=headers).status_code


def array_of_1000_with_5000_labels(server):
    yield submit(server, array="1-1000", options=labels(5000))


def array_of_3000_with_5000_labels(server):
    yield submit(server, array="1-3000", options=labels(5000))


def array_of_10000_with_30_kb_of_labels(server):
    yield submit(server, array="1-10000", options=labels(250, "v" * 115))


def array_of_10000_with_a_50_kb_command(server):
    yield submit(server, array="1-10000", command=["true", "x" * 50_000])
    yield server.http.get("/jobs?limit=10000").status_code


def array_of_10000_edited_and_cancelled(server):
    yield submit(server, array="1-10000")
    yield server.http.post("/jobs/1/edit", json={"priority": "high"}).status_code
    yield server.http.post("/jobs/1/cancel").status_code


def five_rejected_arrays(server):
    for _ in range(5):
        yield submit(server, array="1-10000", gpus=99)


def full_queue_then_a_guaranteed_job(server):
    for _ in range(WAITING_JOBS // 10_000 + 1):
        yield submit(server, team="speech", array="1-10000")
    yield submit(server, team="vision", gpus=2)


def environments_of_3_mb(server):
    for _ in range(500):
        while (status := submit(server, environment={"A": "x" * 3_000_000})) == 429:
            time.sleep(0.2)
        yield status
        if status != 201:
            return


def silent_connections(server):
    """1,500 of them, to a server that may open 1,024 files."""
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    address = server.http.base_url
    with ExitStack() as stack:
        for _ in range(1500):
            stack.enter_context(socket.create_connection((address.host, address.port), 30))
        yield server.http.get("/whoami", timeout=20).status_code


CASES = {
    case.__name__: case
    for case in (
        two_million_items,
        array_of_1000_with_5000_labels,
        array_of_3000_with_5000_labels,
        array_of_10000_with_30_kb_of_labels,
        array_of_10000_with_a_50_kb_command,
        array_of_10000_edited_and_cancelled,
        five_rejected_arrays,
        full_queue_then_a_guaranteed_job,
        environments_of_3_mb,
        silent_connections,
    )
}


def cpu_of(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


@contextmanager
def probing(server):
    """Collect the CPU seconds that the server spent while each health check waited."""
    waits, done = [0], threading.Event()

    def probe():
        with httpx.Client(base_url=server.where["url"], timeout=20, trust_env=False) as client:
            while not done.wait(0.05):
                try:
                    began = cpu_of(server)
                    client.get("/healthz")
                    waits.append(cpu_of(server) - began)
                except (httpx.HTTPError, psutil.Error):
                    pass

    (thread := threading.Thread(target=probe)).start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def measure(case, folder):
    policy = POLICY + f"server: {{limits: {{waiting_jobs: {WAITING_JOBS}}}}}"
    answers, cost = Counter(), "died"
    with Process(folder, policy=policy) as server:
        began = cpu_of(server)
        with probing(server) as waits:
            try:
                for status in case(server):
                    answers[status] += 1
            except (httpx.HTTPError, OSError):
                answers["none"] += 1
        if server.process.poll() is None:
            cost = f"{cpu_of(server) - began:.2f} s, {max(waits):.2f} s, {peak_mib(server)} MiB"
        if answers["none"]:
            server.process.kill()  # One that has run out of memory may hang for good.
    stored = sum(path.stat().st_size for path in server.state.glob("muster.db*")) / MIB
    try:
        with Process(folder, policy=policy) as server:
            restarted = f"{peak_mib(server)} MiB"
    except AssertionError:
        restarted = "fails"
    told = ", ".join(f"{count} of {status}" for status, count in answers.items())
    return told, cost, f"{stored:.1f} MiB", restarted, server.log.read_text().count("Traceback")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--source", type=Path)
    arguments = parser.parse_args()
    if arguments.source:
        os.environ["PYTHONPATH"] = str(arguments.source.absolute())
    for kind, most in (resource.RLIMIT_AS, MEMORY), (resource.RLIMIT_CPU, CPU_SECONDS):
        resource.setrlimit(kind, (most, most))  # The servers inherit them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    print("Case | Answers | CPU, longest stall, peak memory | Database | Restart | Tracebacks")
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(name, *measure(CASES[name], Path(folder)), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
