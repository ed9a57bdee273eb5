"""The server's hold on one run: starting its supervisor, or finding it, and reading its result."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

import msgspec
import psutil

from muster.core.api.lifecycle import JobState
from muster.core.api.model import Seconds
from muster.local import leftovers
from muster.local.forker import Forker
from muster.local.launch import boot_id
from muster.local.records import Cause, Order, RunFolder, RunPlan, RunStatus, Stop
from muster.training.reports import READY

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # Between attempts to kill what is left of a run.


class LiveRun:
    def __init__(self, folder: RunFolder, plan: RunPlan, orders: int | None) -> None:
        self.folder = folder
        self.plan = plan
        self.orders = orders  # None once the supervisor is gone.
        self.checkpointed = 0.0
        self.survivors: list[str] = []  # Its processes that SIGKILL has not ended.
        self._supervisor = 0
        self._left: set[psutil.Process] = set()
        self._stop: Cause | None = None
        self._overdue: asyncio.TimerHandle | None = None
        self._unsupervised = asyncio.Event()

    @classmethod
    def find(cls, folder: RunFolder) -> "LiveRun | None":
        """Return the run in this folder, unless its command never began and never will."""
        orders = folder.connect()
        if orders is None and not folder.status().begun:
            return None
        return cls(folder, folder.plan(), orders)

    @classmethod
    def spawn(cls, folder: RunFolder, plan: RunPlan, forker: Forker) -> "LiveRun":
        folder.create(plan)
        # The supervisor is handed the pipe, so there is no moment at which it exists, or is about
        # to, and a later server could think that it does not.
        with open(folder.orders, "r+b", buffering=0) as pipe, open(plan.log, "ab") as log:
            run = cls(folder, plan, orders := folder.connect())
            try:
                run._supervisor = forker.send(folder, pipe.fileno(), log.fileno())
            except OSError:
                assert orders is not None
                os.close(orders)
                raise
        return run

    def is_over(self) -> bool:
        """Whether its supervisor has exited, and none of its processes can be left."""
        return self.orders is None and (self.folder.status().done or self.plan.booted != boot_id())

    def supervisor(self) -> int:
        """Its process id, or 0 until that is known and once it is gone."""
        if self.orders is None:
            return 0
        self._supervisor = self._supervisor or self.folder.status().supervisor
        return self._supervisor

    def resume(self) -> None:
        """Undo any SIGSTOP of the supervisor, which would hold up the job's output and its end."""
        if pid := self.supervisor():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)

    def stop(self, cause: Cause, patience: Seconds) -> None:
        """Tell the supervisor to end the run. It has the grace period and `patience` to do so."""
        self.folder.note_stop(cause)
        self._stop = cause
        self.tell(Stop(cause))
        self._overdue = self._overdue or asyncio.get_running_loop().call_later(
            self.plan.grace_seconds + patience, self._give_up
        )

    def tell(self, order: Order) -> None:
        if self.orders is not None:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(self.orders, msgspec.json.encode(order) + b"\n")

    def has_new_checkpoint(self) -> bool:
        try:
            latest = self.plan.checkpoint_file.stat().st_mtime
        except OSError:
            latest = self.folder.status().checkpointed
        previous, self.checkpointed = self.checkpointed, latest or self.checkpointed
        return self.checkpointed != previous

    def is_ready_to_stop(self) -> bool:
        with contextlib.suppress(OSError), open(self.plan.checkpoint_file, "rb") as file:
            return file.read(len(READY) + 1) == READY
        return False

    async def finished(self, stuck: Callable[[], None]) -> RunStatus:
        """Wait until none of the run's processes is left. `stuck` hears of new `survivors`."""
        watched = self.orders is not None
        if self.orders is not None:
            loop = asyncio.get_running_loop()
            loop.add_reader(self.orders, self._unsupervised.set)  # When the other end is closed.
            try:
                await self._unsupervised.wait()
            finally:
                loop.remove_reader(self.orders)
                os.close(self.orders)
                self.orders = None
                if self._overdue:
                    self._overdue.cancel()
        status = self.folder.result()
        if not status.done and (status.begun or self._stop):
            # A session's number may be given out again once its command has been collected.
            recent = watched and status.exit_code is None
            await self._kill_leftovers(status.session if recent else 0, stuck)
            status = self.folder.result()
        if status.exit_code is None:
            status.stop = status.stop or self._stop or self.folder.stop()
        return status

    def _give_up(self) -> None:
        if pid := self.supervisor():
            with contextlib.suppress(psutil.Error):
                self._left = {psutil.Process(pid)}
        self._unsupervised.set()

    async def _kill_leftovers(self, session: int, stuck: Callable[[], None]) -> None:
        """Do the last duty of a supervisor that has died or hangs."""
        pause = _SHORTEST_PAUSE
        while left := await asyncio.to_thread(leftovers.kill, self.plan, session, self._left):
            self._left, session = left, 0  # This may take days, and the number may become free.
            named = sorted(map(leftovers.describe, left))
            if pause == _LONGEST_PAUSE and named != self.survivors:
                self.survivors = named
                stuck()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def outcome(self, status: RunStatus, expected: bool) -> tuple[JobState | None, str]:
        """Say how the run ended, as `PodsGone` does. `expected`: the core has told it to go."""
        code = status.exit_code
        cause = status.stop
        # With EX_TEMPFAIL, 75, a job says that it left on a warning, even one since withdrawn.
        if not cause and code and (code == os.EX_TEMPFAIL or not status.retracted):
            cause = status.notice
        if cause and cause.then is JobState.FAILED and not expected:
            return JobState.FAILED, cause.sentence
        if cause:
            return None, ""
        if status.damaged:
            return JobState.FAILED, "the file with its result is damaged"
        if self.plan.booted != boot_id() and (code is None or status.signalled):
            return None, "the machine restarted"
        if code is None:
            return JobState.FAILED, "its supervisor was killed"
        if code < 0:
            return JobState.FAILED, f"signal {-code} ({signal.strsignal(-code)})"
        return JobState.FAILED if code else JobState.SUCCEEDED, f"exit status {code}"
