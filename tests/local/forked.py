"""Real processes of `muster`, forked from one that has done the imports, which cost the most."""

import functools
import gc
import os
import signal
import sys
import traceback

import psutil

from muster.cli import slurm
from muster.local import driver  # noqa: F401
from muster.server import process  # noqa: F401
from muster.server.api import app
from tests.local.harness import Lab
from tests.local.rigged_server import rigged


class Forked:
    """As much of `subprocess.Popen` as a lab needs."""

    def __init__(self, lab, main, words, terminal=None, **variables):
        self.returncode, self.pid = None, os.fork()
        if self.pid:
            return
        status = 1
        try:
            os.chdir(lab.folder)
            os.environ.update(lab.environment | variables)
            if terminal:
                os.login_tty(terminal)
            else:
                log = "server.log" if words[0] == "serve" else "commands.log"
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
                os.dup2(1, 2)
            os.closerange(3, 1024)
            sys.argv = ["muster", *words]
            main()
        except SystemExit as ending:
            status = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (found := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class ForkingLab(Lab):
    """For a process of its own, which has no threads."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.commands = []
        if not hasattr(app.create_api, "cache_info"):
            app.create_api = functools.cache(app.create_api)
            app.create_api()
            gc.freeze()

    def spawn(self, **variables):
        words = ["serve", "--state=state", "--policy=policy.yaml", f"--socket={self.folder}/socket"]
        self.server = Forked(self, rigged, words, **variables)

    def command(self, *words, terminal=None, **variables):
        """Begin one of `muster`'s, or of Slurm's."""
        main = slurm.main if words[0] in ("sbatch", "scancel", "scontrol", "srun") else rigged
        self.commands.append(Forked(self, main, words, terminal, **variables))
        return self.commands[-1]

    def forker(self):
        children = psutil.Process(self.server.pid).children()
        return next((child for child in children if child.status() != psutil.STATUS_ZOMBIE), None)

    def close(self):
        for command in self.commands:
            command.kill()
            command.wait()
        super().close()
