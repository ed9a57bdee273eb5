import asyncio
import gc
import os
import signal
import sqlite3
import threading
from contextlib import closing
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from muster.core.api import events
from muster.core.api.lifecycle import JobState
from muster.errors import InvalidInput, MusterError
from muster.server.process import lead
from muster.server.store import journal, migrations, tables
from muster.server.store.backup import back_up, restore
from muster.server.store.database import Database, StoreUnavailable, locate
from tests.server.harness import POLICY, Embedded, Lease, World, embedded, soon, spec

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(journal, "RETRY_SECONDS", 0.02)


def opened(folder, address=None):
    folder.mkdir(exist_ok=True)
    return closing(Database(locate(folder, address)))


def let_clients_in(url, allowed):
    server, _, name = url.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {allowed}")
        connection.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s",
            [name],
        )


def test_the_migrations_build_exactly_the_tables(tmp_path, database):
    with opened(tmp_path, database) as store, store.transaction() as connection:
        migrations.migrate(connection)
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert migrations.revision_of(connection) == migrations.REVISIONS[-1]


def test_another_programs_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "muster.db")) as connection:
        connection.execute("CREATE TABLE jobs (theirs)")
    with opened(tmp_path) as store, pytest.raises(MusterError, match="not Muster's"):
        store.upgrade()


async def test_nothing_is_taken_or_started_while_the_database_is_away(tmp_path, postgres_url):
    async with embedded(tmp_path, database=postgres_url) as server:
        first, second = await server.submit(gpus=4), await server.submit(gpus=4)
        await soon(lambda: server.world.started)
        let_clients_in(postgres_url, False)
        refused = await server.try_submit()
        assert refused.status_code == 503 and "not submitted" in refused.text
        await server.world.finish(first)
        await soon(lambda: server.engine.journal.error)
        assert server.world.started == [first]
        assert "database" in (await server.get("/status"))["notes"][0]
        assert [job["id"] for job in (await server.get("/jobs"))["jobs"]] == [second]
        let_clients_in(postgres_url, True)
        await server.world.finish(second)
        listed = (await server.get("/jobs", all=True))["jobs"]
        assert [(job["state"], job["runs"]) for job in listed] == [("succeeded", 1)] * 2


async def test_a_cluster_schedules_on_through_a_crash_of_the_database(tmp_path, postgres_url):
    async with embedded(tmp_path, World(keeps_jobs=True), database=postgres_url) as server:
        with (
            closing(psycopg.connect(postgres_url)) as killed,
            closing(psycopg.connect(postgres_url)) as bystander,
        ):
            # PostgreSQL restarts, and recovers from its log, when any of its processes is killed.
            os.kill(killed.info.backend_pid, signal.SIGKILL)
            with pytest.raises(psycopg.OperationalError):  # Now, and not during a later test.
                bystander.execute("SELECT pg_sleep(60)")
        for number in range(20):
            server.engine.post(events.JobSubmitted(spec(f"j{number}")))
            await server.world.finish(f"j{number}")
        async with asyncio.timeout(60):
            while (answer := await server.http.get("/jobs?all=true")).status_code == 503:
                await asyncio.sleep(0.1)
        assert [job["state"] for job in answer.json()["jobs"]] == ["succeeded"] * 20


async def test_a_replica_stands_by_for_its_database_with_the_leaders_policy(tmp_path, postgres_url):
    class Contested(Lease):
        async def acquire(self):
            self.asked = True
            await soon(lambda: "robots" in server.engine.policy.teams)

    async def take_the_lead():
        async with lead(server.service, World(keeps_jobs=True), lease):
            return await server.get("/whoami")

    async with embedded(tmp_path, policy=POLICY + "  robots: {}", database=postgres_url):
        pass
    let_clients_in(postgres_url, False)
    with opened(tmp_path, postgres_url) as store:
        server, lease = Embedded(tmp_path, POLICY, store, None), Contested()
        leading = asyncio.create_task(take_the_lead())
        await soon(lambda: server.service.standing_by)
        assert (await server.http.get("http://muster.test/readyz")).text == "standby\n"
        assert (await server.http.get("/jobs")).status_code == 503 and not lease.asked
        let_clients_in(postgres_url, True)
        assert (await leading)["teams"] == ["vision", "speech"]


async def test_a_commit_whose_answer_is_lost_is_neither_repeated_nor_believed(tmp_path):
    async with embedded(tmp_path) as server:
        job = await server.submit()
        await server.get(f"/jobs/{job}/wait", until="started")
        await server.engine.journal.committed()
        store, real = server.service.database, server.service.database.write

        async def losing_the_answer(change):
            store.write = real
            await real(change)
            raise StoreUnavailable("The connection was lost.")

        async def losing_it_for_a_submission(change):
            is_batch = isinstance(change, partial)  # The server's upkeep can write one at any time.
            return await (real if is_batch else losing_the_answer)(change)

        store.write = losing_the_answer
        await server.world.finish(job)
        await soon(lambda: server.world.carried_out[-1].reason.code == "exited")
        told = await server.get(f"/jobs/{job}/story")
        assert [line["event"] for line in told["story"]] == ["submit", "start", "succeeded"]
        store.write = losing_it_for_a_submission
        assert (await server.try_submit()).status_code == 503
    async with embedded(tmp_path) as server:
        assert (await server.get("/jobs"))["jobs"] == []


