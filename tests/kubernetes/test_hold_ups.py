"""Whatever keeps a job's pods from starting is named, and the job's GPUs go to others meanwhile."""

from muster.kubernetes import marks
from tests.kubernetes.builders import GPU, job, metadata, plain_pod
from tests.kubernetes.control_plane import Refused

THEIRS = {"name": "example.com/approval"}
QUICKLY = {"refused_after": 1, "stalled_after": 2}
MOUNT = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
SIZE = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


def says(cluster, muster, job_id, *words):
    """Wait until `why` has all these words."""
    path = f"/jobs/{job_id.replace('/', '%2F')}/why"
    cluster.explain = lambda: f"{muster.get(path)}\n{muster.output()}"
    cluster.until(lambda: all(word in str(muster.get(path)) for word in words))


def leaves_its_gpus(cluster):
    cluster.create(job("other"))
    cluster.runs("other")
    cluster.finish("other")


def lift(cluster, pod):
    body = {"spec": {"schedulingGates": [THEIRS | {"$patch": "delete"}]}}
    path = f"/api/v1/namespaces/a/pods/{pod['metadata']['name']}"
    cluster.request("PATCH", path, body, content_type="application/strategic-merge-patch+json")


def test_c30_a_pod_waits_for_another_controllers_gate_and_then_runs(cluster, muster):
    cluster.nodes("n1")
    muster.start(kubernetes={"later_gates": ["example.com/last"]})
    pod = cluster.create(plain_pod("p", pod={"schedulingGates": [THEIRS, {"name": marks.GATE}]}))
    says(cluster, muster, "a/pod/p", "held-up", THEIRS["name"])
    leaves_its_gpus(cluster)
    lift(cluster, pod)
    cluster.runs("p")
    cluster.finish("p")

    last = {"name": "example.com/last"}
    pod = cluster.create(plain_pod("q", pod={"schedulingGates": [last, {"name": marks.GATE}]}))
    cluster.until(lambda: cluster.get(pod)["spec"]["schedulingGates"] == [last])


def test_a_gang_behind_a_gate_keeps_its_pods_but_not_its_gpus(cluster, muster):
    cluster.nodes("n1")
    muster.start(kubernetes=QUICKLY)
    cluster.create(job("gang", pods=2, gpus=4, pod={"schedulingGates": [THEIRS]}))
    first, second = cluster.until(lambda: len(pods := cluster.pods("gang")) == 2 and pods)
    lift(cluster, first)
    says(cluster, muster, "a/gang", "held-up", THEIRS["name"])
    muster.kill()
    muster.start()
    leaves_its_gpus(cluster)
    assert not cluster.running("gang")
    lift(cluster, second)
    cluster.runs("gang", 2)
    assert cluster.get(first) and cluster.get(second)


def test_a_job_waits_for_its_claim_and_for_the_claims_volume(cluster, muster):
    cluster.nodes("n1")
    muster.start()
    cluster.create(job("train", pod=MOUNT))
    says(cluster, muster, "a/train", "PersistentVolumeClaim data does not exist")
    leaves_its_gpus(cluster)
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    claim = cluster.create(kind | {"metadata": metadata("data"), "spec": SIZE})
    says(cluster, muster, "a/train", "PersistentVolumeClaim data has no volume")
    spec = {"accessModes": SIZE["accessModes"], "capacity": {"storage": "1Gi"}}
    spec["hostPath"] = {"path": "/data"}
    cluster.create(kind | {"kind": "PersistentVolume", "metadata": {"name": "pv"}, "spec": spec})
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    cluster.patch(claim, {"metadata": bound, "spec": {"volumeName": "pv"}})
    cluster.runs("train")
    assert muster.job("a/train")["runs"] == 1


