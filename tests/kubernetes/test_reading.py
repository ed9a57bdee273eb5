"""Quantities, requests, nodes, filters and labels are read as Kubernetes means them."""

from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.core.api.model import Health, Priority
from muster.errors import InvalidInput
from muster.formats.kubernetes.filters import REQUIRED
from muster.formats.kubernetes.nodes import node_specs, with_last_gpus
from muster.formats.kubernetes.objects import Metadata, Node, Pod, PodSpec
from muster.formats.kubernetes.requests import parse_quantity, pod_request, template_request
from muster.formats.policy import policy_from_data
from muster.kubernetes import marks
from muster.kubernetes.webhook.feasibility import Feasibility
from muster.kubernetes.workloads.reader import Reader
from tests.kubernetes.builders import GPU, job, node, plain_pod

KUEUE = "kueue.x-k8s.io/"
SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"


def policy(topology=("block", "rack"), **kubernetes):
    data = {"version": 1, "topology": list(topology), "teams": {"a": {}, "b": {}}}
    return policy_from_data(data | {"kubernetes": kubernetes}, "policy")


def described(manifest, rules=None):
    return node_specs(msgspec.convert(manifest, Node), rules or policy())[0]


def spec_of(manifest, rules=None, **more):
    reader = Reader(rules or policy())
    return reader.spec(reader.read(manifest["kind"], manifest), **more)


def container(cpu, **more):
    return {"name": "main", "resources": {"requests": {"cpu": cpu}}} | more


def affinity(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("text", "scale", "value"),
    [
        ("500m", 1000, 500),
        ("0.1", 1000, 100),
        ("100u", 1000, 1),
        ("1.5Gi", 1, 3 * 2**29),
        ("1M", 1, 10**6),
        ("1Mi", 1, 2**20),
        ("1k", 1, 1000),
        ("1e3", 1, 1000),
        ("1E3", 1, 1000),
        ("1E", 1, 10**18),
        ("1e999", 1, 2**63 - 1),
        ("9007199254740993", 1, 2**53 + 1),
    ],
)
def test_quantities_are_exact(text, scale, value):
    assert parse_quantity(text, scale) == value


@given(st.text("0123456789.eEkKMGi+- m٣") | st.text())
def test_any_text_is_a_quantity_or_is_refused(text):
    try:
        assert isinstance(parse_quantity(text), int)
    except InvalidInput as error:
        assert "not a quantity" in str(error)


SIDECAR = container(2, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpus"),
    [
        ({"containers": [container(1), container("1")]}, 2),
        ({"containers": [{"resources": {"limits": {"cpu": 3}}}]}, 3),
        ({"containers": [{"resources": {"limits": {"cpu": 3}, "requests": {"cpu": 1}}}]}, 1),
        ({"containers": [container(1)], "initContainers": [container(4)]}, 4),
        ({"containers": [container(1)], "initContainers": [SIDECAR, container(4)]}, 6),
        ({"containers": [container(1)], "initContainers": [container(4), SIDECAR]}, 4),
        ({"containers": [container(3)], "initContainers": [container(4), SIDECAR]}, 5),
        ({"containers": [container(1)], "overhead": {"cpu": 1}}, 2),
        ({"containers": [container(1)], "resources": {"requests": {"cpu": 7}}}, 7),
        ({"containers": [container(1)], "resources": {"limits": {"cpu": 7}}}, 1),
        ({"containers": [{}], "resources": {"limits": {"cpu": 7}}}, 7),
    ],
)
def test_a_pods_request_is_counted_as_kube_scheduler_counts_it(spec, cpus):
    assert template_request(msgspec.convert(spec, PodSpec)) == {"cpu": cpus * 1000, "pods": 1}


