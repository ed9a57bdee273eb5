"""Jobs that last as long as the command that started them."""

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from muster.cli import job_text
from muster.cli.job_flags import local_options
from muster.cli.output import note, write_output
from muster.client import Client, is_cluster
from muster.client.answers import ENDED, Job
from muster.errors import InvalidInput, MusterError
from muster.formats.values import round_duration
from muster.local import streams, terminal

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The submitter's own shell may not be in the image.
_BEST_SHELL = 'exec "$(command -v "$0" || command -v bash || echo sh)"'


def run(client: Client, command: Sequence[str], flags: dict[str, Any]) -> int:
    """Run a job with this command's streams, and return its exit status."""
    listener = streams.Listener() if sys.platform == "linux" and not flags["image"] else None
    if not flags["image"]:
        flags = _attached(flags, listener.name if listener else "streams")

    def detached(*_: object) -> bool:
        return not (listener and listener.attached)

    with _submitted(client, command, flags) as job:

        def pass_on(*_: object) -> None:
            signal.signal(signal.SIGINT, _leave)
            try:
                client.signal(job, "INT")
            except MusterError:
                _leave(signal.SIGINT)  # It is not running, so there is nobody to tell.
            note("Interrupted the job. Press Ctrl-C again to cancel it.")

        def cannot_write(error: OSError) -> None:
            failures.append(error)
            with contextlib.suppress(MusterError):
                client.cancel(job)

        failures: list[OSError] = []
        signal.signal(signal.SIGINT, pass_on)
        if _in_cluster(job) and not flags["image"]:
            _attend(client, job, flags, terminal=False)
            return _exit_status(client.job(job))
        if listener:
            listener.start(cannot_write)
        # A job on another machine never attaches, and its output is read from its log.
        try:
            write_output(takewhile(detached, client.logs(job, follow=True)), own=True)
        except MusterError as error:
            if detached():
                note(f"The output of job {job} cannot be shown. {error}")
        ended = client.wait(job)
        if listener:
            listener.drain()
    for failure in failures:
        if isinstance(failure, BrokenPipeError):
            return 128 + signal.SIGPIPE  # Quietly, as any command before `| head`.
        raise MusterError(f"Cancelled job {job}: its output cannot be written: {failure.strerror}.")
    return _exit_status(ended)


def shell(client: Client, command: Sequence[str], flags: dict[str, Any]) -> int:
    """Run a job on a terminal that is joined to this one, and return its exit status."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InvalidInput("`muster shell` needs a terminal. In a script, use `muster run`.")
    flags = flags | {
        "name": flags["name"] or "shell",
        "workload": flags["workload"] or "interactive",
    }
    own = os.environ.get("SHELL") or "sh"
    if is_cluster(client):
        if flags["image"]:
            raise InvalidInput(
                "For a shell in another image, set MUSTER_IMAGE in place of --image."
            )
        command = command or ("sh", "-c", _BEST_SHELL, own)
        with _submitted(client, command, _attached(flags, "terminal")) as job:
            _attend(client, job, flags, terminal=True)
            return _exit_status(client.job(job))
    with tempfile.TemporaryDirectory(prefix="muster-") as folder:
        path = os.path.join(folder, "terminal")
        with (
            socket.create_server(path, family=socket.AF_UNIX) as listener,
            _submitted(client, terminal.wrap(path, command or (own,)), flags) as job,
        ):
            while client.wait(job, 0)["state"] not in ENDED:
                if select.select([listener], [], [], 0.3)[0]:
                    note(f"You are in job {job}. Leave the shell to give its GPUs back.")
                    terminal.attach(listener)
            write_output(client.logs(job))  # Only a failure to open the terminal is logged.
            return _exit_status(client.job(job))


def _attached(flags: dict[str, Any], how: str) -> dict[str, Any]:
    return flags | {"settings": flags.get("settings", {}) | {"attach": how}}


def _in_cluster(job: str) -> bool:
    return "/" in job


def _attend(client: Client, job: str, flags: dict[str, Any], terminal: bool) -> None:
    from muster.cli import attaching
    from muster.client.cluster import kubeconfig_of

    attaching.attend(client, job, kubeconfig_of(flags), terminal)


@contextlib.contextmanager
def _submitted(client: Client, command: Sequence[str], flags: dict[str, Any]) -> Iterator[str]:
    """Submit a job, tell of its waits and warnings, and cancel it if this command ends first."""
    # Until the id is known there is nothing to cancel by, so signals must wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
    job, done = _submit(client, command, flags), threading.Event()
    try:
        threading.Thread(target=_narrate, args=(client, job, done), daemon=True).start()
        for number in _ENDING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, _leave)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
        yield job
    except BaseException:
        with contextlib.suppress(MusterError, OSError):
            client.cancel(job)
            note(f"Cancelled job {job}.")
        raise
    finally:
        done.set()


def _submit(client: Client, command: Sequence[str], flags: dict[str, Any]) -> str:
    if not flags.get("image"):
        receipt = client.submit(command, **local_options(flags))
        for warning in receipt["warnings"]:
            note(warning)
        return receipt["id"]

    from muster.cli import cluster_jobs
    from muster.client.cluster import noticed

    if not is_cluster(client):
        raise InvalidInput(
            "With --image, --server or MUSTER_SERVER must name the cluster's server."
        )
    return noticed(client.job, cluster_jobs.submit(command, flags).id)["id"]


def _leave(number: int, _: object = None) -> None:
    raise SystemExit(128 + number)


def _narrate(client: Client, job: str, done: threading.Event) -> None:
    """Say why the job waits, or that it will be stopped, each time that this changes."""
    told, pause = "", 0.5
    while not done.wait(pause):
        pause = 2
        with contextlib.suppress(MusterError, OSError):
            record = client.job(job)
            reason = record["reason"]
            if record["state"] == "queued":
                news, text = reason["code"], job_text.summary(record)
            elif stop_at := record["stop_at"]:
                left = round_duration(stop_at - time.time())
                news, text = "warned", f"Job {job} will be stopped in {left}. {reason['text']}"
            else:
                news = ""
            if news and news != told:
                note(text)
            told = news


def _exit_status(job: Job) -> int:
    """Also says how the job ended, unless the command simply exited."""
    status = int(job["facts"].get("exit_status") or 0)
    if job["state"] == "succeeded":
        return 0
    if job["state"] != "failed" or not status or status > 128:
        note(job_text.summary(job))
    return status or 1
