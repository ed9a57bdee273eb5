"""What the GPUs themselves say: who else uses them, and how busy, hot and healthy they are.

NVML hangs when a GPU fails, so it is read on one thread at a time, and never awaited for long.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping

import psutil

from muster.core.api.events import HeatMeasured, NodeUpdated, OutsideUseChanged
from muster.core.api.health import FaultsMeasured
from muster.core.api.model import Resources
from muster.driver import Host
from muster.local.gpus import Device, DeviceReading
from muster.local.machine import Machine, held_by
from muster.local.runs import LiveRun

log = logging.getLogger(__name__)

_STRAYED = (
    "It uses {}, which it was not given. Its program must keep to CUDA_VISIBLE_DEVICES, "
    "so give DeepSpeed neither --num_gpus nor --include."
)
_PATIENCE_SECONDS = 5
_HEAT_EVERY_SECONDS = 60


class Sensors:
    def __init__(
        self, host: Host, machine: Machine, live: Mapping[str, LiveRun], strays: Collection[LiveRun]
    ) -> None:
        self.host, self.machine = host, machine
        self.live, self.strays = live, strays  # The driver's own, as they change.
        self.readings: dict[Device, DeviceReading] = {}
        self._reading: asyncio.Task[None] | None = None
        self._outside_posted: dict[str, int] = {}
        self._heat_due = 0.0
        self._strayed: dict[LiveRun, Device] = {}

    async def read(self) -> bool:
        """Bring the core up to date, and say whether the GPUs answered in time."""
        if self.readings and not self.machine.gpus.change:
            return True
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        done, _ = await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS)
        for task in done:
            task.result()
        return bool(done)

    async def activity(self) -> dict[str, list[float]]:
        if not await self.read():
            return {}
        known = {d.id: r.busy for d, r in self.readings.items() if r.busy is not None}
        return {
            job: [known[device] for device in run.plan.devices]
            for job, run in self.live.items()
            if run.plan.devices and known.keys() >= set(run.plan.devices)
        }

    def post_outside_use(self) -> None:
        ours = held_by(run.plan for run in self.live.values())
        theirs = held_by(run.plan for run in self.strays) | {d.id for d in self.machine.outside}
        for node, devices in self.machine.by_node.items():
            count = sum(device.id in theirs and device.id not in ours for device in devices)
            if count != self._outside_posted.get(node, 0):
                self._outside_posted[node] = count
                self.host.post(OutsideUseChanged(node, Resources(gpus=count)))

    async def _read(self) -> None:
        before = [*self.live.values(), *self.strays]
        gpus = self.machine.gpus
        self.readings = await asyncio.to_thread(lambda: {d: gpus.read(d) for d in gpus.devices})
        runs = {*before, *self.live.values(), *self.strays}
        ignored = self.host.policy.local.ignore_processes
        found = await asyncio.to_thread(_outsiders, self.readings, runs, ignored)
        self.machine.outside, strayed = found
        for job, run in self.live.items():
            if (device := strayed.get(run)) and self._strayed.get(run) != device:
                self.host.annotate(job, report=_STRAYED.format(device.label))
                log.warning("%s: %s", job, _STRAYED.format(device.label))
        self._strayed = strayed
        self.post_outside_use()
        self._post_faults()
        if self.host.now() >= self._heat_due:
            self._heat_due = self.host.now() + _HEAT_EVERY_SECONDS
            self._post_heat()

    def _post_faults(self) -> None:
        faulty = {device: each.fault for device, each in self.readings.items() if each.fault}
        if faulty == self.machine.faulty:
            return
        self.machine.faulty = faulty
        for spec in self.machine.nodes(self.host.policy):
            faults: dict[str, tuple[str, ...] | None] = {
                f"{device.label} {faulty[device]}": tuple(
                    job for job, run in self.live.items() if device.id in run.plan.devices
                )
                for device in self.machine.by_node[spec.name]
                if device in faulty
            }
            self.host.post(FaultsMeasured(spec.name, faults))
            self.host.post(NodeUpdated(spec))

    def _post_heat(self) -> None:
        for node, devices in self.machine.by_node.items():
            readings = [self.readings[device] for device in devices]
            if degrees := [r.celsius for r in readings if r.celsius is not None]:
                self.host.post(HeatMeasured(node, max(degrees), any(r.throttled for r in readings)))


def _outsiders(
    readings: Mapping[Device, DeviceReading], runs: Collection[LiveRun], ignored: Collection[str]
) -> tuple[dict[Device, str], dict[LiveRun, Device]]:
    """What keeps each GPU from being handed out, and the runs that use one which is not theirs."""
    strayed: dict[LiveRun, Device] = {}
    found = {device: reading.fault for device, reading in readings.items() if reading.fault}
    if not any(reading.pids for reading in readings.values()):
        return found, strayed
    supervisors = {pid: run for run in runs if (pid := run.supervisor())}
    held = held_by(run.plan for run in runs)
    used = "is used outside the queue by"
    for device, reading in readings.items():
        for pid in reading.pids:
            try:
                process = psutil.Process(pid)
                run = next(
                    (supervisors[p.pid] for p in process.parents() if p.pid in supervisors), None
                )
                if run and device.id not in run.plan.devices:
                    job, strayed[run] = run.plan.job, device
                    found[device] = f"is used by job {job}, which was not given it"
                elif not run and process.name() not in ignored:
                    found[device] = f"{used} {process.username()} ({process.name()}, pid {pid})"
            except psutil.Error:
                # In a container NVML gives the host's numbers, even for a job's own processes.
                if device.id not in held:
                    found.setdefault(device, f"{used} a process that the server cannot see")
    return found, strayed
