"""Each kind is read as its own controller would act on it."""

import re

import msgspec
import pytest

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Workload
from muster.formats.kubernetes.objects import Pod
from muster.kubernetes.logs import main_container
from muster.kubernetes.webhook.rules import any_of
from muster.kubernetes.workloads.reader import Reader
from tests.kubernetes.builders import job, plain_pod
from tests.kubernetes.kinds import jobset, ray_cluster, ray_job, stage
from tests.kubernetes.test_reading import KUEUE, policy, spec_of


def read(manifest):
    return Reader(policy()).read(manifest["kind"], manifest)


def sizes(manifest):
    return [(group.pods, group.gpus) for group in spec_of(manifest).groups]


def owned(manifest, api_version, kind):
    owner = {"apiVersion": api_version, "kind": kind, "name": "x", "uid": "1", "controller": True}
    manifest["metadata"]["ownerReferences"] = [owner]
    return manifest


@pytest.mark.parametrize(
    "account",
    [
        "jobset-controller",
        "kubeflow-training-operator",
        "kubeflow-trainer-controller-manager",
        "mpi-operator",
    ],
)
def test_the_accounts_of_the_usual_charts_are_controllers(account):
    assert re.match(any_of(policy().kubernetes.controllers), f"system:serviceaccount:x:{account}")


@pytest.mark.parametrize(
    ("group", "autoscaling", "pods"),
    [
        ({"minReplicas": 2}, False, 2),
        ({"replicas": 3, "numOfHosts": 2}, False, 6),
        ({"replicas": 30}, False, 9),
        ({"replicas": 3, "suspend": True}, False, 0),
        ({"minReplicas": 2, "replicas": 5}, True, 2),
    ],
)
def test_a_ray_groups_size_is_what_kuberay_will_make_or_its_minimum(group, autoscaling, pods):
    manifest = ray_cluster("r", 0, autoscaling=autoscaling)
    manifest["spec"]["workerGroupSpecs"][0] |= group
    assert sizes(manifest) == [(1, 0), *[(pods, 8)] * bool(pods)]
    assert spec_of(manifest).groups[0].cpu_millis == 500 * autoscaling


def test_a_ray_job_that_kuberay_finds_invalid_has_failed():
    status = {"jobDeploymentStatus": "ValidationFailed", "message": "Too long."}
    workload = read(ray_job("r", 1) | {"status": status})
    assert (workload.outcome, workload.detail) == (JobState.FAILED, "Too long.")


@pytest.mark.parametrize(
    ("later", "booked"),
    [
        ([stage("b", "x", a="Complete")], [(1, 8)]),
        ([stage("b", "x", a="Ready")], [(1, 8), (1, 8)]),
        ([stage("b", "x", pods=3, a="Complete")], [(3, 8)]),
        ([stage("b", "x", gpus=1, pods=4, a="Complete")], [(1, 8), (4, 1)]),
        ([stage("b", "x", 0, a="Complete"), stage("c", "x", 4, b="Ready")], [(1, 8), (1, 0)]),
        ([stage("b", "x", a="Complete"), stage("c", "x", a="Complete")], [(1, 8), (1, 8)]),
    ],
)
def test_stages_share_places_if_they_cannot_overlap_and_that_takes_fewer_gpus(later, booked):
    assert sizes(jobset("s", stage("a", "x"), *later)) == booked


def test_a_group_with_fast_admission_is_booked_from_its_first_pod_and_keeps_its_ranks():
    labels = {KUEUE + "pod-group-name": "g", KUEUE + "pod-group-pod-index": "2"}
    notes = {KUEUE + "pod-group-total-count": "3"}
    assert "1 of its 3" in read(plain_pod("p", labels=labels, annotations=notes)).problem
    pod = plain_pod(
        "p", labels=labels, annotations=notes | {KUEUE + "pod-group-fast-admission": "true"}
    )
    workload = read(pod)
    assert (workload.problem, sizes(pod)) == ("", [(3, 8)])
    assert workload.kind.rank(msgspec.convert(pod, Pod), workload.groups[0]) == 2


@pytest.mark.parametrize(("group", "child"), [("batch/v1", True), ("batch.volcano.sh/v1", False)])
def test_an_owner_is_told_by_its_api_group_too(group, child):
    assert Reader(policy()).is_child(read(owned(plain_pod("p"), group, "Job"))) is child


def test_a_notebook_is_interactive_unless_it_says_otherwise():
    def workload(labels):
        return spec_of(owned(plain_pod("p", labels=labels), "apps/v1", "StatefulSet")).workload

    assert workload({}) is Workload.INFERENCE
    assert workload({"notebook-name": "x"}) is Workload.INTERACTIVE
    assert workload({"notebook-name": "x", "muster/workload": "training"}) is Workload.TRAINING


@pytest.mark.parametrize(
    ("probes", "seconds"),
    [
        ({}, 0),
        ({"startupProbe": {"failureThreshold": 60, "periodSeconds": 30}}, 1800),
        ({"startupProbe": {"initialDelaySeconds": 100}}, 130),
        ({"readinessProbe": {"initialDelaySeconds": 1200}}, 1200),
        ({"startupProbe": {"failureThreshold": 10**9}}, 6 * 3600),
    ],
)
def test_a_job_may_take_the_time_that_its_probes_allow(probes, seconds):
    manifest = job("j", pods=2)
    manifest["spec"]["template"]["spec"]["containers"][0] |= probes
    assert spec_of(manifest).startup == seconds


@pytest.mark.parametrize(
    ("gpus", "notes", "shown"),
    [(8, {}, "main"), (0, {}, "proxy"), (8, {"kubectl.kubernetes.io/default-container": "x"}, "x")],
)
def test_the_log_is_that_of_the_container_with_gpus(gpus, notes, shown):
    pod = plain_pod("p", gpus=gpus, annotations=notes)
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    assert main_container(msgspec.convert(pod, Pod)) == shown
