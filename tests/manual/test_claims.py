"""The keys, defaults, names, paths and numbers that the pages state are those of the code."""

import re
from functools import reduce
from operator import attrgetter, getitem
from pkgutil import resolve_name

import pytest
import yaml

from muster.formats.policy import parse_policy
from muster.formats.values import parse_duration
from tests.manual.test_pages import PAGES, ROOT

DOCS = ROOT / "docs"
WRITTEN = [page for page in PAGES if not page.read_text(encoding="utf-8").startswith("<!--")]
TUNING = "core.tuning:"

# The number in each phrase's braces is the value of that constant.
CONSTANTS = {
    "reference/decisions.md": {
        "charged {1%} of a half-life": TUNING + "LOOKAHEAD",
        "later by {10} times": TUNING + "LENGTH_PENALTY",
        "penalty is {14 days} at most": TUNING + "LONGEST_PENALTY",
        "catch up in {12 hours}": TUNING + "CATCH_UP",
        "have used {75%} of its fair share": TUNING + "NEAR_SHARE",
        "From {105%} they count": TUNING + "PAST_SHARE",
        "the last {64} finished jobs": TUNING + "RUNS_KEPT",
        "more than {4 hours} of unsaved work": TUNING + "RUINOUS",
        "given way {10} times": TUNING + "SETBACKS",
        "up to {20%} of a class": TUNING + "RESERVED_SHARE",
        "at most {16} jobs": TUNING + "MOST_RESERVATIONS",
        "plus {15%} of the time": TUNING + "DRAIN_EARNED",
        "or by {90%} of similar jobs": TUNING + "BACKFILL_QUANTILE",
        "the room for {10 minutes}": TUNING + "OUTBID_AFTER",
        "Once {2%} of recent jobs": TUNING + "LEAST_SHARING",
        "the last {12} start-up times": TUNING + "RECENT_SLOTS",
        "within which {90%} of similar": TUNING + "PLAN_QUANTILE",
    },
    "renting.md": {"From {4 hours} before its latest": TUNING + "DEADLINE_MARGIN"},
    "maintenance.md": {"`preemption.restart_cost` and {2 minutes}": TUNING + "SETTLING_IN"},
    "power.md": {
        "{5} degrees cooler": TUNING + "COOLING",
        "counts for {15 minutes}": TUNING + "HEAT_LASTS",
    },
    "health.md": {
        "excused {5} times": TUNING + "EXCUSES",
        "up to {5 minutes} after": TUNING + "FAULT_LAG",
        "over {3 hours}": TUNING + "LONG_RUN",
    },
    "hold-ups.md": {"up to {15 minutes}": TUNING + "LONGEST_BACKOFF"},
    "workloads.md": {"up to {6 hours}": "kubernetes.workloads.probes:MOST_SECONDS"},
    "installing.md": {
        "Lease every {2 s}": "kubernetes.lease:RENEW_EVERY_SECONDS",
        "failed to for {8 s}": "kubernetes.lease:RENEW_WITHIN_SECONDS",
        "After {12 s}": "kubernetes.lease:LEASE_SECONDS",
    },
    "on-call.md": {"after {15 s} with no": "kubernetes.connection.pulse:STALE_AFTER_SECONDS"},
    "access.md": {"lasts {30 days} from": "server.tokens:ADMIN_LIFETIME"},
    "rightsizing.md": {"the last {20} of them": "server.jobs.recommendations:LATEST"},
    "checkpoints.md": {
        "first | {1.5 s}": "training.saves:QUIET_FIRST",
        "the last | {10 s}": "training.saves:QUIET_SMALLER",
        "within {10 seconds}": "training.notices:STOP_SECONDS",
    },
    "what-if.md": {"each side {5} times": "cli.commands.what_if:COMPARE_RUNS"},
    "reference/comparing.md": {
        "by up to {30 seconds}": "simulator.shakes:ARRIVAL",
        "length by up to {1%}": "simulator.shakes:LENGTH",
        "than {2%} of the figure": "simulator.ranges:TRIFLE",
    },
}


def text(page):
    return " ".join(page.read_text(encoding="utf-8").split())


def found(pattern):
    """Each match, with a page that has it."""
    matches = {match: page.name for page in WRITTEN for match in re.findall(pattern, text(page))}
    assert matches
    return matches.items()


def number(words):
    return float(words[:-1]) / 100 if words.endswith("%") else parse_duration(words)


def test_dotted_keys_are_the_policys():
    keys = set()
    for section in (DOCS / "reference/policy.md").read_text(encoding="utf-8").split("\n## `"):
        path = "" if section.startswith("<!--") else section.partition("`")[0] + "."
        keys |= {path + key for key in re.findall(r"^\| `(\w+)`", section, re.MULTILINE)}
    top = "|".join(key for key in keys if "." not in key)
    named = found(rf"`((?:{top})(?:\.[a-z_]+)+)`")
    files = ".json", ".py"
    assert not [(page, key) for key, page in named if key not in keys and not key.endswith(files)]


def test_stated_defaults_are_the_policys_or_the_charts():
    policy = parse_policy("teams: {vision: {}}")
    values = yaml.safe_load((ROOT / "charts/muster/values.yaml").read_text(encoding="utf-8"))
    chart = {name: value for name, value in values.items() if not hasattr(policy, name)}
    claims = found(r"`([a-z_]+(?:\.[a-z_]+)+)`[^`.]{0,40}, which is (\d[^,`]{0,12}) by default")
    for (key, stated), page in claims:
        path = key.split(".")
        default = reduce(getitem, path, chart) if path[0] in chart else attrgetter(key)(policy)
        assert default == number(stated), (page, key)


@pytest.mark.parametrize("page", CONSTANTS)
def test_stated_numbers_are_the_codes_constants(page):
    for phrase, constant in CONSTANTS[page].items():
        before, stated, after = re.split("[{}]", phrase)
        assert before + stated + after in text(DOCS / page)
        assert resolve_name(f"muster.{constant}") == number(stated), phrase


def test_variables_are_known_to_the_code():
    files = [ROOT / "dev.py", *(ROOT / "src").rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert not [(page, name) for name, page in found(r"MUSTER_[A-Z_]+") if name not in source]


def test_named_files_exist():
    paths = found(r"\b(?:benchmarks|charts|examples|monitoring|src|tests)/[\w/.-]*\w\.\w+")
    homes = ROOT, ROOT / "src/muster/server"
    missing = [each for each in paths if not any((home / each[0]).exists() for home in homes)]
    assert not missing


def test_the_index_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w/.-]+\.md)", text(DOCS / "README.md")))
    assert {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} == {"README.md", *linked}
