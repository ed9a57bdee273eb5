"""Routes for knowing oneself, and for tokens."""

import os
from typing import Literal, cast

from fastapi import APIRouter, Response
from pydantic import BaseModel

from muster.errors import InvalidInput
from muster.formats.values import unknown
from muster.server import shapes
from muster.server.callers import Caller, Role, account_uid
from muster.server.errors import Forbidden
from muster.server.reading import answers
from muster.server.routes import LONG, Server, Viewer
from muster.server.shapes import RoleName, about
from muster.server.tokens import DAY

router = APIRouter()


class Self(BaseModel):
    user: str
    role: RoleName
    teams: list[str] = about("Those that the caller may submit to.")
    owns: list[str]
    driver: Literal["local", "kubernetes"] = about("What the server runs jobs on.")


class TokenRequest(shapes.Request):
    user: shapes.Name = about("By default, the caller.", default="")
    role: RoleName | None = about("By default `member` with teams, else `viewer`.", default=None)
    teams: list[shapes.Name] = shapes.listing("For a member or an owner.", 1000, default=[])
    lifetime: float | None = about(
        "Seconds. By default 30 days, or one for a caller who is no administrator.",
        default=None,
        gt=0,
        le=3650 * DAY,
    )
    note: shapes.Name = ""


class Token(BaseModel):
    id: str
    user: str
    role: RoleName
    teams: list[str]
    note: str
    created: float
    issuers: list[str] = about("Who made it, who made their token and so on, first to last.")
    expires: float
    revoked: float | None


class NewToken(Token):
    token: str = about("The secret, which is shown only this once.")


@router.get("/whoami")
async def whoami(server: Server, caller: Viewer) -> Self:
    """Say who the server takes the caller to be."""
    teams = [team for team in server.engine.policy.teams if caller.belongs_to(team)]
    role, owns = cast(RoleName, str(caller.role)), sorted(caller.owns)
    return Self(user=caller.user, role=role, teams=teams, owns=owns, driver=server.driver_name)


@router.get("/tokens", response_model=list[Token], dependencies=LONG)
async def list_tokens(server: Server, caller: Viewer) -> Response:
    """List the caller's tokens, or for an administrator everyone's."""
    slices = server.engine.slices
    found = [Token(**token) async for token in slices.each(server.tokens.visible_to(caller))]
    return await answers.latest(slices, found)


@router.post("/tokens", status_code=201)
async def create_token(server: Server, caller: Viewer, request: TokenRequest) -> NewToken:
    """Make a token. All but administrators may only make their own, for a day at most.

    With no user, role or teams, it has the caller's own standing.
    """
    user, teams = request.user or caller.user, sorted(set(request.teams))
    role = Role[request.role.upper()] if request.role else Role.MEMBER if teams else Role.VIEWER
    if not (request.user or request.role or teams):
        role = caller.role
        teams = [] if caller.administrator else sorted(caller.owns or caller.teams)
    lifetime = request.lifetime or (30 * DAY if caller.administrator else DAY)
    if not caller.administrator:
        _check_own_token(caller, user, role, teams, lifetime)
    if bool(teams) != (role in (Role.MEMBER, Role.OWNER)):
        fix = "leave out --team" if teams else "name them with --team"
        raise InvalidInput(f"Members and owners have teams, and other roles do not: {fix}.")
    for team in teams:
        if team not in server.engine.policy.teams:
            raise InvalidInput(unknown("team", team, server.engine.policy.teams))
    # Only the server's own account can vouch for another, or any administrator could become root.
    vouched = account_uid(user) if caller.uid == os.geteuid() else None
    secret, token = await server.tokens.create(
        caller,
        user=user,
        role=role,
        teams=teams,
        uid=caller.uid if user == caller.user else vouched,
        lifetime=lifetime,
        note=request.note,
    )
    return NewToken(token=secret, **token)


@router.post("/tokens/{token}/revoke")
async def revoke_token(server: Server, caller: Viewer, token: str) -> Token:
    """Revoke one's own token, or as an administrator any. `admin` replaces `admin.token`."""
    own = (held["id"] for held in server.tokens.visible_to(caller))
    if not caller.administrator and token not in own:
        raise Forbidden("Only an administrator may revoke a token that is not their own.")
    return Token(**await server.tokens.revoke(caller, token))


def _check_own_token(
    caller: Caller, user: str, role: Role, teams: list[str], lifetime: float
) -> None:
    if caller.token is not None:
        raise Forbidden("Only an administrator's token can make further tokens.")
    within = caller.owns if role is Role.OWNER else caller.teams
    if user != caller.user or role > caller.role or not within.issuperset(teams) or lifetime > DAY:
        raise Forbidden(
            "Only an administrator may make a token for someone else, with more rights than "
            "their own, or for longer than a day."
        )
