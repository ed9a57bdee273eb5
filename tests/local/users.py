"""What users do during a soak on one machine, and what must then be true of their jobs.

The jobs themselves keep the evidence: each locks its GPUs, and writes in a ledger when it starts
and finishes.
"""

import contextlib
import os
from collections import Counter

from muster.errors import MusterError

# The locks are inherited by a daemon that ignores SIGTERM, so they last until the job is all gone.
JOB = """#!/bin/sh
descriptor=3
for gpu in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do
    eval "exec $descriptor> gpu-$gpu"
    flock -n -E 99 $descriptor
    [ $? = 99 ] && echo "clash $MUSTER_JOB_ID $gpu:$(cat holder-$gpu)" >> ledger
    echo $MUSTER_JOB_ID > holder-$gpu
    descriptor=$((descriptor + 1))
done
trap 'printf ready > $MUSTER_CHECKPOINT_FILE; exit 75' USR1
echo "start $MUSTER_JOB_ID $MUSTER_RESTART_COUNT" >> ledger
[ "$DAEMON" = True ] && (trap '' TERM; setsid sleep 600 &)
echo output; touch $MUSTER_CHECKPOINT_FILE; sleep ${WORK:-0.3} & wait $! || exit
echo "finish $MUSTER_JOB_ID $MUSTER_RESTART_COUNT" >> ledger
exit ${STATUS:-0}
"""


