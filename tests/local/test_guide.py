"""The examples in the researcher's guide and the README."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.local.harness import MUSTER, ROOT

GUIDE = (ROOT / "docs/researchers.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def pattern(shown):
    """Numbers, spacing and the user's name may differ, and `...` stands for anything."""
    words = re.escape(" ".join(shown.split())).replace(r"\.\.\.", ".*").replace("maya", r"\S+")
    return re.sub(r"[0-9]+(m[0-9]+s|[ms]\b)?", "[0-9][0-9ms]*", words)


def test_the_guides_commands_print_what_it_shows(make_lab):
    lab = make_lab()
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(GUIDE, "console")), re.M)
    script = [f'muster() {{ {shlex.join(MUSTER)} "$@"; }}', "exec 2>&1"]
    script += [f"{command}; echo ====" for command, _ in steps]
    printed = subprocess.check_output(
        ["sh", "-c", "\n".join(script)], cwd=lab.folder, env=lab.environment, text=True
    )
    assert len(steps) > 10
    for (command, shown), output in zip(steps, printed.split("====\n")[:-1], strict=True):
        assert re.fullmatch(pattern(shown), " ".join(output.split())), f"$ {command}\n{output}"


def test_the_guides_python_runs(teams, lab):
    on_notice, client = blocks(GUIDE, "python")
    subprocess.run([sys.executable, "-c", client], cwd=lab.folder, env=lab.environment, check=True)

    loop = f"""
import os, sys, time
from pathlib import Path
save_checkpoint = lambda: print("saved")
print("up")
while os.environ["MUSTER_RESTART_COUNT"] == "0":
    exec({on_notice!r})
    time.sleep(0.05)
"""
    job = teams.client.submit([sys.executable, "-c", loop], team="b", gpus=2, interruptible=True)
    teams.logged(job["id"])
    teams.submit("true", team="a")
    assert teams.result(job["id"]) == ("succeeded", 0) and teams.log(job["id"]) == "up\nsaved\nup\n"


def test_the_readmes_first_commands_run(make_lab):
    lab = make_lab(gpus="h100=8")
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    lab.environment["PATH"] = f"{Path(sys.executable).parent}:{lab.environment['PATH']}"
    lines = "".join(blocks((ROOT / "README.md").read_text(), "sh")).splitlines()
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[:1] == ["muster"] and words[1] != "serve":
            lab.muster(*words[1:])
    assert lab.result("1") == ("succeeded", 0) and "final error" in lab.log("1")
