"""The examples in the pages on the server, run against a real one."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from muster.cli import muster
from muster.formats.policy import parse_policy
from muster.policy.server import Server
from tests.server.harness import Process

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run(server, lines, **environment):
    """Return all that these commands print. Without a token, they come from the operator."""
    given = {"MUSTER_SERVER": f"unix:{server.where['socket']}", "MUSTER_TOKEN": "", **environment}
    printed = ""
    for line in lines.splitlines():
        result = CliRunner().invoke(muster, shlex.split(line, comments=True)[1:], env=given)
        assert result.exit_code == 0, f"{line}: {result.exception!r} {result.output}"
        printed += result.stdout
    return printed


@pytest.mark.parametrize("page", ["server.md", "monitoring.md"])
def test_the_policies_are_valid_and_only_the_defaults_change_nothing(page):
    [text] = blocks(page, "yaml")
    assert (parse_policy(text).server == Server()) == ("# the defaults" in text)


def test_tokens_pauses_and_backups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy, *others = blocks("access.md", "yaml")
    [for_the_dashboard] = blocks("dashboard.md", "sh")
    assert all(parse_policy(text).server != Server() for text in others)
    tokens, renewal = blocks("access.md", "sh")
    pauses, backups = blocks("server.md", "sh")
    with Process(tmp_path, policy=policy) as server:
        backup, restore = backups.replace("/var/lib/muster", str(server.state)).splitlines()
        making, _, revoking = tokens.strip().rpartition("\n")
        assert re.search(r"olga +owner +vision", run(server, making))
        run(server, re.sub(r"\w+$", server.http.get("/tokens").json()[0]["id"], revoking))
        assert run(server, for_the_dashboard).count("muster_") == 2
        assert run(server, pauses).endswith("team vision: preemption.\nNothing is paused.\n")
        run(server, backup)
        run(server, "muster token create after-the-backup\n" + renewal)
        assert server.http.get("/whoami").status_code == 401
    run(server, restore)
    with server:
        listed = run(server, "muster token list")
        assert re.search("ann .* revoked", listed) and "after-the-backup" not in listed


def test_two_colleagues_change_quota_with_tokens_from_a_new_server(tmp_path):
    [policy], (reports, asking, deciding) = (blocks("governance.md", x) for x in ("yaml", "sh"))
    policy, found = re.subn(r" *telemetry: .*\n", "", policy)  # It names a host that is not ours.
    assert found == 1
    policy += "  authority: {trust_operator: true}\n"
    with Process(tmp_path, policy=policy, gpus=256) as server:
        owner = run(server, "muster token create olga --role owner --team research").strip()
        approver = run(server, "muster token create ada --role administrator").strip()
        assert run(server, asking, MUSTER_TOKEN=owner) == "1\n2\n"
        assert "olga (token from " in run(server, deciding, MUSTER_TOKEN=approver)
        quotas = server.http.get("/classes").json()[0]["quotas"]
        guarantees = {each["team"]: each["gpus"] for each in quotas if each["kind"] == "guarantee"}
        assert guarantees == {"research": 8, "speech": 40, "vision": 64}
        assert "cost_centre,label:project,submitted" in run(server, reports)
