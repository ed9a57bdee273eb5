"""The process that looks after one run, whether or not a server is alive.

It starts the command, copies its output to the log and obeys orders. It lets go of the pipe for
orders only when every process of the job is gone and the result is on disk. That frees the GPUs.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import math
import os
import pwd
import select
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from muster.local import leftovers, slurm
from muster.local.files import Files
from muster.local.records import Notify, Order, Retract, RunFolder, RunPlan, SendSignal, Stop
from muster.local.streams import Output, attach
from muster.training import reports, saves

_PR_SET_CHILD_SUBREAPER = 36
_CAUGHT = signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2
# A job must not inherit what Python ignores, nor what the server was started with, as by nohup.
_IGNORED = (n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN)
_TO_RESET = {*_IGNORED, *_CAUGHT, signal.SIGTERM}
_KILL_EVERY_SECONDS = 0.05
_MEASURE_EVERY_SECONDS = 15


def supervise(folder: RunFolder, orders: int) -> None:
    os.set_inheritable(orders, False)
    leftovers.mark(plan := folder.plan())
    with contextlib.suppress(OSError):  # Its name in `ps`, where all have one command line.
        Path("/proc/self/comm").write_text(f"job-{plan.job}")
    if not folder.stop():  # Or it has come so late that the server may have given up on it.
        with contextlib.ExitStack() as opened:
            Supervisor(folder, plan, orders, opened).run()


class Supervisor:
    def __init__(
        self, folder: RunFolder, plan: RunPlan, orders: int, opened: contextlib.ExitStack
    ) -> None:
        """What it opens is closed with `opened`, since its process may go on to another run."""
        self.opened = opened
        self.folder = folder
        self.plan = plan
        self.status = folder.status()
        self.orders = orders
        self.unread = b""
        self.log = Log(self.plan.log, self.plan.log_limit_bytes)
        opened.enter_context(self.log.file)
        self.kill_at: float | None = None
        self.cpu_seconds = 0.0
        self.began = time.monotonic()
        self.measure_at = self.began + 1

    def run(self) -> None:
        woken = self.catch_signals()
        adopt_orphans()
        self.opened.callback(os.close, make_mailbox(self.plan))
        self.folder.sync()
        self.status.begun, self.status.supervisor = True, os.getpid()
        self.folder.save(self.status)
        outputs = Output(self.log.write), Output(self.log.write)
        files = Files(self.plan)
        self.status.session = start(self.plan, self.orders, files, *outputs)
        files.follow(self.log.write)
        self.save(sync=False)  # A process id means nothing after a loss of power.
        while self.reap():
            sleep = min(self.enforce_grace(), self.measure_memory())
            sources = [output.source for output in outputs if not output.unsent]
            sinks = [output.sink for output in outputs if output.unsent]
            ready = select.select([*sources, self.orders, woken], sinks, [], sleep)[0]
            for output in outputs:
                output.advance()
            if woken in ready:
                os.read(woken, 1024)
            if self.orders in ready and self.reap():
                self.read_orders()
        for output in outputs:
            output.finish()
        files.finish()
        with contextlib.suppress(OSError):
            self.status.checkpointed = self.plan.checkpoint_file.stat().st_mtime
        self.status.cpu_millis = round(1000 * self.cpu_seconds / (time.monotonic() - self.began))
        self.status.done = True
        while not self.save():
            time.sleep(1)
        self.plan.remove_mailbox()

    def catch_signals(self) -> int:
        """Survive stray signals, and return a pipe that is readable after any signal."""
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self.opened.callback(os.close, woken)
        self.opened.callback(os.close, wake)
        self.opened.callback(signal.set_wakeup_fd, -1)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self.status, "signalled", True))
        return woken

    def reap(self) -> bool:
        """Collect the dead, and say whether any process is left."""
        exited = False
        while True:
            try:
                pid, wait_status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                if exited:
                    self.save(sync=False)  # The last save, which is synced, follows.
                return False
            if pid == 0:
                if exited:
                    self.save()  # What it has left behind may take long to go.
                    self.terminate()
                return True
            self.cpu_seconds += used.ru_utime + used.ru_stime
            # The kernel knows the peak of the largest process, even one between measurements.
            self.status.memory_bytes = max(self.status.memory_bytes, 1024 * used.ru_maxrss)
            if pid == self.status.session and self.status.exit_code is None:
                self.status.exit_code, exited = os.waitstatus_to_exitcode(wait_status), True

    def read_orders(self) -> None:
        *lines, self.unread = (self.unread + os.read(self.orders, 1 << 16)).split(b"\n")
        for line in lines:
            # Once the command has exited, nothing that comes later may change its result.
            if self.status.exit_code is None:
                with contextlib.suppress(msgspec.DecodeError, OSError):
                    self.obey(msgspec.json.decode(line, type=Order))
        self.save()

    def obey(self, order: Order) -> None:
        match order:
            case Notify(cause, stop_at):
                self.status.notice, self.status.retracted = cause, False
                with contextlib.suppress(OSError):
                    write_notice(self.plan.notice_file, cause.sentence, stop_at)
                if self.plan.notice_signal:
                    self.send(self.plan.notice_signal, self.plan.notice_to or "batch")
            case Retract():
                self.status.retracted = True
                self.plan.notice_file.unlink(missing_ok=True)
            case SendSignal(number, to):
                self.send(number, to)
            case Stop(cause):
                self.status.stop = cause
                self.terminate()

    def send(self, number: int, to: str) -> None:
        if to == "steps":
            slurm.signal_tasks(number)
        else:
            (os.kill if to == "batch" else os.killpg)(self.status.session, number)

    def terminate(self) -> None:
        if self.kill_at is None:
            self.kill_at = time.monotonic() + self.plan.grace_seconds
            signal_descendants(signal.SIGTERM, signal.SIGCONT)

    def enforce_grace(self) -> float:
        """Kill what has outstayed the grace period, and return how long to sleep."""
        if self.kill_at is None:
            return math.inf
        if time.monotonic() >= self.kill_at:
            signal_descendants(signal.SIGKILL)
            self.kill_at = time.monotonic() + _KILL_EVERY_SECONDS
        return max(self.kill_at - time.monotonic(), 0)

    def measure_memory(self) -> float:
        """Note the job's memory from time to time, and return how long to sleep."""
        if (now := time.monotonic()) >= self.measure_at:
            self.measure_at = now + _MEASURE_EVERY_SECONDS
            held = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    held += process.memory_info().rss
            self.status.memory_bytes = max(self.status.memory_bytes, held)
        return self.measure_at - now

    def save(self, sync: bool = True) -> bool:
        """Write the status, and say whether there is no need to try again."""
        try:
            self.folder.save(self.status, sync)
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # With the folder gone, nobody will ask.
        return True


