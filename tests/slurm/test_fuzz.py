"""Whatever Slurm's commands are given, they do it or say why not. The server is a real one."""

import importlib
import shlex
import signal
from contextlib import suppress

import pytest

from muster.cli.job_flags import local_options
from muster.cli.slurm import request, scripts
from muster.cli.slurm.site import Site
from muster.errors import MusterError
from muster.formats.sbatch import read_script
from muster.formats.sbatch.options import parse
from tests.formats.damage import damaged
from tests.local.harness import hold

DIRECTIVES = [
    "-J train -A vision -p gpu -q urgent -t 1-0:30 --gres=gpu:a100:2 --mem=4G -o %x-%j.out",
    "-A vision -N 1-4 -n 4 --ntasks-per-node=4 -c 1 --gpus-per-task=a100:1 --mem-per-cpu=100",
    "-A vision -G a100:2 --cpus-per-gpu=1 -C '[a100|v100]' --signal=B:USR1@120 -t 90 --requeue",
    "-A vision -a 0-9:3%2 -d singleton -b now+2hours --export=ALL,A='1,2' -x n[1-3] --exclusive",
    "-A vision --ntasks-per-gpu=2 -n 4 --mincpus=1 -b 2036-03-01T18:00 --open-mode=append -D /tmp",
]
COMMANDS = [
    "squeue -j 1,2_[1-3%2] -t pd,R -o '%.18i %9P %#j %S' -S -t,i -u 0 -w n[1-2] --me",
    "squeue -O jobid:.9,state,timeleft:5x --start -r -p gpu",
    "sacct -j 1.batch,2 -S 2026-03-01T18:00 -E now+1day -o JobID%-20,Ela,all --units=G -s cd",
    "sacct -aXP --delimiter=, -S 03/01 -E noon -N n[1-2] --name=a,b -l",
    "sinfo -N -o '%#N %.6D %G' -n n[1-2] -t idle,mix -S -c",
    "scontrol show hostnames a[01-03],b7",
    "scontrol show hostlistsorted a2,a10,a01",
    "scontrol -o show job JOB",
    "scontrol update JobId=JOB TimeLimit=+1:30 StartTime=now+1day Gres=gpu:a100:1 NumCPUs=1",
    "scontrol update job JOB MinMemoryNode=1G Features=a100 QOS=urgent Name=x NumNodes=1",
    "scancel -s USR1 -t running -n none 999999_[1-3]",
    "sacctmgr -P show assoc where user=nobody format=Account%9,QOS",
]


class Cluster(Site):
    def __init__(self, client):
        super().__init__(client)
        self.kubernetes = True


@pytest.mark.parametrize("site", [Site, Cluster])
def test_directives(lab, monkeypatch, site):
    monkeypatch.setattr(request, "Site", site)
    accepted = 0
    for line in damaged(*DIRECTIVES):
        with suppress(MusterError):
            script = read_script(f"#!/bin/sh\n#SBATCH {line}\n".encode(), "job.sh")
            flags, _ = scripts.batch_flags(lab.client, script, script.options, "job.sh", {})
            lab.client.preview(["job.sh"], **local_options(flags))
            accepted += 1
    assert accepted and "Traceback" not in lab.said()


def test_flags(lab, monkeypatch):
    job = lab.submit(hold("never"), team="vision", hold=True)
    monkeypatch.setenv("MUSTER_SERVER", lab.client.address)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Some of them ignore SIGTERM.
    done = 0
    for line in damaged(*(each.replace("JOB", job) for each in COMMANDS)):
        try:
            name, *words = shlex.split(line.replace("\0", ""))
        except ValueError:
            continue  # No shell would run it.
        if name in {each.split()[0] for each in COMMANDS}:
            command = importlib.import_module(f"muster.cli.slurm.{name}")
            with suppress(MusterError):
                options, rest = parse(words, command.OPTIONS, mixed=True)
                options.pop("iterate", None)
                done += command.run(options, rest) == 0
    assert done and "Traceback" not in lab.said()
