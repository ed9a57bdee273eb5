"""The webhook, called by a real API server. These tests share one installation."""

import json

import pytest

from muster.kubernetes import marks
from tests.kubernetes import devices
from tests.kubernetes.builders import GPU, job, metadata, plain_pod, pod_spec, service
from tests.kubernetes.cluster import Cluster
from tests.kubernetes.control_plane import Refused, shared_control_plane
from tests.kubernetes.test_launching import prepared
from tests.kubernetes.test_limits import NOTE, TOO_LARGE
from tests.operating.site import SUBMITTER, Site, refusal, role_binding

ALICE = {"user": "alice"}


@pytest.fixture(scope="module")
def site():
    cluster = Cluster(shared_control_plane())
    site = Site(cluster)
    try:
        cluster.nodes("n1", "n2")
        cluster.install("jobset.x-k8s.io/v1alpha2", "JobSet")
        cluster.create(SUBMITTER, role_binding("a", "User alice"))
        site.serve(teams={"b": {"ceiling": {"h100": 4}}}, kubernetes={"refused_after": 1})
        yield site
    finally:
        site.close()
        cluster.close()


@pytest.fixture
def cluster(site):
    yield site.cluster
    kinds = "jobsets,deployments,replicasets,jobs,pods,limitranges"
    for namespace in ("a", "b"):
        site.cluster.plane.kubectl("delete", kinds, "--all", "--wait=false", "-n", namespace)
    site.cluster.until(lambda: not site.replicas[0].get("/jobs")["jobs"])


def jobset(name, replicas=1):
    jobs = {"name": "workers", "replicas": replicas, "template": {"spec": job(name)["spec"]}}
    version = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    return version | {"metadata": metadata(name), "spec": {"replicatedJobs": [jobs]}}


def cron_job(name, **details):
    template = {"spec": job(name, suspend=False, **details)["spec"]}
    spec = {"schedule": "0 0 1 1 *", "jobTemplate": template}
    return {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata(name), "spec": spec}


def owned_by(kind, manifest):
    groups = {"Job": "batch/", "JobSet": "jobset.x-k8s.io/", "PyTorchJob": "kubeflow.org/"}
    owner = {
        "apiVersion": f"{groups.get(kind, '')}v1",
        "kind": kind,
        "name": "x",
        "uid": "1",
        "controller": True,
    }
    manifest["metadata"]["ownerReferences"] = [owner]
    return manifest


def fill(cluster):
    full = cluster.create(job("full", pods=2, suspend=False), **ALICE)
    cluster.runs("full", 2)
    return full


def test_an_ordinary_job_is_held_and_then_runs_in_its_submitters_name(site, cluster):
    stored = cluster.create(job("train", pods=2, suspend=False), **ALICE)
    assert stored["spec"]["suspend"]
    assert sorted(cluster.runs("train", 2)) == ["n1", "n2"]
    assert site.replicas[0].get("/jobs/a%2Ftrain")["user"] == "alice"
    cluster.finish("train")
    cluster.until(lambda: site.replicas[0].get("/jobs/a%2Ftrain")["state"] == "succeeded")


def test_pods_and_replicas_are_gated_and_wait_their_turn(cluster):
    fill(cluster)
    theirs = {"schedulingGates": [{"name": "example.com/theirs"}]}
    stored = cluster.create(plain_pod("lone", gated=False, pod=theirs), **ALICE)
    assert [g["name"] for g in stored["spec"]["schedulingGates"]] == [
        "example.com/theirs",
        marks.GATE,
    ]
    cluster.delete(stored)
    cluster.create(service("model", gated=False), **ALICE)
    (replica,) = cluster.until(lambda: cluster.pods("model"))
    assert replica["spec"]["schedulingGates"] == [{"name": marks.GATE}]
    cluster.finish("full")
    cluster.runs("model")


def test_an_operators_pods_for_a_kind_that_is_not_queued_wait_one_by_one(cluster):
    fill(cluster)
    worker = plain_pod("worker", gated=False, labels={"ray.io/cluster": "bare"})
    assert cluster.create(worker, user="controllers")["spec"]["schedulingGates"]
    cluster.finish("full")
    cluster.runs("worker")


def test_other_kinds_are_suspended_and_a_limit_ranges_gpus_count(site, cluster):
    assert site.dry_run(jobset("set"), **ALICE)["spec"]["suspend"]
    modest = job("modest", gpus=0, suspend=False)
    assert not site.dry_run(modest)["spec"]["suspend"]
    limits = {"limits": [{"type": "Container", "default": {GPU: 1}}]}
    cluster.create(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata("gpu"), "spec": limits}
    )
    cluster.until(lambda: site.dry_run(modest)["spec"]["suspend"])