class Users:
    def __init__(self, lab, random):
        self.lab, self.random, self.client = lab, random, lab.client
        (lab.folder / "job.sh").write_text(JOB)
        self.acts, self.statuses = Counter(), {}  # By name: what such a job exits with.
        self.acknowledged, self.needs = {}, {}  # By id: how many jobs, and what must succeed first.
        self.disturbed = set()  # Jobs and arrays that may end in another way than their own.
        self.bookings, self.terminals = [], []

    def act(self):
        acts = [self.edit, self.hold, self.unhold, self.requeue, self.cancel, self.retry, self.book]
        with contextlib.suppress(MusterError):
            self.unended = [job["id"] for job in self.client.jobs()]
            if len(self.unended) < 8:
                acts += [self.submit] * 14 + [self.sbatch, self.shell]
            act = self.random.choice(acts if self.unended else [self.submit])
            self.acts[act.__name__] += 1
            act()

    def use_everything(self):
        for act in self.submit, self.submit, self.sbatch, self.shell, self.book:
            with contextlib.suppress(MusterError):
                act()

    def some_job(self):
        return self.random.choice(self.unended)

    def submit(self):
        choose, chance = self.random.choice, self.random.random
        name, borrows = f"job{len(self.statuses)}", chance() < 0.4
        self.statuses[name] = choose([0, 0, 3])
        habits = {"WORK": choose([0, 0.05, 0.3, 1]), "DAEMON": chance() < 0.3}
        habits["STATUS"] = self.statuses[name]
        body = {"command": ["sh", "job.sh"], "name": name, "directory": str(self.lab.folder)}
        body |= {"team": choose("ab"), "gpus": self.random.randint(1, 4 if borrows else 2)}
        body["environment"] = self.lab.environment | {k: str(v) for k, v in habits.items()}
        body["options"] = {"interruptible": str(borrows), "retries": choose("0001")}
        body |= {"array": choose(["", "", "", "0-1", "0-2%1"]), "cpus": choose(["", "200m"])}
        body["settings"] = choose([{}, {"signal": "USR1"}, {"checkpoint-dir": "saves"}])
        if self.acknowledged and chance() < 0.2:
            body[choose(["after_ok", "after_any"])] = [list(self.acknowledged)[-1]]
        receipt = self.client.request("POST", "/jobs", body)
        assert receipt["id"] not in self.acknowledged, "an id was given twice"
        self.acknowledged[receipt["id"]] = receipt["jobs"]
        self.needs[receipt["id"]] = body.get("after_ok", [])

    def sbatch(self):
        self.statuses["slurm"] = 0
        words = ["--account=a", "--gpus=1", "--job-name=slurm", "--output=/dev/null"]
        words += self.random.choice([[], ["--array=0-1"], ["--signal=B:USR1@60", "--time=30-0"]])
        self.lab.command("sbatch", *words, "job.sh")

    def shell(self):
        """It is typed ahead. Its command may lose the server, and then the job is cancelled."""
        ours, theirs = os.openpty()
        self.lab.command("shell", "--team=a", terminal=theirs, SHELL="/bin/sh")
        os.close(theirs)
        os.set_blocking(ours, False)
        os.write(ours, b"exec sh job.sh\n")
        self.terminals.append(ours)

    def edit(self):
        change = self.random.choice([{"priority": "high"}, {"gpus": 1}, {"time_limit": "30d"}])
        self.client.edit(self.some_job(), **change)

    def hold(self):
        self.client.hold(self.some_job())

    def unhold(self):
        for job in [job["id"] for job in self.client.jobs() if job["held"]]:
            self.client.unhold(job)

    def requeue(self):
        if self.client.job(job := self.some_job())["name"] == "slurm":
            self.lab.command("scontrol", "requeue", job)
        else:
            self.client.requeue(job)

    def cancel(self):
        self.disturbed.add(job := self.some_job())
        self.client.cancel(job)

    def retry(self):
        receipt = self.client.retry(self.random.choice([*self.acknowledged] or ["1"]))
        self.acknowledged[receipt["id"]] = receipt["jobs"]

    def book(self):
        """A booking that is open recalls borrowers, until it is cancelled."""
        if self.bookings:
            self.client.request("POST", f"/bookings/{self.bookings[-1]}/cancel", {})
            self.bookings.pop()
        else:
            wish = {"team": "b", "gpus": 1, "duration": 60}
            self.bookings.append(self.client.request("POST", "/bookings", wish)["id"])

    def let_all_end(self):
        for terminal in self.terminals:  # A shell that was started again waits for a line.
            with contextlib.suppress(OSError):
                os.write(terminal, b"exit\n")
        self.unhold()

    def check(self):
        ledger = [line.split() for line in (self.lab.folder / "ledger").read_text().splitlines()]
        for _, job, gpu in (line for line in ledger if line[0] == "clash"):
            stories = [self.client.story(each) for each in (job, gpu.partition(":")[2])]
            raise AssertionError(f"a GPU was given out twice: {job}, {gpu}, {stories}")
        records = {job["id"]: job for job in self.client.jobs(all=True)}
        counts = Counter(job["array"] or job["id"] for job in records.values())
        assert self.acknowledged.items() <= counts.items(), "a job was lost"
        assert {line[1] for line in ledger} <= records.keys(), "a job ran off the record"
        for name, job in records.items():
            starts = [run for event, who, run in ledger if (event, who) == ("start", name)]
            assert len(starts) == len(set(starts)), f"a run began twice: {job}"
            assert len(starts) <= 1 or len(starts) <= 1 + self.causes(job), f"ran again: {job}"
            for needed in self.needs.get(job["array"] or name, ()) if starts else ():
                others = [r for r in records.values() if needed in (r["id"], r["array"])]
                assert all(other["state"] == "succeeded" for other in others), job
            unneeded = job["reason"]["code"] == "dependency-failed" and not starts
            unlucky = job["state"] == "rejected" and len(self.client.story(name)) == 2
            if not (name in self.disturbed or job["name"] == "shell" or unneeded or unlucky):
                status = self.statuses[job["name"]]
                assert starts and ["finish", name, starts[-1]] in ledger, job
                assert job["state"] == ("failed" if status else "succeeded"), job
                assert job["facts"]["exit_status"] == status, job
        for terminal in self.terminals:
            os.close(terminal)
        self.acts.update(jobs=len(records), runs=sum(line[0] == "start" for line in ledger))

    def causes(self, job):
        """How many times it was told to go, or had a right to another run."""
        return sum(
            step["event"] in ("notice", "stop") or step["code"] in ("retrying", "hardware-fault")
            for step in self.client.story(job["id"])
        )
