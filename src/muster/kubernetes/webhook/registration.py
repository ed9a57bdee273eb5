"""Says which requests the API server sends to the webhook.

They are as few as can be, because each is refused while no replica answers. Other namespaces, pods
with no GPU, the pods of Jobs, and the edits of the leader and of controllers never wait for it.
"""

import base64
import json
import re

from muster.formats.kubernetes.objects import Json
from muster.formats.kubernetes.options import DNS_LABEL, KUEUE, POD_GROUP
from muster.kubernetes import marks
from muster.kubernetes.connection.api import TERM_PREFIX
from muster.kubernetes.installation import Installation
from muster.kubernetes.webhook.makers import MAKERS
from muster.kubernetes.webhook.rules import any_of, team_accounts_pattern
from muster.kubernetes.workloads.parents import SET_NAME
from muster.kubernetes.workloads.reader import JOBS, PODS, Reader

DOMAIN = ".muster.internal"
FAILURE_POLICY = "muster/failure-policy"
"""The annotation of a webhook configuration that sets its webhooks' `failurePolicy`."""

_Kinds = list[tuple[str, str, str]]  # Each is a group, a version and a plural.


def namespaces(reader: Reader, installation: Installation) -> list[str]:
    """Never those whose pods Muster needs in order to start again."""
    names = reader.teams.keys() - {"kube-system", installation.namespace}
    return sorted(name for name in names if re.fullmatch(DNS_LABEL, name))


def webhooks(
    step: str,
    reader: Reader,
    installation: Installation,
    *,
    port: int,
    bundle: bytes,
    own_user: str,
    term: int,
    failure_policy: str,
) -> list[Json]:
    """The `webhooks` of the configuration for a step, which is "hold" or "check"."""
    if not (managed := namespaces(reader, installation)):
        return []
    operations = ["CREATE", "UPDATE"]
    service = {"namespace": installation.namespace, "name": installation.webhook, "port": port}
    in_managed = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": managed}

    def webhook(name: str, kinds: _Kinds, on_failure: str, path: str, **conditions: str) -> Json:
        return {
            "name": f"{name}.{step}{DOMAIN}",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": on_failure,
            "clientConfig": {
                "service": service | {"path": f"/{path}"},
                "caBundle": base64.b64encode(bundle).decode(),
            },
            "namespaceSelector": {"matchExpressions": [in_managed]},
            "rules": [
                {"apiGroups": [g], "apiVersions": [v], "resources": [r], "operations": operations}
                for g, v, r in kinds
            ],
            "matchConditions": [{"name": n, "expression": e} for n, e in conditions.items()],
        } | ({"reinvocationPolicy": "IfNeeded"} if step == "hold" else {})

    served = {k: (*k.api_version.rpartition("/")[::2], k.plural) for k in reader.kinds.values()}
    pods, jobs = served.pop(PODS), served.pop(JOBS)
    others = f"request.userInfo.username != {json.dumps(own_user)}"

    def for_others(name: str, kinds: _Kinds, on_failure: str, **when: str) -> Json:
        return webhook(
            name, kinds, on_failure, step, others=others, **when, matters=_matters(reader)
        )

    pod_test = f"{_asks_for_gpus('object.spec', reader)} || {_is_marked()}"
    job_test = f"{_asks_for_gpus('object.spec.template.spec', reader)} || {_is_marked()}"
    in_set = f"{json.dumps(SET_NAME)} in object.metadata.?labels.orValue({{}})"
    found = [
        for_others("pods", [pods], failure_policy, gpus=pod_test, own=_not_a_jobs(reader)),
        # A LeaderWorkerSet's pod without GPUs waits with the rest of its group.
        for_others("other-pods", [pods], "Ignore", gpus=f"!({pod_test})", own=in_set),
        for_others("jobs", [jobs], failure_policy, gpus=job_test),
        # A LimitRange can give GPUs to the pods of a Job that asks for none.
        for_others("other-jobs", [jobs], "Ignore", gpus=f"!({job_test})"),
        for_others("kinds", list(served.values()), failure_policy),
    ]
    if step == "check":
        makers = [(group, version, plural) for (group, _), (version, plural, _) in MAKERS.items()]
        found.append(for_others("makers", makers, "Ignore"))
        fenced, stale = [pods, jobs, *served.values()], _is_stale(own_user, term)
        found.append(webhook("fence", fenced, failure_policy, "fence", stale=stale))
    return found


def _is_stale(own_user: str, term: int) -> str:
    """Whether a request is a patch by an earlier leader."""
    manager = 'request.options.?fieldManager.orValue("")'
    return (
        f"request.userInfo.username == {json.dumps(own_user)}"
        f' && {manager}.matches("^{TERM_PREFIX}[0-9]+$")'
        f" && int({manager}.substring({len(TERM_PREFIX)})) < {term}"
    )


def _asks_for_gpus(spec: str, reader: Reader) -> str:
    pattern = json.dumps(any_of(reader.gpu_resources))
    in_limits = f"c.?resources.?limits.orValue({{}}).exists(r, r.matches({pattern}))"
    lists = ("containers", "initContainers")
    tests = [f"{spec}.?{key}.orValue([]).exists(c, {in_limits})" for key in lists]
    return " || ".join([*tests, f"has({spec}.resourceClaims)"])


def _is_marked() -> str:
    """Whether an object has or had one of Muster's marks, or belongs to a pod group."""
    groups = json.dumps([POD_GROUP, f"{KUEUE}pod-group-name"])
    test = f"k.startsWith({json.dumps(marks.PREFIX)}) || k in {groups}"

    def has(name: str) -> str:
        maps = (f"{name}.metadata.?{key}.orValue({{}})" for key in ("annotations", "labels"))
        return " || ".join(f"{keys}.exists(k, {test})" for keys in maps)

    return f"{has('object')} || (oldObject != null && ({has('oldObject')}))"


def _matters(reader: Reader) -> str:
    """Whether a request is a creation, or someone but a controller edits more than finalizers."""
    fields = ("?spec", "metadata.?labels", "metadata.?annotations", "metadata.?ownerReferences")
    edited = " || ".join(f"object.{field} != oldObject.{field}" for field in fields)
    return f"oldObject == null || (!({_by_controller(reader)}) && ({edited}))"


def _not_a_jobs(reader: Reader) -> str:
    """Whether a pod is anything but the Job controller's. It is the Job that is queued."""
    owners = "object.metadata.?ownerReferences.orValue([])"
    is_job = 'o.apiVersion == "batch/v1" && o.kind == "Job"'
    of_job = f"{owners}.exists(o, {is_job} && o.?controller.orValue(false))"
    return f"!({_by_controller(reader)} && {of_job})"


def _by_controller(reader: Reader) -> str:
    controllers, team_accounts = (
        f"request.userInfo.username.matches({json.dumps(pattern)})"
        for pattern in (any_of(reader.policy.kubernetes.controllers), team_accounts_pattern(reader))
    )
    return f"{controllers} && !{team_accounts}"
