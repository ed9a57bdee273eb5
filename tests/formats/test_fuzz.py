"""Whatever a parser is given, it returns a result or refuses with a message that names the place.

Each function under `@parser` reads one text, and may assume that the samples beside it are good.
"""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
import yaml

from muster import InvalidInput, MusterError, load_scenario
from muster.cli.periods import read_time
from muster.core.api.model import JobSpec, PodGroup
from muster.formats import file_patterns, values
from muster.formats.arrays import parse_array
from muster.formats.faults import lay_over, read_faults
from muster.formats.job_options import OPTIONS
from muster.formats.kubernetes.dra import selectors
from muster.formats.kubernetes.dra.objects import SliceDevice
from muster.formats.kubernetes.dump import import_kubectl
from muster.formats.kueue import import_kueue
from muster.formats.policy import dump_policy, parse_policy
from muster.formats.sacct import Assumptions, import_sacct
from muster.formats.sbatch import MAX_SCRIPT_BYTES, has_directives, read_script, spellings
from muster.formats.scenario_writer import write_outages, write_scenario
from muster.formats.signals import signal_order
from muster.kubernetes import marks
from muster.kubernetes.connection.credentials import find_credentials
from muster.kubernetes.workloads.reader import Reader
from muster.server.jobs.recommendations import work_of
from muster.server.telemetry import prometheus
from muster.simulator.check import check
from tests.formats.damage import damaged
from tests.formats.folders import scenario_folder
from tests.formats.histories import KUBECTL, SACCT, sacct_json
from tests.formats.test_faults import LOG
from tests.formats.test_policy import POLICY
from tests.formats.test_scenario import GERMAN, RICH, SAVED_AS
from tests.kubernetes import builders, devices, kinds
from tests.kubernetes import test_elastic as elastic
from tests.kubernetes.test_dra_reading import SELECTORS
from tests.kubernetes.test_reading import affinity, term
from tests.operating import test_import_kueue as kueue
from tests.slurm.test_reading import SCRIPT

PARSERS = {}


def parser(*samples, names=""):
    """`names` is a pattern for the place that a refusal must begin with."""

    def register(read):
        texts = [each if isinstance(each, str) else json.dumps(each) for each in samples]
        PARSERS[read.__name__] = read, texts, names
        return read

    return register


def saved(text, name="file"):
    Path(name).write_text(text, encoding="utf-8", errors="surrogatepass")
    return Path(name)


@parser("1h30m", "1-12:00:00", "1.5Gi", "500m", "25%", "a=1,b=2", "2026-03-01T18:00:00+02:00")
def single_values(text):
    plain = [getattr(values, name) for name in dir(values) if re.match("parse_(?!member)", name)]
    for parse in [*plain, *(option.parse for option in OPTIONS.values())]:
        with suppress(InvalidInput):
            value = parse(text)
            assert not isinstance(value, float) or abs(value) <= 2**62


@parser("18:00", "tomorrow 9:30", "now+2hours", "7d", "2026-03-01 18:00", names="--start: ")
def times_on_the_local_clock(text):
    values.format_timestamp(read_time("--start", text, 1))


@parser("1-2:3:4", "4.5G", "gres/gpu:a100:2", "04/01/26-08:00", "now+9days", "steps:USR1", "%x-%4j")
def slurms_values(text):
    file_patterns.expand(text, {"j": 7, "x": "name"})
    for parse in spellings.time_limit, spellings.mebibytes, spellings.gres, signal_order:
        with suppress(InvalidInput):
            parse(text)
    with suppress(InvalidInput):
        assert abs(spellings.moment(text, 1772362800, future=True)) < 10**12


@parser("a,gpu[01-03,7],r[1-2]n[08-11] b9,b10")
def host_lists(text):
    names = spellings.hosts(text)
    if not re.search("[][]", "".join(names)):
        assert spellings.hosts(spellings.hostlist(names)) == names


@parser("0-199%4", "1,3,5-9:2")
def array_ranges(text):
    indices, _ = parse_array(text)
    assert parse_array(spellings.ranges(indices))[0] == indices


@parser(SCRIPT, names="job.sh")
def batch_scripts(text):
    read_script(text.encode(errors="surrogatepass"), "job.sh")


FULL_POLICY = """
timezone: Europe/Paris
topology: [rack]
teams:
  lab: {guarantee: {h100: 8}, resources: {ceiling: {cpu: 96, memory: 1Ti}}, review_by: 2026-03-01}
  a: {parent: lab, limits: [{ceiling: {h100: 2}, hours: {days: [mon], from: "09:00", to: "18:00"}}]}
renting: {offers: {big: {gpu_class: h100, gpus: 8, on_demand: 12.50, limit: 4}}}
kubernetes: {classes: {h100: {tolerations: [{key: gpu, operator: Exists}]}}}
slurm: {partitions: {gpu: {time_limit: 2h, priority: low}}}
"""


