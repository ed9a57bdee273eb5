"""A seeded soak of the single-machine server: `python -m tests.local.soak SEED FAULTS`.

Jobs flow while real processes are killed and frozen, the disk fills, the database is damaged, GPUs
fail and the clock steps. Each round has a new state folder, and begins with one fault of each kind.

The state folder is a small file system in a private mount namespace. Where the kernel allows none,
a full disk is imitated by limiting the size of the files that the server may write.
"""

import contextlib
import os
import random
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter

import psutil

from muster.errors import MusterError
from muster.local.records import RunFolder
from tests.local.forked import ForkingLab
from tests.local.harness import new_lab, until
from tests.local.users import Users

ROUND = 150
POLICY = """
preemption: {notice: 0.2s, min_runtime: 0s, restart_cost: 0s}
local: {grace: 0.3s}
site: {health: {quarantine: 1s, max_share: 1, failed_jobs: 0}}
governance: {bookings: {gpus: {h100: 1}}}
server: {limits: {requests_per_second: 10000}}
teams:
  a: {guarantee: {h100: 2}, resources: {guarantee: {cpu: 0.4}}}
  b: {guarantee: {h100: 1}, resources: {ceiling: {cpu: 0.4}}}
"""
CARDS = [{"name": "NVIDIA H100 80GB HBM3", "uuid": f"GPU-{n}", "mib": 81559} for n in range(4)]
UNSHARE = ["unshare", "--map-root-user", "--mount"]


