"""The single-machine server on a real NVIDIA GPU, which must be idle. They use the first one.

The jobs need PyTorch with CUDA, Lightning and Transformers. MUSTER_FRAMEWORKS_PYTHON names a Python
that has them. `nvidia-smi` and CUDA itself are the witnesses of what Muster says.
"""

import os
import shlex
import shutil
import signal
import subprocess

import pytest

from muster.formats.gpu_names import class_of_product
from muster.local.gpus import DetectedGpus
from tests.frameworks.recall import check_recall
from tests.local.harness import alive, new_lab, until
from tests.local.test_terminal import Terminal

PYTHON = os.environ.get("MUSTER_FRAMEWORKS_PYTHON")
pytestmark = pytest.mark.skipif(
    not (PYTHON and shutil.which("nvidia-smi")),
    reason="they need an NVIDIA GPU, and MUSTER_FRAMEWORKS_PYTHON",
)
POLICY = """
preemption: {notice: 60s, min_runtime: 0s}
teams: {a: {guarantee: {CLASS: 1}}, b: {}, frugal: {limits: [{idle_time: 20s}]}}
governance: {telemetry: {every: 2s}}
"""
TAKE = "held = torch.empty(2**30, dtype=torch.uint8, device='cuda'); print(os.getpid(), flush=True)"
WORK = "x = torch.ones(8192, 8192, device='cuda')\nwhile True: (x @ x).sum().item()"
IDENTIFY = "print(*(torch.cuda.get_device_properties(n).uuid for n in range(count())), count())"


def smi(fields, query="gpu"):
    words = ["nvidia-smi", "--id=0", f"--query-{query}={fields}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(words, text=True).strip()


def python(code):
    prelude = "import os, time, torch; count = torch.cuda.device_count"
    return shlex.join([PYTHON, "-c", f"{prelude}\n{code}"])


def start(lab):
    return lab.start(CUDA_VISIBLE_DEVICES=smi("uuid"))


@pytest.fixture(scope="module")
def server():
    with new_lab(policy=POLICY.replace("CLASS", class_of_product(smi("name"))), gpus=None) as lab:
        yield start(lab)


@pytest.fixture
def lab(server):
    yield server
    server.cancel_all()
    until(lambda: not server.answers()["notes"])
    assert "Traceback" not in server.said()


def last_line(lab, job):
    assert lab.result(job) == ("succeeded", 0), lab.log(job)
    return lab.log(job).splitlines()[-1]


def holder(lab, job):
    """The process of a job that has run `TAKE`."""
    return int(until(lambda: [word for word in lab.log(job).splitlines() if word.isdigit()])[-1])


def test_discovery_and_sensors_agree_with_nvidia_smi():
    gpus = DetectedGpus()
    device, reading = gpus.devices[0], gpus.read(gpus.devices[0])
    assert (device.id, device.memory_mib) == (smi("uuid"), int(smi("memory.total")))
    assert device.gpu_class in smi("name").lower().replace(" ", "-")
    assert reading.celsius == pytest.approx(int(smi("temperature.gpu")), abs=10)
    assert (reading.pids, reading.fault, reading.throttled) == ((), "", False)
    assert reading.busy is not None


def test_a_job_sees_its_gpu_and_one_that_asked_for_none_sees_none(lab):
    blind = python(f"{IDENTIFY}; assert not torch.cuda.is_available()")
    without = lab.submit(blind, team="a", gpus=0)
    identity = f"{smi('uuid').removeprefix('GPU-')} 1"
    assert last_line(lab, lab.submit(python(IDENTIFY), team="a")) == identity
    by_uuid = f"CUDA_VISIBLE_DEVICES={smi('uuid')} {python(IDENTIFY)}"  # As while one is lost.
    assert last_line(lab, lab.submit(by_uuid, team="a")) == identity
    assert last_line(lab, without) == "0"


def test_jobs_that_follow_each_other_find_the_gpu_empty_and_start_at_the_first_try(lab):
    script = f"nvidia-smi --id=0 --query-compute-apps=pid --format=csv,noheader; {python(TAKE)}"
    array = lab.submit(script, team="a", array="0-2")
    assert lab.client.wait(array, 120)["state"] == "succeeded"
    for job in lab.client.jobs(array=array, all=True):
        assert job["runs"] == 1 and lab.log(job["id"]).split() == [str(holder(lab, job["id"]))]


def test_two_halves_share_the_gpu_and_a_third_waits(lab):
    keep = "torch.cuda.set_per_process_memory_fraction(float(os.environ['MUSTER_GPU_FRACTION']))"
    script = python(f"{keep}; {TAKE}; time.sleep(600)")
    *halves, third = (lab.submit(script, team="a", gpus=0.5) for _ in range(3))
    pids = {holder(lab, job) for job in halves}
    assert pids == set(map(int, smi("pid", "compute-apps").split()))
    lab.kill()
    start(lab)
    assert lab.state(third) == "queued" and not lab.answers()["notes"]
    lab.client.cancel(halves[0])
    assert alive(holder(lab, third)) and lab.client.job(third)["runs"] == 1


def test_a_busy_job_is_measured_and_an_idle_one_is_ended(lab):
    busy = lab.submit(python(WORK), team="a")
    until(lambda: lab.client.job(busy)["facts"].get("gpu_peak", 0) > 0.9)
    lab.client.cancel(busy)
    idle = lab.submit(python(f"{TAKE}; time.sleep(600)"), team="frugal", interruptible=True)
    assert "idle" in lab.client.wait(idle, 120)["reason"]["code"]


def test_a_process_from_outside_the_queue_is_named_and_keeps_the_gpu(lab):
    words = shlex.split(python(f"{TAKE}; time.sleep(600)"))
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=lab.environment) as outsider:
        pid = int(outsider.stdout.readline())
        job = lab.submit("true", team="a")
        until(lambda: f"pid {pid})" in lab.muster("status").stdout)
        until(lambda: lab.state(job) == "queued")
        outsider.kill()
    assert lab.result(job) == ("succeeded", 0)


