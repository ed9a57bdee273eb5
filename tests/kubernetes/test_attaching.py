"""`muster run` finds its pod on a real API server. No kubelet runs it, so kubectl is a stand-in."""

import os
from types import SimpleNamespace

from muster.cli import attaching
from muster.kubernetes.connection import api
from tests.kubernetes.builders import plain_pod

LABELS = {"batch.kubernetes.io/job-name": "j", "batch.kubernetes.io/job-completion-index": "0"}


def test_it_attaches_to_a_pod_once_and_logs_in_once(cluster, tmp_path, monkeypatch):
    cluster.nodes("n1")
    cluster.create(plain_pod("j-0", gated=False, labels=LABELS))
    (kubectl := tmp_path / "kubectl").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    kubectl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    logins, find = [], api.find_credentials
    monkeypatch.setattr(api, "find_credentials", lambda path: logins.append(path) or find(path))
    afterwards = iter(["running", "running", "succeeded"])

    def wait(job, seconds):
        return {"state": next(afterwards) if (tmp_path / "calls").exists() else "running"}

    attaching.attend(SimpleNamespace(wait=wait), "a/j", cluster.plane.kubeconfig(), terminal=True)
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert call.endswith("--namespace=a --container=main --tty j-0") and len(logins) == 1
