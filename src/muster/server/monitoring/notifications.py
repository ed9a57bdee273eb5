"""Tells the policy's webhooks about jobs, in messages that Slack accepts."""

import asyncio
import html
import logging
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from muster.core.api.instructions import End, Instruction, Report, StartPods, Warn, Withdraw
from muster.policy.server import Notification
from muster.server.history.record import JobRecord
from muster.server.scheduling.engine import Engine

log = logging.getLogger(__name__)

SECONDS_BETWEEN = 1.0  # Slack takes one message a second.
LINES_IN_MESSAGE = 40
MAX_WAITING = 2_000
RETRY_SECONDS = (1, 5, 30)
LONGEST_RETRY_AFTER = 600

_KINDS = {StartPods: "start", Warn: "notice", Withdraw: "notice", End: "end", Report: "report"}


@dataclass
class _Outbox:
    waiting: deque[tuple[str, dict[str, Any]]] = field(default_factory=deque)
    dropped: int = 0


class Notifier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._outboxes: dict[str, _Outbox] = {}
        self._unsent: asyncio.Queue[str] = asyncio.Queue()
        self._unset: set[str] = set()
        engine.observers.append(self._observe)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as senders:  # One for each address, so none delays another.
            while True:
                senders.create_task(self._drain(await self._unsent.get()))

    def _observe(self, record: JobRecord | None, instruction: Instruction) -> None:
        for hook in self._engine.policy.server.notify:
            if record and _wants(hook, record, instruction) and (url := self._address(hook)):
                if url not in self._outboxes:
                    self._outboxes[url] = _Outbox()
                    self._unsent.put_nowait(url)
                outbox = self._outboxes[url]
                if len(outbox.waiting) < MAX_WAITING:
                    outbox.waiting.append(_line(hook, record, instruction, self._engine.now()))
                else:
                    outbox.dropped += 1

    def _address(self, hook: Notification) -> str | None:
        url = hook.url or os.environ.get(hook.url_variable)
        if not url and hook.url_variable not in self._unset:
            self._unset.add(hook.url_variable)
            log.error("server.notify: the environment variable %s is not set.", hook.url_variable)
        return url

    async def _drain(self, url: str) -> None:
        outbox = self._outboxes[url]
        while outbox.waiting:
            count = min(len(outbox.waiting), LINES_IN_MESSAGE)
            lines, events = zip(*(outbox.waiting.popleft() for _ in range(count)), strict=True)
            if outbox.dropped and not outbox.waiting:
                lines, outbox.dropped = (*lines, f"And {outbox.dropped:,} more, left out."), 0
            await _post(url, {"text": "\n".join(lines), "events": events})
            await asyncio.sleep(SECONDS_BETWEEN)
        del self._outboxes[url]


def _wants(hook: Notification, record: JobRecord, instruction: Instruction) -> bool:
    return (
        _KINDS.get(type(instruction)) in hook.when
        and (not hook.teams or record.spec.team in hook.teams)
        and (not hook.users or record.spec.user in hook.users)
    )


def _line(
    hook: Notification, record: JobRecord, instruction: Instruction, now: float
) -> tuple[str, dict[str, Any]]:
    spec = record.spec
    match instruction:
        case StartPods():
            news = "has started"
        case Warn():
            news = f"will be stopped in {max(instruction.stop_at - now, 0):.0f} s"
        case Withdraw():
            news = "will not be stopped after all"
        case End():
            news = f"has ended: {instruction.state}"
        case _:
            news = "needs attention"
    member = hook.mentions.get(spec.user)
    owner = f"<@{_inert(member)}>" if member else f"`{_inert(spec.user or spec.team)}`"
    name = f" (`{_inert(spec.name)}`)" if spec.name not in ("", spec.id) else ""
    text = f"{owner}: job `{_inert(spec.id)}`{name} {news}. {_inert(record.text)}"
    facts = {"job": spec.id, "name": spec.name, "team": spec.team, "user": spec.user}
    event = {"event": _KINDS[type(instruction)], "state": record.state, "code": record.code}
    return text, {"time": now, **facts, **event}


def _inert(text: str) -> str:
    """Keep users' text from becoming a mention, a link, formatting or a line of its own."""
    text = "".join(c if c.isprintable() else " " for c in text[:500]).replace("`", "'")
    return html.escape(text, quote=False)


async def _post(url: str, message: dict[str, Any]) -> None:
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=10)
    for pause in (*RETRY_SECONDS, None):
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.post(url, json=message, allow_redirects=False) as answer,
            ):
                if answer.status < 300:
                    return
                problem = f"status {answer.status}"
                if answer.status < 500 and answer.status != 429:
                    break
                if pause and (told := answer.headers.get("Retry-After", "")[:9]).isdecimal():
                    pause = max(pause, min(int(told), LONGEST_RETRY_AFTER))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            problem = type(error).__name__  # Its text could hold the address, which is a secret.
        if pause:
            await asyncio.sleep(pause)
    log.warning("A webhook was not told of %d events: %s.", len(message["events"]), problem)
