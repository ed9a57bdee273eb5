"""Takes jobs for a single machine: checks them, commits them, and only then tells the core."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace
from pydantic import ValidationError

from muster.core.api.events import JobSubmitted
from muster.core.api.instructions import End
from muster.core.api.lifecycle import JobState
from muster.core.api.model import JobSpec, PodGroup
from muster.core.api.reasons import Reason
from muster.core.api.reasons.rejections import DependencyFailed
from muster.core.api.reasons.waits import AfterOthers
from muster.core.api.views import Explanation
from muster.driver import Launch
from muster.errors import CreatedInCluster, InvalidInput, MusterError
from muster.formats import values
from muster.formats.arrays import parse_array
from muster.formats.job_options import MAX_PODS, job_fields
from muster.server.callers import Caller
from muster.server.errors import Forbidden, NotFound
from muster.server.history.record import JobRecord, Shared
from muster.server.history.stored import launch_of
from muster.server.jobs.retries import followed, retry_key
from muster.server.jobs.search import members_of, own_id
from muster.server.reading.turns import Places
from muster.server.scheduling.engine import Engine
from muster.server.scheduling.pacing import paced
from muster.server.shapes import Submission, problems
from muster.server.store import tables
from muster.server.store.columns import storable
from muster.server.store.database import Row, StoreUnavailable

MAX_DEPENDENCIES = 1_000_000  # Over all of an array's jobs.
MAX_NAMED_DEPENDENCIES = 1_000
MAX_AWAITED = 100_000  # By one job, with each array that it names counted in full.


class Submitter:
    def __init__(self, engine: Engine, fit: Callable[[JobRecord], None]) -> None:
        """`fit` may lower what a new job asks for."""
        self.fit = fit
        self._engine = engine
        self._one_at_a_time = asyncio.Lock()
        # So that each user has one submission at most in front of anybody else's.
        self.turns = Places(1)
        self._arriving = 0  # The latest submission, which may not have reached the core in full.

    async def preview(self, request: Submission, caller: Caller) -> Explanation:
        spec = self.spec(request, caller)
        if request.array:
            parse_array(request.array)
        async with self.turns.own():
            after_ok, after_any = await self.dependencies(spec)
        alone = await self._engine.forecasts.preview(spec)
        if alone.rejected:
            return alone
        for job in after_ok:
            if job.state.ended and job.state is not JobState.SUCCEEDED:
                why = DependencyFailed(job.id, job.state)
                return Explanation(why, notes=("So it would be cancelled at once.",))
        awaited = tuple(dict.fromkeys(j.id for j in (*after_ok, *after_any) if not j.state.ended))
        return Explanation(AfterOthers(awaited)) if awaited and not spec.held else alone

    async def submit(self, request: Submission, caller: Caller) -> list[JobRecord]:
        """Return the new jobs once they are safe and have been decided on."""
        if self._engine.driver.keeps_jobs:
            raise CreatedInCluster(
                "On Kubernetes, jobs are created in the cluster: use kubectl, or "
                "`muster submit --image IMAGE`."
            )
        # Once committed they must reach the core, even if the client has hung up.
        return await asyncio.shield(self._submit(request, caller))

    async def retry(self, jobs: list[JobRecord], caller: Caller) -> list[JobRecord]:
        again = [job for job in jobs if job.state.ended and job.state is not JobState.SUCCEEDED]
        if jobs[0].submission is not None and self._engine.driver.keeps_jobs:
            raise MusterError(
                "A cluster's server starts no job, so it cannot retry one. Submit it again: "
                f"`muster show {jobs[0].id}` has its command and directory."
            )
        if jobs[0].submission is None:
            raise MusterError("This job was not submitted to the server. Create it again instead.")
        if not again:
            raise MusterError(
                "There is nothing to retry: no job has failed or been cancelled. `muster requeue` "
                "restarts one that runs, and one that has succeeded must be submitted again."
            )
        stored = tables.submissions.select().where(tables.submissions.c.id == again[0].submission)
        [original] = await self._engine.journal.database.rows(stored)
        if caller.account_to_run_as() != original["uid"]:
            raise Forbidden(
                f"A retry would run as {original['user']}, so only they may ask for it."
            )
        changes: dict[str, Any] = {"key": retry_key(again[0]), "team": again[0].spec.team}
        changes["hold"] = False
        if again[0].spec.array:
            limit = f"%{again[0].spec.array_limit}" if again[0].spec.array_limit else ""
            changes["array"] = ",".join(str(job.array_index) for job in again) + limit
        if any(job.runs for job in jobs):
            changes.update(after_ok=[], after_any=[])  # They were met.
        elif not again[0].damage:
            changes["after_ok"] = await followed(self._engine, again[0])
        edited = again[0].facts.get("edited", {})
        changes["options"] = original["request"]["options"] | edited.get("options", {})
        try:
            request = Submission(**original["request"] | edited | changes)
        except ValidationError as error:  # An earlier release had fewer limits.
            raise InvalidInput(f"Submit it anew. {problems(error.errors())}") from None
        return await self.submit(request, caller)

    async def _submit(self, request: Submission, caller: Caller) -> list[JobRecord]:
        engine = self._engine
        spec, uid = self.spec(request, caller), caller.account_to_run_as()
        if not request.command:
            raise InvalidInput("A job needs a command, as in: muster submit -- python train.py")
        if request.pods != 1:
            raise InvalidInput("A job on a single machine has one pod.")
        stored = request.model_dump()
        launch = launch_of(stored, uid)
        engine.driver.check(launch)
        indices, at_once = parse_array(request.array) if request.array else ([], 0)
        row = {"user": caller.user, "uid": uid, "key": request.key or None, "request": stored}
        row.update(command=request.command, directory=request.directory, time=engine.now())
        async with self.turns.own():
            if request.key and (earlier := await self._repeated(request.key, caller)):
                return earlier
            after_ok, after_any = await self.dependencies(spec)
            spec = replace(
                spec,
                after_ok=tuple(job.id for job in after_ok),
                after_any=tuple(job.id for job in after_any),
            )
            async with self._one_at_a_time:
                self._check_room(spec, launch, len(indices) or 1)
                engine.stored.last_submission += 1
                row["id"] = self._arriving = engine.stored.last_submission
                first = engine.recorder.new_record(replace(spec, id=str(row["id"])))
                first.submission, first.facts = self._arriving, slurm_facts(request)
                if request.name:  # A program's name says too little.
                    self.fit(first)
                if indices and (refusal := engine.scheduler.refusal(first.spec)):
                    return [await self._reject(first, refusal, row)]
                records = await self._members(first, indices, at_once) if indices else [first]
                await self._commit(records, row)
                await self._tell_core(records, launch, [*after_ok, *after_any])
        return records

    def spec(self, request: Submission, caller: Caller) -> JobSpec:
        now = self._engine.now()
        fields = job_fields(request.options, now, prefix="--")
        if misplaced := fields.keys() & {"array", "array_limit", "after_ok", "after_any"}:
            raise InvalidInput(f"{min(misplaced)} is a field of the request, not one of `options`.")
        program = os.path.basename(request.command[0]) if request.command else ""
        return JobSpec(
            id="",
            team=self._team(request, caller),
            user=caller.user,
            name=request.name or storable(program)[:253],
            submitted=now,
            groups=(pod_group(request),),
            after_ok=tuple(request.after_ok),
            after_any=tuple(request.after_any),
            held=request.hold,
            restartable=request.slurm is None or request.slurm.requeue,
            **fields,
        )

    def _team(self, request: Submission, caller: Caller) -> str:
        teams = self._engine.policy.teams
        if request.team:
            if request.team not in teams and not caller.administrator:
                raise MusterError(values.unknown("team", request.team, teams))
            caller.must_belong_to(request.team)
            return request.team
        mine = [team for team in teams if caller.belongs_to(team)]
        if len(mine) != 1:
            choice = f"one of {', '.join(mine)}" if mine else "but the policy has none of yours"
            raise InvalidInput(f"Name the job's team with --team: {choice}.")
        return mine[0]

    async def arrival_of(self, job: str) -> None:
        """Wait while this job's array is being taken in, so that nobody acts on a part of it."""
        if job.partition("_")[0] == str(self._arriving):
            async with self._one_at_a_time:
                pass

    async def dependencies(self, spec: JobSpec) -> tuple[list[JobRecord], list[JobRecord]]:
        if len(spec.after_ok) + len(spec.after_any) > MAX_NAMED_DEPENDENCIES:
            raise InvalidInput(f"A job may name at most {MAX_NAMED_DEPENDENCIES:,} to wait for.")
        found: dict[str, dict[int, JobRecord]] = {"--after-ok": {}, "--after-any": {}}
        for flag, names in zip(found, (spec.after_ok, spec.after_any), strict=True):
            for name in dict.fromkeys(names):
                try:
                    await self.arrival_of(job := await own_id(self._engine, name))
                    found[flag] |= {r.number: r for r in await members_of(self._engine, job)}
                except NotFound as error:
                    raise InvalidInput(f"{flag}: {error}") from None
                if sum(map(len, found.values())) > MAX_AWAITED:
                    raise InvalidInput(f"A job may wait for at most {MAX_AWAITED:,} others.")
        after_ok, after_any = (list(jobs.values()) for jobs in found.values())
        return after_ok, after_any

    def _check_room(self, spec: JobSpec, launch: Launch, jobs: int) -> None:
        if jobs * (len(spec.after_ok) + len(spec.after_any)) > MAX_DEPENDENCIES:
            raise InvalidInput(
                f"These jobs would wait for over {MAX_DEPENDENCIES:,} others between them. "
                "Let one small job wait for those, and the array wait for that job."
            )
        self._engine.recorder.backlog.check(spec, launch, jobs, self._engine.policy.server.limits)

    async def _members(self, first: JobRecord, indices: list[int], at_once: int) -> list[JobRecord]:
        """Make an array of a job, which becomes its first member."""
        assert first.submission
        spec = replace(first.spec, array=first.id, array_limit=at_once)
        shared, records = Shared(first.submission, spec, first.facts.get("slurm", {})), [first]
        async for index in paced(indices):
            if index != indices[0]:
                records.append(self._engine.recorder.new_record(spec))
            record = records[-1]
            record.spec, record.array_index = replace(spec, id=f"{spec.array}_{index}"), index
            record.submission, record.facts, record.shared = shared.id, dict(first.facts), shared
        if shared.slurm:
            records[-1].facts["last_of_array"] = True
        return records

    async def _reject(self, record: JobRecord, why: Reason, submission: Row) -> JobRecord:
        """Record an array of which no job could be taken as one job, which the core never sees."""
        engine, end = self._engine, End(record.id, why, JobState.REJECTED)
        await engine.journal.committed()  # Or refusals would pile up while the database is away.
        engine.journal.add(tables.submissions, submission)
        engine.recorder.enter(record)
        engine.note(end, engine.now())
        await engine.journal.committed()
        return record

    async def _tell_core(
        self, records: list[JobRecord], launch: Launch, awaited: list[JobRecord]
    ) -> None:
        engine = self._engine
        ended: dict[str, JobState] = {}
        async for record in paced(records):
            if any(job.id not in engine.scheduler for job in awaited):
                engine.decide()  # So that their records say how they ended.
                ended = ended | {job.id: job.state for job in awaited if job.state.ended}
                awaited = [job for job in awaited if not job.state.ended]
            engine.recorder.enter(record)
            engine.recorder.unclaimed.add(record.id)  # For the event below to claim.
            engine.stored.add(record, launch)
            engine.post(JobSubmitted(record.spec, ended=ended))
        engine.decide()

    async def _repeated(self, key: str, caller: Caller) -> list[JobRecord] | None:
        table = tables.submissions
        same = sa.select(table.c.id).where(table.c.user == caller.user, table.c.key == key)
        await self._engine.journal.committed()
        for row in await self._engine.journal.database.rows(same):
            return await members_of(self._engine, str(row["id"]))
        return None

    async def _commit(self, records: list[JobRecord], submission: Row) -> None:
        journal, jobs, submissions = self._engine.journal, tables.jobs, tables.submissions

        def insert(connection: sa.Connection) -> None:
            connection.execute(submissions.insert(), submission)
            if shared := records[0].shared:
                connection.execute(tables.arrays.insert(), shared.to_row())
            connection.execute(jobs.insert(), [record.to_row() for record in records])

        try:
            await journal.write(insert)
        except StoreUnavailable as error:
            # It may have been only the answer that was lost, and a refused job must never run.
            journal.execute(jobs.delete().where(jobs.c.submission == submission["id"]))
            for table in submissions, tables.arrays:
                journal.execute(table.delete().where(table.c.id == submission["id"]))
            raise StoreUnavailable(f"The job was not submitted. {error}") from None


