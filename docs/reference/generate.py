"""Writes the reference pages beside it from the code: `python docs/reference/generate.py`."""

import ast
import dataclasses
import inspect
import json
import textwrap
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click

from muster.cli import muster
from muster.core.api.policy.values import Mark
from muster.formats import columns, documents, imported, job_options, policy, sbatch, schema, tables
from muster.formats.kubernetes import dump
from muster.formats.sacct import cluster
from muster.formats.sbatch import spellings
from muster.formats.text import MIB
from muster.formats.values import member_name
from muster.policy import Policy

HERE = Path(__file__).parent
KINDS = {
    str: "text",
    bool: "true or false",
    int: "whole number",
    float: "number",
    Any: "anything",
    Mark.DURATION: "duration",
    Mark.POSITIVE_DURATION: "duration above 0",
    Mark.MOMENT: "time",
    Mark.TIME_OF_DAY: "time of day",
    Mark.COUNT: "count",
    Mark.POSITIVE: "number above 0",
    Mark.FRACTION: "fraction",
    Mark.MONEY: "money",
    Mark.AMOUNT: "amount, such as 96 or 1.5Ti",
}
VALUES = "[Files](../files.md) says how values may be written."


def pages() -> dict[str, str]:
    written = {
        "policy.md": policy_page(),
        "job-options.md": options_page(),
        "scenario.md": scenario_page(),
        "commands.md": commands_page(),
    }
    note = "<!-- Written by generate.py from the code. Change the code, then run it. -->"
    return {
        name: "\n\n".join([note, *filter(None, parts)]) + "\n" for name, parts in written.items()
    }


def table(headers, rows) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def policy_page():
    yield "# The policy"
    yield f"Every key of `policy.yaml`. `muster check FILE` validates one. {VALUES}"
    yield from section(Policy, "", {})


def section(kind, path, seen):
    seen[kind] = path
    keys, texts = schema.keys_of(kind), field_docstrings(kind)
    inner = {name: inner_section(key.kind) for name, key in keys.items()}
    rows, later = [], []
    for name, key in keys.items():
        text = texts.get(key.field, "")
        if inner[name]:
            suffix, inner_kind = inner[name]
            if inner_kind not in seen:
                seen[inner_kind] = f"{path}.{name}{suffix}".lstrip(".")
                later.append(inner_kind)
            text += f" See `{seen[inner_kind]}` below."
        rows.append([f"`{name}`", describe(key.kind), default(key), text])
    if path:
        yield f"## `{path}`"
        # A dataclass with no docstring of its own is given its signature as one.
        yield "" if kind.__doc__.startswith(f"{kind.__name__}(") else inspect.getdoc(kind)
    yield table(["Key", "Value", "Default", "Meaning"], rows) if rows else ""
    for inner_kind in later:
        yield from section(inner_kind, seen[inner_kind], seen)


