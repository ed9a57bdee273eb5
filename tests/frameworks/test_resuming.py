"""A real model is recalled in mid-run, and ends with the weights of one that never was.

`python3 dev.py frameworks` runs these. The jobs' Python has the frameworks, and of Muster only its
source on the path.
"""

import os

import pytest

from tests.frameworks.recall import check_recall
from tests.local.conftest import teams, two_team_server  # noqa: F401

PYTHON = os.environ.get("MUSTER_FRAMEWORKS_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="run them with `python3 dev.py frameworks`"),
    pytest.mark.timeout(1800),
]
TORCHRUN = f"{PYTHON} -m torch.distributed.run"


@pytest.mark.parametrize(
    ("framework", "ranks", "launcher", "pause"),
    [
        pytest.param("plain", 2, TORCHRUN, 5, id="plain-2"),
        pytest.param("lightning", 1, PYTHON, 13, id="lightning-1"),
        pytest.param("lightning", 1, f"WORKERS=1 {PYTHON}", 3, id="lightning-first-epoch"),
        pytest.param("pytorch_lightning", 1, f"WORKERS=1 {PYTHON}", 19, id="lightning-epoch-end"),
        pytest.param("lightning", 2, PYTHON, 13, id="lightning-2"),
        pytest.param("transformers", 1, PYTHON, 13, id="transformers-1"),
        pytest.param("transformers", 2, TORCHRUN, 13, id="transformers-2"),
    ],
)
def test_a_recalled_job_ends_with_the_same_weights(teams, framework, ranks, launcher, pause):  # noqa: F811
    check_recall(teams, framework, ranks, launcher, pause, installed=2)
