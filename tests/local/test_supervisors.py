"""What becomes of a job when its supervisor, or the process that forks them, dies or hangs."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from muster.local import leftovers
from muster.local.records import RunFolder, RunStatus
from muster.local.runs import LiveRun
from tests.local.harness import QUICK, TWO_TEAMS, alive, hold, until

# It has no parent, session, environment or open file by which to tell whose it is.
DAEMON = "echo $PPID; setsid sh -c 'env -i sleep 600 <&- >&- 2>&- & echo $!'; exec sleep 600"


def start_daemon(lab, **options):
    job = lab.submit(DAEMON, **options)
    supervisor, daemon = map(int, lab.logged(job, times=2).split())
    process = psutil.Process(daemon)
    until(lambda: process.ppid() == supervisor and process.name() == "sleep")
    return job, supervisor, daemon


def test_a_daemon_is_ended_before_the_gpus_of_a_killed_supervisor_are_given_out(lab):
    _, _, bystander = start_daemon(lab)
    job, supervisor, daemon = start_daemon(lab, gpus=3)
    assert psutil.Process(supervisor).name() == f"job-{job}"
    after = lab.submit(f"grep -s State /proc/{daemon}/status | grep -v zombie; true")
    os.kill(supervisor, signal.SIGKILL)
    assert lab.result(after) == ("succeeded", 0) and lab.log(after) == ""
    assert lab.result(job) == ("failed", None) and alive(bystander)


def test_a_daemon_that_will_not_die_keeps_its_gpus_visibly_and_across_restarts(make_lab):
    lab = make_lab(gpus="h100=1")
    job, supervisor, daemon = start_daemon(lab)
    waiting = lab.submit("true")
    try:
        lab.open(f"immortal-{daemon}")
        lab.kill()
        os.kill(supervisor, signal.SIGKILL)
        for lost_database in False, True:
            lab.start()
            (note,) = until(lambda: [n for n in lab.answers()["notes"] if "SIGKILL" in n])
            assert f"Job {job} " in note and f"(sleep, pid {daemon})" in note and "GPU 0" in note
            if lost_database:
                waiting = lab.submit("true")
            else:
                assert lab.client.job(job)["facts"]["report"] in note
                assert lab.state(waiting) == "queued"
                lab.kill()
                lab.lose_database()
        assert lab.state(waiting) == "queued"
        (lab.folder / f"immortal-{daemon}").unlink()
        assert lab.result(waiting) == ("succeeded", 0) and not alive(daemon)
        assert not lab.answers()["notes"]
    finally:
        if alive(daemon):
            os.kill(daemon, signal.SIGKILL)


def test_a_supervisor_that_a_signal_has_stopped_is_continued(lab):
    job = lab.submit(f"echo $PPID; {hold('thaw')}; exit 3")
    os.kill(int(lab.logged(job)), signal.SIGSTOP)
    lab.open("thaw")
    assert lab.result(job) == ("failed", 3)


def test_a_supervisor_that_is_stopped_between_two_runs_does_not_swallow_the_next(lab):
    job = lab.submit("echo $PPID")
    assert lab.result(job) == ("succeeded", 0)
    with contextlib.suppress(ProcessLookupError):  # It does not wait long for another run.
        os.kill(int(lab.log(job)), signal.SIGSTOP)
    assert lab.result(lab.submit("true")) == ("succeeded", 0)


@pytest.mark.parametrize("restart", [False, True])
def test_a_supervisor_that_hangs_is_killed_and_the_stop_keeps_its_meaning(make_lab, restart):
    policy = QUICK.replace("60s", "0.1s").replace("0.5s", "0.5s, supervisor_timeout: 1s")
    lab = make_lab(policy=policy + TWO_TEAMS, gpus="h100=2")
    # Opening this pipe to write a notice blocks for ever, as on a file system that hangs.
    script = f"[ $MUSTER_RESTART_COUNT = 1 ] && exit; mkfifo $MUSTER_NOTICE_FILE.new; {DAEMON}"
    job = lab.submit(script, team="b", gpus=2, interruptible=True)
    pids = lab.logged(job, times=2).split()
    claimant = lab.submit("true", team="a")
    if restart:
        until(lambda: list(lab.folder.glob("state/runs/*/stop")) or not alive(pids[0]))
        lab.kill()
        lab.start()
    assert lab.result(claimant) == ("succeeded", 0) and not any(map(alive, pids))
    assert lab.result(job) == ("succeeded", 0) and lab.client.job(job)["runs"] == 2


def test_jobs_outlive_the_forker_and_another_takes_its_place(make_lab):
    lab = make_lab()
    job = lab.submit(f"echo $PPID; {hold('forker')}")
    forker = psutil.Process(int(lab.logged(job))).parent()
    assert forker.ppid() == lab.server.pid
    forker.suspend()
    assert lab.result(lab.submit("true")) == ("succeeded", 0)
    forker.kill()
    until(lambda: not alive(forker.pid))
    assert lab.result(lab.submit("true")) == ("succeeded", 0)
    lab.open("forker")
    assert lab.result(job) == ("succeeded", 0)


def test_a_start_that_waits_in_the_forker_of_a_killed_server_happens_once(make_lab):
    lab = make_lab()
    forker = psutil.Process(int(lab.logged(lab.submit("echo $PPID; exec sleep 600")))).parent()
    forker.suspend()
    job = lab.submit("echo once")
    until(lambda: lab.state(job) not in ("queued", "starting"))
    lab.kill()
    lab.start()
    with contextlib.suppress(psutil.NoSuchProcess):  # The first server may have continued it.
        forker.resume()
    assert lab.result(job) == ("succeeded", 0) and lab.log(job) == "once\n"
    until(lambda: not alive(forker.pid))


def test_a_supervisor_that_goes_on_to_another_run_carries_nothing_over(lab):
    large = f"[ $MUSTER_ARRAY_INDEX = 0 ] && {sys.executable} -c 'b\"x\" * 2**27'"
    # Once this output is in the log, the supervisor has opened all that it will.
    copied = "echo up; until [ -s state/logs/$MUSTER_JOB_ID.log ]; do sleep 0.02; done"
    show = "echo $PPID $(ls /proc/$PPID/fd | wc -l); ls /proc/self/fd; grep locks /proc/$$/limits"

    def reused():
        array = lab.submit(f"{large}; {copied}; {show}", gpus=4, array="0-2", output="%j.out")
        assert lab.client.wait(array, 60)["state"] == "succeeded"
        jobs = list(lab.client.jobs(array=array, all=True))
        # One process id and one count of open files, which a leak would never give.
        return len({lab.log(job["id"]).splitlines()[1] for job in jobs}) == 1 and jobs

    first, second, _ = jobs = until(reused)
    assert first["facts"]["memory_bytes_used"] > 2**27 > second["facts"]["memory_bytes_used"]
    logs = [lab.log(job["id"]).splitlines() for job in jobs]
    assert len({log[-1] for log in logs}) == 3
    assert all(log[2:-1] == ["0", "1", "2", "3"] for log in logs)


def test_a_server_that_was_started_before_an_upgrade_can_still_start_supervisors(lab, tmp_path):
    lab.logged(job := lab.submit("echo up; sleep 600"))
    (running,) = lab.folder.glob(f"state/runs/{job}.*")
    changes = {"command": ("false",), "mailbox": str(tmp_path / "mailbox"), "mark": 0}
    (folder := RunFolder(tmp_path / "run")).create(replace(RunFolder(running).plan(), **changes))
    with open(folder.orders, "r+b", buffering=0) as pipe:
        words = ["-Pm", "muster.local.supervisor", folder.path, str(pipe.fileno())]
        subprocess.run([sys.executable, *words], pass_fds=[pipe.fileno()], check=True)
    assert (folder.status().exit_code, folder.status().done) == (1, True)


def test_a_run_whose_status_is_damaged_fails_and_is_not_repeated(lab):
    job = lab.submit("echo $PPID $$; exec sleep 600")
    supervisor, command = map(int, lab.logged(job).split())
    (folder,) = map(RunFolder, lab.folder.glob(f"state/runs/{job}.*"))
    until(lambda: folder.status().session)
    (folder.path / "status").write_bytes(b"\xff garbage")
    os.kill(supervisor, signal.SIGKILL)
    assert lab.result(job) == ("failed", None) and not alive(command)
    assert "damaged" in lab.client.job(job)["reason"]["text"] and lab.client.job(job)["runs"] == 1


def test_a_run_whose_folder_is_deleted_runs_on_and_is_not_repeated(lab):
    job = lab.submit(f"echo once; {hold('deleted')}")
    lab.logged(job)
    (folder,) = map(RunFolder, lab.folder.glob(f"state/runs/{job}.*"))
    folder.remove()
    lab.open("deleted")
    assert lab.result(job) == ("failed", None) and lab.log(job) == "once\n"
    assert "damaged" in lab.client.job(job)["reason"]["text"]


@pytest.mark.parametrize(("exit_code", "expected"), [(None, [77, 0]), (0, [0, 0])])
def test_a_session_is_not_killed_once_its_number_may_be_a_strangers(
    monkeypatch, tmp_path, exit_code, expected
):
    sessions = []

    def kill(plan, session, known):
        sessions.append(session)
        return {psutil.Process()} if len(sessions) == 1 else set()

    monkeypatch.setattr(leftovers, "kill", kill)
    (tmp_path / "status").touch()
    (folder := RunFolder(tmp_path)).save(RunStatus(begun=True, session=77, exit_code=exit_code))
    supervisors_end, orders = os.pipe()
    os.close(supervisors_end)
    asyncio.run(LiveRun(folder, None, orders).finished(lambda: None))
    assert sessions == expected


def test_a_daemon_that_is_forked_during_the_search_for_leftovers_is_found(monkeypatch, tmp_path):
    plan = SimpleNamespace(mark=0, notice_file=tmp_path / "notice")
    environment = os.environ | {"MUSTER_NOTICE_FILE": str(plan.notice_file)}
    with subprocess.Popen(["sleep", "600"], env=environment) as daemon:
        try:
            until(lambda: "MUSTER_NOTICE_FILE" in psutil.Process(daemon.pid).environ())
            listings = [[1], [1, daemon.pid]]  # Its parent has left by the time of the first.
            monkeypatch.setattr(psutil, "pids", lambda: listings.pop(0) if listings else [1])
            assert [each.pid for each in leftovers.kill(plan, 0, ())] == [daemon.pid]
        finally:
            daemon.kill()
