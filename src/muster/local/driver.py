"""The driver for one machine: instructions become processes, and their ends become events.

The state folder holds `logs/JOB.log`, and under `runs/` a folder for each run that the store has
not yet seen end. A start is committed before it is carried out, and is carried out only if its
folder shows that it never began. So whenever the server dies, no run is lost or repeated.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from muster.core.api import events
from muster.core.api.instructions import (
    End,
    Instruction,
    Requeue,
    StartPods,
    StopPods,
    Warn,
    Withdraw,
)
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, Seconds
from muster.core.api.rentals import Rent, RentalRefused
from muster.driver import Driver, Host, Launch, RecordedRun
from muster.errors import MusterError
from muster.formats.signals import exit_status, signal_order
from muster.formats.values import round_duration
from muster.local import launch, logs
from muster.local.forker import Forker
from muster.local.gpus import DetectedGpus, Gpus
from muster.local.machine import Machine
from muster.local.records import Cause, Notify, Retract, RunFolder, RunPlan, SendSignal
from muster.local.runs import LiveRun
from muster.local.sensors import Sensors

log = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 1
_NAMED_SURVIVORS = 5


class LocalDriver(Driver):
    keeps_jobs = False
    sensors: Sensors

    def __init__(self, state: Path, gpus: Mapping[str, int] | None) -> None:
        self.machine = Machine(DetectedGpus() if gpus is None else Gpus(gpus))
        self.runs_folder = state.absolute() / "runs"
        self.logs_folder = state.absolute() / "logs"
        self.live: dict[str, LiveRun] = {}
        self.finished: dict[str, RunFolder] = {}  # Kept until the store has the result.
        self.strays: list[LiveRun] = []  # Runs that the store has never heard of.
        self.forker = Forker()
        self.batches: asyncio.Queue[Sequence[Instruction]] = asyncio.Queue()
        self.unwatched: asyncio.Queue[tuple[str, LiveRun]] = asyncio.Queue()

    async def start(self, host: Host) -> None:
        self.host = host
        self.sensors = Sensors(host, self.machine, self.live, self.strays)
        self._make_folders()
        self.policy_changed()
        unclaimed = {path for path in self.runs_folder.iterdir() if path.is_dir()}
        never_began = []
        for run in host.restore():
            if (view := host.scheduler.job(run.job)) is None:
                continue
            unclaimed.discard((folder := self._folder(view.spec, run.run)).path)
            if (found := LiveRun.find(folder)) is None:
                never_began.append(run)
                continue
            found.tell(Retract())  # The core warns it again if there is still cause.
            if found.is_over():
                await self._settle(run.job, found)
                continue
            found.has_new_checkpoint()  # Or an old save would pass for one of this moment.
            self._hold(run.job, found)
            if cause := folder.stop() or folder.status().stop:
                found.stop(cause, host.policy.local.supervisor_timeout)
        for folder in map(RunFolder, unclaimed):
            if (stray := LiveRun.find(folder)) is None or stray.is_over():
                folder.remove()
            else:
                self.strays.append(stray)
                self.unwatched.put_nowait(("", stray))
        await self.sensors.read()
        for run in never_began:
            if run.from_backup:
                unknown = "it ended after the backup was made, so its result is unknown"
                host.post(events.PodsGone(run.job, JobState.FAILED, unknown))
            else:
                self._begin(run)

    async def run(self) -> None:
        with contextlib.closing(self.forker):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._obey())
                tasks.create_task(self._look_around())
                while True:
                    tasks.create_task(self._settle(*await self.unwatched.get()))

    def carry_out(self, instructions: Sequence[Instruction]) -> None:
        self.batches.put_nowait(instructions)

    def policy_changed(self) -> None:
        for node in self.machine.nodes(self.host.policy):
            self.host.post(events.NodeUpdated(node))

    def check(self, submitted: Launch) -> None:
        launch.check(submitted)

    async def cancel(self, job: str, by: str) -> None:
        self.host.post(events.JobCancelled(job, by))

    async def signal(self, job: str, name: str) -> None:
        order = SendSignal(*signal_order(name))
        if job not in self.live:
            raise MusterError(f"Job {job} is not running.")
        self.live[job].tell(order)

    def logs(self, job: str, follow: bool) -> AsyncIterator[bytes]:
        if job not in self.host.scheduler and not self._log(job).exists():
            kept = round_duration(self.host.policy.server.retention.logs)
            raise MusterError(
                f"Job {job} has no log. Logs are deleted {kept} after their jobs end "
                "(server.retention.logs in the policy)."
            )
        return logs.read(self._log(job), lambda: follow and job in self.host.scheduler)

    def highest_id(self) -> int:
        return logs.highest_id(self.logs_folder)

    def forget(self, ended_before: Seconds) -> None:
        logs.delete_older(self.logs_folder, ended_before, keep=self.host.scheduler.__contains__)

    async def activity(self) -> dict[str, list[float]]:
        return await self.sensors.activity()

    def notes(self) -> list[str]:
        notes = [f"{device.label} {state}." for device, state in self.machine.outside.items()]
        for run in *self.live.values(), *self.strays:
            if run.survivors:
                notes.append(f"Job {run.plan.job} is over. {self._withheld(run)}")
            elif run in self.strays:
                notes.append(
                    f"Job {run.plan.job} of an earlier database still runs, as process "
                    f"{run.folder.status().session}. Its GPUs are held until it ends."
                )
        return notes

    def _withheld(self, run: LiveRun) -> str:
        labels = [d.label for d in self.machine.gpus.devices if d.id in run.plan.devices]
        return (
            f"SIGKILL has not ended {len(run.survivors)} of its processes "
            f"({'; '.join(run.survivors[:_NAMED_SURVIVORS])}). Until they are gone, it keeps "
            f"{', '.join(labels) or 'its place'}."
        )

    async def _obey(self) -> None:
        while True:
            batch = await self.batches.get()
            if any(isinstance(instruction, StartPods) for instruction in batch):
                await self.sensors.read()
            for instruction in batch:
                self._carry_out(instruction)
                await asyncio.sleep(0)  # Hundreds of starts must not hold up the API.

    def _carry_out(self, instruction: Instruction) -> None:
        job, live = instruction.job, self.live.get(instruction.job)
        match instruction:
            case StartPods(placement=placement, run=number):
                self._begin(RecordedRun(job, number, placement, self.host.now()))
            case Warn(reason=reason, stop_at=stop_at) if live:
                live.tell(Notify(Cause.of(reason), stop_at))
            case Withdraw() if live:
                live.tell(Retract())
            case StopPods(reason=reason) if live:
                live.stop(Cause.of(reason), self.host.policy.local.supervisor_timeout)
            case StopPods() if job not in self.finished:
                with contextlib.suppress(OSError):
                    self._log(job).touch()  # It never began, so its log is empty, not deleted.
                self.host.post(events.PodsGone(job, untouched=True))
            case Rent(order=order):
                self.host.post(RentalRefused(order.id, "a single machine's server cannot rent."))
            case Requeue() | End():
                if folder := self.finished.pop(job, None):
                    folder.remove()
                logs.touch(self._log(job))

    def _begin(self, run: RecordedRun) -> None:
        view = self.host.scheduler.job(run.job)
        if view is None or view.state not in (JobState.STARTING, JobState.RUNNING):
            return  # It is being stopped already, and `StopPods` follows.
        if view.spec.held_up:  # It was set aside after its start had been recorded.
            self.host.post(events.PodsGone(run.job, untouched=True))
            return
        spec, plans = view.spec, self._plans()
        devices = self.machine.choose(
            run.placement, sum(g.pods * g.gpus for g in spec.groups), plans
        )
        if devices is None:
            self.host.post(events.StartFailed(run.job, "its GPUs are used outside the queue"))
            return
        folder = self._folder(spec, run.run)
        try:
            self._make_folders()  # Someone may have deleted the logs to free the disk.
            if run.run == 1:
                self._log(run.job).unlink(missing_ok=True)  # An earlier database had this id.
            plan = launch.make_plan(
                spec,
                self.host.launch(run.job),
                run,
                devices,
                self.machine.visible(devices),
                {plan.port for plan in plans},
                self._log(run.job),
                self.host.policy.local,
            )
            self._hold(run.job, LiveRun.spawn(folder, plan, self.forker))
        except OSError as error:
            log.warning("Job %s could not be started: %s", run.job, error)
            folder.remove()
            self.host.post(events.StartFailed(run.job, error.strerror or str(error)))
        except Exception as error:  # Or one odd job would bring down every server that tried it.
            log.exception("Job %s could not be started.", run.job)
            folder.remove()
            self.host.post(events.PodsGone(run.job, JobState.FAILED, ascii(error)[:200]))
        else:
            if run.run > 1:
                self.host.annotate(run.job, exit_status=None)  # It was an earlier run's.
            self.host.post(events.PodsReady(run.job))

    def _hold(self, job: str, run: LiveRun) -> None:
        self.live[job] = run
        self.unwatched.put_nowait((job, run))

    async def _settle(self, job: str, run: LiveRun) -> None:
        def stuck() -> None:
            log.warning("Job %s is over. %s", run.plan.job, self._withheld(run))
            self.host.annotate(job, report=self._withheld(run))

        status = await run.finished(stuck)
        if run.survivors:
            self.host.annotate(job, report=None)
        if status.exit_code and not status.stop:
            await self.sensors.read()  # Its GPU may be to blame.
        saved = run.has_new_checkpoint()
        if not status.done:
            run.plan.remove_mailbox()
        if run in self.strays:
            self.strays.remove(run)
            run.folder.remove()
            self.sensors.post_outside_use()
            return
        self.live.pop(job, None)
        if (view := self.host.scheduler.job(job)) is None:
            run.folder.remove()
            return
        self.finished[job] = run.folder
        self.sensors.post_outside_use()
        if saved:
            self.host.post(events.CheckpointSaved(job))
        if (code := status.exit_code) is not None:
            self.host.annotate(job, exit_status=exit_status(code))
        if status.done:
            self.host.annotate(
                job, cpu_millis_used=status.cpu_millis, memory_bytes_used=status.memory_bytes
            )
        expected = view.state is JobState.STOPPING or view.stop_at is not None
        if status.stop and status.stop.then is JobState.CANCELLED and not expected:
            self.host.post(events.JobCancelled(job))  # A full disk may have kept it from the store.
        if status.begun:
            self.host.post(events.PodsGone(job, *run.outcome(status, expected)))
            return
        if view.state is not JobState.STOPPING:
            self.host.post(events.StartFailed(job, "its supervisor did not start; see its log"))
        self.host.post(events.PodsGone(job, untouched=True))

    async def _look_around(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_SECONDS)
            self.forker.resume()
            for job, run in self.live.items():
                run.resume()
                if run.has_new_checkpoint():
                    self.host.post(events.CheckpointSaved(job, run.is_ready_to_stop()))
            await self.sensors.read()

    def _make_folders(self) -> None:
        for path in self.runs_folder, self.logs_folder:
            path.mkdir(mode=0o700, exist_ok=True)

    def _plans(self) -> list[RunPlan]:
        return [run.plan for run in (*self.live.values(), *self.strays)]

    def _folder(self, spec: JobSpec, run: int) -> RunFolder:
        """The time in the name tells apart jobs to which different databases gave one id."""
        return RunFolder(self.runs_folder / f"{spec.id}.{run}.{spec.submitted:.0f}")

    def _log(self, job: str) -> Path:
        return self.logs_folder / f"{job}.log"