@parser(POLICY, FULL_POLICY, yaml.safe_load(FULL_POLICY.replace("2026-03-01", "7d")), names="p")
def policies(text):
    policy = parse_policy(text, "p")
    check(policy)
    written = dump_policy(policy)
    # ruamel.yaml writes this character as it is, and then reads it as a line break.
    assert dump_policy(parse_policy(written)) == written or "\x85" in written


def scenario_with(**tables):
    tables = {name: text.encode(errors="surrogatepass") for name, text in tables.items()}
    scenario = load_scenario(scenario_folder(Path("folder"), **RICH | tables))
    assert all(job.duration >= 0 <= job.spec.submitted for job in scenario.jobs)
    check(scenario.policy, scenario.nodes, scenario.jobs, scenario.bookings)


@parser(RICH["jobs"], GERMAN, SAVED_AS["timestamps"], SAVED_AS["a title"], names="folder/")
def jobs_table(text):
    scenario_with(jobs=text)


@parser(RICH["nodes"], names="folder/")
def nodes_table(text):
    scenario_with(nodes=text)


@parser(RICH["pod_groups"], names="folder/pod_groups")
def groups_table(text):
    scenario_with(pod_groups=text)


@parser(RICH["outages"], names="folder/outages")
def outages_table(text):
    scenario_with(outages=text)


@parser("name,team,gpu_class,gpus,start,end,cancel\nb,a,h100,4,1h,2h,90m", names="folder/bookings")
def bookings_table(text):
    scenario_with(bookings=text)


@parser(LOG, names="file|The log")
def logs_of_faults(text):
    folder = scenario_folder(Path("folder"))
    write_outages(lay_over(read_faults(saved(text)), ["n1", "n2", "n3"]), folder)
    must_load(folder)


def must_load(folder):
    try:
        return load_scenario(folder)
    except InvalidInput as error:
        raise AssertionError(f"What was imported cannot be loaded: {error}") from None


def imported(scenario, _):
    write_scenario(scenario, "out", overwrite=True)
    assert len(must_load("out").jobs) == len(scenario.jobs)


IN_COLUMNS = """\
JobID               Submit  Elapsed  AllocTRES
------ ------------------- -------- ----------
7      2026-03-01T10:00:00 01:00:00 gres/gpu=1
"""


@parser(SACCT, SACCT.replace("|", ";"), IN_COLUMNS, sacct_json(wrapped=True), names="file")
def sacct(text):
    imported(*import_sacct([saved(text)], Assumptions()))


CHOOSY = {
    "affinity": affinity(term("pool", "In", "big"), term("size", "Gt", "4"))
    | {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {}}}
            ]
        }
    },
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
}
AWS = {f"karpenter.k8s.aws/instance-gpu-{k}": v for k, v in [("name", "a100"), ("memory", "81920")]}
STARTED = {"status": {"startTime": "2026-03-01T10:30:00Z"}}
CREATED = {"creationTimestamp": "2026-03-01T10:00:00Z"}
ANNOTATED = builders.job(
    "j",
    pods=4,
    suspend=False,
    pod=CHOOSY,
    priority="high",
    time_limit="2h",
    deadline="1d",
    labels={"p": "asr"},
)
ANNOTATED["metadata"] |= CREATED
ANNOTATED["spec"] |= {"activeDeadlineSeconds": 9_999_999_999}
DUMP = {"items": [builders.node("n", gpu_class=None, labels=AWS), ANNOTATED | STARTED]}


@parser(KUBECTL, DUMP, yaml.safe_dump_all(KUBECTL["items"][1:4]), names="file")
def kubectl_dumps(text):
    imported(*import_kubectl([saved(text)], None))


KUEUE = [
    kueue.flavor("h100", tolerations=[{"key": "gpu", "operator": "Exists"}]),
    kueue.queue("vision", {"nominalQuota": 8, "borrowingLimit": 4}, cohortName="lab"),
    kueue.kueue("Cohort", "lab", spec={"resourceGroups": kueue.groups("cpu", h100="96")}),
    kueue.local("vision", "default", "vision"),
    kueue.kueue("Topology", "t", spec={"levels": [{"nodeLabel": "example.com/rack"}]}),
    kueue.kueue("WorkloadPriorityClass", "low", value=10),
    kueue.configuration(waitForPodsReady={"timeout": "5m"}, fairSharing={}),
]


@parser({"kind": "List", "items": KUEUE}, names="file|the translated policy")
def kueue_objects(text):
    import_kueue([saved(text)])


@parser(*SELECTORS, names="the selector")
def device_selectors(text):
    device = selectors.subject(devices.DRIVER, msgspec.convert(devices.gpu(0), SliceDevice))
    with suppress(UnicodeEncodeError):
        text.encode()  # What comes as JSON is UTF-8.
        assert selectors.matches((text,), device) in (True, False)


ADMISSION = marks.Admission(uid="", run=1, groups={"": (("n1", 2),)}).encode()
WORKERS = {"replicaStatuses": {"Worker": {"active": 2}}}
READER = Reader(parse_policy("teams: {a: {}}\ntopology: [rack]"))


