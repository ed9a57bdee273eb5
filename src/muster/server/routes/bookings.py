"""Routes that book GPUs. A booking is a quota request too, and is approved or rejected as one."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from muster.errors import InvalidInput, MusterError
from muster.formats.values import MAX_COUNT, unknown
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.errors import NotFound
from muster.server.governance import bookings
from muster.server.governance.authority import may, require
from muster.server.governance.changes import GRANTED, OPEN, Booked, Change
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.routes.quota import (
    Grounds,
    Number,
    Prose,
    QuotaFilter,
    Time,
    recent_use,
    saved,
    step_of,
)
from muster.server.service import Service
from muster.server.shapes import about

router = APIRouter(prefix="/bookings")

LONGEST = 366 * 86400
CLOCKS_DIFFER = 300  # A start that is no further in the past means now.


class Remarks(Grounds):
    reason: Prose = about("What it is for, or why, for the record.", default="")


class BookingRequest(Remarks):
    gpus: int = about("How many whole GPUs.", ge=1, le=MAX_COUNT)
    duration: float = about("Seconds, from a minute to a year.", ge=60, le=LONGEST)
    start: Time | None = about("By default, now.", default=None)
    team: shapes.Name = about("By default, the caller's only team.", default="")
    gpu_class: shapes.Name = about("By default, the cluster's only class.", default="")
    scattered: bool = about("They need not be on as few nodes as could hold them.", default=False)


class Offer(BaseModel):
    keepable: bool
    approval: str = about("Why it would need approval, if it would.")
    refusal: str = about("Why it could not be kept, and what could.", default="")
    nearest: float | None = about("The nearest start at which it could.", default=None)
    most: int = about("How many of the GPUs could be booked for that time.")


class BookingStatus(BaseModel):
    id: int = about("Also that of its quota request.")
    team: str
    owner: str
    gpu_class: str
    gpus: int
    start: float
    end: float
    scattered: bool
    state: str = about(
        "`pending` or `appealed` until it is decided; then `booked`, `clearing` and `open`; and at "
        "last `expired`, `released`, `withdrawn`, `revoked`, `rejected` or `superseded`."
    )
    reason: str = about("What it is for.")
    approval: str = about("Why it needs approval, while it does.", default="")
    used: int | float = 0
    waiting_jobs: int = 0
    nodes: list[str] = about("Those that are kept for it now. They may change.", default=[])
    short: int = about("How many of its GPUs could not be had as things stand.", default=0)


@router.get("", response_model=list[BookingStatus], dependencies=LONG)
async def list_bookings(
    server: Server, caller: Viewer, query: Annotated[QuotaFilter, Query()]
) -> Response:
    """List the bookings that are asked for, to come or open, by start."""
    server.engine.decide()
    found = [each for each in listing(server, query.all) if query.team in ("", each.team)]
    return await answers.latest(server.engine.slices, found)


@router.post("/offer")
async def offer(server: Server, caller: Viewer, request: BookingRequest) -> Offer:
    """Say whether a booking could be kept, and if not what could. Nothing is booked."""
    change, engine = _change(server, caller, request), server.engine
    await engine.slices.turn()
    approval = server.quota_requests.needs_approval(change)
    if not (found := bookings.refusal(engine, change)):
        return Offer(keepable=True, approval=approval, most=request.gpus)
    words = bookings.in_words(found, engine.policy)
    return Offer(
        keepable=False, approval=approval, refusal=words, nearest=found.nearest, most=found.most
    )


@router.post("", status_code=201)
async def book(server: Server, caller: Viewer, request: BookingRequest) -> BookingStatus:
    """Book GPUs, or ask for them if that needs approval. `governance.authority` says who may."""
    change = _change(server, caller, request)
    require(caller, "book", change.team, server.engine.policy)
    change.use = await recent_use(server, caller, change.team)
    server.quota_requests.file(change, caller, step_of(server, caller, "request", request))
    return await _answer(server, change)


@router.post("/{number}/cancel")
async def cancel(server: Server, caller: Viewer, number: Number, request: Remarks) -> BookingStatus:
    """Give a booking up, as whoever made it, an owner of its team, or one who may revoke."""
    change = server.quota_requests.changes.get(number)
    if not (change and change.booking):
        raise NotFound(f"There is no booking {number}. `muster booking list --all` shows them.")
    if change.state not in (*OPEN, *GRANTED):
        raise MusterError(f"Booking {number} is {change.state} already.")
    step = step_of(server, caller, "revoke", request)
    server.quota_requests.revoke(change, caller, step)
    return await _answer(server, change)


async def _answer(server: Service, change: Change) -> BookingStatus:
    stored = await saved(server, change)
    server.engine.decide()
    return _status(server, [stored])[0]


def listing(server: Service, over_too: bool = False) -> list[BookingStatus]:
    requests = server.quota_requests
    changes = requests.changes.values() if over_too else requests.in_state(*OPEN, *GRANTED)
    found = _status(server, [change for change in changes if change.booking])
    return sorted(found, key=lambda each: (each.start, each.id))


def _status(server: Service, changes: list[Change]) -> list[BookingStatus]:
    engine, found = server.engine, []
    views = {view.booking.id: view for view in engine.scheduler.bookings(engine.now())}
    for change in changes:
        assert change.booking
        booking = change.as_booking()
        status = BookingStatus(
            **change.model_dump(include={"id", "team", "owner", "state"}),
            **change.booking.model_dump(),
            start=booking.start,
            end=booking.end,
            reason=change.history[0].reason,
        )
        if view := views.get(booking.id):
            status.state, status.nodes, status.short = view.stage, [*view.nodes], view.short
            status.used, status.waiting_jobs = view.used, view.waiting_jobs
        elif change.state in GRANTED:
            status.state = "expired"  # The core has seen that first.
        elif change.state in OPEN:
            status.approval = server.quota_requests.needs_approval(change)
        found.append(status)
    return found


def _change(server: Service, caller: Caller, request: BookingRequest) -> Change:
    engine = server.engine
    policy, now = engine.policy, engine.now()
    mine = [team for team in policy.teams if may(caller, "book", team, policy)]
    team = request.team or _only("team", "--team", mine or [*policy.teams])
    if team not in policy.teams:
        raise InvalidInput(unknown("team", team, policy.teams))
    classes = [view.gpu_class for view in engine.scheduler.classes()]
    gpu_class = request.gpu_class or _only("GPU class", "--gpu-class", classes)
    if gpu_class not in classes:
        raise InvalidInput(unknown("GPU class", gpu_class, classes))
    if request.start is not None and request.start < now - CLOCKS_DIFFER:
        raise InvalidInput("That start has passed. Give a later one, or `now`.")
    start = max(now, request.start or now)
    return Change(
        id=0,
        team=team,
        state="pending",
        booking=Booked(gpu_class=gpu_class, gpus=request.gpus, scattered=request.scattered),
        owner=caller.user,
        effective=start,
        expires=start + request.duration,
        history=[],
    )


def _only(what: str, flag: str, choices: list[str]) -> str:
    if len(choices) != 1:
        raise InvalidInput(f"Name the {what} with {flag}: {', '.join(choices) or 'there is none'}.")
    return choices[0]
