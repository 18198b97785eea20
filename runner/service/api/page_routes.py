"""The live page, and the routes that it asks."""

import functools
import hashlib
import mimetypes
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, FiniteFloat

from runner.service import page
from runner.service.api.routes import User
from runner.service.jobs.manager import Jobs
from runner.service.page import controls, downloads, log, whole
from runner.service.page.ledger import Ledger
from runner.service.page.listing import Listing
from runner.service.page.subjects import Subjects
from runner.service.page.views import Views
from runner.tracking.report import document, facts
from runner.tracking.terminal import tables

_SCRIPTS = [Path(page.__file__).with_name("static") / name for name in ("server.js", "log.js", "session.js")]
_UNKEPT = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
Text = Annotated[str, Field(max_length=600)]
Count = Annotated[int, Query(ge=0, le=10**9)]
Cursor = Annotated[str | None, Query(max_length=64)]


class Held(BaseModel):
    """What a client holds of one run's history, and the steps between which it wants more of a curve."""

    run: Text
    index: Text | None = None
    curves: Annotated[dict[str, Annotated[str, Field(max_length=64)] | None], Field(max_length=200)] = {}
    spans: Annotated[dict[str, tuple[FiniteFloat, FiniteFloat]], Field(max_length=200)] = {}


class Histories(BaseModel):
    """`most` is about how many points each curve is drawn with."""

    runs: Annotated[list[Held], Field(max_length=100)]
    most: Annotated[int, Field(ge=10, le=5000)] = 1000


class Wanted(BaseModel):
    """Something to download from a run."""

    run: Text
    what: Text


def _reply(value: object) -> Response:
    return Response(facts.to_json(value), headers=_UNKEPT, media_type="application/json")


def router(jobs: Jobs) -> APIRouter:
    subjects = Subjects(jobs.records, jobs.folders)
    views, listing = Views(subjects), Listing(subjects)
    routes = APIRouter()
    users = APIRouter(prefix="/api/v1/user/{user_id}")
    # These change with the page that uses them, so they are no part of the API.
    own = APIRouter(prefix="/api/v1/user/{user_id}/page", include_in_schema=False)
    _add_files(routes, subjects)
    _add_whole_runs(users, jobs, subjects, views, listing)
    _add_views(own, subjects, views, listing)
    routes.include_router(users, tags=["runs"])
    routes.include_router(own)
    return routes


def _add_files(routes: APIRouter, subjects: Subjects) -> None:
    plotly = functools.cache(lambda: document.plotly().encode())

    @functools.cache
    def html() -> str:
        return document.html(_SCRIPTS, plotly_at=f"plotly.js?{hashlib.sha256(plotly()).hexdigest()[:12]}")

    @routes.get("/", include_in_schema=False)
    def get_page() -> Response:
        return Response(html(), headers=_UNKEPT | {"X-Frame-Options": "DENY"}, media_type="text/html")

    @routes.get("/plotly.js", include_in_schema=False)
    def get_plotly() -> Response:
        kept = {"Cache-Control": "max-age=31536000, immutable"}
        return Response(plotly(), headers=kept, media_type="text/javascript")

    @routes.get("/download/{ticket}", include_in_schema=False)
    def download(ticket: str, request: Request) -> Response:
        """A browser's own download cannot send a token."""
        user, wanted = request.app.state.users.ticket_holder(ticket)
        file = downloads.of(subjects.find(user, wanted["run"]), wanted["what"])
        headers = _UNKEPT | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}"}
        if file.size is not None:
            headers["Content-Length"] = str(file.size)
        return StreamingResponse(file.chunks, headers=headers, media_type=file.kind)


def _add_whole_runs(routes: APIRouter, jobs: Jobs, subjects: Subjects, views: Views, listing: Listing) -> None:
    @routes.get("/run")
    def list_runs(user: User) -> Response:
        return _reply(whole.entries(listing.rows(user, "")))

    @routes.get("/run/{name}")
    def get_run(user: User, name: str) -> Response:
        subject = subjects.find(user, name)
        with subjects.opened(subject) as memory:
            state, reason = views.standing(user, subject, memory)
            found = whole.detail(subject, memory.stored, subjects.folders)
        found |= {"state": whole.state(state, is_job=bool(subject.job)), "reason": reason}
        return Response(tables.to_json(found), media_type="application/json")

    @routes.post("/run/{name}/{verb}")
    def stop_or_resume_run(user: User, name: str, verb: Literal["stop", "resume"], force: bool = False) -> Response:
        """`force` is that of `runner stop`."""
        if verb == "stop":
            controls.stop(jobs, user, subjects.find(user, name), force=force)
        else:
            controls.resume(jobs, user, subjects.find(user, name))
        return _reply({})


def _add_views(routes: APIRouter, subjects: Subjects, views: Views, listing: Listing) -> None:
    tables_of_runs: dict[str, Ledger] = defaultdict(Ledger)

    @routes.get("/user")
    def get_user(user: User, request: Request) -> Response:
        return _reply({"name": request.app.state.users.names[user]})

    @routes.get("/runs")
    def get_runs(user: User, request: Request, cursor: Cursor = None) -> Response:
        return _reply(tables_of_runs[user].news(listing.rows(user, request.app.state.users.names[user]), cursor))

    @routes.get("/facts")
    def get_facts(user: User, run: str, cursor: Cursor = None) -> Response:
        return _reply(views.facts(user, run, cursor))

    @routes.post("/histories")
    def get_histories(user: User, body: Histories) -> Response:
        return _reply([views.history(user, each.run, each.model_dump(), body.most) for each in body.runs])

    @routes.get("/medium")
    def get_medium(user: User, run: str, key: str, at: Count) -> Response:
        return _reply(views.medium(user, run, key, at))

    @routes.get("/file")
    def get_file(user: User, run: str, name: Annotated[str, Query(max_length=200)]) -> Response:
        kind = mimetypes.guess_type(name)[0] or ""
        # An SVG or a page could hold a script.
        is_inert = kind.startswith(("image/", "video/")) and "svg" not in kind
        headers = _UNKEPT | {"Cache-Control": "private, max-age=86400"}  # it is named by its content
        return Response(views.file(user, run, name), 200, headers, kind if is_inert else "application/octet-stream")

    @routes.get("/usage")
    def get_usage(user: User, run: str, cursor: Cursor = None) -> Response:
        return _reply(views.usage(user, run, cursor))

    @routes.get("/checkpoints")
    def get_checkpoints(user: User, run: str, cursor: Cursor = None) -> Response:
        return _reply(views.checkpoints(user, run, cursor))

    @routes.get("/diff")
    def get_diff(user: User, run: str) -> Response:
        return _reply(views.diff(user, run))

    @routes.get("/log")
    def get_log(user: User, run: str, name: str, part: Count | None = None, offset: Count = 0) -> Response:
        return _reply(log.window(log.opened(subjects.find(user, run), name), part, offset))

    @routes.post("/ticket")
    def get_ticket(user: User, request: Request, body: Wanted) -> Response:
        downloads.of(subjects.find(user, body.run), body.what)  # so that a refusal is shown on the page
        return _reply(request.app.state.users.ticket(user, body.model_dump()))
