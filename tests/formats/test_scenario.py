from decimal import Decimal

import pytest

from muster import InvalidInput, load_scenario
from muster.core.api.model import PodGroup
from muster.formats.scenario import Outage
from muster.formats.scenario_writer import write_scenario
from tests.formats.folders import JOBS, NODES, POLICY, scenario_folder

HEADER, FIRST, SECOND = JOBS.splitlines()
GERMAN = JOBS.replace(",", ";").replace("90.5", "90,5")
SAVING = f"{HEADER},saves_every,reports_saves\n{FIRST},12m30s,true\n{SECOND},,\n"

SAVED_AS = {
    "byte-order mark": JOBS.encode("utf-8-sig"),
    "UTF-16 with tabs": JOBS.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old Mac line ends": JOBS.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("3600", "3.600").replace("129600", "129.600"),
    "thousands commas": JOBS.replace("3600", '"3,600"'),
    "a separator hint": "sep=;\n" + GERMAN,
    "other headers": JOBS.replace("gpus_per_pod", " GPUs per Pod ").replace("name", "NAME"),
    "spaces": JOBS.replace(",", " , "),
    "other booleans": JOBS.replace("true", "Yes").replace("false", "FALSE"),
    "empty rows": f"{HEADER}\n\n{FIRST}\n,,,,,,,,\n  \n# a note\n{SECOND}\n\n",
    "a row commented out": f"{HEADER}\n{FIRST}\n# {FIRST}\n## so, too\n{SECOND}\n",
    "a header commented out": f"#{HEADER}\n{FIRST}\n#{HEADER}\n{SECOND}\n",
    "a title": f"Jobs by name, team,,,\nExported on Monday\n\n{JOBS}",
    "unsorted rows": f"{HEADER}\n{SECOND}\n{FIRST}",
    "two files joined": f"{HEADER}\n{FIRST}\n{HEADER}\n{SECOND}\n",
    "row numbers": f",{HEADER}\n0,{FIRST}\n1,{SECOND}\n",
    "trailing commas": JOBS.replace("\n", ",,\n"),
    "a column of notes": f"{HEADER},Notes\n{FIRST},r\xe9p\xe9t\xe9\n{SECOND},",
    "Unix times": JOBS.replace("a,0", "a,1772362800").replace("b,60", "b,1772362860"),
    "a short row": JOBS.replace("true,", "true"),
    "Slurm's times": JOBS.replace("129600", "1-12:00:00").replace("3600", "01:00:00"),
    "timestamps": JOBS.replace("a,0", "a,2026-03-01 23:59:30").replace(
        "b,60", "b,2026-03-02T01:00:30+01:00"
    ),
}


