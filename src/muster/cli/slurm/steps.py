"""A job step: the tasks that `srun` starts inside a job, on that job's GPUs."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

from muster.cli.slurm import complain, nodes
from muster.cli.slurm.request import Reader, exported, share_out
from muster.core.api.reasons.words import count
from muster.errors import InvalidInput, MusterError
from muster.formats import file_patterns
from muster.formats.sbatch import spellings
from muster.formats.sbatch.options import Given, Options, overlay
from muster.formats.signals import exit_status
from muster.local.files import open_output
from muster.local.slurm import STEPS_FILE

MAX_TASKS = 512
_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU")
_FROM_THE_JOB = ("gpus-per-task", "gpu-bind")
_FOR_A_JOB = ("begin", "dependency", "hold", "signal")
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 30


class Step(Reader):
    def __init__(self, options: Options, commands: Path) -> None:
        inherited = {
            name: Given(value)
            for name in _FROM_THE_JOB
            if (value := os.environ.get(f"SLURM_{name.upper().replace('-', '_')}"))
        }
        super().__init__(overlay(inherited, options))
        self.check_support()
        for name in self.options.keys() & _FOR_A_JOB:
            self.warn(name, "it is for a whole job, and this is a step of one")
        if self.text("open-mode") not in ("", "append", "truncate"):
            raise self.refusal("open-mode", "write append or truncate.")
        self.limit = self.read("time", spellings.time_limit)
        self.patience = self.read("wait", spellings.count)
        share = os.environ.pop(nodes.SHARE, "")
        # One that a task starts stays on that task's node.
        self.hosts = nodes.hosts() if share or "SLURM_STEP_ID" not in os.environ else []
        self.here = int(os.environ.get("SLURM_NODEID") or 0) if self.hosts else 0
        self.total = self._tasks()
        if self.total > MAX_TASKS * self.nodes:
            raise InvalidInput(f"A step may have at most {MAX_TASKS} tasks on a node.")
        self.cpus = self.read("cpus-per-task", spellings.positive)
        # Each step appends a byte, and locks a byte for each GPU or CPU that it has to itself.
        self.ledger = os.open(commands / STEPS_FILE, os.O_WRONLY | os.O_APPEND)
        os.write(self.ledger, b".")
        self.number = os.lseek(self.ledger, 0, os.SEEK_CUR) - 1
        self.opened: list[str] = []  # Files that another node has emptied already.
        self.leads = not share
        if share:
            self.number, self.opened = json.loads(share)
        self.ranks = self._ranks()
        self.own = self.ranks.get(self.here, range(0))
        self.count = len(self.own)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.labellers: list[threading.Thread] = []
        self.files: dict[str, int] = {}

    def run(self, command: list[str]) -> int:
        for warning in () if "quiet" in self.options else self.warnings:
            complain(warning, "warning")
        if "test-only" in self.options:
            return 0
        devices = self._devices() if self.own else None
        if "pty" in self.options and self.total == self.count == 1:  # It has the job's terminal.
            os.chdir(self.text("chdir") or ".")
            os.execvpe(command[0], command, self._variables(0, devices))
        for name in _PASSED_ON:
            signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: self._signal(number))
        try:
            for rank in self.own:
                self._start(command, rank, self._variables(rank, devices))
            self._start_others()
        except OSError as error:
            self._signal(signal.SIGKILL)
            complain(f"{error.filename or command[0]}: {error.strerror}")
            return error.errno or 1
        return self._wait()

    def _tasks(self) -> int:
        most = len(self.hosts) or 1
        named = self.read("nodelist", spellings.hosts) if self.hosts else None
        if unknown := [host for host in named or () if host not in self.hosts]:
            raise self.refusal("nodelist", f"{unknown[0]} is not in $SLURM_JOB_NODELIST.")
        wanted = self.least_nodes() or len(named or ()) or most
        tasks = self.spread(wanted, most, f"its job has {count(most, 'node')}")
        tasks = tasks or int(os.environ.get("SLURM_NTASKS") or self.nodes)
        self.nodes = min(self.nodes, tasks)
        return tasks

    def _ranks(self) -> dict[int, range]:
        """By the place of each of its nodes in the job."""
        named, shunned = (self.read(key, spellings.hosts) or () for key in ("nodelist", "exclude"))
        # Steps that want their resources to themselves take the nodes in turn.
        turn = self.number * self.nodes if self.options.keys() & {"exclusive", "exact"} else 0
        order = sorted(
            (place for place, host in enumerate(self.hosts) if host not in shunned),
            key=lambda place: (self.hosts[place] not in named, (place - turn) % len(self.hosts)),
        )
        if len(places := sorted(order[: self.nodes]) if self.hosts else [0]) < self.nodes:
            raise self.refusal("exclude", "it leaves too few nodes.")
        ends = list(itertools.accumulate(share_out(self.total, self.nodes), initial=0))
        return {place: range(*ends[n : n + 2]) for n, place in enumerate(places)}

    def _start_others(self) -> None:
        """Have the other nodes run their tasks."""
        others = [place for place in self.ranks if place != self.here and self.leads]
        for place in others:
            for name in "output", "error":
                symbols = file_patterns.symbols_of(self._variables(self.ranks[place][0], None))
                self._output(
                    name, symbols | {"n": [*self.ranks].index(place), "N": self.hosts[place]}
                )
        share = {nodes.SHARE: json.dumps([self.number, [*self.files]])}
        for place in others:
            relay = nodes.program("relay", self.hosts[place], *sys.argv[2:])
            self.processes.append(
                subprocess.Popen(
                    relay, env=os.environ | share, stdin=subprocess.DEVNULL, start_new_session=True
                )
            )

    def _devices(self) -> list[str] | None:
        """Wait for the GPUs and CPUs that it asks for, and return the GPUs if it names a number."""
        visible = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
        if asked := self.gpus(self.total):
            asked = asked[0], math.ceil(asked[1] * self.count / self.total)
        cpus = int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)
        cpus = max(cpus, int(os.environ.get("SLURM_NTASKS") or 1) // (len(self.hosts) or 1))
        wanted = (
            self.count * (self.cpus or 1) if self.options.keys() & {"exclusive", "exact"} else 0
        )
        if asked and asked[1] > len(visible):
            raise MusterError(
                f"Unable to create step: it asks for {asked[1]} GPUs; its job has {len(visible)}."
            )
        if "overlap" in self.options or "SLURM_STEP_ID" in os.environ:
            return visible[: asked[1]] if asked else None
        while True:
            gpus = self._lock(range(len(visible)), asked[1] if asked else 0)
            # Without --cpus-per-task a job with GPUs has no CPUs set aside, so none are counted.
            counted = not visible or "SLURM_CPUS_PER_TASK" in os.environ
            cores = range(len(visible), len(visible) + cpus)
            if gpus is not None and self._lock(cores, min(wanted, cpus) * counted) is not None:
                return [visible[place] for place in gpus] if asked else None
            fcntl.lockf(self.ledger, fcntl.LOCK_UN)
            time.sleep(_POLL_SECONDS * (2 + os.getpid() % 7))  # Out of step with other waiters.

    def _lock(self, places: range, wanted: int) -> list[int] | None:
        held: list[int] = []
        for place in places:
            if len(held) < wanted:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self.ledger, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                    held.append(place)
        return held if len(held) == wanted else None

    def _variables(self, rank: int, devices: list[str] | None) -> dict[str, str]:
        kept = tuple(name for name in os.environ if name.startswith(("SLURM", "MUSTER_", "CUDA_")))
        variables = exported(self.text("export"), dict(os.environ), (*kept, "PATH"))
        hosts = [self.hosts[place] for place in self.ranks] if self.hosts else []
        for value, names in (
            (rank, "PROCID"),
            (place := rank - self.own.start, "LOCALID"),
            (self.number, "STEP_ID STEPID"),
            (self.total, "NTASKS NPROCS STEP_NUM_TASKS"),
            (
                spellings.counts([*map(len, self.ranks.values())]),
                "TASKS_PER_NODE STEP_TASKS_PER_NODE",
            ),
            (",".join(map(str, self.own)), "GTIDS"),
            (",".join(hosts) or os.environ.get("SLURM_JOB_NODELIST"), "STEP_NODELIST"),
            (self.nodes, "NNODES STEP_NUM_NODES"),
            (sorted({*self.ranks, self.here}).index(self.here) if self.own else 0, "NODEID"),
            (next(iter(self.hosts), "127.0.0.1"), "LAUNCH_NODE_IPADDR SRUN_COMM_HOST"),
            (self.cpus, "CPUS_PER_TASK"),
            (self.text("job-name") or None, "JOB_NAME"),
        ):
            if value is not None:
                variables |= {f"SLURM_{name}": str(value) for name in names.split()}
        if devices is not None:
            variables["SLURM_STEP_GPUS"] = ",".join(devices)
            each = self.read("gpus-per-task", spellings.gpus)
            if each and self.text("gpu-bind") != "none":
                devices = devices[place * each[1] : (place + 1) * each[1]]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        return variables

    def _start(self, command: list[str], rank: int, variables: dict[str, str]) -> None:
        symbols = file_patterns.symbols_of(variables)
        stdout = self._output("output", symbols) or 1
        stderr = self._output("error", symbols) or (stdout if stdout != 1 else 2)
        source = self.text("input")
        if source in ("", "all") or source.isdecimal():
            source = "" if rank == int(source if source.isdecimal() else 0) else "none"
        path = os.devnull if source == "none" else file_patterns.expand(source, symbols)
        labelled = "label" in self.options
        process = subprocess.Popen(
            command,
            env=variables,
            cwd=self.text("chdir") or None,
            stdin=os.open(path, os.O_RDONLY) if path else None,
            stdout=subprocess.PIPE if labelled else stdout,
            stderr=subprocess.PIPE if labelled else stderr,
            start_new_session=True,  # Or a signal to the job's group would reach it twice.
        )
        self.processes.append(process)
        label = f"{rank:{len(str(self.total - 1))}}: ".encode()
        for pipe, target in ((process.stdout, stdout), (process.stderr, stderr)) * labelled:
            thread = threading.Thread(target=_label, args=(pipe, target, label), daemon=True)
            thread.start()
            self.labellers.append(thread)

    def _output(self, name: str, symbols: dict[str, object]) -> int | None:
        if (pattern := self.text(name)) in ("", "all"):
            return None
        path = os.devnull if pattern == "none" else file_patterns.expand(pattern, symbols)
        if path not in self.files:
            mode = self.text("open-mode") or os.environ.get("SLURM_OPEN_MODE")
            again = "SLURM_RESTART_COUNT" in os.environ
            keep = mode in ("a", "append") or (again and not mode) or path in self.opened
            self.files[path] = open_output(path, keep)
        return self.files[path]

    def _signal(self, number: int) -> None:
        for process in self.processes:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    def _wait(self) -> int:
        strict = "kill-on-bad-exit" in self.options and self.text("kill-on-bad-exit") != "0"
        due = time.monotonic() + (self.limit or float("inf"))
        next_signal = signal.SIGTERM
        while None in (codes := [process.poll() for process in self.processes]):
            now = time.monotonic()
            if next_signal == signal.SIGTERM and strict and any(codes):
                due = now
            elif self.patience and codes.count(None) < len(codes):
                due = min(due, now + self.patience)
            if now >= due:
                self._signal(next_signal)
                due, next_signal = now + _GRACE_SECONDS, signal.SIGKILL
            time.sleep(_POLL_SECONDS)
        for thread in self.labellers:
            thread.join(1)  # A daemon that a task left behind may hold its pipe for ever.
        node = os.environ.get("SLURMD_NODENAME", "localhost")
        statuses = [process.returncode for process in self.processes]
        for rank, code in zip(self.own, statuses, strict=False):
            if code:
                how = signal.strsignal(-code) if code < 0 else f"Exited with exit code {code}"
                complain(f"{node}: task {rank}: {how}")
        return max(map(exit_status, statuses))


def _label(pipe: IO[bytes], target: int, label: bytes) -> None:
    for line in pipe:
        with contextlib.suppress(OSError):
            os.write(target, label + line)