class Soak:
    def __init__(self, lab, seed, own_disk):
        self.lab, self.own_disk, self.random = lab, own_disk, random.Random(seed)
        self.users, self.faults = Users(lab, self.random), Counter()
        self.database = lab.folder / "state/muster.db"

    def run(self, faults):
        kinds = {self.kill: 3, self.crash: 2, self.fill_disk: 2, self.damage_a_cell: 1}
        kinds |= {self.lose_database: 1, self.hide_database: 1, self.lock_database: 6}
        kinds |= {self.kill_supervisor: 8, self.freeze_supervisor: 8, self.kill_command: 8}
        kinds |= {self.freeze_server: 8, self.kill_forker: 3, self.step_clock: 6}
        kinds |= {self.fail_a_gpu: 2, self.hang_up: 8, self.spoil_policy: 4}
        first = self.random.sample(list(kinds), len(kinds))
        self.lab.start()
        self.users.use_everything()
        while first or self.faults.total() < faults:
            fault = first.pop() if first else self.random.choices([*kinds], [*kinds.values()])[0]
            self.users.act()
            if fault() is not False:
                self.faults[fault.__name__] += 1
            self.pause(0.05)
        self.calm()
        self.users.check()
        until(lambda: not os.listdir(self.lab.folder / "state/runs"))
        # A limit on file size makes the server's log fail too, which Python reports there later.
        assert "Traceback" not in self.lab.said() or not self.own_disk

    def pause(self, most):
        time.sleep(self.random.uniform(0, most))

    def calm(self):
        """A restart some days later ends quarantines, bookings and pauses after false starts."""

        def drained():
            time.sleep(0.2)
            with contextlib.suppress(MusterError):
                self.users.let_all_end()
                ended = all(command.poll() is not None for command in self.lab.commands)
                return ended and not list(self.lab.client.jobs())

        self.lab.kill()
        self.lab.set_cards(CARDS)
        (self.lab.folder / "clock").write_text(str(3 * 86400))
        self.lab.start()
        try:
            until(drained, 240)
        except AssertionError as error:
            error.add_note(str([(job["id"], job["reason"]) for job in self.lab.client.jobs()]))
            raise

    # A fault that finds nothing to befall returns False.

    def kill(self):
        self.lab.kill()
        if self.random.random() < 0.3:
            self.lab.spawn()
            self.pause(0.5)  # Often in the middle of recovering.
            self.lab.kill()
        self.lab.start()

    def crash(self):
        self.lab.kill()
        self.lab.spawn(CRASH_AFTER=str(self.random.randint(1, 250)))
        for _ in range(40):  # If nothing can start for so long, it is killed from outside.
            if until(lambda: self.lab.server.poll() or self.lab.answers()) == -9:
                break
            assert self.lab.server.poll() in (None, -9), self.lab.said()
            self.users.act()
            self.pause(0.1)
        self.lab.kill()
        self.lab.start()

    def freeze_server(self):
        os.kill(self.lab.server.pid, signal.SIGSTOP)
        self.pause(0.2)
        os.kill(self.lab.server.pid, signal.SIGCONT)

    def kill_forker(self):
        if forker := self.lab.forker():
            forker.kill()
        return bool(forker)

    def signal_a_run(self, number, whom):
        """If one runs, or soon does."""
        for _ in range(8):
            if self.signal_now(number, whom):
                return True
            self.users.act()
            self.pause(0.1)
        return False

    def signal_now(self, number, whom):
        def runs():
            for path in (self.lab.folder / "state/runs").iterdir():
                yield path.name.partition(".")[0], RunFolder(path).status()

        for job, status in runs():
            with contextlib.suppress(psutil.Error):
                if status.session and status.exit_code is None and not status.done:
                    process = psutil.Process(getattr(status, whom))
                    if process.environ().get("RIG") == str(self.lab.folder):
                        process.send_signal(number)
                        # A supervisor may have gone on to another run in the meantime.
                        hit = {each for each, now in runs() if getattr(now, whom) == process.pid}
                        self.users.disturbed |= hit | {job} if number == signal.SIGKILL else set()
                        return True
        return False

    def kill_supervisor(self):
        return self.signal_a_run(signal.SIGKILL, "supervisor")

    def kill_command(self):
        return self.signal_a_run(signal.SIGKILL, "session")

    def freeze_supervisor(self):
        return self.signal_a_run(signal.SIGSTOP, "supervisor")

    def fill_disk(self):
        filler = self.lab.folder / "state/filler"
        if self.own_disk:
            with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 16))
        else:
            resource.prlimit(self.lab.server.pid, resource.RLIMIT_FSIZE, (1, -1))
        for _ in range(2):
            self.users.act()
            self.pause(0.3)
        if dies := self.random.random() < 0.3:
            self.lab.kill()
        filler.unlink(missing_ok=True)
        if dies:
            self.lab.start()
        else:
            for process in filter(None, [self.lab.server, self.lab.forker()]):
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (-1, -1))

    def lock_database(self):
        with contextlib.closing(sqlite3.connect(self.database, timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            self.pause(0.2)

    def lose_database(self):
        """The server refuses to start, and an operator puts the files back."""
        self.lab.kill()
        files = {path: path.read_bytes() for path in self.database.parent.glob("muster.db*")}
        for path in files:
            path.unlink()
        self.database.write_bytes(self.random.choice([b"", files[self.database][:2048]]))
        self.lab.spawn()
        assert self.lab.server.wait() == 1 and "muster restore" in self.lab.said()[-400:]
        for path, content in files.items():
            path.write_bytes(content)
        self.lab.start()

    def hide_database(self):
        hidden = self.database.rename(self.database.with_name("hidden"))
        taken = len(self.users.acknowledged)
        with contextlib.suppress(MusterError):
            self.users.submit()
        assert len(self.users.acknowledged) == taken, "a job was taken with no database"
        self.pause(0.3)
        self.lab.kill()
        hidden.rename(self.database)
        self.lab.start()

    def damage_a_cell(self):
        """The job is set aside for a while, and then an operator mends it."""

        def sql(statement, *values):
            with contextlib.closing(sqlite3.connect(self.database)) as connection, connection:
                return connection.execute(statement, values).fetchall()

        self.lab.kill()
        unended = sql("SELECT id, spec FROM jobs WHERE ended IS NULL")
        job, sound = self.random.choice(unended or [("", "")])
        sql("UPDATE jobs SET spec = ? WHERE id = ?", sound[:-1], job)
        if job:
            self.lab.start()
            assert f"Job {job} is set aside" in self.lab.said()
            self.pause(0.5)
            self.lab.kill()
        sql("UPDATE jobs SET spec = ? WHERE id = ?", sound, job)
        self.lab.start()
        return bool(job)

    def fail_a_gpu(self):
        """It lasts until a server has seen it."""
        faulty = self.random.randrange(len(CARDS))
        self.lab.set_cards([card | {"ecc_errors": n == faulty} for n, card in enumerate(CARDS)])
        until(lambda: self.pause(0.2) or "GPU" in str(self.lab.answers()["notes"]))
        self.lab.set_cards(CARDS)

    def step_clock(self):
        (self.lab.folder / "clock").write_text(str(self.random.uniform(-86400, 86400)))

    def hang_up(self):
        body = b'{"command": ["true"], "team": "a", "dry_run": true}'
        head = f"POST /api/v1/jobs HTTP/1.1\r\nHost: m\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.lab.folder / "socket"))
            connection.sendall((head.encode() + body)[: self.random.randint(20, 130)])

    def spoil_policy(self):
        sound = (policy := self.lab.folder / "policy.yaml").read_text()
        policy.write_text(sound.replace("teams", "taems"))
        os.kill(self.lab.server.pid, signal.SIGHUP)
        until(lambda: self.lab.answers()["policy_error"])
        policy.write_text(sound)
        os.kill(self.lab.server.pid, signal.SIGHUP)


def play(seed, faults, own_disk):
    with new_lab(ForkingLab, policy=POLICY, cards=CARDS) as lab:
        (state := lab.folder / "state").mkdir()
        if own_disk:
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", state], check=True
            )
        try:
            (soak := Soak(lab, seed, own_disk)).run(faults)
        except BaseException:
            print(f"Seed {seed} failed. The server said:\n{lab.said()[-4000:]}", file=sys.stderr)
            raise
        finally:
            lab.close()
            if own_disk:
                subprocess.run(["umount", "--lazy", state])
    return soak.faults, soak.users.acts


def main(seed, faults, own_disk=""):
    if not own_disk and os.system(f"{' '.join(UNSHARE)} mount -t tmpfs tmpfs /tmp 2>&-") == 0:
        os.execvp("unshare", [*UNSHARE, sys.executable, "-m", __spec__.name, seed, faults, "yes"])
    met, acts = Counter(), Counter()
    for number, done in enumerate(range(0, int(faults), ROUND), int(seed)):
        more, others = play(number, min(ROUND, int(faults) - done), own_disk)
        met, acts = met + more, acts + others
        print(f"{met.total()} faults: {dict(met)}\n{dict(acts)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
