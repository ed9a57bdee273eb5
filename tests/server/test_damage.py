"""A database that is lost, corrupt or not what it was: at a start, and under a running server."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import psycopg
import pytest
from click.testing import CliRunner

from muster.cli import muster
from muster.core.api import events
from muster.core.api.instructions import StopPods
from muster.errors import MusterError
from muster.server.store import damage, journal, mark, tables
from muster.server.store.backup import back_up
from muster.server.store.database import Database, StoreDamaged, locate
from muster.server.store.files import Files
from tests.server.harness import Lease, World, embedded, soon, spec

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(journal, "GATHER_SECONDS", 0.02)
    monkeypatch.setattr(damage, "POLL_SECONDS", 0.02)


def sql(folder, *statements, address=None):
    with closing(Database(locate(folder, address))) as store, store.transaction() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def run(*arguments):
    result = CliRunner().invoke(muster, list(map(str, arguments)), catch_exceptions=False)
    return result.output


def spoil_page(folder, table="usage"):
    with closing(sqlite3.connect(folder / "muster.db")) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        [(page,)] = connection.execute(query, [table])
    with open(folder / "muster.db", "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xa5" * 4096)


def empty(folder, address=None):
    sql(folder, *(f"DELETE FROM {name}" for name in tables.metadata.tables), address=address)


def drop_schema(folder, address):
    sql(folder, "DROP SCHEMA public CASCADE", "CREATE SCHEMA public", address=address)


LOSSES = {
    "deleted": lambda folder: (folder / "muster.db").unlink(),
    "cut to nothing": lambda folder: os.truncate(folder / "muster.db", 0),
    "cut short": lambda folder: os.truncate(folder / "muster.db", 3 * 4096),
    "overwritten": lambda folder: (folder / "muster.db").write_bytes(b"not a database" * 999),
    "a corrupt page": spoil_page,
    "emptied": empty,
    "its jobs deleted": lambda folder: sql(folder, "DELETE FROM jobs", "DELETE FROM submissions"),
    "a table dropped": lambda folder: sql(folder, "DROP TABLE stories"),
    "its version deleted": lambda folder: sql(folder, "DELETE FROM alembic_version"),
    "an older copy": lambda folder: shutil.copy(folder / "backup", folder / "muster.db"),
}


async def used(folder, address=None, world=None):
    """Job 1 is in the backup and has ended. Job 2 runs, and job 3 waits."""
    async with embedded(folder, world, database=address) as server:
        await server.world.finish(await server.submit())
        await server.engine.journal.committed()
        back_up(server.service.database, folder / "backup")
        await server.submit(gpus=4), await server.submit()


@pytest.fixture(scope="module")
def once_used(tmp_path_factory):
    asyncio.run(used(folder := tmp_path_factory.mktemp("used")))
    return folder


@pytest.fixture
def folder(once_used, tmp_path):
    return shutil.copytree(once_used, tmp_path / "state")


async def refusal(folder, address=None, world=None):
    with pytest.raises(MusterError, match="muster restore FILE") as refused:
        async with embedded(folder, world, database=address):
            pass
    return str(refused.value)


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_server_refuses_a_database_that_has_lost_anything_until_it_is_restored(
    folder, loss
):
    LOSSES[loss](folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    await refusal(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    said = run("restore", folder / "backup", "--state", folder, "--replace")
    for moved in folder.glob("muster.db.damaged_*"):
        assert str(moved) in said and moved.read_bytes() == before["muster.db"]
    async with embedded(folder) as server:
        assert await server.state_of("1") == "succeeded"
        assert await server.submit() == "4"  # Jobs 2 and 3 are lost, and keep their ids.


async def test_an_operator_starts_afresh_once_and_is_protected_again_afterwards(folder):
    for expected in "4", "5":
        os.truncate(folder / "muster.db", 0)
        assert "restore --empty" in await refusal(folder)
        run("restore", "--empty", "--state", folder)
        async with embedded(folder) as server:
            assert await server.submit() == expected
    with pytest.raises(MusterError, match="--replace"):
        run("restore", "--empty", "--state", folder)
    with pytest.raises(MusterError, match="either"):
        run("restore", "--state", folder)


async def test_another_servers_database_is_refused(folder, tmp_path):
    async with embedded(tmp_path) as other:
        await other.submit(array="0-9")
    sql(tmp_path, "UPDATE writer SET batch = 1000")
    shutil.copy(tmp_path / "muster.db", folder)
    assert "not the one" in await refusal(folder)


async def test_a_lost_log_is_noticed_and_what_is_left_can_be_used(folder, tmp_path):
    async with embedded(folder) as server:
        await server.submit()
        crashed = shutil.copytree(folder, tmp_path / "crashed")
    (crashed / "muster.db-wal").unlink()
    assert "latest changes" in await refusal(crashed)
    run("backup", tmp_path / "left", "--state", crashed)
    assert "paused" in run("restore", tmp_path / "left", "--state", crashed, "--replace")
    async with embedded(crashed) as server:
        assert await server.state_of("3") == "queued" and await server.submit() == "5"


async def test_the_log_of_a_database_that_was_cut_to_nothing_is_kept(folder):
    os.truncate(folder / "muster.db", 0)
    (folder / "muster.db-wal").write_text("the latest jobs")
    await refusal(folder)
    run("restore", "--empty", "--state", folder)
    assert [p.read_text() for p in folder.glob("muster.db.damaged_*-wal")] == ["the latest jobs"]


@pytest.mark.parametrize("loss", ["deleted", "cut to nothing", "emptied", "an older copy", None])
async def test_a_folder_with_no_mark_is_judged_by_what_its_jobs_left(folder, loss):
    (folder / mark.FILE_NAME).write_text("")
    (folder / "runs").mkdir()
    world = World()
    world.highest_id = lambda: 2
    if loss:
        LOSSES[loss](folder)
        await refusal(folder, world=world)
    else:
        async with embedded(folder, world) as server:
            assert await server.submit() == "4"


async def test_a_second_upgrade_accepts_what_the_first_release_has_done_since_the_first(folder):
    sql(folder, "UPDATE writer SET server = '0123456789abcdef', batch = 1")
    await refusal(folder)  # It may be a mere copy from before the first.
    sql(folder, "UPDATE submissions SET id = 4 WHERE id = 1")
    async with embedded(folder) as server:
        assert await server.submit() == "5"


def test_a_file_that_cannot_be_looked_at_for_now_is_neither_lost_nor_changed(tmp_path):
    (path := tmp_path / "muster.db").touch()
    files = Files([str(path)])
    path.unlink()
    path.symlink_to(path)  # For an error other than its absence, as a failing disk gives.
    assert not files.lost() and not files.changed()


async def test_a_standby_that_is_catching_up_is_waited_for(tmp_path, postgres_url):
    def become(read_only, batches):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute("SET default_transaction_read_only = off")
            connection.execute("UPDATE writer SET batch = batch + %s", [batches])
            name = connection.info.dbname
            connection.execute(f'ALTER DATABASE "{name}" SET {read_only}')
        database.engine.dispose()

    async with embedded(tmp_path, database=postgres_url) as server:
        database, ours = server.service.database, server.engine.journal
        look = partial(ours._attempt, partial(ours._check_writer, hold=False))
        for setting, batches, usable in ("on", -1, False), ("off", 1, True):
            words = f"default_transaction_read_only = {setting}"
            await asyncio.wrap_future(database._writer.submit(become, words, batches))
            assert await look() == usable and not database.damage
        assert await server.submit() == "1"


async def test_a_clusters_server_writes_on_after_a_failover_that_lost_commits(tmp_path, database):
    async with embedded(tmp_path, World(keeps_jobs=True), database=database) as server:
        ours = server.engine.journal
        await ours.committed()
        lose = partial(sql, tmp_path, "UPDATE writer SET batch = 0", address=database)
        await asyncio.wrap_future(ours.database._writer.submit(lose))
        await soon(lambda: server.engine.damage.found)
        [note] = (await server.get("/status"))["notes"]
        assert "failover" in note
        server.engine.post(events.JobSubmitted(spec("a/train")))
        await ours.committed()
        assert len(await ours.database.rows(tables.jobs.select())) == 1


async def test_postgresql_is_protected_in_the_same_way(tmp_path, postgres_url):
    await used(tmp_path, postgres_url)
    assert "missing or empty" in await refusal(tmp_path)  # --database has been forgotten.
    for lose in empty, drop_schema, lambda f, a: sql(f, "DROP TABLE runs", address=a):
        async with embedded(tmp_path, database=postgres_url) as server:
            await asyncio.to_thread(retrying, lose, tmp_path, postgres_url)
            await stands_still(server)
        await refusal(tmp_path, postgres_url)
        run("restore", tmp_path / "backup", "--state", tmp_path, "--database", postgres_url)
    with closing(psycopg.connect(postgres_url)) as connection:
        query = "SELECT count(*) FROM pg_tables WHERE schemaname LIKE 'damaged_%'"
        assert connection.execute(query).fetchone() == (len(tables.metadata.tables),)


def retrying(lose, *arguments):
    """PostgreSQL ends one side of a deadlock with the server's own transaction."""
    while True:
        try:
            return lose(*arguments)
        except MusterError as error:
            assert "deadlock" in str(error)


