"""Turns a spec that names Compose files into the description of its group."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from harness.concurrency import in_thread
from harness.errors import UsageError
from harness.images.progress import OnProgress, silent
from harness.sandbox.compose import container, tool
from harness.sandbox.compose.build import image_fields
from harness.sandbox.compose.networks import Networks
from harness.sandbox.compose.project import Project
from harness.sandbox.compose.section import Section
from harness.sandbox.compose.source import Compose, ComposeError
from harness.sandbox.compose.storage import Storage
from harness.sandbox.compose.workspace import share_workspace
from harness.sandbox.groups.description import Group, NetworkUse, Service
from harness.sandbox.groups.engine import ImageInspector
from harness.sandbox.spec import SandboxSpec

_MAIN_NAMES = ("default", "main")
_CONDITIONS = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "completed",
}

_Draft = dict[str, Any]
"""The fields of a `Service`, with those of its spec under "spec"."""


async def read_group(
    spec: SandboxSpec, progress: OnProgress | None = None, *, images: ImageInspector | None = None
) -> Group:
    """Read a spec's Compose files. No engine is asked, and nothing is built or started.

    A trusted dev container's `initializeCommand` does run, since it may write files that are read.

    Args:
        spec: A spec with `compose`. Its own settings are laid over those of the main service.
        progress: Called from a worker thread if Compose's tool has to be fetched.
        images: An engine that builds or pulls a dev container's image, so that its label can be read.

    Raises:
        ComposeError: A file is invalid or has keys that are refused, or there is no such `service`.
        ImageError: The tool had to be fetched, and could not be.
    """
    if checked_compose(spec).devcontainer:
        from harness.sandbox.devcontainer.read import read_devcontainer

        return await read_devcontainer(spec, progress or silent, images)
    return await in_thread(read_files, spec, progress or silent)


def checked_compose(spec: SandboxSpec) -> Compose:
    """Return a spec's `compose`. Raises ComposeError if it has lost a part by being stored."""
    compose = spec.compose
    if compose is None or compose.documents is None or compose.variables is None:
        raise ComposeError("A stored spec lacks the documents and variables of its Compose. Give them again.")
    return compose


def read_files(spec: SandboxSpec, progress: OnProgress) -> Group:
    """Do as `read_group` for the files and documents alone. It blocks."""
    compose = checked_compose(spec)
    project = Project.of(compose, spec.trust_environment)
    top = Section(tool.resolve(compose, project, progress), project)
    top.take("name")
    networks = Networks(top, is_open=spec.network == "open")
    storage = Storage(top, partial(_value_of, compose, project), compose)
    sections = top.named("services")
    main = main_name(spec, sections)
    drafts = {
        name: _draft(section, networks, storage, spec if name == main else None)
        for name, section in sections.items()
    }
    storage.add_directory_copies()
    _resolve_references(drafts)
    names = sorted(set(_host_names(drafts)) | {main})
    services = {}
    for name, draft in drafts.items():
        reaches_out = networks.lead_outside(drafts[draft.get("network_of", name)]["networks"])
        try:
            services[name] = _service(name, draft, spec, names, is_main=name == main, reaches_out=reaches_out)
        except UsageError as error:
            sections[name].refuse("", str(error))
    top.check()
    if main not in sections:
        visitor = SandboxSpec.of(spec, direct_hosts=[*spec.direct_hosts, *names])
        visitor = visitor.model_copy(
            update={"container": spec.container.model_copy(update={"autostart": False})}
        )
        services[main] = Service(spec=visitor, networks=networks.for_visitor())
    group = Group(main=main, services=services, networks=networks.networks, volumes=storage.volumes)
    return share_workspace(group, compose.workspace) if compose.workspace else group


def _value_of(compose: Compose, project: Project, name: str) -> str | None:
    """Ask the tool for a variable, which may be in the project's `.env`. It leaves those of secrets out."""
    asking = {"services": {"any": {"image": "any", "environment": [name]}}}
    alone = compose.model_copy(update={"files": (), "only": (), "documents": (asking,)})
    document = tool.resolve(alone, project, silent, warn=False)
    value: str | None = document["services"]["any"]["environment"].get(name)
    return value


