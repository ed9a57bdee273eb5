import csv
import io
import json

import pytest
import yaml

from muster import InvalidInput, load_scenario
from muster.core.api.model import PodGroup, Priority
from muster.formats.kubernetes.dump import import_kubectl
from muster.formats.policy import parse_policy
from muster.formats.sacct import Assumptions, import_sacct
from muster.formats.sbatch.spellings import hosts
from muster.formats.scenario_writer import write_scenario
from muster.simulator.world import World
from tests.formats import histories
from tests.formats.histories import KUBECTL, SACCT, sacct_json

ROWS = [line.split("|") for line in SACCT.splitlines()]


@pytest.fixture
def saved(tmp_path):
    def save(*contents):
        paths = [tmp_path / f"dump-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return paths

    return save


def test_sacct_rows_become_jobs_and_the_rest_are_counted(saved):
    reading = Assumptions(priorities={"urgent": Priority.CRITICAL}, interruptible=["spare"])
    scenario, account = import_sacct(saved(SACCT), reading)
    train, sweep = scenario.jobs
    assert (train.spec.id, train.spec.team, train.duration) == ("7", "lab", 7200)
    assert train.spec.groups == (PodGroup(pods=2, gpus=4),)
    assert train.spec.priority is scenario.policy.teams["lab"].max_priority is Priority.CRITICAL
    assert (sweep.spec.submitted, sweep.spec.time_limit) == (3600, 1800)
    assert sweep.spec.interruptible
    assert sweep.spec.classes == ("a100",)  # Untyped, but it ran where another job had a type.
    assert [(node.name, node.gpus) for node in scenario.nodes] == [("g01", 4), ("g02", 4)]
    assert account.rows == len(scenario.jobs) + account.skipped.total() == 5
    assert account.examples["uses no GPU"] == "dump-0, line 5"


def spreadsheet(delimiter, quoting=csv.QUOTE_MINIMAL):
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(ROWS)
    return out.getvalue()


def fixed_columns():
    rows = [ROWS[0], ["-" * 50] * len(ROWS[0]), *ROWS[1:]]
    return "".join(" ".join(cell.rjust(50) for cell in row) + " \n" for row in rows)


SACCT_FORMS = {
    "--parsable": SACCT.replace("\n", "|\n"),
    "--delimiter": SACCT.replace("|", "|#"),
    "fixed columns": fixed_columns(),
    "the command above": f"$ sacct -P -o JobID,Submit\n\n{SACCT}",
    "a line break in a name": SACCT.replace("train", "train\n\nagain"),
    "a bar in a name": SACCT.replace("train", "train || true"),
    "quotes": spreadsheet("|", csv.QUOTE_ALL),
    "commas": spreadsheet(","),
    "semicolons, UTF-16": spreadsheet(";").encode("utf-16"),
    "lower case": SACCT.replace("JobID", "job id").replace("AllocTRES", "alloctres"),
    "a row cut short": SACCT.replace("\n7|", "\n6|cut|lab\n7|"),
    "reversed": "\n".join("|".join(row) for row in [ROWS[0], *ROWS[:0:-1]]),
}


@pytest.mark.parametrize("form", SACCT_FORMS)
def test_every_form_of_sacct_text_gives_the_same_scenario(saved, form):
    plain, _ = import_sacct(saved(SACCT), Assumptions())
    assert import_sacct(saved(SACCT_FORMS[form]), Assumptions())[0] == plain


@pytest.mark.parametrize("wrapped", [False, True])
def test_sacct_json_of_old_and_new_versions_is_read(saved, wrapped):
    scenario, account = import_sacct(saved(sacct_json(wrapped)), Assumptions(gpu_class="t4"))
    (job,) = scenario.jobs
    assert (job.spec.id, job.duration, job.spec.time_limit) == ("8_1", 600, 1800)
    assert job.spec.classes == ("t4",)
    assert list(account.skipped) == ["a value cannot be read"]


def test_files_that_overlap_count_each_run_once(saved):
    rerun = SACCT.replace("T10:05:00|2026-03-01T12:05", "T14:05:00|2026-03-01T15:05")
    scenario, account = import_sacct(saved(SACCT, rerun), Assumptions())
    assert [job.spec.id for job in scenario.jobs] == ["7", "7.run2", "8_1"]
    assert account.skipped["repeats another row"] == 1


def test_gpus_that_do_not_divide_among_nodes_are_all_kept(saved):
    scenario, _ = import_sacct(saved(SACCT.replace("=8,", "=7,")), Assumptions())
    assert scenario.jobs[0].spec.groups == (PodGroup(gpus=4), PodGroup(gpus=3))


def test_with_no_node_list_the_cluster_holds_the_busiest_moment(saved):
    scenario, _ = import_sacct(saved(SACCT.replace("NodeList", "Other")), Assumptions())
    assert [(n.gpu_class, n.gpus) for n in scenario.nodes] == [("a100", 4), ("a100", 4), ("gpu", 1)]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (SACCT.replace("AllocTRES", "AllocCPUS"), "AllocTRES or ReqTRES is missing.*--format"),
        (SACCT.partition("\n")[2], "no header"),
        (SACCT.replace("gres/gpu", "gres/fpga"), "3 skipped: uses no GPU"),
        (sacct_json(True)[:-40], r"line \d+: not JSON"),
        ('{"nodes": []}', "not the output of `sacct --json`"),
        ('{"jobs": [' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_sacct_output_that_cannot_be_used_is_explained(saved, text, says):
    with pytest.raises(InvalidInput, match=says):
        import_sacct(saved(text), Assumptions())


def test_host_lists_are_expanded_within_a_limit(saved):
    assert hosts("a[08-10,3],b,r[1-2]n[1]") == ["a08", "a09", "a10", "a3", "b", "r1n1", "r2n1"]
    for unusable in "a[0-99999]b[0-99999]", "a[1-":
        scenario, _ = import_sacct(saved(SACCT.replace("g[01-02]", unusable)), Assumptions())
        assert {node.name.partition("-")[0] for node in scenario.nodes} <= {
            "g02",
            "unnamed1",
            "unnamed2",
        }


def test_a_kubectl_dump_becomes_a_scenario(saved, tmp_path):
    scenario, account = import_kubectl(saved(json.dumps(KUBECTL)), None)
    done, failed, running = scenario.jobs
    assert (done.spec.id, done.spec.team, done.spec.priority) == ("vision/done", "vision", 2)
    assert done.spec.groups == (PodGroup(pods=2, gpus=4, cpu_millis=500),)
    assert (done.spec.classes, len(failed.spec.classes)) == (("t4",), 2)
    assert [done.duration, failed.duration, running.duration] == [3600, 600, 3600]
    assert scenario.policy.topology == ("rack",)
    assert account.rows == len(scenario.jobs) + len(scenario.nodes) + account.skipped.total()
    assert "Did you mean 'muster/priority'" in account.examples["cannot be understood"]
    write_scenario(scenario, tmp_path / "out")
    assert load_scenario(tmp_path / "out") == scenario


def test_c31_slices_and_shared_gpus_are_classes_of_their_own(saved, tmp_path):
    items = []
    for kind in ("gpu", "mig-1g.5gb", "gpu.shared"):
        room = {"nvidia.com/gpu": "0", f"nvidia.com/{kind}": "8", "cpu": "8"}
        machine = histories.node(kind, "NVIDIA-A100-SXM4-40GB", 0) | {"status": {"capacity": room}}
        machine["status"]["allocatable"] = room
        done = histories.job(kind, histories.STARTED | {"completionTime": "2026-03-01T11:30:00Z"})
        container = {"resources": {"limits": {f"nvidia.com/{kind}": 1}}}
        done["spec"]["template"]["spec"]["containers"] = [container]
        items += [machine, done]
    scenario, _ = import_kubectl(saved(json.dumps({"kind": "List", "items": items})), None)
    classes = {"a100-40gb", "a100-40gb-1g.5gb", "a100-40gb-shared"}
    assert {node.gpu_class for node in scenario.nodes} == classes
    write_scenario(scenario, tmp_path / "out")
    starts = [e for e in World(load_scenario(tmp_path / "out")).play() if e["event"] == "start"]
    assert {e["job"]: set(e["nodes"]) for e in starts} == {
        f"vision/{node.name}": {node.name} for node in scenario.nodes
    }


def test_a_dump_may_be_yaml_or_in_several_parts(saved):
    plain, _ = import_kubectl(saved(json.dumps(KUBECTL)), None)
    items = KUBECTL["items"]
    nodes = json.dumps(
        {"kind": "NodeList", "items": [i | {"kind": ""} for i in items[:3]]}, indent=2
    )
    jobs = json.dumps({"kind": "List", "items": items[3:]}, indent=2)
    for parts in [nodes, jobs], [f"{nodes}\n{jobs}"], [yaml.safe_dump_all(items).encode("utf-16")]:
        assert import_kubectl(saved(*parts), None)[0] == plain


def test_a_policy_says_whose_a_namespace_is(saved):
    policy = parse_policy("teams: {research: {namespaces: [vision]}}")
    scenario, _ = import_kubectl(saved(json.dumps(KUBECTL)), policy)
    assert {job.spec.team for job in scenario.jobs} == {"research"}


def test_a_dump_with_no_nodes_says_how_to_make_one(saved):
    with pytest.raises(InvalidInput, match=r"no node with GPUs.*kubectl get nodes,jobs"):
        import_kubectl(saved(json.dumps({"items": KUBECTL["items"][3:]})), None)