def test_other_namespaces_and_work_without_gpus_are_left_as_they_are(site, cluster):
    cluster.namespace("elsewhere")
    for manifest in (job("j", "elsewhere", suspend=False), job("j", gpus=0, suspend=False)):
        stored = site.dry_run(manifest)
        assert not stored["spec"]["suspend"]
        assert "annotations" not in stored["metadata"]
    for manifest in (plain_pod("p", "elsewhere", gated=False), plain_pod("p", gpus=0, gated=False)):
        assert "schedulingGates" not in site.dry_run(manifest)["spec"]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (job("j", pods=3), "24 h100"),
        (job("j", "b"), "ceiling"),
        (job("j", priority="critical"), "critical"),
        (job("j", gpu_class="h10"), "h100"),
        (job("j", intterruptible=True), "Did you mean 'muster/interruptible'?"),
        (job("j", time_limit="soon"), "muster/time-limit"),
        (job("j", pod={"nodeName": "n1"}), "nodeName goes around the queue"),
        (plain_pod("p", gated=False, pod={"nodeName": "n1"}), "nodeName goes around the queue"),
        (plain_pod("p", gpus=9, gated=False), "9 h100"),
        (jobset("s", replicas=3), "24 h100"),
        (service("d", gpus=9, gated=False), "9 h100"),
        (cron_job("c", pods=3), "24 h100"),
        (service("d", gated=False, kind="DaemonSet"), "DaemonSet cannot be queued"),
        (owned_by("Job", plain_pod("p", gated=False)), "controller did not create it"),
        (owned_by("Node", plain_pod("p", gated=False)), "controller did not create it"),
        (owned_by("JobSet", job("j", suspend=False)), "controller did not create it"),
    ],
)
def test_what_can_never_run_is_refused_with_the_reason(site, manifest, words):
    assert words in refusal(site.dry_run, manifest)


def test_kubectl_apply_shows_the_reason_and_can_be_repeated(cluster):
    def apply(manifest):
        text = json.dumps(manifest)
        return cluster.plane.kubectl("apply", "-f", "-", stdin=text, check=False, **ALICE)

    refused = apply(job("huge", pods=100))
    assert refused.returncode == 1
    assert "800 h100" in refused.stderr
    ordinary = job("train", pods=2)
    del ordinary["spec"]["suspend"]
    assert apply(ordinary).returncode == 0
    cluster.runs("train", 2)
    ordinary["metadata"]["labels"]["project"] = "x"
    assert apply(ordinary).returncode == 0
    assert not cluster.get(ordinary)["spec"]["suspend"]


def test_a_user_cannot_unsuspend_or_ungate(cluster):
    fill(cluster)
    for manifest, edit, words in [
        (job("next"), {"suspend": False}, "muster why a/next"),
        (jobset("set"), {"suspend": False}, "Only Muster may unsuspend"),
        (plain_pod("lone"), {"schedulingGates": None}, "Only Muster may remove its gate"),
    ]:
        cluster.create(manifest, **ALICE)
        assert words in refusal(cluster.patch, manifest, {"spec": edit}, **ALICE)
        assert words in refusal(cluster.patch, manifest, {"spec": edit}, user="admin")


def test_a_running_job_cannot_grow_or_better_its_terms_without_queueing_again(cluster):
    train = cluster.create(job("train", gpus=4, interruptible=True), **ALICE)
    cluster.runs("train")
    larger = {"parallelism": 2, "completions": 2}
    assert "cannot grow" in refusal(cluster.patch, train, {"spec": larger}, **ALICE)
    for option in ({"muster/interruptible": "false"}, {"muster/priority": "high"}):
        edit = {"metadata": {"annotations": option}}
        assert "A running job cannot" in refusal(cluster.patch, train, edit, **ALICE)
    cluster.patch(train, {"metadata": {"annotations": {"muster/checkpoint-saved": "1"}}}, **ALICE)
    impossible = {"parallelism": 9, "completions": 9, "suspend": True}
    assert "36 h100" in refusal(cluster.patch, train, {"spec": impossible}, **ALICE)
    cluster.patch(train, {"spec": larger | {"suspend": True}}, **ALICE)
    cluster.runs("train", 2)