def test_a_pod_that_is_being_shrunk_holds_its_old_size():
    status = {"containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "4"}}]}
    pod = {"metadata": {}, "spec": {"containers": [container(1)]}, "status": status}
    assert pod_request(msgspec.convert(pod, Pod))["cpu"] == 4000


GKE, EKS = "cloud.google.com/", "topology.k8s.aws/network-node-layer-"
PRODUCT, AWS = "nvidia.com/gpu.product", "karpenter.k8s.aws/instance-gpu-"


@pytest.mark.parametrize(
    ("labels", "gpu_class"),
    [
        ({f"{GKE}gke-accelerator": "nvidia-h100-80gb"}, "h100"),
        ({"karpenter.k8s.aws/instance-gpu-name": "a10g"}, "a10g"),
        ({"eks.amazonaws.com/instance-gpu-name": "l4"}, "l4"),
        ({f"{AWS}name": "a100", f"{AWS}memory": "40960"}, "a100-40gb"),
        ({f"{AWS}name": "a100", f"{AWS}memory": "81920"}, "a100-80gb"),
        ({f"{AWS}name": "h100", f"{AWS}memory": "81920"}, "h100"),
        ({PRODUCT: "NVIDIA-A100-SXM4-80GB"}, "a100-80gb"),
        ({PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}, "a100-40gb-1g.5gb"),
        ({PRODUCT: "Tesla-T4-SHARED", f"{GKE}gke-accelerator": "nvidia-tesla-t4"}, "t4-shared"),
        ({PRODUCT: "Tesla-T4", "muster/gpu-class": "cheap"}, "cheap"),
        ({PRODUCT: "Tesla-T4", "pool": "lab"}, "lab"),
        ({}, "gpu"),
    ],
)
def test_a_nodes_class_comes_from_musters_label_or_the_vendors(labels, gpu_class):
    rules = policy(classes={"lab": {"node_labels": {"pool": "lab"}}})
    assert described(node("n", gpu_class=None, labels=labels), rules).gpu_class == gpu_class


@pytest.mark.parametrize(
    ("labels", "path"),
    [
        ({f"{GKE}gce-topology-block": "b", f"{GKE}gce-topology-subblock": "s"}, ("b", "s", "(n)")),
        ({f"{EKS}1": "x", f"{EKS}2": "y", f"{EKS}3": "z"}, ("y", "z", "(n)")),
        ({f"{EKS}3": "z", "muster/rack": "r", "nvidia.com/gpu.clique": "c"}, ("(n)", "r", "c")),
    ],
)
def test_topology_comes_from_musters_labels_or_the_clouds(labels, path):
    assert described(node("n", labels=labels), policy(["block", "rack", "nvlink"])).path == path


def test_a_policy_with_quotas_in_awss_name_for_a_gpu_keeps_that_name():
    rules = policy_from_data({"teams": {"a": {"guarantee": {"a100": 8}}}}, "policy")
    labels = {f"{AWS}name": "a100", f"{AWS}memory": "81920"}
    assert described(node("n", gpu_class=None, labels=labels), rules).gpu_class == "a100"


@pytest.mark.parametrize(
    ("product", "gib"),
    [("nvidia-h100-80gb", 80), ("nvidia-h100-mega-80gb", 80), ("nvidia-h200-141gb", 141)],
)
def test_gkes_label_gives_the_size_of_a_gpu(product, gib):
    manifest = node("n", gpu_class=None, labels={f"{GKE}gke-accelerator": product})
    assert described(manifest).gpu_memory_mib == gib * 1024


@pytest.mark.parametrize(
    ("after", "gpus", "health"),
    [
        ({SMALL: "0", LARGE: "0"}, [7, 2], Health.CORDONED),
        ({SMALL: "7", LARGE: "0"}, [7, 2], Health.CORDONED),  # One has registered again.
        ({SMALL: "14", LARGE: "0"}, [14], Health.UP),  # It was sliced anew.
    ],
)
def test_gpus_that_a_node_stops_reporting_are_remembered(after, gpus, health):
    rules = policy(gpu_resources=[GPU, "nvidia.com/mig-*"])
    rooms = {SMALL: "7", LARGE: "2"}, after
    before, now = (msgspec.convert(node("n", gpus=0, room=room), Node) for room in rooms)
    parts = node_specs(with_last_gpus(now, before, rules), rules)
    assert ([part.gpus for part in parts], parts[0].health) == (gpus, health)


POOL = {"gpu_class": "h100", "gpus": 8, "max_nodes": 2, "node_labels": {"pool": "big"}, "cpus": 60}


@pytest.mark.parametrize(
    ("details", "refusal"),
    [
        ({"pods": 2}, ""),
        ({"pods": 3}, "it has 16 h100"),
        ({"pod": {"nodeSelector": {"pool": "big", "kubernetes.io/os": "linux"}}}, ""),
        ({"pod": {"nodeSelector": {"pool": "other"}}}, "node selector pool=other"),
        ({"pod": {"resources": {"cpu": 60, "ephemeral-storage": "1Ti", "example.com/nic": 4}}}, ""),
        ({"pod": {"resources": {"cpu": 61}}}, "CPU"),
        ({"pods": 2, "within": "block"}, ""),
        ({"pods": 2, "within": "rack"}, "within one rack"),
    ],
)
def test_the_webhook_judges_a_pool_with_no_nodes_by_its_full_size(details, refusal):
    rules = policy(pools={"big": POOL | {"within": "block", "resources": {"example.com/nic": 4}}})
    host = SimpleNamespace(policy=rules, now=lambda: 0)
    reason = Feasibility(host).refusal(spec_of(job("j", **details), rules))
    assert refusal in reason.sentence() if refusal else reason is None


def test_c32_the_webhook_lets_in_a_job_for_a_guaranteed_class_that_has_no_nodes():
    rules = policy_from_data({"teams": {"a": {"guarantee": {"a100": 8}}}}, "policy")
    refusal = Feasibility(SimpleNamespace(policy=rules, now=lambda: 0)).refusal
    assert refusal(spec_of(job("j", gpu_class="a100"), rules)) is None
    assert refusal(spec_of(job("j", gpu_class="a1000"), rules)).code == "unknown-class"


@pytest.mark.parametrize(
    ("pools", "words"),
    [
        ({"big": POOL | {"node_labels": {}}}, "needs node_labels"),
        ({"big": POOL | {"gpus": 0}}, "at least 1 GPU"),
        ({"big": POOL | {"max_nodes": 10**6}}, "over the limit"),
        ({"big": POOL | {"within": "hall"}}, "not in the topology"),
        ({"big": POOL | {"gpu_resource": "amd.com/gpu"}}, "in gpu_resources"),
        ({"a/b": POOL}, "slash"),
        ({"big": POOL, "twin": POOL}, "would be pool twin's too"),
    ],
)
def test_a_pool_that_makes_no_sense_is_refused(pools, words):
    with pytest.raises(InvalidInput, match=words):
        policy(pools=pools)


def test_gpu_memory_and_unhealthy_gpus_are_read():
    labels = {"nvidia.com/gpu.memory": "81559"}
    manifest = node("n", labels=labels)
    manifest["status"]["allocatable"] = {GPU: "7"}
    spec = described(manifest)
    assert (spec.gpus, spec.gpu_memory_mib) == (8, 81559)
    assert node_specs(msgspec.convert(manifest, Node), policy())[0].unhealthy_gpus == 1


@pytest.mark.parametrize(
    ("key", "health", "lasting"),
    [
        ("node.kubernetes.io/disk-pressure", Health.CORDONED, 0),
        ("ToBeDeletedByClusterAutoscaler", Health.CORDONED, 0),
        ("startup-taint.cluster-autoscaler.kubernetes.io/driver", Health.CORDONED, 0),
        ("status-taint.cluster-autoscaler.kubernetes.io/repair", Health.CORDONED, 0),
        ("ignore-taint.cluster-autoscaler.kubernetes.io/old", Health.CORDONED, 0),
        ("readiness.k8s.io/network", Health.CORDONED, 0),
        ("node.cilium.io/agent-not-ready", Health.CORDONED, 0),
        ("ebs.csi.aws.com/agent-not-ready", Health.CORDONED, 0),
        ("example.com/warming-up", Health.CORDONED, 0),
        ("node.kubernetes.io/out-of-service", Health.DOWN, 0),
        ("dedicated", Health.UP, 1),
    ],
)
def test_a_passing_taint_is_a_matter_of_health(key, health, lasting):
    rules = policy(temporary_taints=["example.com/warming-*"])
    spec = described(node("n", taints=[{"key": key, "effect": "NoSchedule"}]), rules)
    assert (spec.health, len(spec.taints)) == (health, lasting)


@pytest.mark.parametrize(
    ("pod", "obstacle"),
    [
        ({}, "taint team=x"),
        ({"tolerations": [{"key": "team", "value": "y"}]}, "taint team=x"),
        ({"tolerations": [{"key": "team", "value": "x", "effect": "NoSchedule"}]}, "taint team=x"),
        ({"tolerations": [{"key": "team", "value": "x"}]}, None),
        ({"tolerations": [{"operator": "Exists"}]}, None),
        ({"nodeSelector": {"size": "4"}}, "node selector size=4"),
        ({"affinity": affinity(term("size", "Gt", "3"))}, "node affinity"),
        ({"affinity": affinity(term("size", "DoesNotExist"), {})}, "node affinity"),
        ({"affinity": affinity(term("size", "In", "9"), term("x", "NotIn", "1"))}, "taint team=x"),
    ],
)
def test_a_filter_names_what_keeps_a_pod_off_a_node(pod, obstacle):
    taints = [
        {"key": "team", "value": "x", "effect": "NoExecute"},
        {"key": "soft", "effect": "PreferNoSchedule"},
    ]
    where = spec_of(job("j", pod=pod)).groups[0].where
    assert where.rules_out(described(node("n", labels={"size": "3"}, taints=taints))) == obstacle
    assert {where} == {spec_of(job("other", pod=pod)).groups[0].where}


def test_a_class_grants_its_tolerations_on_its_own_nodes_only():
    rules = policy(classes={"h100": {"tolerations": [{"key": "spot", "operator": "Exists"}]}})
    where, taints = (
        spec_of(job("j"), rules).groups[0].where,
        [{"key": "spot", "effect": "NoSchedule"}],
    )
    own, other = (described(node("n", gpu_class=c, taints=taints)) for c in ("h100", "a100"))
    assert (where.rules_out(own), where.rules_out(other)) == (None, "taint spot")
    assert [toleration.key for toleration in where.tolerations_to_add(own)] == ["spot"]


@pytest.mark.parametrize(
    "own",
    [
        None,
        {"podAffinity": {"x": 1}},
        {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [1]}},
        affinity(term("a", "Exists"), term("b", "Exists")),
        marks.pinned(None, "n1"),
    ],
)
def test_a_pin_comes_off_without_a_trace(own):
    assert marks.unpinned(marks.pinned(own, "n1"), "n1") == own