def test_a_job_that_a_quota_refused_waits_until_the_quota_has_room(cluster, muster):
    cluster.nodes("n1", "n2")
    kind = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata("few")}
    quota = cluster.create(kind | {"spec": {"hard": {f"requests.{GPU}": "8"}}})
    cluster.until(lambda: cluster.get(quota)["status"].get("used"))
    muster.start(kubernetes=QUICKLY)
    cluster.create(job("gang", pods=2))
    says(cluster, muster, "a/gang", "held-up", f"ResourceQuota few has too little {GPU}")
    cluster.create(job("other", "b", pods=2))
    cluster.runs("other", 2)
    cluster.finish("other")
    cluster.patch(quota, {"spec": {"hard": {f"requests.{GPU}": "16"}}})
    cluster.runs("gang", 2)
    assert muster.job("a/gang")["runs"] == 2


def test_what_a_kubelet_or_a_scheduler_cannot_do_is_named_and_ends_the_start(cluster, muster):
    cluster.nodes("n1")
    cluster.kubelet.never_ready |= {"mount", "image", "slow"}
    muster.start(kubernetes=QUICKLY)
    cluster.create(*(job(name, gpus=1) for name in ("slow", "mount", "image")))
    cluster.create(job("nobody", gpus=1, pod={"schedulerName": "volcano"}))

    def bound(name):
        return cluster.until(lambda: [p for p in cluster.pods(name) if "nodeName" in p["spec"]])[0]

    def report(pod, reason, message):
        subject = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"apiVersion": "v1", "kind": "Event", "reason": reason, "message": message}
        event["type"] = "Warning" if reason.startswith("Failed") else "Normal"
        name = f"{subject['name']}.{reason.lower()}"
        cluster.create(event | {"metadata": metadata(name), "involvedObject": subject})

    report(bound("slow"), "FailedMount", "not yet")
    report(bound("slow"), "Pulling", "a large image")
    report(bound("mount"), "FailedMount", 'secret "token" not found')
    waiting = {"waiting": {"reason": "ImagePullBackOff", "message": "no image none"}}
    status = {"containerStatuses": [{"name": "main", "state": waiting}]}
    cluster.patch(bound("image"), {"status": status}, "/status")
    cluster.told("mount", "Stopped", 'secret "token" not found')
    says(cluster, muster, "a/mount", 'secret "token" not found')
    cluster.told("image", "Stopped", "ImagePullBackOff: no image none")
    cluster.told("nobody", "Stopped", "scheduler volcano has not bound")
    assert not [event for event in cluster.events("slow") if event.startswith("Stopped")]


def test_an_admission_policy_may_deny_the_pods_the_start_or_the_ungating(cluster, muster):
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
    denied = "(request.operation + ' ' + object.metadata.name).matches('CREATE new-|UPDATE old-')"
    spec = {"matchConstraints": {"resourceRules": [rule | {"resources": ["pods", "jobs"]}]}}
    spec["validations"] = [{"expression": f"!{denied}", "message": "Not today."}]
    root = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    binding = {"policyName": "house-rules", "validationActions": ["Deny"]}
    objects = {f"{root}ies": spec, f"{root}ybindings": binding}

    def in_force():
        try:
            cluster.request("POST", "/api/v1/namespaces/a/pods", plain_pod("new-0"), dryRun="All")
        except Refused:
            return True

    cluster.nodes("n1")
    cluster.namespace("a")
    try:
        for collection, body in objects.items():
            cluster.request("POST", collection, {"metadata": {"name": "house-rules"}, "spec": body})
        cluster.until(in_force)
        muster.start(kubernetes=QUICKLY)
        pod = cluster.create(job("new", gpus=2), job("old-job", gpus=2), plain_pod("old-p", gpus=2))
        for job_id in ("a/new", "a/old-job", "a/pod/old-p"):
            says(cluster, muster, job_id, "backing-off", "house-rules", "Not today.")
        leaves_its_gpus(cluster)
        assert cluster.get(pod)
    finally:
        for collection in objects:
            cluster.request("DELETE", collection)
        cluster.until(lambda: not in_force())
