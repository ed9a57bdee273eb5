"""What the soak does to a controller and to all that it depends on."""

import resource
import shutil
import sys
import time

# Its log goes through a pipe, as a container's does, so that a full disk spares it.
RIGGED = [
    "bash",
    "-c",
    'exec "$@" 2> >(cat >&2)',
    "-",
    sys.executable,
    "-m",
    "tests.local.rigged_server",
]


class Faults:
    """The controller starts on SQLite. Each change to or from PostgreSQL loses its database."""

    def __init__(self, cluster, muster, proxy, postgres, random):
        self.cluster, self.muster, self.proxy = cluster, muster, proxy
        self.postgres, self.random = postgres, random
        self._rig = muster.state.parent
        muster.program, muster.environment["RIG"] = RIGGED, str(self._rig)

    def shuffled(self, *others):
        faults = [
            *others,
            self.kill,
            self.fill_disk,
            self.restart_database,
            self.step_clock,
            self.fail_a_node,
            self.proxy.drop_watches,
            self.expire_watches,
            self.cluster.plane.restart_api_server,
        ]
        return self.random.sample(faults, len(faults))

    def kill(self):
        self.muster.kill()
        self.muster.start()

    def fill_disk(self):
        """It is imitated by a limit on the size of the files that the controller may write."""
        if self.muster.environment.pop("MUSTER_DATABASE", None):
            self._start_afresh()
        pid = self.muster.process.pid
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, -1))
        self._ride_out(lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, (-1, -1)))

    def restart_database(self):
        if "MUSTER_DATABASE" not in self.muster.environment:
            self.muster.environment["MUSTER_DATABASE"] = self.postgres.new_database()
            self._start_afresh()
        self.postgres.stop()
        self._ride_out(self.postgres.start)

    def step_clock(self, seconds=None):
        """A running controller only drifts toward the new time, but the next one starts from it."""
        (self._rig / "clock").write_text(str(seconds or self.random.uniform(-86400, 86400)))
        time.sleep(1)
        self.kill()

    def fail_a_node(self):
        for name in list(self.cluster.kubelet.dead):
            self.cluster.set_ready(name, True)
        self.cluster.set_ready(self.random.choice(list(self.muster.nodes())), False)

    def fail_a_gpu(self):
        """A node reports it for a moment, and goes into quarantine."""
        name = self.random.choice(sorted(self.muster.nodes().keys() - self.cluster.kubelet.dead))
        for status in "True", "False":
            conditions = [{"type": "Ready", "status": "True"}]
            conditions += [{"type": "XIDErrors", "status": status}]
            body = {"status": {"conditions": conditions}}
            self.cluster.request("PATCH", f"/api/v1/nodes/{name}/status", body)
            time.sleep(0.5)

    def damage_database(self):
        if self.muster.environment.pop("MUSTER_DATABASE", None):
            self._start_afresh()
        self.muster.kill()
        (self.muster.state / "muster.db").write_bytes(b"")
        self.muster.start()
        assert "muster restore" in str(self.muster.get("/status")["notes"])

    def expire_watches(self):
        self.proxy.drop_watches(expired=True)

    def _start_afresh(self):
        self.muster.kill()
        shutil.rmtree(self.muster.state)
        self.muster.start()

    def _ride_out(self, mend):
        """Wait until the controller has met the outage, and afterwards until it has recovered."""

        def complains():
            return any("cannot be used" in note for note in self.muster.get("/status")["notes"])

        try:
            self.muster.http.post("/api/v1/resume", json={})  # Audited, so there is a row to write.
            self.cluster.until(complains)
            time.sleep(self.random.uniform(0, 2))
        finally:
            mend()
        if self.random.random() < 0.3:
            self.kill()  # With what it could not write.
        self.cluster.until(lambda: not complains())
