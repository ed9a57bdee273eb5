"""What a prober or Prometheus may ask with no token."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from muster.server.routes import Server

public = APIRouter(default_response_class=PlainTextResponse)


@public.get("/healthz")
async def healthz() -> str:
    """Answer while the process is alive."""
    return "ok\n"


@public.get("/readyz")
async def readyz(server: Server) -> Response:
    """Answer 200 once the server decides, or stands by to; until then, 503."""
    if server.standing_by:
        return PlainTextResponse("standby\n")
    if not server.engine.running:
        return PlainTextResponse("starting\n", 503)
    if server.engine.journal.error and not server.engine.driver.keeps_jobs:
        return PlainTextResponse("the database cannot be written\n", 503)
    # Still ready when stale: otherwise its Services would drop the webhook and the API.
    return PlainTextResponse("stale\n" if server.staleness() else "ok\n")


@public.get("/metrics")
async def metrics(server: Server) -> Response:
    """Give the metrics, in Prometheus's text format."""
    return Response(await server.metrics.text.get(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
