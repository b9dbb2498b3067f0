"""`DevContainer`: a `devcontainer.json` that has been found and read, and its translation to Compose."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.sandbox.compose.project import Project, trust_option
from harness.sandbox.compose.source import Compose, DevContainerError
from harness.sandbox.devcontainer import docker_options
from harness.sandbox.devcontainer.config import Config, Metadata, merged, parse
from harness.sandbox.devcontainer.variables import Variables, map_strings
from harness.sandbox.spec import SandboxSpec

_PLACES = (".devcontainer/devcontainer.json", ".devcontainer.json", "devcontainer.json")
_VOLUME_NAME = re.compile(r"(\w[\w.-]*):/")


class DevContainer:
    """One `devcontainer.json`, with its variables filled in. Its methods block.

    Attributes:
        config: The file's properties.
        folder: Where commands start, if the file or the spec says.
        service: The name of the main service.
        not_followed: What the translations so far have had to leave out.

    Raises:
        DevContainerError: The file is missing or invalid.
    """

    def __init__(self, spec: SandboxSpec) -> None:
        compose = spec.compose
        assert compose
        assert compose.devcontainer
        self._spec, self._compose = spec, compose
        self.path = find_file(Path(compose.devcontainer))
        shared = compose.workspace and compose.workspace.source
        self.local_folder = Path(shared or _opened_folder(self.path)).resolve()
        host = {**(os.environ if spec.trust_environment else {}), **(compose.variables or {})}
        self.variables = Variables(self.local_folder, host)
        properties = parse(self.path)
        first = Config.of(self.variables.fill(properties), str(self.path))
        self.not_followed = [
            *first.not_followed(),
            *(f"build.{key}" for key in first.build.model_extra or ()),
        ]
        self.folder = first.workspace_folder or self._default_folder(first)
        self.variables.container_folder = self.folder or "/"
        self.config = Config.of(self.variables.fill(properties), str(self.path))
        self.service = self._service_name()
        self.project = self._project()

    def as_spec(self, from_image: Sequence[Metadata] = ()) -> SandboxSpec:
        """The caller's spec, with Compose files and a document that say the same as this file.

        It lacks `remoteEnv`, the ports and the lifecycle commands, for which Compose has no keys.
        """
        config, given = self.config, self._compose
        properties = merged([*from_image, config])
        service = self._service_keys(properties)
        volumes = {name: None for name in map(_volume_name, service["volumes"]) if name}
        document = {"services": {self.service: service}, "volumes": volumes}
        files = [self._compose_file(name) for name in config.docker_compose_file]
        chosen = config.run_services
        compose = Compose(
            **dict(given)
            | {
                "files": (*files, *given.files),
                "documents": (map_strings(document, _escaped), *(given.documents or ())),
                "directory": given.directory or (None if files else self.local_folder),
                "project": self.project.root,
                "only": given.only or (() if chosen is None else (self.service, *chosen)),
            }
        )
        return SandboxSpec.of(
            self._spec,
            compose=compose,
            service=self.service,
            user=self._spec.user or properties.remote_user or None,
            workdir=self._spec.workdir or self.folder,
        )

    def _default_folder(self, config: Config) -> str | None:
        if config.docker_compose_file:
            return self._spec.workdir
        mount = docker_options.mount_entry(config.workspace_mount or "", [])
        return mount.get("target") or self._spec.workdir or f"/workspaces/{self.local_folder.name}"

    def _service_name(self) -> str:
        config = self.config
        if not config.docker_compose_file:
            if not (config.image or config.build.dockerfile or config.docker_file or self._spec.image):
                raise DevContainerError(f"{self.path} has no image, build.dockerfile or dockerComposeFile.")
            return self._spec.service or "main"
        if not (name := self._spec.service or config.service):
            raise DevContainerError(f"{self.path} has a dockerComposeFile, but names no service.")
        return name

    def _project(self) -> Project:
        around = Compose(documents=({},), directory=_opened_folder(self.path), project=self._compose.project)
        return Project.of(around.model_copy(update={"workspace": self._compose.workspace}), False)

    def _compose_file(self, name: str) -> str:
        path = self._beside(name)
        if not (self._spec.trust_environment or self.project.holds(path)):
            raise DevContainerError(
                f"dockerComposeFile: {path} is outside the project ({self.project.root}), "
                f"which needs {trust_option()}."
            )
        return path

    def _beside(self, name: str) -> str:
        return os.path.normpath(self.path.parent / name)

    def _service_keys(self, properties: Metadata) -> dict[str, Any]:
        config, is_composed = self.config, bool(self.config.docker_compose_file)
        if is_composed:
            unused = ("image", "build", "docker_file", "run_args", "workspace_mount")
            self.not_followed += (
                f"{Config.model_fields[name].alias} beside dockerComposeFile"
                for name in unused
                if name in config.model_fields_set
            )
        keys = {} if is_composed else self._container_keys()
        mounts = [*keys.pop("mounts", ()), *properties.mounts]
        entries = [docker_options.mount_entry(mount, self.not_followed) for mount in mounts]
        keys["volumes"] = [*keys.get("volumes", ()), *{e.get("target"): e for e in entries}.values()]
        keys["environment"] = properties.container_env | docker_options.pairs(keys.get("environment", ()))
        for key, values in (("cap_add", properties.cap_add), ("security_opt", properties.security_opt)):
            keys[key] = list(dict.fromkeys([*values, *keys.get(key, ())]))
        if properties.privileged:
            keys["privileged"] = True
        if properties.container_user:
            keys.setdefault("user", properties.container_user)
        if not is_composed if properties.override_command is None else properties.override_command:
            # A health check would test the command that no longer runs.
            keys |= {"entrypoint": [], "command": ["sleep", "infinity"], "healthcheck": {"disable": True}}
        return keys

    def _container_keys(self) -> dict[str, Any]:
        """The keys that an image or a Dockerfile needs, and a Compose file has of its own."""
        config = self.config
        keys = docker_options.run_keys(config.run_args, self.not_followed)
        if dockerfile := config.build.dockerfile or config.docker_file:
            build = docker_options.build_keys(config.build.options, self.not_followed)
            keys |= {"platform": build.pop("platform")} if "platform" in build else {}
            build |= {"target": config.build.target} if config.build.target else {}
            keys["build"] = build | {
                "dockerfile": self._beside(dockerfile),
                "context": self._beside(config.build.context or config.context or "."),
                "args": config.build.args | docker_options.pairs(build.get("args", ())),
            }
        else:
            keys["image"] = config.image or self._spec.image
        mount: str | dict[str, str] | None = config.workspace_mount
        if mount is None:
            usual, folder = f"/workspaces/{self.local_folder.name}", posixpath.normpath(self.folder or "")
            target = usual if folder.startswith(f"{usual}/") else folder
            mount = {"type": "bind", "source": str(self.local_folder), "target": target}
        return keys | {"mounts": [*filter(None, [mount]), *keys.get("mounts", ())]}


def find_file(path: Path) -> Path:
    """The file itself, or the one that a project's directory has. Raises DevContainerError."""
    if not path.is_dir():
        return path
    found = [path / name for name in _PLACES if (path / name).is_file()][:1]
    match found or sorted(path.glob(".devcontainer/*/devcontainer.json")):
        case [only]:
            return only
        case []:
            raise DevContainerError(f"There is no devcontainer.json in {path}.")
        case several:
            raise DevContainerError(f"Name one of these dev containers: {', '.join(map(str, several))}.")


def _opened_folder(path: Path) -> Path:
    """The directory that an editor would have open: the one with `.devcontainer` in it, else the file's."""
    return next((each.parent for each in path.parents[:2] if each.name == ".devcontainer"), path.parent)


def _volume_name(entry: str | dict[str, Any]) -> str | None:
    if isinstance(entry, str):
        return match[1] if (match := _VOLUME_NAME.match(entry)) else None
    return entry.get("source") if entry["type"] == "volume" else None


def _escaped(text: str) -> str:
    return text.replace("$", "$$")