def test_running_out_of_memory_is_the_jobs_failure_and_not_the_gpus(lab):
    job = lab.submit(python("torch.empty(2**40, device='cuda')"), team="a")
    assert lab.result(job) == ("failed", 1) and "CUDA out of memory" in lab.log(job)
    assert lab.client.job(job)["runs"] == 1 and not lab.answers()["notes"]
    assert lab.result(lab.submit("true", team="a")) == ("succeeded", 0)


@pytest.mark.parametrize("with_server", [False, True])
def test_a_cuda_daemon_is_gone_before_its_killed_supervisors_gpu_is_given_out(lab, with_server):
    daemon = python(f"{TAKE}\n{WORK}")
    needed = "LD_LIBRARY_PATH=$LD_LIBRARY_PATH"
    job = lab.submit(f"echo of $PPID; (setsid env -i {needed} {daemon} &); sleep 600", team="a")
    pid, supervisor = holder(lab, job), int(lab.log(job).split()[1])
    assert smi("pid", "compute-apps") == str(pid)
    after = lab.submit("nvidia-smi --id=0 --query-compute-apps=pid --format=csv,noheader", team="a")
    if with_server:
        lab.kill()
    os.kill(supervisor, signal.SIGKILL)
    if with_server:
        start(lab)
    assert lab.result(after) == ("succeeded", 0) and lab.log(after) == "" and not alive(pid)
    assert lab.result(job) == ("failed", None)


def test_a_shell_has_the_gpu(lab):
    terminal = Terminal(lab, "shell", "--team=a", PS1="ready> ")
    terminal.type("", "ready> ")
    terminal.type(f"{python(IDENTIFY)}\n", smi("uuid").removeprefix("GPU-"))
    terminal.type("exit\n", "")
    assert terminal.finish() == 0


def test_a_batch_scripts_step_has_the_gpu(lab):
    (lab.folder / "job.sh").write_text(
        f"#!/bin/sh\n#SBATCH --gres=gpu:1 --account=a --output=batch.out\nsrun {python(IDENTIFY)}\n"
    )
    lab.muster("slurm-commands", "bin")
    subprocess.run(
        ["bin/sbatch", "--wait", "job.sh"], cwd=lab.folder, env=lab.environment, check=True
    )
    assert smi("uuid").removeprefix("GPU-") in (lab.folder / "batch.out").read_text()


@pytest.mark.parametrize(
    ("framework", "launcher", "pause"),
    [
        ("plain", "-m torch.distributed.run", 5),
        ("lightning", "", 13),
        ("transformers", "", 13),
    ],
)
def test_a_recalled_job_ends_with_the_same_weights(lab, framework, launcher, pause):
    check_recall(lab, framework, 1, f"DEVICE=cuda {PYTHON} {launcher}", pause, installed=1)
