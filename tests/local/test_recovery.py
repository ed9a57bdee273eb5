"""What a new server makes of what a killed one left."""

import os
import shutil
import signal

import msgspec

from muster.local.records import RunFolder
from tests.local.harness import QUICK, TWO_TEAMS, alive, hold, until


def test_a_new_server_adopts_jobs_with_their_logs_gpus_and_exit_statuses(make_lab):
    lab = make_lab(gpus="h100=2")
    ends = lab.submit(f"echo $PPID; {hold('first')}; echo alone; exit 3")
    begin = "touch $MUSTER_CHECKPOINT_FILE; echo $CUDA_VISIBLE_DEVICES"
    stays = lab.submit(f"{begin}; {hold('second')}; echo adopted")
    until(lambda: lab.client.job(stays)["facts"].get("checkpoints"))
    waits = lab.submit("echo $CUDA_VISIBLE_DEVICES")
    supervisor = lab.logged(ends)
    following = lab.client.logs(stays, follow=True)
    assert next(following) == b"1\n"
    lab.kill()
    lab.open("first")
    until(lambda: not alive(supervisor))
    lab.start()
    assert lab.result(ends) == ("failed", 3) and lab.log(ends) == f"{supervisor}alone\n"
    assert lab.result(waits) == ("succeeded", 0) and lab.log(waits) == "0\n"
    assert lab.state(stays) == "running"
    lab.open("second")
    assert b"".join(following) == b"adopted\n" and lab.result(stays) == ("succeeded", 0)
    assert lab.client.job(stays)["facts"].get("checkpoints", 0) < 2  # It is not taken for new.
    until(lambda: not os.listdir(lab.folder / "state/runs"))


def test_a_stop_keeps_its_meaning_when_the_job_ends_with_no_server(make_lab):
    lab = make_lab(policy=QUICK.replace("0.5s", "600s").replace("60s", "0s") + TWO_TEAMS)
    # Short sleeps, since one that is being forked when SIGTERM comes can miss it.
    idle = "while :; do sleep 0.05 & wait; done"
    linger = f"trap 'echo told; {hold('go')}; exit 0' TERM; echo $PPID; {idle}"
    cancelled = lab.submit(linger, team="b")
    late = lab.submit(linger, team="b", time_limit=1)
    recalled = lab.submit(linger, team="b", gpus=2, interruptible=True)
    supervisors = [lab.logged(job).split()[0] for job in (cancelled, recalled)]
    lab.submit("true", team="a", gpus=2)
    lab.logged(recalled, "told")
    lab.client.cancel(cancelled)
    lab.logged(cancelled, "told")
    # On a slow machine its limit can pass before it has set its trap.
    until(lambda: "told" in lab.log(late) or lab.state(late) == "failed")
    supervisors += filter(str.isdigit, lab.log(late).split())
    lab.kill()
    lab.open("go")
    until(lambda: not any(map(alive, supervisors)))
    lab.start()
    assert lab.result(cancelled)[0] == "cancelled"
    assert lab.result(late)[0] == "failed" and lab.client.job(late)["runs"] == 1
    assert len(lab.logged(recalled, times=3).split()) == 3


def test_jobs_are_queued_again_after_the_machine_restarts(make_lab):
    lab = make_lab()
    job = lab.submit("echo $PPID $$ $MUSTER_RESTART_COUNT; exec sleep 600")
    supervisor, command, _ = lab.logged(job).split()
    lab.kill()
    for pid in supervisor, command:
        os.kill(int(pid), signal.SIGKILL)
    (folder,) = (lab.folder / "state/runs").iterdir()
    before = msgspec.structs.replace(RunFolder(folder).plan(), booted="an earlier boot")
    (folder / "plan").write_bytes(msgspec.json.encode(before))
    lab.start()
    assert lab.logged(job, times=2).split()[-1] == "1"


def test_a_job_that_a_lost_database_started_keeps_its_gpus_until_it_ends(make_lab):
    lab = make_lab(gpus="h100=1")
    lab.logged(old := lab.submit(f"echo old; {hold('go')}"))
    lab.kill()
    lab.lose_database()
    lab.start()
    job = lab.submit("echo new")
    assert lab.state(job) == "queued" and "earlier database" in lab.muster("status").stdout
    assert job != old and lab.log(job) == ""
    lab.open("go")
    assert lab.result(job) == ("succeeded", 0) and lab.log(job) == "new\n"


def test_a_stray_file_is_passed_over_and_a_damaged_run_is_named(make_lab):
    lab = make_lab()
    job = lab.submit("echo $PPID $$; [ -e again ] || exec sleep 600")
    pids = lab.logged(job).split()
    lab.kill()
    (folder,) = (lab.folder / "state/runs").iterdir()
    (folder / "plan").write_text("")
    (folder.parent / "notes.txt").touch()
    lab.spawn()
    assert lab.server.wait() == 1 and f"{folder} is damaged" in lab.said()
    for pid in pids:
        os.kill(int(pid), signal.SIGKILL)
    shutil.rmtree(folder)
    lab.open("again")
    assert lab.start().result(job) == ("succeeded", 0) and "Traceback" not in lab.said()