def field_docstrings(kind) -> dict[str, str]:
    texts = {}
    for base in reversed(kind.__mro__[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, after in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                texts[field.target.id] = after.value.value
    return texts


def inner_section(kind, suffix=""):
    if schema.is_section(kind):
        return suffix, kind
    origin = get_origin(kind)
    suffix += ".NAME" if origin is dict else "[]" if origin is tuple else ""
    return next(filter(None, (inner_section(each, suffix) for each in get_args(kind))), None)


def describe(kind) -> str:
    kind = schema.if_given(kind)
    origin, inner = get_origin(kind), get_args(kind)
    if schema.is_section(kind):
        return "section"
    if origin is dict:
        return f"{'name' if inner[0] is str else describe(inner[0])} → {describe(inner[1])}"
    if origin is tuple:
        return f"list of {describe(inner[0])}"
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in inner if choice != "")
    if isinstance(kind, type) and issubclass(kind, Enum):
        return ", ".join(f"`{member_name(member)}`" for member in kind)
    return KINDS.get(inner[1] if origin is Annotated else kind, "money")


def default(key) -> str:
    if key.default is dataclasses.MISSING:
        return "required"
    data = schema.to_data(key.default, key.kind)
    if data in (None, "", [], {}):
        return ""
    return f"`{data if isinstance(data, str) else json.dumps(data)}`"


def options_page():
    yield "# Job options"
    yield (
        "The option `time-limit` is the flag `--time-limit` of `muster submit`, the label or "
        "annotation `muster/time-limit` on Kubernetes, the column `time_limit` of a scenario's "
        "`jobs.csv`, and `time_limit` to the API and the Python client. So it is with the others."
    )
    yield (
        "`NAMES` are separated by commas, and `PAIRS` look like `a=1,b=2`. A Kubernetes label can "
        f"hold neither, so use an annotation. {VALUES}"
    )

    def rows(by_driver):
        options = (o for o in job_options.OPTIONS.values() if o.by_driver == by_driver)
        return [[f"`{o.name}`", f"`{o.metavar}`", o.help] for o in options]

    yield table(["Option", "Value", "Meaning"], rows(False))
    yield "## Only in scenarios"
    yield "A server finds these out for itself."
    yield table(["Option", "Value", "Meaning"], rows(True))


def scenario_page():
    def column_table(named):
        rows = [[f"`{n}`", "yes" if c.required else "", c.help] for n, c in named.items()]
        return table(["Column", "Required", "Meaning"], rows)

    yield "# Scenario files"
    yield (
        "A scenario is a folder with a [`policy.yaml`](policy.md) and the tables below. An empty "
        f"cell is the default. {VALUES}"
    )
    yield "## `nodes.csv`"
    yield column_table(columns.NODE_COLUMNS | {"LEVEL": columns.LEVEL_COLUMN})
    yield "## `jobs.csv`"
    yield column_table(columns.JOB_COLUMNS | {"gpu_class": columns.OPTION_COLUMNS["gpu_class"]})
    yield "Every other [job option](job-options.md) is a column too."
    yield "## `pod_groups.csv` (optional)"
    yield "Further groups of pods, which start together with the group in the job's own row."
    yield column_table(columns.GROUP_COLUMNS)
    yield "## `outages.csv` (optional)"
    yield column_table(columns.OUTAGE_COLUMNS)
    yield "## `spot.csv` (optional)"
    yield "Until its first row, an offer has as many spot machines as its limit."
    yield column_table(columns.SPOT_COLUMNS)
    yield "## `bookings.csv` (optional)"
    yield "Each [booking](../bookings.md) counts as approved, if it could be kept."
    yield column_table(columns.BOOKING_COLUMNS)
    yield "## `origin.txt` (optional)"
    yield (
        "The date and time of time 0, such as `2026-03-01T10:00:00Z`. It ties dates and times of "
        "day in the policy to tables that count seconds. Imports and exports write it."
    )
    yield "## Limits"
    limits = {
        "A policy": f"{policy.MAX_POLICY_BYTES // MIB} MiB",
        "A table": f"{tables.MAX_TABLE_BYTES // MIB} MiB",
        "A file to import": f"{imported.MAX_IMPORT_BYTES // MIB:,} MiB",
        "A kubectl dump as YAML": f"{dump.MAX_YAML_BYTES // MIB} MiB",
        "Nesting in YAML": f"{documents.MAX_DEPTH} levels",
        "Values that YAML aliases repeat (100 characters count as one)": (
            f"{documents.MAX_ALIASED_VALUES:,}"
        ),
        "Lines above a table's header": f"{tables.MAX_LINES_ABOVE_HEADER}",
        "Topology levels": f"{policy.MAX_LEVELS}",
        "GPUs on a node": f"{columns.MAX_GPUS_PER_NODE:,}",
        "Pods in a job": f"{job_options.MAX_PODS:,}",
        "Retries of a job": f"{job_options.MAX_RETRIES:,}",
        "A duration": "100 years",
        "A script's `#SBATCH` lines": f"{sbatch.MAX_DIRECTIVE_LENGTH:,} characters in all",
        "Hosts in a Slurm host list": f"{spellings.MAX_HOSTS:,}",
        "The nodes of all jobs from `sacct`, added up": f"{cluster.MAX_NODES_OF_ALL_JOBS:,}",
    }
    yield table(["What", "At most"], limits.items())


def commands_page():
    yield "# Commands"
    yield "Exit status: 0 done, 1 refused or failed, 2 wrong usage or invalid input."
    yield from commands(click.Context(muster, info_name="muster"))


def commands(parent):
    for name, command in sorted(parent.command.commands.items()):
        if command.hidden:
            continue
        context = click.Context(command, parent, name)
        yield f"## `{context.command_path}`"
        yield f"    {' '.join([context.command_path, *command.collect_usage_pieces(context)])}"
        for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
            verbatim = paragraph.startswith("\b")
            yield textwrap.indent(paragraph[2:], "    ") if verbatim else paragraph
        records = (
            p.get_help_record(context) for p in command.params if isinstance(p, click.Option)
        )
        if rows := [[f"`{flag}`", text] for flag, text in filter(None, records)]:
            yield table(["Option", "Meaning"], rows)
        if isinstance(command, click.Group):
            yield from commands(context)


if __name__ == "__main__":
    for file_name, page in pages().items():
        (HERE / file_name).write_text(page, encoding="utf-8")