class Log:
    """A job's output. Trouble with the log never reaches the job."""

    def __init__(self, path: str, limit_bytes: int) -> None:
        self.file = open(path, "ab", buffering=0)  # noqa: SIM115
        self.room = limit_bytes - self.file.tell()
        self.lost = 0

    def write(self, data: bytes) -> None:
        if self.room <= 0:
            return
        data = data[: self.room]
        written = 0
        with contextlib.suppress(OSError):
            if self.lost:
                self.file.write(b"\nmuster: %d bytes of output did not fit on disk.\n" % self.lost)
                self.lost = 0
            written = self.file.write(data)
            self.room -= written
            if self.room <= 0:
                self.file.write(b"\nmuster: output past local.log_limit_mib is not kept.\n")
        self.lost += len(data) - written


def start(plan: RunPlan, orders: int, files: Files, stdout: Output, stderr: Output) -> int:
    """Fork the command in a session of its own, and return once it has been executed."""
    executed, executing = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(orders)  # The pipe says that the supervisor lives, so nobody else may hold it.
        become(plan, files, stdout, stderr)
    for descriptor in executing, stdout.reader_end, stderr.reader_end:
        os.close(descriptor)
    select.select([executed], [], [], 5)  # A hung file system must not keep orders from being read.
    os.close(executed)
    return pid


