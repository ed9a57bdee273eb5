"""`muster` as a real process that is forked with its imports done, which saves a second a test."""

import multiprocessing
import os
import sys

from muster.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["alembic.command", "muster.cli", "muster.kubernetes.driver", "muster.server.process"]
)


class Preloaded(CONTEXT.Process):
    """As much of `subprocess.Popen` as a controller needs."""

    def __init__(self, words, environment, log):
        super().__init__(daemon=True)
        self.words, self.environment, self.log = words, environment, log
        self.start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
        os.dup2(1, 2)
        sys.argv = ["muster", *self.words]
        main()

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()
