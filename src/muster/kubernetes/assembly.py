"""Puts together what `muster serve --kubernetes` runs."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from muster.addresses import host_and_port
from muster.driver import Driver, Host, Lease
from muster.errors import InvalidInput
from muster.kubernetes.connection.api import connect
from muster.kubernetes.driver import KubernetesDriver
from muster.kubernetes.installation import Installation
from muster.kubernetes.lease import ClusterLease
from muster.kubernetes.shadow import ShadowDriver


@asynccontextmanager
async def assemble(
    host: Host, kubeconfig: Path | None, shadow: bool, lease: str | None, webhook: str | None
) -> AsyncIterator[tuple[Driver, Lease | None]]:
    if shadow and (lease or webhook):
        raise InvalidInput("--shadow writes nothing, so it takes neither --lease nor --webhook.")
    if webhook and not lease:
        raise InvalidInput("--webhook needs --lease, after which its objects are named.")
    installation = Installation.parse(lease) if lease else None
    address = host_and_port("--webhook", webhook, least_port=1) if webhook else None
    async with connect(kubeconfig) as api, AsyncExitStack() as stack:
        if not installation:
            yield (ShadowDriver if shadow else KubernetesDriver)(api), None
            return
        election = ClusterLease(api, installation, os.environ.get("MUSTER_POD", ""))
        api.may_write = election.held
        if address:
            from muster.kubernetes.webhook.server import Webhook  # Costs memory, so only if used.

            await stack.enter_async_context(Webhook(api, host, installation).serving(*address))
        stack.push_async_callback(election.step_down)
        yield KubernetesDriver(api), election
