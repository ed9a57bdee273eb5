"""`muster supervise`: does for a job in a pod what its supervisor does on one machine.

It writes the script and Slurm's commands, redirects the streams and passes on signals. It hears
only through the files that the kubelet keeps, and answers only by how it exits.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from muster.cli.slurm import nodes
from muster.core.api.model import JobSpec, Placement, PodGroup
from muster.driver import Launch, RecordedRun
from muster.errors import MusterError
from muster.formats.kubernetes.launches import REQUEUE, PodLaunch
from muster.formats.signals import exit_status, signal_order
from muster.local import slurm
from muster.local.files import Files
from muster.local.launch import make_plan
from muster.local.records import RunPlan
from muster.local.supervisor import adopt_orphans, make_mailbox, signal_descendants
from muster.policy.local import Local

_POLL_SECONDS = 0.1


def supervise(path: Path, command: Sequence[str]) -> int:
    """Return the exit status for the pod."""
    launch = msgspec.convert(json.loads(path.read_bytes()), PodLaunch)
    plan, rank = _plan(launch, command), int(os.environ["NODE_RANK"])
    others = nodes.hosts()[1:] if launch.slurm else []
    if others and rank:  # As in Slurm, the script runs on the first node alone.
        plan = replace(plan, command=nodes.program("serve"), files={})
    make_mailbox(plan)
    adopt_orphans()
    with nodes.Allocation([] if rank else others) as allocation:
        status = _Run(plan, leads=not (others and rank)).wait()
        if Path(plan.mailbox, slurm.REQUEUE_FILE).exists():
            Path(os.environ["MUSTER_POD_FAREWELL"]).write_text(REQUEUE)
            status = os.EX_TEMPFAIL
        allocation.done = status == 0
    plan.remove_mailbox()
    return status


def _plan(launch: PodLaunch, command: Sequence[str]) -> RunPlan:
    own, now = dict(os.environ), time.time()
    gpus, index = tuple(map(str, range(int(own["MUSTER_GPUS"])))), own.get("MUSTER_ARRAY_INDEX")
    spec = JobSpec(
        id=f"{launch.number}_{index}" if index else str(launch.number),
        array=str(launch.number) if index else "",
        submitted=now,
        groups=(PodGroup(gpus=len(gpus), cpu_millis=launch.cpu_millis),),
        **{key: getattr(launch, key) for key in ("name", "team", "user", "time_limit")},
    )
    as_if_local = Launch(
        command=tuple(command),
        directory=os.getcwd(),
        environment=own,
        uid=os.getuid(),
        array_index=int(index) if index else None,
        script=launch.script,
        slurm=bool(launch.slurm),
        number=int(own["MUSTER_POD_NUMBER"]),
        settings=launch.settings,
    )
    placement = Placement(own["MUSTER_GPU_CLASS"], ())
    run = RecordedRun(spec.id, int(own["MUSTER_RESTART_COUNT"]) + 1, placement, now)
    plan = make_plan(spec, as_if_local, run, gpus, ",".join(gpus), (), Path(os.devnull), Local())
    # The pod has the last word on where its notices are, and how its ranks meet.
    made = ("SLURM", "MUSTER_SLURM_", "CUDA_VISIBLE_DEVICES", "PATH")
    variables = own | {k: v for k, v in plan.environment.items() if k.startswith(made)}
    if launch.slurm:
        variables |= nodes.variables(variables)
        if launch.slurm.get("requeue", True):
            variables["MUSTER_POD_REQUEUE"] = os.path.join(plan.mailbox, slurm.REQUEUE_FILE)
    # Ranks that run the same command share its files, and none may empty them after another.
    shared = bool(nodes.hosts() and not launch.slurm)
    return replace(plan, environment=variables, append=plan.append or shared)


class _Run:
    def __init__(self, plan: RunPlan, leads: bool) -> None:
        """One that `leads` acts on notices and signals. `srun` passes them to the other nodes."""
        self._plan, self._leads, self._files = plan, leads, Files(plan)
        self._kill_at: float | None = None
        self._terminated = False
        self._heard: dict[str, str] = {}
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        self._on_terminal = os.isatty(0)
        for number in (signal.SIGINT, signal.SIGQUIT) * self._on_terminal:
            signal.signal(number, lambda *_: None)
        try:
            self._process = subprocess.Popen(
                plan.command,
                env=plan.environment,
                start_new_session=not self._on_terminal,
                preexec_fn=self._redirect,
            )
        except OSError as error:
            print(f"muster: cannot run {plan.command[0]}: {error.strerror}", file=sys.stderr)
            sys.exit(126 if isinstance(error, PermissionError) else 127)
        self._files.follow(_log)

    def wait(self) -> int:
        while (status := self._process.poll()) is None:
            time.sleep(_POLL_SECONDS)
            if self._terminated or Path(self._plan.mailbox, slurm.REQUEUE_FILE).exists():
                self._stop()
            with contextlib.suppress(OSError, MusterError):
                self._listen()
        # What it has left behind may be saving too, and would be killed with the container.
        while _has_children():
            self._stop()
            time.sleep(_POLL_SECONDS)
        self._files.finish()
        return exit_status(status)

    def _redirect(self) -> None:
        for stream, path in self._plan.files.items():
            try:
                self._files.redirect(stream, path)
            except OSError as error:
                os.write(2, os.fsencode(f"muster: cannot open {path}: {error.strerror}\n"))
                os._exit(126)

    def _stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._plan.grace_seconds
            signal_descendants(signal.SIGTERM, signal.SIGCONT)
        elif time.monotonic() >= self._kill_at:
            signal_descendants(signal.SIGKILL)

    def _listen(self) -> None:
        if self._leads and self._news("MUSTER_NOTICE_JSON") and self._plan.notice_signal:
            self._send(self._plan.notice_signal, self._plan.notice_to or "batch")
        if self._leads and (order := self._news("MUSTER_POD_SIGNAL")):
            self._send(*signal_order(order.split()[-1]))

    def _news(self, variable: str) -> str:
        """The text of the file that a variable names, if it has changed."""
        text, before = Path(os.environ[variable]).read_text().strip(), self._heard.get(variable)
        self._heard[variable] = text
        return "" if text == before else text

    def _send(self, number: int, to: str) -> None:
        if to == "steps":
            slurm.signal_tasks(number)
        else:
            (os.kill if to or self._on_terminal else os.killpg)(self._process.pid, number)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _log(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
