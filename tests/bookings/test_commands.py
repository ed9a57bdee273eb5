"""The commands, on a real server with real processes, and on a scenario."""

import json
import re
from datetime import date, datetime, time, timedelta

import pytest

from muster import load_scenario, simulate
from muster.cli.periods import read_time
from muster.errors import InvalidInput
from muster.simulator.strategies import STRATEGIES
from tests.server.harness import Process, eventually

POLICY = "preemption: {notice: 0s, min_runtime: 0s}\nteams: {vision: {}}\n"
FILES = {
    "policy.yaml": "teams: {a: {}, b: {}}\n",
    "nodes.csv": "name,gpu_class,gpus\nn1,h100,8\nn2,h100,8\n",
    "jobs.csv": """\
name,team,submit,duration,pods,gpus_per_pod,gpu_class,interruptible,checkpoint_every,booking
sweep,b,0,3d,2,8,h100,true,1h,
paper,a,1h,3h,2,8,h100,,,thursday
rival,b,2h,1h,1,8,h100,,,clash
""",
    "bookings.csv": """\
name,team,gpu_class,gpus,start,end,submit,cancel
thursday,a,h100,16,1d,1d6h,,
clash,b,h100,8,1d5h,1d7h,1h,
forgotten,b,h100,8,2d,2d6h,1h,
dropped,a,h100,8,3d,4d,1h,2h
""",
}


def scenario(folder, **changes):
    for name, text in (FILES | changes).items():
        (folder / name).write_text(text)
    return folder


def test_a_booking_on_one_machine(tmp_path):
    with Process(tmp_path, policy=POLICY) as server:
        borrower = server.submit("sleep 600", gpus=4, options={"interruptible": "true"}).json()[
            "id"
        ]
        create = "booking", "create", "--gpus", 4, "--for", "2h", "--start"
        later = server.muster(*create, "2d", "--reason", "The paper")
        assert later.stdout == "1\n" and "--booking 1" in later.stderr
        refusal = server.muster(*create, "2d1h30m")
        assert refusal.returncode == 1 and "needed for booking 1" in refusal.stderr
        [nearest] = re.findall(r"could is (\S+)\.", refusal.stderr)
        assert server.muster(*create, nearest, "--dry-run").stdout == "It could be kept.\n"

        now = json.loads(server.muster(*create, "now", "--json").stdout)["id"]
        (script := tmp_path / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -G 4 --reservation={now}\n")
        job = server.muster("submit", "--output", tmp_path / "out", script).stdout.strip()
        eventually(lambda: server.job(job)["state"] == "succeeded")
        assert server.job(borrower)["state"] == "queued"
        assert re.search(
            r"1 +vision +h100 +4 +0 +booked .* The paper", server.muster("status").stdout
        )
        server.muster("booking", "cancel", now)
        eventually(lambda: server.job(borrower)["state"] == "running")
        server.http.post(f"/jobs/{borrower}/cancel")
        eventually(lambda: server.job(borrower)["state"] == "cancelled")


def test_a_scenario_tells_how_each_booking_fared(tmp_path):
    summary = simulate(load_scenario(scenario(tmp_path)))
    kept, clash, *others = summary["bookings"]
    assert (kept["outcome"], kept["used_percent"], kept["first_wait_seconds"]) == (
        "accepted",
        50,
        0,
    )
    assert (clash["outcome"], clash["nearest_start_seconds"]) == ("refused", 30 * 3600)
    assert [each["outcome"] for each in others] == ["released", "cancelled"]
    assert summary["succeeded"] == 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_plays_a_scenario_with_bookings(tmp_path, strategy):
    assert simulate(load_scenario(scenario(tmp_path)), strategy=strategy)["succeeded"] == 3


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ("thursday,a,h100,1,5d,6d,,", "on line 2 too"),
        ("x,nobody,h100,1,5d,6d,,", "team"),
        ("x,a,h100,0,5d,6d,,", "at least one"),
        ("x,a,h100,1,5d,6h,,", "a time, not a length"),
        ("x,a,h100,1,5d,6d,7d,", "over before"),
        ("x,a,h100,1,5d,6d,2d,1d", "given up before"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, says):
    with pytest.raises(InvalidInput, match=f"bookings.csv, line 6.*{says}"):
        load_scenario(scenario(tmp_path, **{"bookings.csv": f"{FILES['bookings.csv']}{row}\n"}))


def test_a_window_is_given_in_times_of_day():
    noon = datetime(2030, 6, 5, 12).timestamp()
    assert read_time("--start", "18:00", 1, noon) == noon + 6 * 3600
    assert read_time("--start", "9:00", 1, noon) == noon + 21 * 3600
    assert read_time("--until", "17:00", 1, noon, after=noon + 21 * 3600) == noon + 29 * 3600
    assert read_time("--since", "9:00", -1, noon) == noon - 3 * 3600
    assert read_time("--start", "4pm", 1, noon) == noon + 4 * 3600
    before = date.today()
    found = datetime.fromtimestamp(read_time("--start", "Tomorrow 9:30", 1))
    assert found.time() == time(9, 30) and found.date() - timedelta(1) in (before, date.today())
    with pytest.raises(InvalidInput, match="also takes 18:00"):
        read_time("--start", "soon", 1)
