"""Assembles the HTTP application from the modules in `routes`, and words its errors."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from muster.errors import InvalidInput, MusterError
from muster.server import routes
from muster.server.api.gate import Gate, refusal
from muster.server.service import Service
from muster.server.shapes import PROBLEMS_TOLD, problems

PREFIX = "/api/v1"


def route_modules() -> Iterator[ModuleType]:
    for module in pkgutil.iter_modules(routes.__path__):
        yield importlib.import_module(f"{routes.__name__}.{module.name}")


def create_api() -> FastAPI:
    app = FastAPI(
        title="Muster",
        version="1",
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,  # Those pages load scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={
            MusterError: _refused,
            RequestValidationError: _malformed,
            HTTPException: _unrouted,
            Exception: _broken,
        },
    )
    for module in route_modules():
        if router := getattr(module, "router", None):
            app.include_router(router, prefix=PREFIX)
        if public := getattr(module, "public", None):
            app.include_router(public)
    return app


def create_app(service: Service) -> Gate:
    app = create_api()
    app.state.service = service
    routers = [module.public for module in route_modules() if hasattr(module, "public")]
    patterns = [route.path_regex for router in routers for route in router.routes]

    def is_public(path: str) -> bool:
        return not path.startswith("/api/") and any(p.match(path) for p in patterns)

    return Gate(app, service, is_public)


async def _refused(request: Request, error: MusterError) -> Response:
    return refusal(error)


async def _malformed(request: Request, error: RequestValidationError) -> Response:
    # Each place begins with `body`, `query` or `path`.
    first = [each | {"loc": each["loc"][1:]} for each in error.errors()[:PROBLEMS_TOLD]]
    return refusal(InvalidInput(problems(first)))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    sentence = f"{error.detail}: {request.method} {request.scope['path'][:200]}."
    return JSONResponse({"error": sentence}, error.status_code, error.headers)


async def _broken(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": "The server failed to answer. Its log has the cause."}, 500)