def become(plan: RunPlan, files: Files, stdout: Output, stderr: Output) -> NoReturn:
    """In the forked process: take on the job's user and streams, and execute its command."""
    step, exit_status = f"become user {plan.uid}", 126
    try:
        os.setsid()
        for number in _TO_RESET:
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(stdout.job_end, 1)
        os.dup2(stdout.job_end, 2)
        if plan.uid != os.getuid():
            user = pwd.getpwuid(plan.uid)
            for output in stdout, stderr:  # Or it could not open /dev/stdout.
                os.fchown(output.job_end, user.pw_uid, user.pw_gid)
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
        if plan.checkpoint_dir:
            watch_saves(plan)
        if plan.attach:
            attach(plan.attach, stdout, stderr)
        os.umask(plan.umask)
        step = f"enter {plan.directory}"
        os.chdir(plan.directory)
        for stream, path in plan.files.items():
            step = f"open {path}"
            files.redirect(stream, path)
        step, exit_status = f"run {plan.command[0]}", 127
        os.execvpe(plan.command[0], plan.command, plan.environment)
    except Exception as error:
        exit_status = 126 if isinstance(error, PermissionError) else exit_status
        cause = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, OSError) and error.errno == errno.ENOEXEC:
            exit_status, cause = 126, f"{cause}. A script needs a first line such as #!/bin/sh"
        os.write(2, f"muster: cannot {step}: {cause}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(exit_status)


def watch_saves(plan: RunPlan) -> None:
    """Leave a process with the job's rights to do so, which its signals and waits do not reach."""
    command = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The job may save as it is stopped.
        if not os.fork():
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))
            os.environ["MUSTER_CHECKPOINT_FILE"] = str(plan.checkpoint_file)
            saves.watch(plan.checkpoint_dir, command, reports.report)
    finally:
        os._exit(0)


def make_mailbox(plan: RunPlan) -> int:
    """Return a descriptor whose lock keeps systemd's cleaner of temporary files away from it.

    The job's user owns only files in it, so it cannot plant links for root to follow.
    """
    os.mkdir(plan.mailbox, 0o700)
    os.chmod(plan.mailbox, 0o711)
    fcntl.flock(lock := os.open(plan.mailbox, os.O_RDONLY), fcntl.LOCK_SH)
    plan.checkpoint_file.touch(0o600)
    os.utime(plan.checkpoint_file, (0, 0))
    os.chown(plan.checkpoint_file, plan.uid, -1)
    if plan.script:
        plan.script_file.touch(0o700)
        plan.script_file.write_bytes(plan.script.encode(errors="surrogateescape"))
        os.chown(plan.script_file, plan.uid, -1)
    if plan.slurm:
        slurm.equip(plan)
    return lock


def write_notice(path: Path, reason: str, stop_at: float) -> None:
    draft = path.with_suffix(".new")
    try:
        draft.write_bytes(msgspec.json.encode({"stop_at": stop_at, "reason": reason}) + b"\n")
    except OSError:
        os.truncate(draft, 1)  # This takes no room on a full disk, and still is not empty.
    draft.chmod(0o644)
    draft.replace(path)


@functools.cache
def adopt_orphans() -> None:
    """Become the parent of daemons that the job leaves behind, so that none can slip away."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_descendants(*numbers: int) -> None:
    for process in psutil.Process().children(recursive=True):
        for number in numbers:
            with contextlib.suppress(psutil.Error):
                # srun would pass it on to its tasks, which get their own.
                if number != signal.SIGTERM or not slurm.is_srun(process):
                    process.send_signal(number)


if __name__ == "__main__":  # As an earlier release's server starts it, until that is restarted.
    supervise(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)
