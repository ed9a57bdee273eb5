"""Muster's own tokens. The database holds digests only, and nothing of `admin.token`."""

import hashlib
import logging
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from muster.core.api.model import Seconds
from muster.errors import MusterError
from muster.server.callers import Caller, Role, account_name, account_uid
from muster.server.errors import NotFound, TooMany, Unidentified
from muster.server.scheduling.engine import Engine
from muster.server.state_folder import write_private
from muster.server.store import tables
from muster.server.store.damage import flaws
from muster.server.store.database import Row

log = logging.getLogger(__name__)

PREFIX = "muster_"
DAY = 86400
MOST_A_DAY, MOST_A_DAY_FOR_ADMINISTRATORS = 500, 10_000

ADMIN_ID = "admin"
ADMIN_LIFETIME = 30 * DAY
ADMIN_OVERLAP = DAY  # It is replaced this early, so that whoever has just read it can finish.


class Tokens:
    def __init__(self, engine: Engine, state: Path) -> None:
        self._engine = engine
        self._by_digest: dict[str, Row] = {}
        self._admin_file = state / "admin.token"
        self._admin: list[Row] = []  # The one in the file, and then the one that it replaced.
        self._trouble = ""  # Why the last renewal failed, so that the log says it once.
        secret, written = "", engine.now()
        with suppress(FileNotFoundError):
            secret = self._admin_file.read_text("latin-1").strip()
            written = min(self._admin_file.stat().st_mtime, written)
        if re.fullmatch(f"{PREFIX}[!-~]{{34,}}", secret):
            self._set_admin(secret, written)
        else:
            if self._admin_file.exists():
                log.warning("%s is damaged, and gets a new token.", self._admin_file)
            self._set_admin(_new_secret(), engine.now())

    async def load(self) -> None:
        rows = await self._engine.journal.database.rows(tables.tokens.select())
        for row in rows:
            if flaws(tables.tokens, row) or row["role"] not in map(str, Role):
                self._engine.damage.note_row(tables.tokens, row["id"], "That token opens nothing.")
            else:
                self._by_digest[row["digest"]] = row
        self.renew_admin_if_due()

    def renew_admin_if_due(self) -> None:
        """Keep a valid token in `admin.token`."""
        if self._admin[0]["expires"] - ADMIN_OVERLAP > self._engine.now():
            return
        try:
            self._replace_admin(previous=self._admin[0])
        except MusterError as error:
            if str(error) != self._trouble:
                log.error("%s", error)
            self._trouble = str(error)
        else:
            self._trouble = ""
            self._engine.audit(None, "token-renew", ADMIN_ID)

    def caller(self, secret: str) -> Caller:
        digest = digest_of(secret)
        admin = (token for token in self._admin if token["digest"] == digest)
        token = self._by_digest.get(digest) or next(admin, None)
        if token is None:
            raise Unidentified("This server does not know that token. Check MUSTER_TOKEN.")
        if token["revoked"] is not None or token["expires"] <= self._engine.now():
            what = "has expired" if token["revoked"] is None else "was revoked"
            if token["id"] == ADMIN_ID:
                raise Unidentified(f"That token {what}. Read the new one from admin.token.")
            raise Unidentified(f"That token {what}. Ask an administrator for a new one.")
        role, teams = Role[token["role"].upper()], frozenset(token["teams"])
        uid = token["uid"]  # The account may since have been deleted, and its number given away.
        return Caller(
            token["user"],
            administrator=role is Role.ADMINISTRATOR,
            teams=teams,
            owns=teams if role is Role.OWNER else frozenset(),
            uid=uid if uid is not None and account_uid(token["user"]) == uid else None,
            token=token["id"],
            issuers=tuple(token["issuers"]),
        )

    def visible_to(self, caller: Caller) -> list[Row]:
        """Return the caller's tokens, oldest first. An administrator sees all, `admin` last."""
        issued = sorted(self._by_digest.values(), key=lambda token: token["created"])
        if caller.administrator:
            return [*issued, self._admin[0]]
        return [token for token in issued if token["user"] == caller.user]

    async def create(
        self,
        by: Caller,
        *,
        user: str,
        role: Role,
        teams: list[str],
        uid: int | None,
        lifetime: Seconds,
        note: str,
    ) -> tuple[str, Row]:
        """Return the secret, which is kept nowhere, and the token's row."""
        await self._engine.journal.committed()  # Make none while the database is away.
        secret, now = _new_secret(), self._engine.now()
        most = MOST_A_DAY_FOR_ADMINISTRATORS if by.administrator else MOST_A_DAY
        recent = (token for token in self._by_digest.values() if token["created"] > now - DAY)
        if sum(by.user in token["issuers"] for token in recent) >= most:
            raise TooMany(f"{by.user} has made {most:,} tokens within a day. Use one of those.")
        grant = {"user": user, "role": str(role), "teams": teams, "expires": now + lifetime}
        token: Row = {
            **grant,
            "id": secrets.token_hex(6),
            "digest": digest_of(secret),
            "uid": uid,
            "note": note,
            "created": now,
            "issuers": list(dict.fromkeys([*by.issuers, by.user])),
            "revoked": None,
        }
        self._engine.audit(by, "token-create", token["id"], **grant)
        self._save(token)
        await self._engine.journal.committed()
        return secret, token

    async def revoke(self, by: Caller, token_id: str) -> Row:
        """Return the revoked token. Revoking `admin` puts a new one in the file."""
        token = next((token for token in self.visible_to(by) if token["id"] == token_id), None)
        if token is None:
            raise NotFound(f"There is no token {token_id}. `muster token list` shows their ids.")
        now = self._engine.now()
        token = token | {"revoked": token["revoked"] or now}
        if token_id == ADMIN_ID:
            self._replace_admin(previous=token)
        else:
            self._save(token)
        self._engine.audit(by, "token-revoke", token_id)
        if token_id != ADMIN_ID:
            await self._engine.committed_or_say("It is revoked, but a restart would undo that.")
        return token

    def forget(self, expired_before: Seconds) -> None:
        self._by_digest = {
            digest: token
            for digest, token in self._by_digest.items()
            if token["expires"] >= expired_before
        }
        expired = tables.tokens.c.expires < expired_before
        self._engine.journal.execute(tables.tokens.delete().where(expired))

    def _save(self, token: Row) -> None:
        self._by_digest[token["digest"]] = token
        self._engine.journal.put(tables.tokens, token["id"], token.copy)

    def _replace_admin(self, previous: Row) -> None:
        try:
            self._set_admin(_new_secret(), self._engine.now())
        except OSError as error:
            raise MusterError(f"Cannot replace {self._admin_file}: {error.strerror}.") from None
        self._admin.append(previous)

    def _set_admin(self, secret: str, created: Seconds) -> None:
        write_private(self._admin_file, secret + "\n")
        os.utime(self._admin_file, (created, created))  # The file's time is the token's age.
        self._admin = [
            {
                "id": ADMIN_ID,
                "digest": digest_of(secret),
                "user": account_name(os.geteuid()),
                "uid": os.geteuid(),
                "role": str(Role.ADMINISTRATOR),
                "teams": [],
                "note": "In admin.token. The server renews it.",
                "created": created,
                "issuers": [],
                "expires": created + ADMIN_LIFETIME,
                "revoked": None,
            }
        ]


def digest_of(secret: str) -> str:
    # A slow hash would add nothing: these are 256 random bits, not a password.
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def _new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)
