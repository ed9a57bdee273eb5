"""What the jobs of an array share is stored once, and each of them still reads whole."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from muster.core.api.lifecycle import JobState
from muster.server import upkeep
from muster.server.history.record import JobRecord, RecordReader
from muster.server.store import migrations, tables
from muster.server.store.backup import back_up, restore
from muster.server.store.database import Database, locate
from tests.server.harness import embedded, spec

pytestmark = pytest.mark.anyio

SWEEP = {
    "array": "0-4",
    "hold": True,
    "options": {"labels": "project=shared-label", "time_limit": "1h", "priority": "high"},
    "slurm": {"comment": "shared-comment"},
    "settings": {"output": "shared-%j.out"},
}


async def shown(server):
    jobs = (await server.get("/jobs", all=True))["jobs"]
    return [{k: v for k, v in job.items() if k not in ("waited", "reason")} for job in jobs]


async def stored(server, table):
    await server.engine.journal.committed()
    return await server.service.database.rows(table.select())


async def test_an_array_with_an_edited_job_comes_back_whole_from_one_copy(tmp_path, database):
    edit = {"time_limit": "none", "priority": "normal", "gpus": 2, "slurm": {"qos": "long"}}
    async with embedded(tmp_path, database=database) as server:
        await server.submit(**SWEEP)
        (await server.http.post("/jobs/1_1/edit", json=edit)).raise_for_status()
        await server.http.post("/jobs/1_2/cancel")
        before = await shown(server)
        assert "shared-" not in json.dumps(await stored(server, tables.jobs))
        back_up(server.service.database, tmp_path / "backup")
    assert [job["time_limit"] for job in before] == [3600, None, 3600, 3600, 3600]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with closing(Database(locate(elsewhere, None))) as store:
        restore(tmp_path / "backup", store, elsewhere, replace=False)
    for folder, address in (tmp_path, database), (elsewhere, None):
        async with embedded(folder, database=address) as server:
            assert await shown(server) == before
            live = server.engine.recorder.live
            assert live["1_0"].spec.labels is live["1_1"].spec.labels
            assert live["1_0"].facts["slurm"] is live["1_4"].facts["slurm"]
            exported = [job["spec"] for job in (await server.get("/export"))["jobs"]]
            assert [job["labels"] for job in exported] == [{"project": "shared-label"}] * 5
            rows = (await server.get("/report", by="priority"))["rows"]
            assert sorted(row["submitted"] for row in rows if row["submitted"]) == [1, 4]


async def test_what_is_shared_lasts_as_long_as_any_job_of_the_array(tmp_path, database):
    async def forget_all_that_ended():
        await server.engine.journal.committed()
        await server.engine.journal.write(
            lambda connection: connection.execute(
                tables.jobs.update().where(tables.jobs.c.ended > 0).values(ended=1)
            )
        )
        await upkeep.forget_history(server.engine)

    async with embedded(tmp_path, database=database) as server:
        await server.submit(**SWEEP | {"array": "0-1", "hold": False})
        await server.submit()
        await server.world.finish("1_0")
        await forget_all_that_ended()
        await server.world.finish("1_1", JobState.FAILED)
        assert (await server.get("/jobs/1_1"))["labels"] == {"project": "shared-label"}
        assert (await server.http.post("/jobs/1/retry")).json()["id"] == "3"
        await forget_all_that_ended()
        assert [row["id"] for row in await stored(server, tables.arrays)] == [3]
        assert (await server.get("/jobs/3_1"))["labels"] == {"project": "shared-label"}


def test_the_migration_takes_what_is_shared_out_of_old_rows(tmp_path, database):
    first = spec("1_0", array="1", time_limit=60, labels={f"k{n}": "v" for n in range(5000)})
    specs = [first, replace(first, id="1_1", time_limit=None), replace(first, id="1_2", name="x")]
    records = [
        JobRecord(n + 1, each, submission=1, array_index=n, facts={"slurm": {"qos": f"q{n // 2}"}})
        for n, each in enumerate(specs)
    ]
    records.append(JobRecord(4, spec("2", labels={"a": "b"}), submission=2))
    damaged = [
        JobRecord(n + 2, replace(first, id=f"1_{n}"), submission=1, array_index=n)
        for n in (3, 4, 5)
    ]
    spoilt = {5: "spec = '{'", 6: "facts = '{\"slurm\": 3}'", 7: 'facts = \'{"a": "\ufffd"}\''}
    with closing(Database(locate(tmp_path, database))) as store, store.transaction() as connection:
        migrations.migrate(connection, "0002")
        connection.execute(tables.jobs.insert(), [each.to_row() for each in (*records, *damaged)])
        for number, change in spoilt.items():
            connection.execute(sa.text(f"UPDATE jobs SET {change} WHERE number = {number}"))
        theirs = sa.text("SELECT spec, facts FROM jobs WHERE number >= 5 ORDER BY number")
        before = connection.execute(theirs).all()
        migrations.upgrade(connection)
        assert connection.execute(theirs).all() == before
        whole = tables.jobs.select().where(tables.jobs.c.number < 5).order_by(tables.jobs.c.number)
        rows, reader = connection.execute(whole).mappings().all(), RecordReader(connection)
        read = [reader.record(row) for row in rows]
    assert [(each.spec, each.facts) for each in read] == [(r.spec, r.facts) for r in records]
    assert read[0].spec.labels is read[2].spec.labels
    assert all(len(json.dumps(row["spec"])) < 200 for row in rows)
