"""Every table. A change here needs a migration, and a test checks that the two agree.

Times are Unix seconds. Jobs are keyed by `number`, since a cluster may use an id again.
"""

from typing import Any

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, MetaData, Table

from muster.server.store import cells
from muster.server.store.columns import DamagedList, Json, Number, Text

metadata = MetaData()

_WORDS = Json(cells.words, DamagedList)

NO_ACCOUNT = -1
"""The uid of a submission whose jobs are in a cluster, and that the server does not run."""


def _key(name: str, kind: Any, counts_up: bool = False) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=counts_up)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


submissions = Table(
    "submissions",
    metadata,
    _key("id", Number),  # Also the id of its job or array.
    _required("time", Double),
    _required("user", Text),
    _required("uid", Number),
    Column("key", Text),  # The client's, so that a repeated request makes no second job.
    _required("command", _WORDS),
    _required("directory", Text),
    _required("request", Json(cells.request)),  # All of it, with the environment: never shown.
    Index("submissions_by_key", "user", "key", unique=True),
)

arrays = Table(
    "arrays",
    metadata,
    _key("id", Number),  # That of its submission.
    _required("spec", Json(cells.spec)),  # Its jobs' rows hold only what differs from this
    _required("slurm", Json(cells.slurm)),  # and from this, which is their fact of that name.
)

jobs = Table(
    "jobs",
    metadata,
    _key("number", Number),
    _required("id", Text),
    _required("name", Text),
    _required("team", Text),
    _required("user", Text),
    _required("workload", Text),
    _required("array", Text),
    Column("array_index", Number),
    Column("submission", Number),
    _required("spec", Json(cells.spec)),  # Read it with `history.record.RecordReader`.
    _required("state", Text),
    _required("gpus", Double),
    _required("submitted", Double),
    Column("requeued", Double),  # The last time.
    Column("first_started", Double),
    Column("started", Double),
    Column("ended", Double),
    _required("runs", Integer),
    _required("failures", Integer),
    _required("waited", Double),
    _required("saved", Double),
    Column("placement", Json(cells.placement)),  # Of its latest run.
    Column("tier", Text),
    _required("code", Text),  # Of the latest reason.
    _required("text", Text),
    Column("cancelled_by", Text),
    _required("facts", Json(cells.facts)),  # What the driver added, such as the exit status.
    Index("jobs_by_id", "id"),
    Index("jobs_by_array", "array", "state"),
    Index("jobs_by_submission", "submission"),
    Index("jobs_by_end", "ended"),
)

runs = Table(
    "runs",
    metadata,
    _key("job", Number),
    _key("run", Integer),
    _required("gpu_class", Text),
    _required("gpus", Double),
    _required("nodes", _WORDS),
    Column("tier", Text),  # At its start.
    _required("waited", Double),
    _required("started", Double),
    Column("ready", Double),
    Column("warned", Double),
    Column("claimant", Text),
    Column("ended", Double),
    Column("outcome", Text),  # The job's state afterwards: `queued` if it was to run again.
    Column("code", Text),  # Of the reason for its end.
    _required("lost_gpu_seconds", Double),
    Index("runs_by_end", "ended"),
)

activity = Table(
    "activity",
    metadata,
    _key("job", Number),
    _key("time", Number),  # The hour's start, or when this server first measured the job in it.
    _required("measured", Double),  # This and the next two are GPU-seconds.
    _required("busy", Double),
    _required("idle", Double),
    Index("activity_by_time", "time"),
)

stories = Table(
    "stories",
    metadata,
    _key("id", Number, counts_up=True),
    _required("job", Number),
    _required("time", Double),
    _required("event", Text),
    _required("code", Text),
    _required("text", Text),
    _required("details", Json(cells.mapping)),
    Index("stories_by_job", "job"),
)

outputs = Table(
    "outputs",
    metadata,
    _key("id", Number, counts_up=True),
    _required("job", Number),
    _required("run", Integer),
    _required("time", Double),
    _required("output", LargeBinary),  # The end of what one pod wrote, before a stop deleted it.
    Index("outputs_by_job", "job"),
)

nodes = Table(
    "nodes",
    metadata,
    _key("id", Number, counts_up=True),
    _required("time", Double),
    _required("name", Text),
    Column("node", Json(cells.node)),  # How it stood from then on; null once it was removed.
    Index("nodes_by_name", "name"),
)

usage = Table(
    "usage",
    metadata,
    _key("time", Number),
    _key("team", Text),
    _key("gpu_class", Text),
    _required("guarantee", Number),
    Column("ceiling", Number),
    _required("used", Double),
    _required("by_tier", Json(cells.amounts)),
    _required("waiting_jobs", Integer),
    _required("waiting_gpus", Double),
    _required("fair_share", Double),
    _required("recent_share", Double),
)

policies = Table(
    "policies",
    metadata,
    _key("id", Number, counts_up=True),
    _required("time", Double),
    _required("policy", Json(cells.mapping)),  # See `formats.policy.policy_from_data`.
)

audit = Table(
    "audit",
    metadata,
    _key("id", Number, counts_up=True),
    _required("time", Double),
    _required("user", Text),
    _required("issuers", _WORDS),  # Those of the token that the user showed, if any.
    _required("action", Text),
    _required("subject", Text),
    _required("team", Text),
    _required("details", Json(cells.mapping)),
    Index("audit_by_time", "time"),
)

quota_requests = Table(
    "quota_requests", metadata, _key("id", Number), _required("request", Json(cells.mapping))
)

tokens = Table(
    "tokens",
    metadata,
    _key("id", Text),
    _required("digest", Text),
    _required("user", Text),
    _required("role", Text),
    _required("teams", _WORDS),
    Column("uid", Number),  # The account that its jobs run as; null if it cannot submit.
    _required("note", Text),
    _required("created", Double),
    _required("issuers", _WORDS),  # Who made it, who made their token and so on, first to last.
    _required("expires", Double),
    Column("revoked", Double),
)

kept = Table(
    "kept",
    metadata,
    _key("name", Text),  # Such as `memory`, which is the core's, or `paused`.
    Column("value", Json(cells.anything)),
)

writer = Table(
    "writer",
    metadata,
    _key("id", Integer),  # There is one row.
    _required("server", Text),  # The only one that may write.
    _required("batch", Number),  # Its latest.
)
