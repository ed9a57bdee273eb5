"""Translates who may use a ClusterQueue, and notes how its way of queueing differs from ours."""

from collections import defaultdict
from typing import Any

from muster.formats.fields import Field
from muster.formats.kubernetes.filters import selects
from muster.formats.kueue.draft import Draft

_NAME_LABEL = "kubernetes.io/metadata.name"


def translate(draft: Draft) -> None:
    for name, queue in draft.objects["ClusterQueue"].items():
        _note_behaviour(draft, f"ClusterQueue {name}", name, queue["spec"])
    _assign_namespaces(draft)


def _assign_namespaces(draft: Draft) -> None:
    routes: dict[str, dict[str, str]] = defaultdict(dict)
    for name, queue in draft.objects["LocalQueue"].items():
        subject, namespace = f"LocalQueue {name}", name.partition("/")[0]
        team = queue["spec"]["clusterQueue"].required()
        if team not in draft.objects["ClusterQueue"]:
            draft.untranslated.add(f"ClusterQueue {team} is in none of the files.", subject)
        elif not _admits(draft, team, namespace):
            sentence = f"The namespaceSelector of ClusterQueue {team} does not admit it."
            draft.untranslated.add(sentence, subject)
        else:
            routes[namespace][name] = team
            _note_stop(draft, subject, team, queue["spec"])
    for namespace, teams in routes.items():
        shared = len(set(teams.values())) > 1
        usual = teams.get(f"{namespace}/default") if shared else next(iter(teams.values()))
        if usual:
            draft.teams[usual].setdefault("namespaces", []).append(namespace)
        else:
            draft.different.add(
                "Several teams share it and no LocalQueue is named `default`, so a GPU job with "
                "no `kueue.x-k8s.io/queue-name` label is refused.",
                f"Namespace {namespace}",
            )
        if shared:
            draft.kueue.setdefault("queues", {}).update(teams)
    reached = {team for teams in routes.values() for team in teams.values()}
    for team in draft.objects["ClusterQueue"]:
        if team not in reached:
            draft.different.add(
                "No LocalQueue leads here. The team takes the namespace of its own name, unless "
                "you list its `namespaces`.",
                f"ClusterQueue {team}",
            )


def _admits(draft: Draft, team: str, namespace: str) -> bool:
    field = draft.objects["ClusterQueue"][team]["spec"]["namespaceSelector"]
    if not field:
        return False
    expressions = [
        {
            "key": item["key"].required(),
            "operator": item["operator"].required(),
            "values": item["values"].read(tuple[str, ...], ()),
        }
        for item in field["matchExpressions"]
    ]
    wanted = field["matchLabels"].read(dict[str, str], {})
    selector: dict[str, Any] = {"matchLabels": wanted, "matchExpressions": expressions}
    labels = {}
    if (known := draft.objects["Namespace"].get(namespace)) is not None:
        labels = known["metadata"]["labels"].read(dict[str, str], {})
    elif {*wanted, *(item["key"] for item in expressions)} - {_NAME_LABEL}:
        draft.different.add(
            "Taken to match its ClusterQueue's namespaceSelector. To check that, pass the output "
            "of `kubectl get namespaces -o yaml` too.",
            f"Namespace {namespace}",
        )
        return True
    return selects(selector, labels | {_NAME_LABEL: namespace})


def _note_behaviour(draft: Draft, subject: str, team: str, spec: Field) -> None:
    preemption, different = spec["preemption"], draft.different
    spec.skip("namespaceSelector", "flavorFungibility")  # See the note on the order of flavors.
    preemption.skip("borrowWithinCohort")
    in_cohort = spec["cohortName"] or spec["cohort"]
    if preemption["reclaimWithinCohort"].text("Never") != "Any" and in_cohort:
        different.add(
            "Kueue did not always recall what it lent. Muster does, whatever the borrower's "
            "priority, after `preemption.notice` and `preemption.min_runtime`.",
            subject,
        )
    if preemption["withinClusterQueue"].text("Never") != "Never":
        different.add(
            "Kueue stopped any job of lower priority. Muster stops only interruptible ones, "
            "unless the waiting job is critical, and warns them first.",
            subject,
        )
    else:
        sentence = "A job of higher priority may now stop its own team's interruptible jobs."
        different.add(sentence, subject)
    if spec["queueingStrategy"].text() == "StrictFIFO":
        different.add(
            "StrictFIFO held up everything behind a blocked job. Muster reserves room for that "
            "job, and lets others use it only if they do not delay it.",
            subject,
        )
    if spec["admissionScope"]:
        different.add("Past use now orders a team's users, not its LocalQueues.", subject)
    if any(
        check.node.value for check in (spec["admissionChecks"], spec["admissionChecksStrategy"])
    ):
        draft.untranslated.add(
            "Admission checks are not run. For ProvisioningRequest, list offers to rent in the "
            "policy. Nothing takes the place of MultiKueue.",
            subject,
        )
    _note_stop(draft, subject, team, spec)


def _note_stop(draft: Draft, subject: str, team: str, spec: Field) -> None:
    if spec["stopPolicy"].text("None") != "None":
        sentence = f"It is stopped, but its team will run. Use `muster pause --team {team}`."
        draft.untranslated.add(sentence, subject)