@parser(
    ANNOTATED,
    builders.job("j", pods=4, min_pods=2, annotations={marks.ADMISSION: ADMISSION}),
    builders.plain_pod("p", pod_group="g", pod_group_size=2, checkpoint_saved="1 ready"),
    kinds.jobset("s", kinds.stage("one", "s"), within="rack"),
    kinds.pytorch_job("t"),
    elastic.pytorch_job("t", 2, minReplicas=1, maxReplicas=4) | {"status": WORKERS},
    kinds.train_job("t", "torch", nodes=2, gpus=4),
    kinds.ray_job("r", 1, 2, autoscaling=True),
)
def workloads_and_their_annotations(text):
    with suppress(msgspec.DecodeError):  # The API server sends only JSON.
        document = msgspec.json.decode(text, type=dict)
        for kind in READER.kinds.keys() & {str(document.get("kind"))}:
            workload = READER.read(kind, document)
            marks.read_admission(workload.metadata)
            if READER.manages(workload):
                hash(READER.spec(workload).groups)


SERIES = {"metric": {"Hostname": "n1"}, "value": [1772362800.5, "79"]}


@parser({"status": "success", "data": {"resultType": "vector", "result": [SERIES]}})
def answers_of_prometheus(text):
    for _, value in prometheus.read_answer(text.encode(errors="surrogatepass")):
        int(value)


PLUGIN = {"command": "./absent", "args": ["a"], "env": [{"name": "A", "value": "1"}]}
KUBECONFIG = {
    "current-context": "x",
    "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "a"}}],
    "clusters": [{"name": "c", "cluster": {"server": "https://api.example.com:6443"}}],
    "users": [{"name": "u", "user": {"token": "t", "as": "ann", "as-groups": ["ml"]}}],
}


@parser(KUBECONFIG, KUBECONFIG | {"users": [{"name": "u", "user": {"exec": PLUGIN}}]})
def kubeconfigs(text):
    credentials = find_credentials(saved(text))
    if "exec" not in text:  # A damaged command is not run.
        assert all(value.isprintable() for _, value in asyncio.run(credentials.headers()))


def survives(name, text):
    read, _, place = PARSERS[name]
    try:
        read(text)
    except MusterError as error:
        assert re.match(place, str(error)) and len(str(error)) > 10, error


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_read_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read, samples, _ = PARSERS[name]
    for text in samples:
        with suppress(selectors.SelectorError):  # Some samples ask for what a GPU lacks.
            read(text)
    for text in damaged(*samples):
        survives(name, text)


SBATCH = "#!/bin/sh\n#SBATCH "
ACCOUNTED = "JobID|Submit|Elapsed|NNodes|NodeList|AllocTRES\n"
LONG = "kind: List\ntext: &a " + "x" * 10**5 + "\nitems: [" + "*a," * 10**4 + "]"


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("host_lists", "a" + "[1-99999]" * 10**4, "names over 100,000 hosts"),
        ("host_lists", "a" * 10**5 + "[1-99999]", "longer than a host's name"),
        ("host_lists", "a[" + "1-99999," * 10**4 + "1]", "names over 100,000 hosts"),
        ("array_ranges", "0-999999999", "over the limit of 10,000 jobs"),
        ("batch_scripts", SBATCH + "-" + "v" * 10**6, "line 2: .* longer than the limit"),
        ("batch_scripts", SBATCH + "-J " + "x" * 10**6, "line 2: .* longer than the limit"),
        ("kubectl_dumps", LONG, "line 3: aliases repeat over the limit"),
        ("kubectl_dumps", '{"a":' * 10**5, "nested too deeply"),
        ("kubeconfigs", "- " * 10**5, "nested deeper than the limit"),
        ("answers_of_prometheus", '{"a":' * 10**5, "not an answer of Prometheus's"),
        ("device_selectors", "(" * 5000, "beyond the CEL that Muster knows"),
        ("device_selectors", f"{[*range(50)]}.all(n, " * 3 + "true)))", "too costly"),
        ("device_selectors", "dyn({'quantity': '1e99999999'}).isInteger()", "fails"),
        ("sacct", ACCOUNTED.strip() + "|Comment" * 10**4, "over the limit of 300 fields"),
        (
            "sacct",
            ACCOUNTED
            + "".join(f"{n}|2026-03-01|60|99999|n{n}[1-99999]|gres/gpu=1\n" for n in range(600)),
            "nodes add up to over the limit",
        ),
        ("jobs_table", "name,team" + "," * 10**6, "no header found"),
    ],
    ids=lambda value: value[:20],
)
def test_a_small_input_that_would_take_hours_or_gigabytes_is_refused(
    name, text, says, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MusterError, match=says):
        PARSERS[name][0](text)


def test_a_script_of_blank_lines_is_searched_once_for_directives():
    assert not has_directives("\r" * MAX_SCRIPT_BYTES)


def test_a_name_of_many_numbers_is_searched_once_for_its_serial_number():
    name = "run" + "-12345" * 40 + "!"
    spec = JobSpec(id="1", team="a", submitted=0, groups=(PodGroup(),), name=name + "-1a2b3-007")
    assert work_of(spec, {}).name == name