def test_a_scenario_is_read(tmp_path):
    scenario = load_scenario(scenario_folder(tmp_path))
    first, second = scenario.jobs
    assert (first.spec.id, first.duration, first.spec.time_limit) == ("j1", 90.5, None)
    assert (second.spec.submitted, second.spec.groups) == (60, (PodGroup(pods=2, gpus=8),))
    assert [node.path for node in scenario.nodes] == [("r1",), ("r1",), ("r2",)]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_same_jobs_however_it_was_saved(tmp_path, form):
    plain = load_scenario(scenario_folder(tmp_path))
    assert load_scenario(scenario_folder(tmp_path, jobs=SAVED_AS[form])).jobs == plain.jobs


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"jobs": JOBS.replace("time_limit", "time_limt")}, "line 1: .*Did you mean 'time_limit'"),
        ({"jobs": JOBS.replace("pods,", "Team,")}, "'team' is given twice"),
        ({"jobs": JOBS.replace("duration", "user")}, "'duration' is missing"),
        ({"jobs": "Title\n" + JOBS + FIRST}, "line 5: name: 'j1' is on line 3 too"),
        ({"jobs": JOBS.replace("3600", "soon")}, "jobs.csv, line 3: duration: 'soon' is not a"),
        ({"jobs": JOBS.replace("3600", "")}, "line 3: duration: this cell is empty"),
        ({"jobs": JOBS.replace("3600", "12:30")}, "12h30m or 12m30s"),
        ({"jobs": GERMAN.replace("90,5", "1,234")}, "decimal mark or a thousands separator"),
        ({"jobs": JOBS.replace("a,0", "a,01/02/2026")}, "day or its month"),
        ({"jobs": JOBS.replace("a,0", "a,2026-03-01")}, "dates and durations are mixed"),
        ({"jobs": JOBS.replace("a,0", "a,1 Mar 2026")}, "is not a time"),
        ({"jobs": f"{HEADER}\n{FIRST}".replace("a,0", "a,46082.4166666667")}, "day numbers"),
        ({"jobs": JOBS.replace("129600", "1,2")}, "line 3: '2' is under no column"),
        ({"jobs": JOBS.replace("j1", '"j1')}, "line 2: not CSV"),
        ({"jobs": JOBS.replace("2,8", "100001,8")}, "1 to 100,000 pods"),
        ({"jobs": JOBS.replace("2,8", "2,1.5")}, "neither whole GPUs nor a part"),
        ({"jobs": JOBS.replace("time_limit", "within")}, "not a known topology level"),
        ({"jobs": JOBS.replace("time_limit", "after_ok")}, "line 3: after_ok: .* not a known job"),
        ({"jobs": JOBS.replace("time_limit", "memory_per_pod")}, "would be bytes"),
        ({"jobs": SAVING.replace("12m30s", "0")}, "line 2: saves_every: .*(above|more than) 0"),
        ({"jobs": SAVING.replace("12m30s", "-5")}, "line 2: saves_every: .*negative"),
        ({"jobs": SAVING.replace("12m30s", "often")}, "line 2: saves_every: 'often' is not a"),
        ({"jobs": SAVING.replace("s,true", "s,maybe")}, "line 2: reports_saves: 'maybe' .*true"),
        ({"jobs": SAVING.replace("saves_", "save_")}, "Did you mean 'saves_every'"),
        ({"jobs": f"{FIRST}\n"}, "no header found"),
        ({"jobs": b"PK\x03\x04\x14\x00"}, "CSV UTF-8"),
        ({"jobs": JOBS.replace("j1", "r\xe9p\xe9t\xe9").encode("cp1252")}, "line 2: .*CSV UTF-8"),
        ({"jobs": f"{FIRST}\n{HEADER}\n{SECOND}"}, "line 1: this row is above the header"),
        ({"nodes": NODES + "#n4,h100,8,r2"}, "line 5: '#n4' could begin a comment or be a name"),
        (
            {"jobs": SAVED_AS["timestamps"], "outages": "node,start,end\nn1,46083,46083.5"},
            "outages.csv, line 2: start: .*day number; write 46083s",
        ),
        ({"pod_groups": "job,name,gpus_per_pod\nj1,x,1\nj2,x,1\nj1,x,1"}, "'x' is on line 2 too"),
        ({"nodes": NODES + "n1,h100,8,r9"}, "nodes.csv, line 5: name: 'n1' is on line 2"),
        ({"nodes": "name,gpu_class,gpus,rack,block\n"}, "'block' .* the policy's `topology`"),
        ({"nodes": "name,gpu_class,gpus\n"}, "'rack' is missing"),
        ({"outages": "node,start,end\nn11,0,5"}, "Did you mean 'n1'"),
        ({"outages": "node,start,end\nn1,1h,30m"}, "must end after it starts"),
        ({"outage": "node,start,end"}, "Did you mean 'outages.csv'"),
        ({"pod_groups": "job,pods,gpus_per_pod\nj1,100000,1"}, "limit of 100,000 pods"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, files, says):
    with pytest.raises(InvalidInput, match=says):
        load_scenario(scenario_folder(tmp_path, **files))


def test_the_order_of_nodes_is_that_of_their_domains_and_names(tmp_path):
    nodes = "name,gpu_class,gpus,rack\nn1,h100,8,r10\nn10,h100,8,r9\nn2,h100,8,r9"
    scenario = load_scenario(scenario_folder(tmp_path, nodes=nodes))
    assert [node.name for node in scenario.nodes] == ["n2", "n10", "n1"]


def test_dates_in_every_file_count_from_the_first_submission(tmp_path):
    jobs = (
        "name,team,submit,duration,gpus_per_pod,gpu_class,deadline\n"
        "j1,a,2026-03-01T10:00Z,1h,1,h100,2026-03-01T12:00Z\n"
        "j2,a,2026-03-01T11:00Z,1h,1,h100,2h\n"
    )
    outages = "node,start,end\nn1,2026-03-01T10:10Z,2026-03-01T10:20Z"
    scenario = load_scenario(scenario_folder(tmp_path, jobs=jobs, outages=outages))
    assert [job.spec.deadline for job in scenario.jobs] == [7200, 10800]
    assert scenario.outages == [Outage("n1", 600, 1200)]


