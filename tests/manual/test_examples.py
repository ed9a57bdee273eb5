"""The sessions that the pages show are what a real server prints."""

import re
import shlex

import pytest
from click.testing import CliRunner

from muster.cli import muster
from tests.local.harness import ROOT, new_lab, until
from tests.local.test_guide import blocks, pattern

ONLY_READ = ("why", "queue")


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def play(lab, command, shown):
    words = shlex.split(command)[1:]

    def printed():
        return " ".join(CliRunner().invoke(muster, words, env=lab.environment).output.split())

    if words[0] in ONLY_READ:  # What these show comes a moment after the command before.
        until(lambda: re.fullmatch(pattern(shown), printed()))
    else:
        assert re.fullmatch(pattern(shown), output := printed()), f"$ {command}\n{output}"


@pytest.mark.parametrize(
    ("policy", "names"),
    [
        (blocks(page("scheduling.md"), "yaml")[0], ["scheduling.md", "server.md"]),
        ("teams: {vision: {}}", ["bookings.md"]),
    ],
    ids=["two-teams", "one-team"],
)
def test_the_first_example_prints_what_it_shows(policy, names):
    sessions = "".join(block for name in names for block in blocks(page(name), "console"))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.MULTILINE)
    assert steps
    with new_lab(policy=policy, gpus="h100=16") as lab:
        lab.start()
        for command, shown in steps:
            play(lab, command, shown)
