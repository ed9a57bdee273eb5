"""DCGM's errors reach the core from a real Prometheus, and show wherever an operator looks."""

import pytest

from muster.server.telemetry import faults
from tests.governance.monitoring import monitoring
from tests.server.harness import embedded, soon

POLICY = """\
governance: {telemetry: {prometheus: "ADDRESS", every: 0.2s}}
teams: {vision: {}}
"""
XID, ECC = faults.XID, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"


@pytest.mark.anyio
async def test_new_errors_are_faults_and_old_or_harmless_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "NEWS_FOR", "3s")
    values = {(XID, 0): 13, (XID, 1): 0, (ECC, 2): 5, (ECC, 3): 2147483632}
    values[faults.REMAP_FAILURE, 4] = 1
    line = '{}{{gpu="{}",hostname="n1"}} {}\n'
    with monitoring(tmp_path) as (exporter, address):
        exporter.text = lambda: "".join(line.format(*k, v) for k, v in values.items()).encode()
        async with embedded(tmp_path, policy=POLICY.replace("ADDRESS", address)) as server:
            engine = server.engine

            def standing():
                return [fault for n in engine.scheduler.health(engine.now()) for fault in n.faults]

            remap = ["GPU 4 could not remap a row of its memory"]
            await soon(lambda: standing() == remap)
            for key, value, text in [
                ((XID, 1), 79, "GPU 1 reports Xid 79"),
                ((ECC, 2), 6, "GPU 2 has had a double-bit ECC error"),
            ]:
                values[key] = value
                await soon(lambda text=text: standing() == [text, *remap])
                await soon(lambda: standing() == remap)
            assert remap[0] in (await server.get("/status"))["notes"][0]
            metrics = await server.service.metrics.text.get()
            assert b'muster_nodes_faulty{gpu_class="h100"} 1.0' in metrics
