"""The commands that show the evidence, against a real server."""

import csv
import io
import json

import pytest

from tests.local.harness import QUICK, TWO_TEAMS, hold, new_lab

POLICY = """
governance: {rates: {h100: 2}, authority: {trust_operator: true}}
teams:
  org: {guarantee: {h100: 1}, owner: olga}
  vision:
    parent: org
    guarantee: {h100: 1}
    guarantee_for: {workloads: [training]}
    limits: [{per: user, ceiling: {h100: 3}, hours: {from: "09:00", to: "18:00"}}]
"""
HOSTILE = "=1+1\x1b[2J"


@pytest.fixture(scope="module")
def lab():
    with new_lab(policy=POLICY) as lab:
        yield lab.start()


def test_classes_maps_each_unit_to_nodes_and_quotas(lab):
    lines = [" ".join(line.split()) for line in lab.muster("classes", "h100").stdout.splitlines()]
    assert lines[1].startswith("h100 - 1 with 4 GPUs 4 0") and lines[1].endswith("a node: no")
    assert "h100 vision guarantee 1 training work - olga" in lines
    assert "h100 vision limit per user 3 - 09:00 to 18:00 olga" in lines
    assert lines[-1].endswith(lab.client.request("GET", "/nodes")["nodes"][0]["name"])


def test_a_request_goes_from_its_owner_to_an_approver_and_into_the_audit_trail(lab):
    made = lab.client.request(
        "POST", "/tokens", {"user": "vera", "role": "owner", "teams": ["org"]}
    )
    as_vera = {"MUSTER_TOKEN": made["token"]}
    asking = ["quota", "request", "vision", "--guarantee", "h100=2", "--reason", HOSTILE]
    number = lab.muster(
        *asking, "--expires", "14d", "--evidence", "plan 7", **as_vera
    ).stdout.strip()
    assert "own" in lab.muster("quota", "approve", number, status=1, **as_vera).stderr
    assert "is active" in lab.muster("quota", "approve", number, "--review-by", "7d").stderr
    lab.muster("quota", "delegate", "vision", "h100=1", "--reason", "sweep", **as_vera)
    assert "guarantee of h100 1 -> 2" in lab.muster("quota", "list").stdout
    assert "is revoked." in lab.muster("quota", "revoke", number, "--reason", "done").stderr
    for shown in lab.muster("quota", "show", number).stdout, lab.muster("audit").stdout:
        assert "evidence: plan 7" in shown and "=1+1\\x1b[2J" in shown
    assert "teams.vision.guarantee.h100: 1 -> 2" in shown
    assert "Set teams.vision.owner." in lab.muster("quota", "review").stdout
    assert "--expires: " in lab.muster(*asking, "--expires", "soon", status=2).stderr


def test_a_report_is_a_table_csv_or_json_and_a_label_stays_text(lab):
    job = lab.submit("true", team="vision", labels="project=@SUM(A1)")
    assert lab.result(job) == ("succeeded", 0)
    report = ["report", "--since", "1h", "--by", "team,label:project"]
    assert "vision  @SUM(A1)          1" in lab.muster(*report).stdout
    row = list(csv.DictReader(io.StringIO(lab.muster(*report, "--csv").stdout)))[-1]
    assert (row["label:project"], row["succeeded"]) == ("'@SUM(A1)", "1")
    assert json.loads(lab.muster(*report, "--json").stdout)["total"]["started"] == 1


def test_the_wait_after_a_recall_includes_the_time_before_a_restart():
    with new_lab(policy=QUICK.replace("60s", "0s") + TWO_TEAMS, gpus="h100=2") as lab:
        borrower = lab.start().submit("echo; sleep 600", team="b", gpus=2, interruptible=True)
        lab.logged(borrower)
        lab.logged(lab.submit(f"echo; {hold('done')}", team="a", gpus=2))
        lab.kill()
        lab.start().open("done")
        lab.logged(borrower, times=2)
        times = {step["event"]: step["time"] for step in lab.client.story(borrower)}
        waited = lab.client.request("GET", "/report")["total"]["mean_wait_after_recall"]
        assert waited == pytest.approx(times["start"] - times["requeue"], abs=0.01)