def main_name(spec: SandboxSpec, sections: dict[str, Section]) -> str:
    """The service that commands run in. It is not among `sections` if the spec's image runs beside them."""
    if spec.service and spec.service not in sections:
        raise ComposeError(f"There is no service {spec.service!r}. Choose from: {', '.join(sections)}.")
    # Of several, Inspect takes the last.
    marked = [name for name, section in reversed(sections.items()) if section.take("x-default")]
    return spec.service or next((name for name in (*marked, *_MAIN_NAMES) if name in sections), "main")


def _draft(service: Section, networks: Networks, storage: Storage, own: SandboxSpec | None) -> _Draft:
    fields, engine_keys = container.spec_fields(service)
    is_read_only = fields.get("read_only", False) or bool(own and own.read_only)
    depends_on = {}
    for name, dependency in service.named("depends_on").items():
        # The first is for `docker compose restart`. The second excuses a service that no profile enables.
        dependency.take_all("restart", "required")
        depends_on[name] = _CONDITIONS[dependency.take("condition")]
    return {
        "spec": fields,
        "storage": storage.read(service, own.mounts if own else (), is_read_only=is_read_only),
        "links": service.take("links", ()),
        "depends_on": depends_on,
        "post_start": container.post_start(service),
        "engine_keys": engine_keys,
        **image_fields(service),
        **networks.read(service),
    }


def _resolve_references(drafts: dict[str, _Draft]) -> None:
    """Follow what one service says of another."""
    # The name that a file gives to a build is not put on the engine, where it could replace a user's image.
    builds = {
        d["spec"]["image"]: d["build"] for d in drafts.values() if "build" in d and "image" in d["spec"]
    }
    for draft in drafts.values():
        if build := builds.get(draft["spec"].get("image")):
            draft.setdefault("build", build)
        draft["depends_on"] = {name: when for name, when in draft["depends_on"].items() if name in drafts}
        for name, _, alias in (link.partition(":") for link in draft.pop("links")):
            uses: dict[str, NetworkUse] = drafts[name]["networks"] if alias else {}
            for network, use in uses.items():
                uses[network] = use.model_copy(update={"aliases": (*use.aliases, alias)})


def _host_names(drafts: dict[str, _Draft]) -> Iterator[str]:
    """The names that lead to services, and so must not go to the proxy."""
    for name, draft in drafts.items():
        settings = draft["spec"]["container"]
        yield from (name, settings.get("hostname", name))
        yield from (host for host, address in settings["extra_hosts"] if address != "host-gateway")
        yield from (alias for use in draft["networks"].values() for alias in use.aliases)


def _service(
    name: str, draft: _Draft, spec: SandboxSpec, names: list[str], *, is_main: bool, reaches_out: bool
) -> Service:
    fields, storage = dict(draft["spec"]), draft["storage"]
    fields["mounts"] = tuple(storage.mounts)
    fields["container"]["tmpfs"] |= storage.tmpfs
    given = _given(spec)
    if not is_main:
        shared = spec.for_companions(has_proxy=reaches_out)
        given = {field: value for field, value in given.items() if field in shared}
    elif "container" in given:
        given["container"] = spec.container.model_dump(exclude_defaults=True) | {"autostart": False}
    for field, value in given.items():
        match fields.get(field):
            case dict(own):
                fields[field] = own | value
            case tuple(own):
                fields[field] = own + value
            case _:
                fields[field] = value
    fields |= {"as_docker": True, "service": name, "direct_hosts": [*spec.direct_hosts, *names]}
    others = {key: value for key, value in draft.items() if key not in ("spec", "storage")}
    if "image" in given:
        others |= {"build": None, "pull": "missing"}
    return Service(spec=SandboxSpec(**fields), volumes=storage.volumes, copies=storage.copies, **others)


def _given(spec: SandboxSpec) -> dict[str, Any]:
    """The fields of a spec that differ from their defaults. A service's limits have none."""
    defaults = SandboxSpec(as_docker=True)
    return {
        name: value
        for name, value in SandboxSpec.of(spec, as_docker=True)
        if value not in (None, getattr(defaults, name))
    }
