"""Routes that ask for, decide and end changes of quota."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from pydantic import Field

from muster.errors import InvalidInput
from muster.formats.values import MAX_COUNT, unknown
from muster.policy import Policy
from muster.server import shapes
from muster.server.callers import Caller
from muster.server.governance.authority import require
from muster.server.governance.changes import GRANTED, OPEN, Amount, Change, Step
from muster.server.governance.report import Survey
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.service import Service
from muster.server.shapes import about

router = APIRouter(prefix="/quota/requests")

EVIDENCE_SECONDS = 30 * 86400

Number = Annotated[int, Path(description="The request's id.")]
Time = Annotated[float, Field(ge=0, le=1e11)]
Gpus = Annotated[dict[shapes.Name, Annotated[int, Field(ge=0, le=MAX_COUNT)]], Field(max_length=64)]
Prose = Annotated[shapes.Text, Field(max_length=2000)]


class Grounds(shapes.Request):
    reason: Prose = about("Why, for the record.", min_length=1)
    evidence: list[Prose] = shapes.listing("Links or figures.", 20, default=[])


class Approval(Grounds):
    reason: Prose = about("Why, for the record.", default="")
    review_by: Time | None = about("By default, after `governance.review_every`.", default=None)


class QuotaRequest(Grounds):
    team: shapes.Name
    guarantee: Gpus = about("The new guarantee, by class.", default={})
    ceiling: Gpus = about("The new ceiling, by class.", default={})
    delegate: Gpus = about(
        "Instead, GPUs to take from the parent's guarantee, at once.", default={}
    )
    exception: shapes.Name = about("Instead, a named limit that is not to apply.", default="")
    users: list[shapes.Name] = shapes.listing("Whom the exception is for.", 100, default=[])
    owner: shapes.Name = about("Who answers for it. By default, the caller.", default="")
    effective: Time | None = about("By default, on approval.", default=None)
    expires: Time | None = None


class QuotaFilter(shapes.Request):
    team: str = ""
    all: bool = about("Include those that are no longer open or in force.", default=False)


@router.get("", response_model=list[Change], dependencies=LONG)
async def list_requests(
    server: Server, caller: Viewer, query: Annotated[QuotaFilter, Query()]
) -> Response:
    """List the requests that are open, scheduled or in force, oldest first."""
    requests = server.quota_requests
    changes = requests.changes.values() if query.all else requests.in_state(*OPEN, *GRANTED)
    found = [change for change in changes if query.team in ("", change.team)]
    return await answers.latest(server.engine.slices, found)


@router.get("/{number}")
async def get_request(server: Server, caller: Viewer, number: Number) -> Change:
    """Show a request, with its evidence and its history."""
    return server.quota_requests.get(number)


@router.post("", status_code=201)
async def make_request(server: Server, caller: Viewer, request: QuotaRequest) -> Change:
    """Ask for a change or an exception, or delegate. `governance.authority` says who may."""
    policy = server.engine.policy
    if request.team not in policy.teams:
        raise InvalidInput(unknown("team", request.team, policy.teams))
    power: Literal["delegate", "request"] = "delegate" if request.delegate else "request"
    require(caller, power, request.team, policy)
    _check_names(server, policy, request)
    use = await recent_use(server, caller, request.team)
    change = Change(
        **request.model_dump(include={"team", "exception", "users", "effective", "expires"}),
        id=0,
        state="pending",
        amounts=_amounts(request),
        parent=policy.teams[request.team].parent if request.delegate else "",
        owner=request.owner or caller.user,
        use=use,
        history=[],
    )
    server.quota_requests.file(change, caller, step_of(server, caller, power, request))
    return await saved(server, change)


@router.post("/{number}/approve")
async def approve(server: Server, caller: Viewer, number: Number, request: Approval) -> Change:
    """Approve somebody else's request, or record the review of one that is in force."""
    requests, step = server.quota_requests, step_of(server, caller, "approve", request)
    if request.review_by is not None and request.review_by <= step.time:
        raise InvalidInput("The review date has passed already. Give a later one.")
    requests.approve(requests.get(number), caller, step, request.review_by)
    return await saved(server, requests.get(number))


@router.post("/{number}/reject")
async def reject(server: Server, caller: Viewer, number: Number, request: Grounds) -> Change:
    """Reject a request. Nobody rejects the appeal against their own decision."""
    requests = server.quota_requests
    requests.reject(requests.get(number), caller, step_of(server, caller, "reject", request))
    return await saved(server, requests.get(number))


@router.post("/{number}/appeal")
async def appeal(server: Server, caller: Viewer, number: Number, request: Grounds) -> Change:
    """Open a rejected or revoked request again, once."""
    requests = server.quota_requests
    requests.appeal(requests.get(number), caller, step_of(server, caller, "appeal", request))
    return await saved(server, requests.get(number))


@router.post("/{number}/revoke")
async def revoke(server: Server, caller: Viewer, number: Number, request: Grounds) -> Change:
    """End an approved change or a delegation, or withdraw one's own request."""
    requests = server.quota_requests
    requests.revoke(requests.get(number), caller, step_of(server, caller, "revoke", request))
    return await saved(server, requests.get(number))


def _check_names(server: Service, policy: Policy, request: QuotaRequest) -> None:
    kinds = (request.guarantee or request.ceiling, request.delegate, request.exception)
    if sum(map(bool, kinds)) != 1:
        raise InvalidInput(
            "Ask for one of these: a guarantee, a ceiling or both; a delegation; an exception."
        )
    if request.users and not request.exception:
        raise InvalidInput("Users go with an exception. Quota is for the whole team.")
    if request.delegate and not policy.teams[request.team].parent:
        raise InvalidInput(f"Team {request.team} has no parent that could delegate to it.")
    limits = policy.governance.limit_names(policy.teams, request.team)
    if request.exception not in ("", *limits):
        raise InvalidInput(unknown("limit", request.exception, limits))
    engine = server.engine
    classes = [view.gpu_class for view in engine.scheduler.overview(engine.now()).classes]
    for gpu_class in (*request.guarantee, *request.ceiling, *request.delegate):
        if gpu_class not in classes:
            raise InvalidInput(unknown("GPU class", gpu_class, classes))


def _amounts(request: QuotaRequest) -> list[Amount]:
    return [
        *(Amount(key="guarantee", gpu_class=c, gpus=n) for c, n in request.guarantee.items()),
        *(Amount(key="ceiling", gpu_class=c, gpus=n) for c, n in request.ceiling.items()),
        *(Amount(key="delegated", gpu_class=c, gpus=n) for c, n in request.delegate.items()),
    ]


async def recent_use(server: Service, caller: Caller, team: str) -> dict[str, float | None]:
    """The evidence that goes with a request. It is costly, so one past the limits gets none."""
    server.quota_requests.must_have_room(team, caller)
    engine, now = server.engine, server.engine.now()
    survey = Survey(engine.policy, now, now - EVIDENCE_SECONDS, now, team=team)
    use = await engine.queries.survey(survey.total)
    return use.model_dump(exclude={"cost"})


def step_of(server: Service, caller: Caller, action: str, grounds: Grounds) -> Step:
    given = grounds.model_dump(include={"reason", "evidence"})
    now, issuers = server.engine.now(), list(caller.issuers)
    return Step(
        time=now, user=caller.user, issuers=issuers, login=caller.login, action=action, **given
    )


async def saved(server: Service, change: Change) -> Change:
    await server.engine.committed_or_say("That is recorded, but a restart would undo it.")
    return change