@pytest.mark.parametrize(
    ("spec", "succeeded", "pods"),
    [
        ({"parallelism": 4, "completions": 10}, 7, 3),
        ({"parallelism": 4, "completions": 2}, 0, 2),
        ({"parallelism": 4, "completions": None}, 1, 4),
    ],
)
def test_a_job_asks_only_for_the_pods_that_it_still_needs(spec, succeeded, pods):
    assert (
        spec_of(job("j", spec=spec) | {"status": {"succeeded": succeeded}}).groups[0].pods == pods
    )


def test_kueues_labels_serve_unless_musters_own_are_given():
    rules = policy(kueue={"queues": {"a/fast": "b"}, "priorities": {"gold": "high", "tin": "low"}})
    labels = {f"{KUEUE}queue-name": "fast", f"{KUEUE}max-exec-time-seconds": "100"}
    notes = {
        f"{KUEUE}podset-required-topology": f"{GKE}gce-topology-block",
        f"{KUEUE}podset-slice-required-topology": "kubernetes.io/hostname",
        f"{KUEUE}podset-slice-size": "2",
    }

    def read(labels=labels, **options):
        tin = {"priorityClassName": "tin"}
        manifest = plain_pod("p", labels=labels, annotations=notes, pod=tin, **options)
        spec = spec_of(manifest, rules, ran=30)
        assert (spec.segment_within, spec.segment_pods) == ("node", 2)
        return spec.team, spec.priority, spec.within, spec.time_limit

    assert read() == ("b", Priority.LOW, "block", 70)
    assert read({f"{KUEUE}priority-class": "gold"}) == ("a", Priority.HIGH, "block", None)
    assert read(priority="normal", within="rack", time_limit="1h") == ("b", 1, "rack", 3600)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (job("j", time_limit="soon"), "muster/time-limit"),
        (job("j", retries=2), "backoffLimit"),
        (job("j", pods=100_001), "over the limit"),
        (job("j", pod={"nodeName": "n1"}), "nodeSelector"),
        (job("j", annotations={f"{KUEUE}podset-required-topology": "x"}), "kubernetes.levels"),
        (job("j", pod={"resources": {"cpu": "lots"}}), "not a quantity"),
        (job("j", spec={"parallelism": "many"}), "cannot be understood"),
    ],
)
def test_what_cannot_be_a_job_is_refused_with_the_cause(manifest, words):
    with pytest.raises(InvalidInput, match=words):
        spec_of(manifest)


