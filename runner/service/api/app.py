"""The application: logging in, limits on bodies, and errors in TAO's form."""

import re

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runner.common.errors import RunnerError
from runner.service.api import page_routes, routes, schemas
from runner.service.api.auth import Users
from runner.service.api.routes import Token, reply
from runner.service.errors import Refused
from runner.service.jobs.manager import Jobs

MOST_JSON = 1 << 20


def build(users: Users, jobs: Jobs, prefix: str) -> FastAPI:
    app = FastAPI(
        title="runner",
        version="1",
        openapi_url=f"{prefix}/api/v1/openapi.json",
        docs_url=f"{prefix}/api/v1/docs",
        redoc_url=f"{prefix}/redoc",
    )
    app.state.users = users
    app.add_middleware(_Bodies, prefix=prefix, most_upload=jobs.resources.limits.packed)
    for kind in (RunnerError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _error)
    health = _health()
    for each in (health, _logins(users), routes.router(jobs), page_routes.router(jobs)):
        app.include_router(each, prefix=prefix)
    if prefix:
        app.include_router(health, include_in_schema=False)  # where TAO's probes look

    # TAO describes its API at these two.
    @app.get(f"{prefix}/openapi.json", include_in_schema=False)
    async def describe() -> Response:
        return reply(app.openapi())

    @app.get(f"{prefix}/swagger", include_in_schema=False)
    async def show_description() -> Response:
        return RedirectResponse(f"{prefix}/api/v1/docs")

    return app


def _health() -> APIRouter:
    health = APIRouter(prefix="/api/v1/health", tags=["health"])

    @health.get("")
    async def list_checks() -> Response:
        return reply(["liveness", "readiness"])

    @health.get("/liveness", status_code=201)
    @health.get("/readiness", status_code=201)
    async def is_up() -> Response:
        return reply("OK", 201)

    return health


def _logins(users: Users) -> APIRouter:
    logins = APIRouter(prefix="/api/v1", tags=["login"])

    @logins.get("/login/{key:path}")
    async def log_in(key: str, request: Request) -> Response:
        address = request.client.host if request.client else ""
        return reply(users.log_in(key, address), headers={"Cache-Control": "no-store"})

    @logins.post("/login")
    async def log_in_with_a_body(body: schemas.Login, request: Request) -> Response:
        """This keeps the key out of a proxy's log too."""
        return await log_in(body.key, request)

    @logins.get("/auth")
    async def check_token(token: Token) -> Response:
        return reply({"user_id": users.holder(token)})

    @logins.post("/logout")
    def log_out(token: Token) -> Response:
        """The token ends now."""
        users.log_out(token)
        return reply({})

    return logins


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _error_reply(error.detail, error.status_code, dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        parts = [] if first["type"] == "json_invalid" else first["loc"][1:]
        place = ".".join(str(part) for part in parts if "[" not in str(part))
        return _error_reply(f"{place or 'The body'}: {first['msg']}.", 400)
    if isinstance(error, Refused):
        return _error_reply(str(error), error.status, error.headers)
    return _error_reply(str(error), 400)


def _error_reply(message: str, status: int, headers: dict[str, str] | None = None) -> Response:
    return reply({"error_desc": message, "error_code": status}, status, headers)


class _Bodies:
    """Limits each body as it arrives. TAO's clients do not say that theirs is JSON."""

    def __init__(self, app: ASGIApp, prefix: str, most_upload: int) -> None:
        self.app = app
        self.most_upload = most_upload
        self.upload = re.compile(rf"POST {re.escape(prefix)}/api/v1/user/[^/]+/dataset/[^/]+/upload")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        is_upload = self.upload.fullmatch(f"{scope['method']} {scope['path']}")
        left = most = self.most_upload if is_upload else MOST_JSON
        if not is_upload:
            others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            scope = {**scope, "headers": [*others, (b"content-type", b"application/json")]}

        async def limited() -> Message:
            nonlocal left
            message = await receive()
            left -= len(message.get("body", b""))
            if left < 0:
                raise HTTPException(413, f"The body is larger than {most:,} bytes.")
            return message

        await self.app(scope, limited, send)
