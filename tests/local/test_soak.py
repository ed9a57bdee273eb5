import subprocess
import sys

from tests.local.harness import ROOT


def test_no_job_is_lost_or_repeated_and_no_gpu_shared_through_one_round_of_faults():
    command = [sys.executable, "-m", "tests.local.soak", "1", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