def test_a_suspended_job_with_all_its_completions_has_succeeded_before_it_is_marked_complete():
    status = {"startTime": "2030-01-01T00:00:00Z", "succeeded": 2}
    workload = Reader(policy()).read("Job", job("lucky", pods=2) | {"status": status})
    assert (workload.outcome, workload.stranded) == ("succeeded", False)


@pytest.mark.parametrize(
    ("metadata", "pod", "words"),
    [
        ({"labels": {f"k{n}": "" for n in range(257)}}, {}, "257 labels"),
        ({"annotations": {"muster/array": "x" * 513}}, {}, "512 characters"),
        ({"annotations": {marks.USER: "x" * 513}}, {}, "user's name"),
        ({}, {"initContainers": [{"name": "a", "image": "x" * 70_000}]}, "images"),
        ({}, {"affinity": affinity(*[term("a", "Exists")] * 2001)}, "affinity expressions"),
        ({}, {"affinity": affinity(term("a", "In", *map(str, range(20_001))))}, "values"),
    ],
)
def test_a_workload_past_a_limit_of_size_is_refused(metadata, pod, words):
    manifest = job("large")
    manifest["metadata"] |= metadata
    manifest["spec"]["template"]["spec"] |= pod
    with pytest.raises(InvalidInput, match=words):
        spec_of(manifest)


@pytest.mark.parametrize("forged", [{"run": 2**40}, {"started": 1e300}, {"gpu_class": "x" * 999}])
def test_an_admission_that_could_not_be_stored_is_ignored(forged):
    def read(fields):
        text = msgspec.json.encode({"uid": "u"} | fields).decode()
        return marks.read_admission(Metadata(uid="u", annotations={marks.ADMISSION: text}))

    assert read({"run": 1}) and not read(forged)
