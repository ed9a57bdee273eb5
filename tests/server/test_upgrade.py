"""An upgrade from the first release's own server, under jobs that run and jobs that wait."""

import os
import subprocess
import sys

import pytest

from muster.errors import MusterError
from tests.local.harness import ROOT, TWO_TEAMS, alive, hold, new_lab, until

RELEASE = "b2a3cf7"
POLICY = "preemption: {notice: 600s, min_runtime: 0s}\nlocal: {grace: 600s}\n" + TWO_TEAMS
BEGIN = "echo $PPID $CUDA_VISIBLE_DEVICES $MUSTER_RESTART_COUNT"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder of its code."""
    folder = tmp_path_factory.mktemp("release")
    unpack = f"git archive {RELEASE} src | tar -x -C {folder}"
    subprocess.run(unpack, shell=True, cwd=ROOT, capture_output=True)
    if not (folder / "src/muster").exists():
        pytest.skip(f"This checkout's history does not reach back to {RELEASE}.")
    return folder / "src"


def start_release(lab, release, **variables):
    """Its code is reached through a link, so that the upgrade can take it from its supervisors."""
    (lab.folder / "installed").symlink_to(release)
    command = [sys.executable, "-Pm", "muster", "serve", "--state=state", "--policy=policy.yaml"]
    with open(lab.folder / "server.log", "ab") as log:
        lab.server = subprocess.Popen(
            [*command, *lab.gpus, f"--socket={lab.folder}/socket"],
            cwd=lab.folder,
            env=lab.environment | variables | {"PYTHONPATH": str(lab.folder / "installed")},
            stderr=log,
        )
    until(lambda: lab.answers() or lab.server.poll() is not None)
    assert "bookings" not in (lab.answers() or ["bookings"]), lab.said()  # Today's code has them.


def submit(lab, script, team="b", **fields):
    body = {"command": ["sh", "-c", script], "directory": str(lab.folder), "team": team}
    body["environment"] = lab.environment | {"OWN": "kept"}
    return lab.client.request("POST", "/jobs", body | fields)["id"]


def test_jobs_logs_cancels_and_ids_carry_on(release, database):
    address = {"MUSTER_DATABASE": database} if database else {}
    borrowing = {"options": {"interruptible": "true"}}
    with new_lab(policy=POLICY, gpus="h100=6") as lab:
        start_release(lab, release, **address)
        failed = submit(lab, "echo sorry; [ -e go ] || exit 3")
        assert lab.result(failed) == ("failed", 3)
        meanwhile = submit(lab, f"{BEGIN}; {hold('stopped')}; echo alone; exit 4")
        cancelled = submit(lab, f"{BEGIN}; exec sleep 600")
        member = f"{BEGIN}; {hold('go')}; echo $MUSTER_ARRAY_INDEX $OWN"
        array = submit(lab, member, array="0-3%2", options={"labels": "project=asr"})
        warned = "until [ -s $MUSTER_NOTICE_FILE -o -e go ]; do sleep 0.05; done"
        recalled = submit(lab, f"{BEGIN}; {warned}; [ -e go ] || exit 75", gpus=2, **borrowing)
        follower = submit(lab, "echo after", after_ok=[array])
        dropped = submit(lab, "echo never", after_any=[cancelled], array="0-1")
        running = [meanwhile, cancelled, f"{array}_0", f"{array}_1", recalled]
        begun = {job: lab.logged(job) for job in running}
        supervisors = {job: words.split()[0] for job, words in begun.items()}
        token = lab.client.request("POST", "/tokens", {"user": "ann"})["id"]

        lab.server.terminate() if database else lab.server.kill()
        lab.server.wait()
        (lab.folder / "installed").unlink()
        lab.open("stopped")
        until(lambda: not alive(supervisors[meanwhile]))
        lab.start(**address)

        assert lab.result(meanwhile) == ("failed", 4) and lab.log(failed) == "sorry\n"
        assert lab.log(meanwhile) == begun[meanwhile] + "alone\n"
        assert all(lab.state(job) == "running" and alive(supervisors[job]) for job in running[1:])
        assert lab.client.job(f"{array}_3")["labels"] == {"project": "asr"}
        assert lab.client.request("GET", "/tokens")[0]["id"] == token
        new = submit(lab, BEGIN)
        assert int(new) == int(dropped) + 1 and lab.result(new) == ("succeeded", 0)
        assert lab.log(new).split()[1] == begun[meanwhile].split()[1]  # The one GPU that is free.

        owner = submit(lab, "true", "a", gpus=2)
        assert lab.result(owner) == ("succeeded", 0)
        assert lab.logged(recalled, times=2).split()[-1] == "1"
        assert lab.client.cancel(dropped) == 2 and lab.client.cancel(cancelled) == 1
        assert lab.result(cancelled)[0] == "cancelled"
        until(lambda: not alive(supervisors[cancelled]))  # It closes its pipe a moment earlier.

        assert lab.state(f"{array}_2") == "queued"
        following = lab.client.logs(f"{array}_1", follow=True)
        lab.open("go")
        assert b"".join(following).decode() == begun[f"{array}_1"] + "1 kept\n"
        assert (
            lab.result(follower) == lab.result(lab.client.retry(failed)["id"]) == ("succeeded", 0)
        )
        for index in range(4):
            assert lab.log(f"{array}_{index}").split()[2:] == ["0", str(index), "kept"]
        assert lab.result(recalled) == ("succeeded", 0) and not lab.answers()["notes"]
        until(lambda: not os.listdir(lab.folder / "state/runs"))
        assert "Traceback" not in lab.said()


def test_its_state_folder_is_not_taken_for_a_new_one_when_the_database_is_lost(release):
    with new_lab(policy=POLICY) as lab:
        start_release(lab, release)
        supervisor = lab.logged(submit(lab, f"{BEGIN}; exec sleep 600")).split()[0]
        lab.kill()
        (lab.folder / "state/muster.db-wal").unlink()
        lab.spawn()
        assert lab.server.wait(60) == 1 and "muster restore" in lab.said() and alive(supervisor)
        with pytest.raises(MusterError):
            submit(lab, "true")
