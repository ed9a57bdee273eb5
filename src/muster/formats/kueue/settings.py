"""Translates what holds for the whole cluster: topology, priorities and Kueue's Configuration."""

import re

from muster.core.api.model import NODE_LEVEL, Priority
from muster.core.api.policy.values import PositiveDuration
from muster.formats.fields import Field
from muster.formats.kubernetes.nodes import HOSTNAME_LABEL
from muster.formats.kueue.draft import Draft
from muster.formats.kueue.objects import count
from muster.formats.kueue.quotas import team_name

_PODS_READY_SECONDS = 1800
_HINTS = {
    "low": Priority.LOW,
    **dict.fromkeys(("normal", "medium", "default"), Priority.NORMAL),
    **dict.fromkeys(("high", "critical"), Priority.HIGH),
}
_OWN_PROCESS = (
    "namespace health metrics webhook leaderElection controller clientConnection tls "
    "internalCertManagement pprofBindAddress visibilityServer objectRetentionPolicies"
)
_BUILT_IN = {
    "batch/job",
    "pod",
    "deployment",
    "statefulset",
    "jobset.x-k8s.io/jobset",
    "kubeflow.org/pytorchjob",
    "leaderworkerset.x-k8s.io/leaderworkerset",
    "ray.io/raycluster",
    "ray.io/rayjob",
    "trainer.kubeflow.org/trainjob",
}


def translate(draft: Draft) -> None:
    _topology(draft)
    _priorities(draft)
    configuration = next(iter(draft.objects["Configuration"].values()), None)
    _weights(draft, configuration)
    if configuration is not None:
        _configuration(draft, configuration)
    if configuration is None or not configuration["manageJobsWithoutQueueName"].read(bool):
        draft.different.add(
            "Muster queues every GPU workload in its teams' namespaces, also those with no queue "
            "label. Jobs that ask for no GPU run at once, unless they have that label and their "
            "team has quota of other resources."
        )


def _topology(draft: Draft) -> None:
    topologies = {
        name: [level["nodeLabel"].required() for level in topology["spec"]["levels"]]
        for name, topology in draft.objects["Topology"].items()
    }
    deepest = max(topologies.values(), key=len, default=[])
    for name, labels in topologies.items():
        if not set(labels) <= {*deepest, HOSTNAME_LABEL}:
            sentence = "A policy has one topology, and it has taken the one with the most levels."
            draft.untranslated.add(sentence, f"Topology {name}")
    levels: dict[str, str] = {}
    for label in deepest:
        if label != HOSTNAME_LABEL:
            short = re.sub(r"^.*(/|topology[-.])", "", label).lower()
            taken = short in levels or short == NODE_LEVEL
            levels[f"{short}-{len(levels) + 1}" if taken else short] = label
    draft.policy["topology"] = list(levels)
    draft.kubernetes["levels"] = {k: v for k, v in levels.items() if v != f"muster/{k}"}


def _priorities(draft: Draft) -> None:
    values = {}
    for kind in ("PriorityClass", "WorkloadPriorityClass"):
        for name, item in draft.objects[kind].items():
            item.skip("description")
            if kind != "PriorityClass" or not name.startswith("system-"):
                values[name] = item["value"].read(int, 0)
    if not values:
        return
    steps = sorted(set(values.values()))

    def priority(value: int) -> Priority:
        if value == steps[-1] and value > 0:
            return Priority.HIGH
        lowest_of_many = value == steps[0] and value > 0 and len(steps) > 2
        return Priority.LOW if value < 0 or lowest_of_many else Priority.NORMAL

    ranked = sorted(values, key=values.__getitem__)
    by_value = [priority(values[name]) for name in ranked]
    by_name = [_hinted(name, usual) for name, usual in zip(ranked, by_value, strict=True)]
    chosen = by_name if by_name == sorted(by_name) else by_value
    draft.kueue["priorities"] = dict(zip(ranked, map(str, chosen), strict=True))
    draft.different.add(
        "Priorities are folded into low, normal and high: check `kubernetes.kueue.priorities`. A "
        "job with none is normal. None became critical, which may stop non-interruptible work."
    )


def _hinted(name: str, otherwise: Priority) -> Priority:
    return next((_HINTS[word] for word in re.split("[-.]", name) if word in _HINTS), otherwise)


def _weights(draft: Draft, configuration: Field | None) -> None:
    used = True  # With no Configuration to say so, a weight is the best sign that it is meant.
    if configuration is not None:
        sharing = configuration["fairSharing"]
        sharing.skip("preemptionStrategies", "enable")
        old = configuration["apiVersion"].text().endswith("v1beta1")
        used = sharing["enable"].read(bool, False) if old else bool(sharing)
    for kind in ("ClusterQueue", "Cohort"):
        for name, item in draft.objects[kind].items():
            thousandths = item["spec"]["fairSharing"]["weight"].parse(
                lambda text: count(text, 1000)
            )
            if thousandths is None:
                continue
            if not used:
                sentence = "Its weight was left out, because fair sharing is off in Kueue."
                draft.untranslated.add(sentence, f"{kind} {name}")
                continue
            draft.teams[team_name(draft, kind, name)]["weight"] = max(thousandths, 1) / 1000
            if not thousandths:
                draft.different.add("A weight of 0 became 0.001.", f"{kind} {name}")
    draft.different.add("Teams take turns at idle GPUs by their weights and their past GPU time.")


def _configuration(draft: Draft, configuration: Field) -> None:
    configuration.skip(*_OWN_PROCESS.split())
    history = configuration["admissionFairSharing"]
    history.skip("usageSamplingInterval")
    if history["usageHalfLifeTime"]:
        draft.policy["fair_share"] = {
            "half_life": history["usageHalfLifeTime"].read(PositiveDuration)
        }

    ready = configuration["waitForPodsReady"]
    old = configuration["apiVersion"].text().endswith("v1beta1")
    timeout = ready["timeout"].read(PositiveDuration, 300 if old else _PODS_READY_SECONDS)
    if ready["enable"].read(bool, not old):
        draft.policy["timeouts"] = {"start": timeout}
    else:
        draft.different.add("A job whose pods are not all ready by `timeouts.start` is requeued.")

    for framework in configuration["integrations"]["frameworks"]:
        if framework.text() not in _BUILT_IN:
            draft.untranslated.add(
                "Not built in, so its pods are admitted one by one. To admit them together, "
                "describe the kind under `kubernetes.kinds`.",
                framework.text(),
            )
    if configuration["managedJobsNamespaceSelector"]:
        sentence = "`managedJobsNamespaceSelector` gives way to the teams' namespaces."
        draft.different.add(sentence)
