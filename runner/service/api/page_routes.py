"""The routes under /api/v1/user/{user_id} that the page uses."""

from typing import Literal

from fastapi import APIRouter, Response

from runner.service.api.live import Live
from runner.service.api.routes import User, reply
from runner.service.jobs.manager import Jobs
from runner.tracking.terminal.tables import to_json


def router(jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix="/api/v1/user/{user_id}", tags=["page"])
    live = Live(jobs)

    @routes.get("/run")
    def list_runs(user: User) -> Response:
        return reply(live.entries(user))

    @routes.get("/run/{name}")
    def get_run(user: User, name: str) -> Response:
        return Response(to_json(live.detail(user, name)), media_type="application/json")

    @routes.post("/run/{name}/{verb}")
    def stop_or_resume_run(user: User, name: str, verb: Literal["stop", "resume"]) -> Response:
        if verb == "stop":
            live.stop(user, name)
        else:
            live.resume(user, name)
        return reply({})

    return routes
