"""Runs the real `muster serve --kubernetes` against a test's cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import httpx

from tests.kubernetes.control_plane import eventually
from tests.kubernetes.preloaded import Preloaded

QUICK = {
    "teams": {"a": {}, "b": {}},
    "preemption": {"notice": 0, "min_runtime": 0, "restart_cost": 0},
    "kubernetes": {"explain_after": 0},
}


def merged(base, changes):
    both = {k: merged(base[k], v) for k, v in changes.items() if isinstance(base.get(k), dict)}
    return base | changes | both


class Controller:
    def __init__(self, folder, kubeconfig):
        folder.mkdir(exist_ok=True)
        self.kubeconfig = kubeconfig
        self.state, self.policy, self.log = folder / "state", folder / "policy.yaml", folder / "log"
        self.environment = os.environ | {"HOME": str(folder), "XDG_STATE_HOME": str(folder)}
        self.environment["XDG_RUNTIME_DIR"] = str(folder)
        self.program = None  # To run in place of `muster`.
        self.process = None

    def set_policy(self, **policy):
        """The keys given are laid over QUICK."""
        draft = self.policy.with_suffix(".new")
        draft.write_text(json.dumps({"version": 1} | merged(QUICK, policy)))
        draft.replace(self.policy)

    def start(self, *flags, **policy):
        """Start it and wait until it is ready. With no policy given, the last one stays."""
        if policy or not self.policy.exists():
            self.set_policy(**policy)
        address = self.state / "server.json"
        address.unlink(missing_ok=True)
        words = ["serve", "--kubernetes", "--listen=127.0.0.1:0", f"--policy={self.policy}"]
        self.process = self._launch(
            [*words, f"--kubeconfig={self.kubeconfig}", f"--state={self.state}", *flags]
        )

        def ready():
            assert self.process.poll() is None, self.output()
            return address.exists() and address.read_text()

        self.url = json.loads(eventually(ready, 120, self.output))["url"]
        self.token = (self.state / "admin.token").read_text().strip()
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        eventually(lambda: self.http.get("/readyz").is_success, 120, self.output)
        return self

    def _launch(self, words):
        if not self.program:
            return Preloaded(words, self.environment, self.log)
        with self.log.open("ab") as log:
            options = {"env": self.environment, "cwd": Path(__file__).parents[2]}
            return subprocess.Popen([*self.program, *words], stdout=log, stderr=log, **options)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def output(self):
        return self.log.read_text()[-6000:] if self.log.exists() else ""

    def get(self, path, **query):
        reply = self.http.get(f"/api/v1{path}", params=query)
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def job(self, job_id):
        return self.get(f"/jobs/{quote(job_id, safe='')}") or {}

    def reaches(self, job_id, state):
        """Wait until a job is in this state, and return it."""
        return eventually(
            lambda: (job := self.job(job_id)).get("state") == state and job,
            explain=lambda: f"{self.job(job_id)}\n{self.output()}",
        )

    def nodes(self):
        return {node["name"]: node for node in self.get("/nodes")["nodes"]}

    def command(self, *arguments):
        environment = self.environment | {"MUSTER_SERVER": self.url, "MUSTER_TOKEN": self.token}
        command = [sys.executable, "-m", "muster", *arguments]
        return subprocess.run(command, env=environment, text=True, capture_output=True)
