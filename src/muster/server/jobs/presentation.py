"""Shows jobs to a caller, leaving out what only their own team may see."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from muster.core.api import views
from muster.core.api.lifecycle import JobState
from muster.core.api.reasons import Reason
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.history.record import JobRecord
from muster.server.jobs.search import ARRAY_STATES, Found, array_counts, commands_of, records_of
from muster.server.scheduling.engine import Engine
from muster.server.store.columns import storable


async def show_jobs(
    engine: Engine, found: Found, caller: Caller, collapse: bool, estimates: bool
) -> AsyncIterator[tuple[JobRecord, shapes.Job]]:
    """With `collapse`, a job of an array stands for the whole array."""
    forecast = None
    async for records in records_of(found, engine.queries.fetch):
        own = [record for record in records if caller.belongs_to(record.spec.team)]
        commands = await commands_of(engine, own)
        counts = await array_counts(engine, {r.spec.array for r in records if collapse} - {""})
        engine.decide()
        if estimates and not forecast and any(r.state is JobState.QUEUED for r in records):
            forecast = await engine.forecasts.made_after()
        async for record in engine.slices.each(records):
            is_own, submission = caller.belongs_to(record.spec.team), record.submission
            if is_own and submission is not None and submission not in commands:
                commands |= await commands_of(engine, [record])
            engine.decide()
            fields = _public_fields(engine, record)
            if is_own:
                fields.update(labels=record.spec.labels, facts=record.facts)
            if is_own and submission in commands:
                command, directory = commands[submission]
                fields.update(command=list(map(storable, command)), directory=storable(directory))
            if forecast and record.state is JobState.QUEUED and record.id in engine.scheduler:
                estimate = engine.scheduler.estimate(record.id, engine.now(), forecast)
                fields["estimate"] = show_estimate(estimate)
            if states := counts.get(record.spec.array):
                fields.update(_array_fields(record, states))
            yield record, shapes.Job(**fields)


def leading_job(records: list[JobRecord]) -> JobRecord:
    """Return the job that best stands for an array."""
    return min(records, key=lambda record: ARRAY_STATES.index(record.state))


def present_reason(record: JobRecord, view: views.JobView | None) -> shapes.Reason:
    if view is None:
        return shapes.Reason(code=record.code, text=record.text)
    return shapes.Reason(code=view.reason.code, text=view.reason.sentence())


def advice_after(record: JobRecord) -> list[str]:
    """What the owner of a job that has ended could do next."""
    advice = [record.facts["advice"]] if "advice" in record.facts else []
    if record.state is JobState.FAILED and record.runs:
        advice.append(f"Read its last words: muster logs --tail 20 {record.id}")
    stored = record.submission is not None and "number" not in record.facts  # A ticket gives one.
    if record.state is JobState.FAILED and stored:
        advice.append(f"Run it again as it was: muster retry {record.spec.array or record.id}")
    return advice


def show_reason(reason: Reason) -> shapes.DetailedReason:
    details = reason.to_json()
    code, text = details.pop("code"), details.pop("sentence")
    return shapes.DetailedReason(code=code, text=text, details=details)


def show_explanation(job: str, state: JobState, explanation: views.Explanation) -> shapes.Why:
    return shapes.Why(
        id=job,
        state=state,
        reason=show_reason(explanation.reason),
        estimate=show_estimate(explanation.estimate),
        ahead=explanation.ahead,
        first_ahead=list(explanation.first_ahead),
        advice=list(explanation.advice),
        notes=list(explanation.notes),
        rejected=explanation.rejected,
    )


def show_estimate(estimate: views.Estimate | None) -> shapes.Estimate | None:
    if estimate is None:
        return None
    return shapes.Estimate.model_validate(estimate, from_attributes=True)


def _public_fields(engine: Engine, record: JobRecord) -> dict[str, Any]:
    spec = record.spec
    view = None if record.state.ended else engine.scheduler.job(record.id)
    queued = view is not None and record.state is JobState.QUEUED
    placement = None if queued else record.placement
    team = engine.policy.teams.get(spec.team)
    usual = team is not None and team.interruptible
    gpus = view.gpus if view else record.gpus
    now = engine.now()
    waiting = record.present_wait(now, now - view.since) if view and queued else 0
    return {
        "id": spec.id,
        "name": spec.name,
        "team": spec.team,
        "user": spec.user,
        "state": record.state,
        "gpus": int(gpus) if gpus == int(gpus) else gpus,
        "pods": sum(group.pods for group in spec.groups),
        "gpu_class": record.placement.gpu_class if record.placement else "",
        "classes": spec.classes,
        "priority": str(spec.priority),
        "interruptible": usual if spec.interruptible is None else spec.interruptible,
        "workload": spec.workload,
        "tier": view.tier if view else record.tier,
        "nodes": placement.nodes if placement else [],
        "submitted": spec.submitted,
        "started": record.started,
        "ended": record.ended,
        "runs": record.runs,
        "failures": record.failures,
        "waited": record.waited + waiting,
        "time_limit": view.time_limit if view else spec.time_limit,
        "stop_at": view.stop_at if view else None,
        "held": spec.held,
        "booking": spec.booking,
        "array": spec.array,
        "array_index": record.array_index,
        "counts": None,
        "reason": present_reason(record, view),
        "estimate": None,
        "labels": {},
        "facts": {},
        "command": None,
        "directory": None,
    }


def _array_fields(record: JobRecord, states: Counter[JobState]) -> dict[str, Any]:
    state = next(state for state in ARRAY_STATES if states[state])
    fields = {"id": record.spec.array, "state": state, "counts": states, "array_index": None}
    return fields if state.ended else {**fields, "ended": None}
