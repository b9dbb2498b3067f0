"""The routes that build, find and delete templates, and list snapshots."""

from collections.abc import Container

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from harness.integrations.e2b import access
from harness.integrations.e2b.builds import Builds
from harness.integrations.e2b.catalog import Catalog
from harness.integrations.e2b.control import messages, replies
from harness.integrations.e2b.control.sandboxes import parse
from harness.integrations.e2b.errors import ApiError, unsupported

UPLOADS = "/uploads/"


class TemplateRoutes:
    """The handlers under /templates and /snapshots. The gate has put the caller's key in `request.auth`."""

    def __init__(self, catalog: Catalog, builds: Builds, domain: str) -> None:
        self._catalog = catalog
        self._builds = builds
        self._domain = domain

    def routes(self) -> list[Route]:
        """The routes, other than that of `upload`."""
        return [
            Route("/snapshots", self._list_snapshots),
            Route("/templates/aliases/{name}", self._look_up),
            Route("/templates/{name}/tags", self._list_tags),
            Route("/templates/{id}", self._delete, methods=["DELETE"]),
            Route("/v3/templates", self._open_build, methods=["POST"]),
            Route("/templates/{id}/files/{hash}", self._link_upload),
            Route("/v2/templates/{id}/builds/{build}", self._start_build, methods=["POST"]),
            Route("/templates/{id}/builds/{build}/status", self._build_status),
        ]

    async def upload(self, request: Request, valid_keys: Container[str]) -> Response:
        """Take the files for a build. The SDKs send no key with them, so the URL holds a token."""
        build_id, _, token = request.url.path.removeprefix(UPLOADS).partition("/")
        build = self._builds.builds.get(build_id)
        if not (build and build.owner in valid_keys and build.status == "waiting" and token in build.links):
            raise ApiError(401, "This upload link is unknown, or has been used")
        await build.receive(token, request.stream())
        return Response()

    async def _list_snapshots(self, request: Request) -> Response:
        query = messages.SnapshotQuery.model_validate(dict(request.query_params))
        name = query.name and query.name.removesuffix(":default")
        found = (
            each
            for each in access.visible(request.auth, self._catalog.templates)
            if each.source
            and query.sandbox_id in (None, each.source)
            and (not name or name in (each.name, each.id))
        )
        return replies.page(found, query, lambda each: each.created, replies.snapshot)

    async def _look_up(self, request: Request) -> Response:
        template = self._catalog.versions(request.auth, request.path_params["name"])[-1]
        return JSONResponse({"templateID": template.id, "public": template.owner is None})

    async def _list_tags(self, request: Request) -> Response:
        found = self._catalog.versions(request.auth, request.path_params["name"])
        return JSONResponse(list(map(replies.tag, found)))

    async def _delete(self, request: Request) -> Response:
        if request.path_params["id"] == "tags":
            raise unsupported("removing a tag. Delete NAME:TAG instead")
        self._catalog.delete(self._catalog.find_own(request.auth, request.path_params["id"]))
        return Response(status_code=204)

    async def _open_build(self, request: Request) -> Response:
        build = self._builds.open(request.auth, await parse(request, messages.NewBuild))
        names = [build.template.name]
        ids = {"templateID": build.template.id, "buildID": build.id}
        return JSONResponse(
            ids | {"public": False, "names": names, "aliases": names, "tags": [build.template.tag]}, 202
        )

    async def _link_upload(self, request: Request) -> Response:
        own = access.visible(request.auth, self._builds.builds)
        waiting = [
            each for each in own if each.template.id == request.path_params["id"] and each.status == "waiting"
        ]
        if not waiting:
            raise ApiError(404, "The template has no build that waits for files")
        build = waiting[-1]
        token = build.upload_token(request.path_params["hash"][:128])
        # TLS may end at a proxy in front of the server.
        scheme = "https" if request.url.netloc == f"api.{self._domain}" else request.url.scheme
        return JSONResponse(
            {"present": False, "url": f"{scheme}://{request.url.netloc}{UPLOADS}{build.id}/{token}"}, 201
        )

    async def _start_build(self, request: Request) -> Response:
        asked = await parse(request, messages.BuildStart)
        build = access.owned(request.auth, self._builds.builds, request.path_params["build"], "build")
        self._builds.start(request.auth, build, asked)
        return Response(status_code=202)

    async def _build_status(self, request: Request) -> Response:
        query = messages.LogQuery.model_validate(dict(request.query_params))
        try:
            build = access.owned(request.auth, self._builds.builds, request.path_params["build"], "build")
        except ApiError:  # Some clients take "not found" for "not yet", and would wait for ever.
            raise ApiError(404, "There is no such build. A restart of the server ends all builds") from None
        entries = build.entries[query.logs_offset : query.logs_offset + query.limit]
        reply: replies.Json = {
            "templateID": build.template.id,
            "buildID": build.id,
            "status": build.status,
            "logs": [],
            "logEntries": [
                {"timestamp": replies.timestamp(at), "level": "info", "message": line} for at, line in entries
            ],
        }
        if build.failure:
            reply["reason"] = {"message": build.failure, "step": build.step}
        return JSONResponse(reply)