def slurm_facts(request: Submission) -> dict[str, Any]:
    if not request.slurm:
        return {}
    files = {key: request.settings.get(key, "") for key in ("output", "error", "input")}
    return {"slurm": request.slurm.model_dump() | files | {"batch": bool(request.script)}}


def pod_group(request: Submission) -> PodGroup:
    amounts = {}
    for flag, field, text, parse in (
        ("--gpu-memory", "gpu_memory_mib", request.gpu_memory, values.parse_mib),
        ("--cpus", "cpu_millis", request.cpus, values.parse_cpu),
        ("--memory", "memory_bytes", request.memory, values.parse_bytes),
    ):
        amounts[field] = values.parsed(flag, parse, text) if text else 0
    if request.pods > MAX_PODS:
        raise InvalidInput(f"A job may have at most {MAX_PODS:,} pods.")
    each = request.gpus / request.pods
    if amounts["gpu_memory_mib"]:
        if request.gpus != 1:
            raise InvalidInput("--gpu-memory asks for a part of one GPU, so leave out --gpus.")
    elif each == int(each):
        amounts["gpus"] = int(each)
    elif 0 < round(each * 1000) < 1000 and request.pods == 1:
        amounts["gpu_thousandths"] = round(each * 1000)
    else:
        raise InvalidInput(
            f"--gpus {request.gpus:g}: each pod takes whole GPUs, or from 0.001 to 0.999 of one."
        )
    return PodGroup(pods=request.pods, **amounts)  # type: ignore[arg-type]