def test_musters_marks_cannot_be_forged_or_removed(site, cluster):
    full = fill(cluster)
    waiting = cluster.create(job("next"), **ALICE)
    for target, key, value in [
        (full, marks.ADMISSION, None),
        (full, marks.USER, "bob"),
        (waiting, marks.ADMISSION, "{}"),
        (cluster.pods("full")[0], marks.PINNED, "n9"),
    ]:
        edit = {"metadata": {"annotations": {key: value}}}
        assert key in refusal(cluster.patch, target, edit, **ALICE)
    inner = {"spec": {"template": {"metadata": {"annotations": {marks.WORKLOAD: "x"}}}}}
    assert marks.WORKLOAD in refusal(cluster.patch, waiting, inner, **ALICE)
    orphan = {"metadata": {"ownerReferences": None}}
    assert "cannot join or leave" in refusal(
        cluster.patch, cluster.pods("full")[0], orphan, **ALICE
    )

    copy = job("copy", annotations={marks.USER: "bob", marks.ADMISSION: "{}"})
    pinned = pod_spec(affinity=marks.pinned(None, "n1"))
    copy["spec"]["template"] = {"metadata": {"annotations": {marks.PINNED: "n1"}}, "spec": pinned}
    stored = site.dry_run(copy, **ALICE)
    assert stored["metadata"]["annotations"] == {marks.USER: "alice"}
    assert "n1" not in json.dumps(stored["spec"]["template"])


def test_a_teams_own_service_account_is_no_controller_whatever_its_name(site, cluster):
    account = {
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": metadata("training-operator"),
    }
    cluster.create(account, role_binding("a", "ServiceAccount training-operator"))
    user = {"user": cluster.plane.service_account_token("a", "training-operator")}
    fill(cluster)
    waiting = cluster.create(job("next"))
    child = owned_by("PyTorchJob", plain_pod("p", gated=False))
    assert "controller did not create it" in refusal(site.dry_run, child, **user)
    assert "Only Muster" in refusal(cluster.patch, waiting, {"spec": {"suspend": False}}, **user)


def test_claims_for_gpus_are_held_or_refused_like_any_other_request(site, cluster):
    machine = devices.dra_node("dra", devices.gpus(2, devices.A100))
    picky = devices.ask(1, f"{devices.ITS}.uuid == 'GPU-1'")
    templates = devices.template("two", devices.ask(2)), devices.template("picky", picky)
    cluster.create(*devices.device_classes(), *machine, *templates)

    def is_refused():
        try:
            site.dry_run(job("picky", **devices.using("picky")))
        except Refused as error:
            return "selects only some" in str(error)

    cluster.until(is_refused)
    stored = cluster.create(job("train", suspend=False, **devices.using("two")), **ALICE)
    assert stored["spec"]["suspend"]
    assert cluster.runs("train") == ["dra"]
    assert marks.GATE in str(site.dry_run(plain_pod("p", gated=False, **devices.using("two"))))
    for manifest in *machine, *devices.device_classes():
        cluster.delete(manifest)
    cluster.until(lambda: len(site.replicas[0].get("/nodes")["nodes"]) == 2)


def test_a_job_that_is_submitted_on_hold_is_resized_renamed_and_extended(site, cluster):
    replica = site.replicas[0]

    def muster(*words):
        done = replica.command(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def shown():
        return next(iter(replica.get("/jobs")["jobs"]), {})

    flags = f"--kubeconfig={cluster.plane.kubeconfig()}", "--team=a", "--image=x", "--hold"
    job_id = muster("submit", *flags, "--nodes=4", "--gpus=8", "--time-limit=1h", "true")
    assert cluster.until(shown)["reason"]["code"] == "on-hold"
    muster("edit", job_id, "--gpus=4", "--name=smaller", "--priority=high")
    muster("unhold", job_id)
    cluster.runs(name := job_id.removeprefix("a/"), 2)
    assert {p["metadata"]["annotations"]["size.muster/pods"] for p in cluster.pods(name)} == {"2"}
    cluster.until(lambda: shown()["state"] == "running")
    muster("edit", job_id, "--time-limit=2h")
    assert [shown()[key] for key in ("name", "time_limit", "runs")] == ["smaller", 7200, 1]


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_submitted_command_is_held_in_the_name_that_the_cluster_knows(site, gpus):
    ((manifest, _),) = prepared(gpus=gpus, slurm={"requeue": False}, environment={})
    stored = site.dry_run(manifest, **ALICE)
    assert stored["spec"]["suspend"] and stored["metadata"]["annotations"][marks.USER] == "alice"


def test_a_job_over_a_limit_is_refused_and_a_long_annotation_is_not(site):
    for manifest, words in TOO_LARGE.values():
        with pytest.raises(Refused, match=words):
            site.dry_run(manifest, **ALICE)
    held = site.dry_run(job("noted", suspend=False, annotations=NOTE), **ALICE)
    assert held["spec"]["suspend"]
    assert held["metadata"]["annotations"].items() >= NOTE.items()
