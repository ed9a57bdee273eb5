"""Joins this command's streams or terminal to a job's first pod, through `kubectl attach`."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from typing import IO

from muster.cli.output import note
from muster.client import Client
from muster.client.answers import ENDED
from muster.errors import MusterError
from muster.kubernetes.connection.api import Api, connect


def attend(client: Client, job: str, kubeconfig: Path | None, terminal: bool) -> None:
    """Attach to each of a job's runs until it has ended."""
    if not shutil.which("kubectl"):
        raise MusterError("On Kubernetes this needs kubectl. Install it, or use `muster submit`.")
    asyncio.run(_attend(client, job, kubeconfig, terminal))


async def _attend(client: Client, job: str, kubeconfig: Path | None, terminal: bool) -> None:
    """It blocks its loop, on which nothing else runs."""
    namespace, _, name = job.partition("/")
    kubectl = ["kubectl", *([f"--kubeconfig={kubeconfig}"] if kubeconfig else [])]
    kubectl += ["attach", "--quiet", "--stdin", f"--namespace={namespace}", "--container=main"]
    seen: set[str] = set()
    async with connect(kubeconfig) as api:
        while (state := client.wait(job, 0.3)["state"]) not in ENDED:
            pods = await _running(api, namespace, name) if state != "queued" else set()
            for pod in pods - seen:
                seen.add(pod)
                if terminal:
                    note(f"You are in job {job}. Leave the shell to give its GPUs back.")
                status = (
                    subprocess.call([*kubectl, "--tty", pod])
                    if terminal
                    else _piped([*kubectl, pod])
                )
                if status == -signal.SIGPIPE:
                    raise SystemExit(128 + signal.SIGPIPE)
                if status and pod in await _running(api, namespace, name):
                    raise MusterError(f"kubectl could not stay attached to pod {pod}.")
    if not seen:  # It has failed before anyone could attach, and may have said why.
        with contextlib.suppress(MusterError):
            os.write(2, b"".join(client.logs(job)))


async def _running(api: Api, namespace: str, job: str) -> set[str]:
    labels = f"batch.kubernetes.io/job-name={job},batch.kubernetes.io/job-completion-index=0"
    path = f"/api/v1/namespaces/{namespace}/pods"
    pods = await api.items(path, labelSelector=labels, fieldSelector="status.phase=Running")
    return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def _piped(command: list[str]) -> int:
    # In a session of its own, since Ctrl-C is for the job.
    kubectl = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    try:
        threading.Thread(target=_feed, args=[kubectl.stdin], daemon=True).start()
        return kubectl.wait()
    finally:
        kubectl.kill()


def _feed(pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError), pipe:
        pipe.write(b"\n")  # The pod waits for this, so that none of its output is missed.
        # In the background, reading the terminal then fails instead of stopping this process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while data := os.read(0, 1 << 16):
            while data:
                data = data[pipe.write(data) :]
