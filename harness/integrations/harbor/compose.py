"""Lays a task's Compose files among Harbor's own, in the order and with the variables that Docker gets."""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import yaml
from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH

from harness.sandbox import Compose, SandboxSpec, read_group


def task_compose(
    folder: Path,
    files: Sequence[Path],
    *,
    limits: Path,
    is_prebuilt: bool,
    env: Mapping[str, str],
    variables: Mapping[str, str],
) -> Compose:
    """Return all that makes up a task's group.

    Args:
        folder: The task's `environment` directory.
        files: The task's Compose file, and those that the job adds.
        limits: A Compose file with the task's limits, which `files` may override.
        is_prebuilt: The main service has an image, and is not built.
        env: The main service's variables, which override those in `files`.
        variables: Values for `${NAME}`.
    """
    folder = folder.resolve()
    base = COMPOSE_PREBUILT_PATH if is_prebuilt else COMPOSE_BUILD_PATH
    return Compose(
        files=(limits, base.resolve(), *files),
        documents=({"services": {MAIN_SERVICE_NAME: {"environment": dict(env)}}},),
        variables=variables,
        directory=folder,
        project=next((each for each in folder.parents if (each / "task.toml").is_file()), folder),
        exact=True,
    )


async def with_shared_network(spec: SandboxSpec, files: Sequence[Path]) -> SandboxSpec:
    """Give one network stack to the services that choose no network, as Harbor does to restrict them.

    So a task written for that finds its sidecars on localhost. Their names resolve too.
    """
    assert spec.compose
    group = await read_group(spec)
    named, chosen = {MAIN_SERVICE_NAME}, set()
    for file in files:
        for name, service in ((yaml.safe_load(file.read_bytes()) or {}).get("services") or {}).items():
            named.add(name)
            if {"networks", "network_mode"} & set(service or ()):
                chosen.add(name)
    # To join a service's stack is to depend on it, so the first to start must hold it.
    order = TopologicalSorter({name: service.depends_on for name, service in group.services.items()})
    sharing = [name for name in order.static_order() if name in named - chosen]
    if len(sharing) < 2:
        return spec
    holder, *others = sharing
    services: dict[str, Any] = {name: {"network_mode": f"service:{holder}"} for name in others}
    services[holder] = {"networks": {"default": {"aliases": others}}}
    documents = (*(spec.compose.documents or ()), {"services": services})
    return spec.model_copy(update={"compose": spec.compose.model_copy(update={"documents": documents})})
