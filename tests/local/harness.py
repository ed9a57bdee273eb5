"""A real server in a folder of its own, and the real commands pointed at it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import muster
from muster.client import Client
from muster.errors import MusterError
from muster.server.store.backup import restore
from muster.server.store.database import Database, locate

ROOT = Path(__file__).parents[2]
MUSTER = [sys.executable, "-m", "muster"]
RIGGED = [sys.executable, "-m", "tests.local.rigged_server"]
QUICK = "preemption: {notice: 60s, min_runtime: 0s}\nlocal: {grace: 0.5s}\n"
TWO_TEAMS = "teams: {a: {guarantee: {h100: 2}}, b: {}, vision: {}}\n"


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.02)
    return result


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def hold(gate):
    """Shell words that wait until a file of this name exists."""
    return f"while [ ! -e {gate} ]; do sleep 0.05; done"


class Lab:
    def __init__(self, folder, policy=QUICK, gpus="h100=4", cards=None):
        """With neither `gpus` nor `cards`, the server finds the machine's real GPUs."""
        self.folder = folder
        self.gpus = ["--gpus", gpus] if gpus and not cards else []
        self.program = RIGGED if gpus or cards else MUSTER
        self.server = None
        self.set_cards(cards or [])
        policy += "" if "teams:" in policy else "\nteams: {default: {}}"
        (folder / "policy.yaml").write_text(f"version: 1\n{policy}")
        folder.chmod(0o755)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MUSTER_")}
        self.environment = inherited | {
            "HOME": str(folder),
            "XDG_STATE_HOME": str(folder),
            "TMPDIR": str(folder),
            "RIG": str(folder),
            "MUSTER_SERVER": f"unix:{folder}/socket",
            "PYTHONPATH": os.pathsep.join([str(Path(muster.__file__).parents[1]), str(ROOT)]),
        }
        self.client = Client(self.environment["MUSTER_SERVER"], token="")

    def spawn(self, **variables):
        arguments = ["--state", "state", "--policy", "policy.yaml", *self.gpus]
        arguments += ["--socket", self.folder / "socket"]
        with open(self.folder / "server.log", "ab") as log:
            self.server = subprocess.Popen(
                [*self.program, "serve", *arguments],
                cwd=self.folder,
                env=self.environment | variables,
                stdout=log,
                stderr=log,
            )

    def start(self, **variables):
        self.spawn(**variables)
        until(lambda: self.answers() or self.server.poll() is not None)
        assert self.server.poll() is None, self.said()
        return self

    def answers(self):
        with contextlib.suppress(MusterError):
            return self.client.request("GET", "/status")

    def said(self):
        return (self.folder / "server.log").read_text()

    def kill(self):
        self.server.kill()
        self.server.wait()

    def close(self):
        """End the server, and every supervisor and job that came from it."""
        if self.server:
            self.kill()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RIG") == str(self.folder):
                    process.kill()

    def lose_database(self):
        """And start afresh, as `muster restore --empty` does."""
        for path in (self.folder / "state").iterdir():
            if path.name not in ("runs", "logs"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        with contextlib.closing(Database(locate(state := self.folder / "state", None))) as store:
            restore(None, store, state, replace=False)

    def set_cards(self, cards):
        (self.folder / "cards.new").write_text(json.dumps(cards))
        (self.folder / "cards.new").replace(self.folder / "cards.json")

    def muster(self, *arguments, status=0, **variables):
        done = subprocess.run(
            [*MUSTER, *arguments],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done
        return done

    def submit(self, script, **options):
        options = {"directory": self.folder, "environment": self.environment} | options
        return self.client.submit(["sh", "-c", script], **options)["id"]

    def log(self, job):
        return b"".join(self.client.logs(job)).decode()

    def logged(self, job, text="\n", times=1):
        until(lambda: self.log(job).count(text) >= times)
        return self.log(job)

    def state(self, job):
        return self.client.job(job)["state"]

    def result(self, job):
        record = self.client.wait(job, 60)
        return record["state"], record["facts"].get("exit_status")

    def open(self, gate):
        (self.folder / gate).touch()

    def cancel_all(self):
        for job in list(self.client.jobs()):
            with contextlib.suppress(MusterError):
                self.client.cancel(job["id"])
        until(lambda: not list(self.client.jobs()))


@contextlib.contextmanager
def new_lab(kind=Lab, **options):
    # Not under pytest's folder, which is too deep for a socket and closed to other users.
    with tempfile.TemporaryDirectory(prefix="muster-test-") as folder:
        lab = kind(Path(folder), **options)
        try:
            yield lab
        finally:
            lab.close()