def test_seconds_that_look_like_a_day_number_are_read_if_they_have_a_unit(tmp_path):
    tables = {"jobs": SAVED_AS["timestamps"], "outages": "node,start,end\nn1,46083s,90000"}
    assert load_scenario(scenario_folder(tmp_path, **tables)).outages == [
        Outage("n1", 46083, 90000)
    ]


def test_an_origin_ties_the_policys_dates_to_tables_in_seconds(tmp_path):
    policy = POLICY.replace("b: {}", "b: {review_by: 2026-03-02}")
    (scenario_folder(tmp_path, policy) / "origin.txt").write_text("2026-03-01T23:00:00Z\n")
    scenario = load_scenario(tmp_path)
    assert (scenario.policy.teams["b"].review_by, scenario.jobs[1].spec.submitted) == (3600, 60)
    assert scenario.policy.origin == 1772406000
    write_scenario(scenario, tmp_path / "copy")
    assert load_scenario(tmp_path / "copy") == scenario
    assert "2026-03-02T00:00:00Z" in (tmp_path / "copy" / "policy.yaml").read_text()


def test_outages_that_overlap_on_a_node_are_one(tmp_path):
    outages = "node,start,end\nn1,50,90\nn2,20,30\nn1,10,60\nn1,100,110"
    assert load_scenario(scenario_folder(tmp_path, outages=outages)).outages == [
        Outage("n1", 10, 90),
        Outage("n2", 20, 30),
        Outage("n1", 100, 110),
    ]


RICH = {
    "policy": POLICY,
    "nodes": "name,gpu_class,gpus,rack,cpu,memory,gpu_memory,labels\nn1,h100,8,r,96,2Ti,80Gi,b=2",
    "jobs": (
        "name,team,submit,duration,gpus_per_pod,gpu_memory_per_pod,gpu_class,cpu_per_pod,"
        "memory_per_pod,budget,speeds,after_ok,deadline,user\n"
        "j1,a,0,1h,0.25,,h100|a100,500m,1Gi,12.50,h100=2;a100=1,,,=cmd()\n"
        "'#2,a,5.5,1h,,10Gi,,,,,,j1,1d,\n"
    ),
    "pod_groups": "job,name,pods,gpus_per_pod,cpu_per_pod\nj1,loader,3,0,4",
    "outages": "node,start,end\nn1,1h,2h",
}


def test_groups_parts_of_gpus_and_options_are_read(tmp_path):
    scenario = load_scenario(scenario_folder(tmp_path, **RICH))
    first, second = (job.spec for job in scenario.jobs)
    assert first.groups == (
        PodGroup(gpu_thousandths=250, cpu_millis=500, memory_bytes=2**30),
        PodGroup(pods=3, cpu_millis=4000, name="loader"),
    )
    assert (first.classes, first.budget) == (("h100", "a100"), Decimal("12.50"))
    assert (second.groups[0].gpu_memory_mib, second.deadline) == (10240, 86405.5)
    assert (scenario.nodes[0].gpu_memory_mib, scenario.nodes[0].labels["b"]) == (81920, "2")


def test_a_written_scenario_is_read_back_and_holds_no_formula(tmp_path):
    scenario = load_scenario(scenario_folder(tmp_path / "in", **RICH))
    write_scenario(scenario, tmp_path / "out")
    assert load_scenario(tmp_path / "out") == scenario
    assert ",'=cmd()" in (tmp_path / "out" / "jobs.csv").read_text()


def test_how_a_job_really_saves_is_read_and_written_back(tmp_path):
    groups = RICH["pod_groups"]
    scenario = load_scenario(scenario_folder(tmp_path / "in", jobs=SAVING, pod_groups=groups))
    assert [(j.saves_every, j.reports_saves) for j in scenario.jobs] == [(750, True), (None, False)]
    write_scenario(scenario, tmp_path / "out")
    assert load_scenario(tmp_path / "out") == scenario


def test_writing_replaces_a_scenario_only_when_told_to_and_then_wholly(tmp_path):
    plain = load_scenario(scenario_folder(tmp_path / "plain"))
    folder = scenario_folder(tmp_path / "rich", **RICH)
    with pytest.raises(InvalidInput, match="--force"):
        write_scenario(plain, folder)
    write_scenario(plain, folder, overwrite=True)
    assert load_scenario(folder) == plain
