"""A stand-in for machines that outlive their server, on simulated time, and their driver.

They keep the evidence of a soak: whatever would be a job run twice, too early or on a taken GPU.
"""

from dataclasses import dataclass

from muster.core.api import events
from muster.core.api.health import FaultsMeasured
from muster.core.api.instructions import End, Requeue, StartPods, StopPods, Warn
from muster.core.api.lifecycle import JobState
from muster.core.api.model import NodeSpec, Resources
from muster.driver import Driver
from muster.server.history.record import whole_gpus

GPUS = 4


@dataclass
class Run:
    number: int
    node: str
    gpus: float
    ends: float
    outcome: JobState | None  # None once it has been told to stop.
    then: JobState | None = None
    over: bool = False


class Machines:
    def __init__(self, clock, may_begin):
        self.clock, self.may_begin = clock, may_begin
        self.nodes = {
            name: NodeSpec(name=name, gpu_class="h100", gpus=GPUS, cpu_millis=16_000)
            for name in ("n1", "n2", "n3")
        }
        self.faults, self.outside = {}, {}
        self.runs = {}  # By job, until the server has the result.
        self.begun, self.succeeded, self.ran_out = set(), set(), set()
        self.refusals = 0  # Of the next starts.
        self.wrongs = []
        self.driver = None

    def post(self, event):
        if self.driver:
            self.driver.host.post(event)

    def begin(self, job, number, placement):
        host, node = self.driver.host, placement.nodes[0]
        spec = host.scheduler.job(job).spec
        if spec.held_up:
            return self.post(events.PodsGone(job, untouched=True))
        if self.refusals:
            self.refusals -= 1
            return self.post(events.StartFailed(job, "the machine refused"))
        live = [run for run in self.runs.values() if not run.over]
        used = sum(run.gpus for run in live if run.node == node) + whole_gpus(spec)
        checks = {
            "a GPU was given twice": used <= GPUS,
            "a run began twice": (job, number) not in self.begun,
            "a job runs twice at once": job not in self.runs or self.runs[job].over,
        }
        self.wrongs += [f"{what}: {job}" for what, fine in checks.items() if not fine]
        self.wrongs += [f"{what}: {job}" for what in self.may_begin(spec)]
        habits = host.launch(job).environment
        fails = number <= int(habits["FAILURES"])
        outcome = JobState.FAILED if fails else JobState.SUCCEEDED
        ends = self.clock() + float(habits["WORK"])
        self.runs[job] = Run(number, node, whole_gpus(spec), ends, outcome)
        self.begun.add((job, number))
        return self.post(events.PodsReady(job))

    def advance(self):
        for job, run in list(self.runs.items()):
            if not run.over and run.ends <= self.clock():
                run.over = True
                if run.outcome:
                    self.ran_out.add(job)
                if run.outcome is JobState.SUCCEEDED:
                    self.succeeded.add(job)
                self.report(job, run)

    def report(self, job, run):
        if run.then is JobState.CANCELLED:
            self.post(events.JobCancelled(job))
        timed_out = JobState.FAILED if run.then is JobState.FAILED else None
        self.post(events.PodsGone(job, run.outcome or timed_out))

    def describe(self, name):
        self.post(events.NodeUpdated(self.nodes[name]))
        self.post(FaultsMeasured(name, self.faults.get(name, {})))
        self.post(events.OutsideUseChanged(name, Resources(gpus=self.outside.get(name, 0))))


class MachinesDriver(Driver):
    """It owes the server what a single machine's driver does."""

    keeps_jobs = False

    def __init__(self, machines):
        self.machines = machines

    async def start(self, host):
        machines, self.host = self.machines, host
        machines.driver = self
        for name in machines.nodes:
            machines.describe(name)
        unclaimed = dict(machines.runs)
        for recorded in host.restore():
            run = machines.runs.get(recorded.job)
            if run and run.number == recorded.run:
                del unclaimed[recorded.job]
                if run.over:
                    machines.report(recorded.job, run)
            else:
                self._begin(recorded.job, recorded.run, recorded.placement)
        for job, run in unclaimed.items():
            if not run.over:
                machines.wrongs.append(f"a job runs off the record: {job}")
            elif machines.runs[job] is run:
                del machines.runs[job]

    async def run(self):
        """The soak moves the machines."""

    async def cancel(self, job, by):
        self.host.post(events.JobCancelled(job, by))

    def carry_out(self, instructions):
        machines = self.machines
        for order in instructions if machines.driver is self else ():
            run = machines.runs.get(job := order.job)
            match order:
                case StartPods():
                    self._begin(job, order.run, order.placement)
                case Warn() if run and not run.over and run.number % 2:
                    machines.post(events.CheckpointSaved(job, ready=True))
                case StopPods() if run and not run.over:
                    run.outcome, run.then = None, order.reason.then
                    run.ends = min(run.ends, machines.clock() + 20 * (len(machines.begun) % 3))
                case StopPods() if not run:
                    machines.post(events.PodsGone(job, untouched=True))
                case Requeue() | End() if run and run.over:
                    del machines.runs[job]

    def _begin(self, job, number, placement):
        view = self.host.scheduler.job(job)
        if view and view.state in (JobState.STARTING, JobState.RUNNING):
            self.machines.begin(job, number, placement)
