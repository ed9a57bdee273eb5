"""Short jobs finished each second, against a real Slurm: `sudo python benchmarks/short_jobs.py`.

Each queue runs the same one-line script on the same number of slots, and is timed from the first
submission until it holds no job. The jobs are submitted in three ways: as one array, by one command
for each job, and as separate jobs that wait until all have been submitted, which is not timed.

Slurm and munge are Debian's packages, which are downloaded and unpacked, not installed. Everything
runs in namespaces of its own, with only a loopback network, and ends with this program.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.local.harness import new_lab, until

PACKAGES = "munge libmunge2 libhwloc15 slurm-client slurm-wlm-basic-plugins slurmctld slurmd"
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["sh", "-c", '"$@"; exit $?', "init"]  # The first process must collect orphans.
SUBMITTERS = 4
# As Slurm's High Throughput Computing Administration Guide advises, but for what `TUNINGS` says.
SLURM_CONF = """
ClusterName=benchmark
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=6820-6823
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
PluginDir={libraries}/slurm-wlm
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
PriorityType=priority/basic
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
{tuning}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MaxArraySize=10001
MaxJobCount=100000
MessageTimeout=60
MinJobAge=2
SlurmctldDebug=error
SlurmdDebug=error
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=all Nodes=ALL Default=YES
"""
# The guide's sample waits two seconds between passes, which would leave a few slots idle. Even with
# no wait, Slurm 22.05 fills freed slots once a second, unless an epilog reports each job's end.
TUNINGS = {"slurm": "", "slurm with an epilog": "Epilog=/bin/true"}


class Queue:
    """`environment` is that of its commands."""

    def command(self, *words):
        return subprocess.check_output(list(map(str, words)), env=self.environment, text=True)

    def submit_each(self, script, jobs):
        with ThreadPoolExecutor(SUBMITTERS) as submitters:
            list(submitters.map(lambda _: self.submit(script), range(jobs)))


class Muster(Queue):
    def __init__(self, stack, slots):
        self.lab = stack.enter_context(new_lab(policy="", gpus=f"slot={slots}"))
        self.environment = self.lab.environment
        # Installed programs have their bytecode cached, whatever this environment says.
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.lab.start()

    def muster(self, *words):
        return self.command(Path(sys.executable).with_name("muster"), *words)

    def submit(self, script, *flags):
        self.muster("submit", *flags, script)

    def queue_up(self, script, jobs):
        self.muster("pause")
        for _ in range(jobs):
            self.lab.client.submit([script], environment=self.environment)

    def release(self):
        self.muster("resume")

    def is_empty(self):
        return not list(self.lab.client.jobs())


class Slurm(Queue):
    def __init__(self, stack, slots, root, tuning):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        (libraries,) = (root / "usr/lib").glob("*-linux-*")
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(SLURM_CONF.format_map(locals()))
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{libraries}:{libraries}/slurm-wlm",
            "PATH": f"{root}/usr/bin:{root}/usr/sbin:{os.environ['PATH']}",
        }

        def start(*words):
            with open(root / "daemons.log", "ab") as log:
                daemon = subprocess.Popen(words, env=self.environment, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        (folder / "spool").mkdir()
        self.command("mungekey", f"--keyfile={folder}/key")
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed", "log")]
        socket_file = folder / "munge.socket"
        folder.chmod(0o755)
        start("munged", "--foreground", "--num-threads=10", f"--socket={socket_file}", *files)
        until(socket_file.exists)
        start("slurmctld-wlm", "-D", "-c")
        start("slurmd-wlm", "-D", "-d", root / "usr/sbin/slurmstepd-wlm")
        until(lambda: self.command("sinfo", "--noheader", "--format=%T").strip() == "idle")

    def submit(self, script, *flags):
        self.command("sbatch", "--output=/dev/null", *flags, script)

    def queue_up(self, script, jobs):
        self.command("scontrol", "update", "PartitionName=all", "State=DOWN")
        self.submit_each(script, jobs)

    def release(self):
        self.command("scontrol", "update", "PartitionName=all", "State=UP")

    def is_empty(self):
        return not self.command("squeue", "--noheader")


def jobs_per_second(queue, way, jobs):
    with tempfile.TemporaryDirectory() as folder:
        script, ledger = Path(folder, "job.sh"), Path(folder, "ledger")
        script.write_text(f"#!/bin/sh\necho >> {ledger}\n")
        script.chmod(0o755)
        ledger.touch()
        if way == "waiting":
            queue.queue_up(script, jobs)
        began = time.perf_counter()
        if way == "array":
            queue.submit(script, f"--array=1-{jobs}")
        elif way == "commands":
            queue.submit_each(script, jobs)
        else:
            queue.release()
        until(lambda: ledger.stat().st_size >= jobs, 600)  # Asking the queue would slow it.
        until(queue.is_empty)
        seconds = time.perf_counter() - began
        assert ledger.stat().st_size == jobs, "a job ran twice"
    return jobs / seconds


def measure(root, options):
    # Slurm looks up no address while the only one is 127.0.0.1.
    for words in "link set lo up", "address add 127.0.0.2/8 dev lo":
        subprocess.run(["ip", *words.split()], check=True)
    results = defaultdict(dict)
    for slots in options.slots:
        slurms = {name: partial(Slurm, root=root, tuning=text) for name, text in TUNINGS.items()}
        for name, make in {"muster": Muster, **slurms}.items():
            with contextlib.ExitStack() as stack:
                queue = make(stack, slots)
                jobs_per_second(queue, "array", 1)  # Whatever is loaded late is loaded now.
                for way in options.ways:
                    jobs = options.jobs or (64 if way == "commands" else max(8 * slots, 96))
                    row, rate = f"{way}, {slots} slots", jobs_per_second(queue, way, jobs)
                    print(f"{row}: {name} finishes {rate:.1f} a second", file=sys.stderr)
                    results[row][name] = rate
    for rates in results.values():
        rates["ratio to the faster slurm"] = rates["muster"] / max(map(rates.get, TUNINGS))
        rates.update({name: round(rate, 1) for name, rate in rates.items()})
    return results


def main():
    ways = ["array", "waiting", "commands"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, help="By default, from 64 to eight for each slot.")
    parser.add_argument("--slots", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--unpacked", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.unpacked:
        print(json.dumps(measure(options.unpacked, options), indent=2))
        return
    with tempfile.TemporaryDirectory(prefix="slurm-packages-") as root:
        download = ["apt-get", "download", "-qq", *PACKAGES.split()]
        subprocess.run(download, cwd=root, stdout=sys.stderr, check=True)
        for package in Path(root).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
        if subprocess.call([*UNSHARE, sys.executable, *sys.argv, f"--unpacked={root}"]):
            logs = (log.read_text()[-4000:] for log in Path(root).glob("*.log"))
            sys.exit(f"The benchmark failed.\n{''.join(logs)}")


if __name__ == "__main__":
    main()
