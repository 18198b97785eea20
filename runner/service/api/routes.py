"""The routes under /api/v1/user/{user_id} that TAO has."""

import asyncio
import contextlib
import json
import tempfile
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from runner.service.api import schemas
from runner.service.api.schemas import Id
from runner.service.errors import Refused
from runner.service.jobs.manager import Jobs
from runner.service.store.database import Resource

_FILE = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}
_UPLOAD = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FILE}}}}
Count = Annotated[int | None, Query(ge=0, le=10**9)]
Order = Literal["name-ascending", "name-descending", "date-ascending", "date-descending"]


async def _token(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> str:
    return given.credentials if given else ""


Token = Annotated[str, Depends(_token)]


async def _user(user_id: str, request: Request, token: Token) -> str:
    if request.app.state.users.holder(token) != user_id:
        raise Refused("The token is another user's.", 403)
    return user_id


User = Annotated[str, Depends(_user)]


def reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """As ASCII, which any text that a client has sent can be written in."""
    return Response(json.dumps(value), status, headers, "application/json")


def _fields(body: BaseModel) -> dict[str, Any]:
    return {key: getattr(body, key) for key in body.model_fields_set}


def router(jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix="/api/v1/user/{user_id}")
    for kind, new, change in (
        ("model", schemas.NewModel, schemas.ModelChange),
        ("dataset", schemas.NewDataset, schemas.DatasetChange),
    ):
        part = APIRouter(prefix=f"/{kind}", tags=[kind])
        _add_resources(part, jobs, kind, new, change)
        _add_jobs(part, jobs, kind)
        routes.include_router(part)
    return routes


def _add_resources(routes: APIRouter, jobs: Jobs, kind: str, new: Any, change: Any) -> None:
    """`new` and `change` are the bodies' classes. FastAPI reads them from annotations, which mypy cannot follow."""
    resources = jobs.resources

    @routes.post("", status_code=201)
    def create(user: User, body: new) -> Response:
        return reply(resources.shown(user, kind, resources.create(user, kind, _fields(body))), 201)

    @routes.get("")
    def list_all(
        user: User,
        skip: Count = None,
        size: Count = None,
        sort: Order | None = None,
        name: str | None = None,
        network_arch: str | None = None,
    ) -> Response:
        def is_wanted(resource: Resource) -> bool:
            return name in (None, resource["name"]) and network_arch in (None, resource.get("network_arch"))

        found = list(filter(is_wanted, resources.all(user, kind)))
        if sort:
            field = "name" if sort.startswith("name") else "last_modified"
            found.sort(key=lambda each: each[field], reverse=sort.endswith("descending"))
        chosen = [resources.shown(user, kind, each) for each in found[skip:][:size]]
        return reply(chosen, headers={"X-Pagination-Total": str(len(found))})

    @routes.get("/{id}")
    def get(user: User, id: Id) -> Response:
        return reply(resources.shown(user, kind, resources.get(user, kind, id)))

    @routes.patch("/{id}")
    def patch(user: User, id: Id, body: change) -> Response:
        return reply(resources.shown(user, kind, resources.change(user, kind, id, _fields(body), whole=False)))

    @routes.put("/{id}")
    def replace(user: User, id: Id, body: change) -> Response:
        return reply(
            resources.shown(user, kind, resources.change(user, kind, id, _fields(body), whole=kind == "model"))
        )

    @routes.delete("/{id}")
    def delete(user: User, id: Id) -> Response:
        return reply(resources.delete(user, kind, id))

    async def upload(user: User, id: Id, request: Request) -> Response:
        # Read by hand, so that nothing is stored for a request with no right to it.
        await run_in_threadpool(resources.get, user, kind, id)
        with contextlib.suppress(FormParserError):  # which an older Starlette lets through
            async with request.form(max_files=1, max_fields=16) as form:
                file = form.get("file")
                if isinstance(file, UploadFile):
                    count = await run_in_threadpool(resources.upload, user, id, file.file)
                    return reply({"message": f"Unpacked {count} files."}, 201)
        raise Refused("Send a .tar.gz as the multipart field 'file'.")

    if kind == "dataset":
        routes.post("/{id}/upload", status_code=201, openapi_extra=_UPLOAD)(upload)


def _add_jobs(routes: APIRouter, jobs: Jobs, kind: str) -> None:
    resources = jobs.resources
    records = jobs.records
    turns = asyncio.Lock()  # the records' own lock serves its waiters in no order, so some pollers would starve

    @routes.get("/{id}/specs/{action}/schema")
    def get_schema(user: User, id: Id, action: str) -> Response:
        return reply(jobs.form(kind, resources.get(user, kind, id), action).schema)

    @routes.post("/{id}/specs/{action}", status_code=201)
    @routes.put("/{id}/specs/{action}", status_code=201)
    def set_spec(user: User, id: Id, action: str, spec: Annotated[dict[str, Any], Body()]) -> Response:
        jobs.put_spec(user, kind, id, action, spec)
        return reply(spec, 201)

    @routes.get("/{id}/specs/{action}")
    def get_spec(user: User, id: Id, action: str) -> Response:
        return reply(records.get(user, "spec", f"{kind}/{id}/{action}"))

    @routes.post("/{id}/job", status_code=201)
    def post_jobs(user: User, id: Id, body: schemas.NewJobs) -> Response:
        return reply(jobs.post(user, kind, id, body.job, body.actions), 201)

    @routes.get("/{id}/job")
    async def list_jobs(user: User, id: Id, skip: Count = None, size: Count = None) -> Response:
        def answer() -> Response:
            resources.get(user, kind, id)
            owner = f"{kind}/{id}"
            total = {"X-Pagination-Total": str(records.job_count(user, owner))}
            return Response(records.shown_jobs(user, owner, skip or 0, size), 200, total, "application/json")

        async with turns:
            return await run_in_threadpool(answer)

    @routes.get("/{id}/job/{job}")
    def get_job(user: User, id: Id, job: Id) -> Response:
        return reply(records.job(user, job, f"{kind}/{id}").shown())

    @routes.post("/{id}/job/{job}/cancel")
    def cancel_job(user: User, id: Id, job: Id) -> Response:
        jobs.cancel(user, job, f"{kind}/{id}")
        return reply({})

    @routes.post("/{id}/job/{job}/resume")
    def resume_job(user: User, id: Id, job: Id) -> Response:
        jobs.resume(user, job, f"{kind}/{id}")
        return reply({})

    @routes.delete("/{id}/job/{job}")
    def delete_job(user: User, id: Id, job: Id) -> Response:
        return reply(jobs.delete(user, job, f"{kind}/{id}").shown())

    @routes.get("/{id}/job/{job}/download")
    def download_job(user: User, id: Id, job: Id) -> Response:
        record = records.job(user, job, f"{kind}/{id}")
        file = tempfile.TemporaryFile(dir=jobs.folders.root)  # noqa: SIM115  # it has no name, and goes with the reply
        jobs.pack(record, file)
        headers = {"Content-Disposition": f'attachment; filename="{job}.tar.gz"', "Content-Length": str(file.tell())}
        file.seek(0)
        return StreamingResponse(iter(lambda: file.read(1 << 20), b""), 200, headers, "application/gzip")
