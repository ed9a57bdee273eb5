"""Trains a model twice, undisturbed and with a recall, and compares the weights."""

from pathlib import Path

from tests.local.harness import ROOT, until


def check_recall(teams, framework, ranks, launcher, pause, installed):
    """All the `installed` GPUs are guaranteed to team a."""

    def submit(pause, environment):
        program = Path(__file__).with_name("programs.py")
        script = f"{launcher} {program} {framework} $MUSTER_JOB_ID {pause} && echo finished"
        environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "src")}
        return teams.submit(
            script, team="b", gpus=ranks, interruptible=True, environment=environment
        )

    def ends(job):
        assert teams.client.wait(job, 600)["state"] == "succeeded", teams.log(job)
        return teams.folder / job

    quiet = teams.environment | {"HF_HUB_OFFLINE": "1"}
    undisturbed = ends(submit(-1, quiet))
    recalled = submit(pause, quiet)
    until(lambda: "under way" in teams.log(recalled) or teams.state(recalled) == "failed", 600)
    ends(teams.submit("true", team="a", gpus=installed))
    resumed = ends(recalled)

    log = teams.log(recalled)
    assert teams.client.job(recalled)["runs"] == 2 and log.count("finished\n") == 1, log
    assert int((resumed / "first step").read_text()) > pause, log
    assert (resumed / "weights").read_bytes() == (undisturbed / "weights").read_bytes(), log
    times = {step["event"]: step["time"] for step in teams.client.story(recalled)}
    assert times["stop"] < times["notice"] + 59, "it was stopped once it had saved, and no later"