async def stands_still(server):
    await server.try_submit()  # One that needs a table which is gone.
    await soon(lambda: server.engine.journal.error and "restore" in server.engine.journal.error)
    refused = await server.try_submit()
    assert refused.status_code == 503 and "muster restore" in refused.text
    assert (await server.http.get("http://muster.test/readyz")).status_code == 503
    assert "damaged" in (await server.get("/status"))["notes"][0]


def replace_file(folder):
    os.replace(shutil.copy(folder / "muster.db", folder / "copy"), folder / "muster.db")


@pytest.mark.parametrize(
    "lose",
    [
        LOSSES["deleted"],
        LOSSES["cut to nothing"],
        LOSSES["its jobs deleted"],
        spoil_page,
        replace_file,
        shutil.rmtree,
        lambda folder: (folder / "muster.db-wal").unlink(),
    ],
)
async def test_a_running_server_takes_no_more_jobs_and_leaves_the_running_alone(tmp_path, lose):
    (folder := tmp_path / "state").mkdir()
    async with embedded(folder) as server:
        first = await server.submit(team="speech", gpus=2, options={"interruptible": "yes"})
        second = await server.submit(team="speech", gpus=2, options={"interruptible": "yes"})
        owner = await server.submit(gpus=2, hold=True)
        await soon(lambda: len(server.world.started) == 2)
        await server.service.database.write(lambda connection: None)
        # On the store's own thread, so between two of its transactions.
        await asyncio.wrap_future(server.service.database._writer.submit(lose, folder))
        assert (await server.try_submit()).status_code == 503
        await stands_still(server)
        await server.http.post(f"/jobs/{owner}/unhold")
        await server.http.post(f"/jobs/{second}/cancel")
        stops = [order.job for order in server.world.carried_out if isinstance(order, StopPods)]
        assert stops == [second] and server.world.started == [first, second]
        assert [await server.state_of(job) for job in (first, owner)] == ["running", "queued"]


