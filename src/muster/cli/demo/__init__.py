"""The demo: a real server and real processes in a temporary folder, driven by the real commands."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import click

from muster.cli.output import styled
from muster.client import Client
from muster.errors import MusterError

_POLICY = """\
version: 1
preemption: {notice: 10s, min_runtime: 0s, restart_cost: 1s}
teams:
  language: {guarantee: {h100: 4}}
  vision: {guarantee: {h100: 4}}
"""
_PATIENCE_SECONDS = 120


def play(pause_seconds: float) -> None:
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="muster-demo-") as folder:
        stage = Stage(Path(folder), pause_seconds)
        try:
            _tell_the_story(stage)
        finally:
            stage.clear()


def _tell_the_story(stage: "Stage") -> None:
    stage.say("Two teams share 8 GPUs. These are only declared; the server and the jobs are real.")
    click.echo(textwrap.indent(_POLICY.rstrip(), "  "))
    stage.serve()

    stage.say("Vision is idle, so language fills its guarantee and then borrows the rest.")
    stage.submit("language", "pretrain", 3000)
    borrower = stage.submit("language", "ablation", 3000, "--interruptible")
    stage.until(lambda: stage.has_logged(borrower, b"Starting"))
    stage.muster("queue")

    stage.say("Vision wants its GPUs. The borrower is recalled, with notice to save its work.")
    claimant = stage.submit("vision", "detect", 60, "--time-limit", "3m")
    stage.muster("why", claimant)
    stage.until(lambda: stage.has_logged(claimant, b"Starting"))
    stage.muster("queue")
    stage.muster("status")

    stage.say("Jobs outlive the server. Kill it, and a new one adopts them.")
    stage.kill_server()
    stage.serve()
    stage.muster("wait", claimant)

    stage.say("Vision is done, so the borrower resumes from its checkpoint.")
    stage.until(lambda: stage.has_logged(borrower, b"Starting", times=2))
    stage.muster("logs", borrower)
    stage.muster("why", "--story", borrower)

    stage.say("To share this machine: `muster serve`, then `muster run -- COMMAND`.")


class Stage:
    def __init__(self, folder: Path, pause_seconds: float) -> None:
        self.folder = folder
        self.pause_seconds = pause_seconds
        self.server: subprocess.Popen[bytes] | None = None
        (folder / "policy.yaml").write_text(_POLICY)
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        # Keep clear of any server that the user really has.
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("MUSTER_")} | {
            "MUSTER_SERVER": f"unix:{folder}/socket",
            "XDG_STATE_HOME": str(folder),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
        }
        self.client = Client(self.environment["MUSTER_SERVER"], token="")

    def say(self, text: str) -> None:
        time.sleep(self.pause_seconds if self.server else 0)
        click.echo(styled(f"\n{text}", "cyan", bold=True))
        time.sleep(self.pause_seconds / 2)

    def serve(self) -> None:
        arguments = "serve", "--policy", "policy.yaml", "--gpus", "h100=8"
        self._prompt(f"muster {shlex.join(arguments)} &")
        with open(self.folder / "server.log", "ab") as log:
            self.server = subprocess.Popen(
                [sys.executable, "-m", "muster", *arguments, "--socket", self.folder / "socket"],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave it up, to stop the jobs.
            )
        self.until(lambda: self.client.request("GET", "/status"))

    def kill_server(self) -> None:
        if self.server:
            self._prompt(f"kill -9 {self.server.pid}")
            self.server.kill()
            self.server.wait()

    def submit(self, team: str, name: str, steps: int, *flags: str) -> str:
        flags = "--team", team, "--name", name, "--gpus", "4", *flags
        job = self.muster("submit", *flags, "--", "python3", "train.py", str(steps), keep=True)
        click.echo(job)
        return job

    def muster(self, *arguments: str, keep: bool = False) -> str:
        self._prompt(f"muster {shlex.join(arguments)}")
        done = subprocess.run(
            [sys.executable, "-m", "muster", *arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE if keep else None,
            text=True,
        )
        if done.returncode:
            raise MusterError(f"The demo stopped, because `muster {arguments[0]}` failed.")
        return done.stdout.strip() if keep else ""

    def has_logged(self, job: str, word: bytes, times: int = 1) -> bool:
        return b"".join(self.client.logs(job)).count(word) >= times

    def until(self, condition: Callable[[], object]) -> None:
        end = time.monotonic() + _PATIENCE_SECONDS
        while self.server and self.server.poll() is None and time.monotonic() < end:
            with contextlib.suppress(MusterError):
                if condition():
                    return
            time.sleep(0.05)
        said = (self.folder / "server.log").read_text(errors="backslashreplace")
        raise MusterError(f"The demo is stuck. Its server said:\n{said[-2000:]}")

    def clear(self) -> None:
        if self.server is None:
            return
        with contextlib.suppress(MusterError):
            self.until(lambda: self.client.request("GET", "/status"))
            for job in list(self.client.jobs()):
                self.client.cancel(job["id"])
            self.until(lambda: not list(self.client.jobs()))
        self.server.terminate()
        self.server.wait()

    def _prompt(self, line: str) -> None:
        click.echo(styled(f"$ {line}", bold=True))