async def test_a_server_stops_once_another_has_taken_over_its_database(tmp_path, postgres_url):
    with pytest.raises(MusterError, match="taken over"):
        async with embedded(tmp_path, database=postgres_url) as old:
            await old.engine.journal.committed()
            with opened(tmp_path, postgres_url) as store:
                await journal.Journal(store).take_over(tmp_path)
            assert (await old.try_submit()).status_code == 409
            old.engine.audit(None, "late", "")
            await old.engine.journal.committed()
    with opened(tmp_path, postgres_url) as store:
        late = tables.audit.select().where(tables.audit.c.action == "late")
        assert await store.rows(late) == await store.rows(tables.jobs.select()) == []


async def test_a_leader_frozen_in_a_transaction_does_not_hold_up_the_next(tmp_path, postgres_url):
    async with embedded(tmp_path, database=postgres_url):
        pass
    with closing(psycopg.connect(postgres_url)) as frozen:
        frozen.execute("UPDATE writer SET batch = batch + 1")
        async with embedded(tmp_path, database=postgres_url) as server:
            assert await server.submit() == "1"
        with pytest.raises(psycopg.OperationalError):
            frozen.commit()


async def test_a_write_that_fails_after_its_caller_was_cancelled_logs_nothing(tmp_path, caplog):
    gc.collect()  # What earlier tests left behind may have something to log.
    caplog.clear()
    cancelled = threading.Event()

    def superseded(connection):
        cancelled.wait()
        raise journal.Superseded

    with opened(tmp_path) as store:
        write = asyncio.create_task(store.write(superseded))
        await asyncio.sleep(0)
        write.cancel()
        await asyncio.wait([write])
        cancelled.set()
        await store.write(lambda connection: None)
    del write
    gc.collect()
    assert not caplog.text


@pytest.mark.parametrize("to_postgres", [False, True])
async def test_a_backup_of_a_running_server_restores_to_the_other_kind_of_database(
    tmp_path, postgres_url, to_postgres
):
    source, target = (None, postgres_url) if to_postgres else (postgres_url, None)
    file, new = tmp_path / "backup", tmp_path / "new"
    async with embedded(tmp_path, database=source) as server:
        await server.world.finish(done := await server.submit(), JobState.FAILED)
        running, waiting = await server.submit(gpus=4), await server.submit(environment={"A": "b"})
        token = (await server.http.post("/tokens", json={"user": "ann"})).json()["token"]
        story = await server.get(f"/jobs/{done}/story")
        with opened(tmp_path, source) as store:
            assert back_up(store, file) == 3
    assert file.stat().st_mode & 0o077 == 0
    with opened(new, target) as store:
        assert restore(file, store, new, replace=False) == 2
        with pytest.raises(MusterError, match="--replace"):
            restore(file, store, new, replace=False)
        restore(file, store, new, replace=True)
    async with embedded(new, database=target) as server:
        assert await server.get(f"/jobs/{done}/story") == story
        assert (await server.client(token).get("/whoami")).json()["user"] == "ann"
        assert [(run.job, run.from_backup) for run in server.world.restored] == [(running, True)]
        server.engine.post(events.PodsGone(running, JobState.SUCCEEDED))
        assert await server.state_of(waiting) == "queued"  # It may have run since the backup.
        await server.http.post("/resume", json={})
        await soon(lambda: server.world.started == [waiting])
        assert server.engine.launch(waiting).environment == {"A": "b"}
        assert await server.submit() == "4"


async def test_a_restore_does_not_throw_tokens_away_unasked(tmp_path):
    async with embedded(tmp_path) as server:
        back_up(server.service.database, tmp_path / "backup")
        await server.client_for("ann")
    store = Database(locate(tmp_path, None))
    with closing(store), pytest.raises(MusterError, match="holds tokens"):
        restore(tmp_path / "backup", store, tmp_path, replace=False)


async def test_a_damaged_backup_is_refused_and_the_database_kept(tmp_path):
    async with embedded(tmp_path) as server:
        await server.submit()
    file = tmp_path / "backup"
    with opened(tmp_path) as store:
        back_up(store, file)
        whole = file.read_bytes()
        for damaged in b"", b"not a database" * 99, whole[: len(whole) // 2]:
            file.write_bytes(damaged)
            with pytest.raises(InvalidInput, match="damaged"):
                restore(file, store, tmp_path, replace=True)
        assert len(await store.rows(sa.select(tables.jobs))) == 1


async def test_a_backup_replaces_only_an_earlier_backup(server, tmp_path):
    store = server.service.database
    assert back_up(store, tmp_path / "nightly") == back_up(store, tmp_path / "nightly")
    os.mkfifo(tmp_path / "pipe")
    for precious in "muster.db", "policy.yaml", "pipe":
        with pytest.raises(InvalidInput, match="not an earlier backup"):
            back_up(store, tmp_path / precious)