async def test_nobody_is_stopped_for_a_job_that_a_full_disk_keeps_from_starting(server):
    await server.submit(team="speech", gpus=4, options={"interruptible": "yes"})
    await soon(lambda: server.world.started)
    server.engine.journal._error = "The disk is full."
    server.engine.post(events.JobSubmitted(spec("owner", gpus=2)))
    for _ in range(3):
        server.engine.decide()
    assert server.engine.scheduler.job("1").state == "stopping"
    assert not any(isinstance(order, StopPods) for order in server.world.carried_out)


async def test_a_page_that_rots_unread_is_found_and_never_backed_up(folder, monkeypatch):
    monkeypatch.setattr(damage, "PAGES_EVERY_SECONDS", 0)
    good = (folder / "backup").read_bytes()
    async with embedded(folder) as server:
        database = server.service.database
        database._files.changed = lambda: False
        await asyncio.wrap_future(database._writer.submit(spoil_page, folder, "activity"))
        await soon(lambda: database.damage)
    with pytest.raises(StoreDamaged):
        run("backup", folder / "backup", "--state", folder)
    assert (folder / "backup").read_bytes() == good


async def test_damage_that_a_report_meets_stops_submissions_too(server, tmp_path):
    await asyncio.to_thread(sql, tmp_path, "DROP TABLE activity")
    answer = await server.http.get("/report")
    assert answer.status_code == 503 and "damaged: no such table: activity. Running" in answer.text
    assert (await server.try_submit()).status_code == 503


async def test_an_operators_own_sql_is_no_damage(server, tmp_path):
    await server.submit()
    await asyncio.to_thread(sql, tmp_path, "DELETE FROM stories")
    assert await server.submit() == "2" and not server.engine.journal.error


@pytest.mark.parametrize("loss", ["cut to nothing", "overwritten"])
async def test_a_clusters_server_says_what_it_has_lost_and_schedules_on(tmp_path, loss):
    async with embedded(tmp_path, World(keeps_jobs=True)):
        pass
    LOSSES[loss](tmp_path)
    async with embedded(tmp_path, World(keeps_jobs=True), lease=Lease()) as server:
        [note] = (await server.get("/status"))["notes"]
        assert "muster restore" in note and ("moved to" in note) == (loss == "overwritten")
        (tmp_path / "muster.db").unlink()
        await soon(lambda: server.engine.journal.error)
        server.engine.post(events.JobSubmitted(spec("a/train")))
        await soon(lambda: server.world.started)
        assert (await server.http.get("http://muster.test/readyz")).status_code == 200
