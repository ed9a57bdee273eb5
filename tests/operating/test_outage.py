"""An API server that stops answering, while its connections stay open."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from muster.errors import MusterError
from muster.kubernetes import lease
from muster.kubernetes.connection.api import ApiError
from muster.kubernetes.installation import Installation
from tests.kubernetes.builders import job


def test_a_stale_view_is_called_so_everywhere_and_the_webhook_stays(site, cluster):
    cluster.nodes("n1", "n2")
    replica = site.serve()
    cluster.create(job("train"))
    cluster.runs("train")
    assert replica.get("/status")["stale_seconds"] == 0

    def fetch(path, **options):
        return replica.http.get(path, extensions=replica.as_service, **options)

    with cluster.plane.api_server_paused():
        site.cluster.explain = replica.output
        cluster.until(lambda: replica.get("/status")["stale_seconds"])
        assert "This view is stale" in replica.command("status").stdout
        assert "This view is stale" in replica.command("queue").stderr
        cluster.until(lambda: "muster_stale_seconds 0.0" not in fetch("/metrics").text)
        refused = fetch("/api/v1/status", headers=cluster.plane.headers())
        assert refused.status_code == 503 and "This view is stale" in refused.text
        assert replica.ready() and fetch("/readyz").text == "stale\n"
        with site.webhook(replica) as webhook:
            assert webhook.post("/hold", content="{}").status_code == httpx.codes.BAD_REQUEST
    cluster.until(lambda: replica.get("/status")["stale_seconds"] == 0)
    assert replica.command("queue").stderr == ""
    cluster.create(job("next", suspend=False))
    cluster.runs("next")
    assert replica.get("/jobs/a%2Ftrain")["runs"] == 1


@pytest.mark.parametrize(("status", "gives_up"), [(0, False), (503, False), (403, True)])
def test_a_leader_outlasts_any_outage_but_not_a_refusal(monkeypatch, status, gives_up):
    """Each failed try takes a minute of the Lease's clock."""
    now, tries = 1e6, 0
    monkeypatch.setattr(lease, "uptime", lambda: now)
    monkeypatch.setattr(lease, "LOOK_EVERY_SECONDS", 0)

    async def answer(method, path, body=None, **options):
        nonlocal now, tries
        if not election.held() and not tries:
            return body or {"metadata": {}, "spec": {}}
        now, tries = now + 60, tries + 1
        if tries > 60:
            return {"metadata": {}, "spec": {"holderIdentity": "successor"}}
        raise ApiError(status, "No.")

    async def lead():
        await election.acquire()
        await election.keep()

    election = lease.ClusterLease(SimpleNamespace(json=answer), Installation("muster", "muster"))
    with pytest.raises(MusterError, match="not be renewed" if gives_up else "successor holds it"):
        asyncio.run(lead())
