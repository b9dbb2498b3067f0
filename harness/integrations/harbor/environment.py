"""Harbor's `BaseEnvironment`, on a Farhand sandbox or group. It does as Harbor's Docker environment does."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    SandboxBuildFailedError,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker import write_resources_compose_file
from harbor.environments.docker.compose_env import (
    ComposeInfraEnvVars,
    legacy_log_mount_env_vars,
    merge_compose_env,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode, ServiceVolumeConfig
from pydantic import Field, JsonValue

from harness.errors import UsageError
from harness.images import ImageError, resolve
from harness.integrations.harbor.commands import end_processes, execute
from harness.integrations.harbor.compose import task_compose, with_shared_network
from harness.sandbox import Mount, Sandbox, SandboxSpec
from harness.sandbox.engines.docker.build import with_built_image
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.main_plan import with_idle_command
from harness.sandbox.spec import MIB, RouteName

_ROOT = "0"
"""Harbor moves files as `docker cp` does, whoever the commands run as."""
_KEEP_ALIVE = ("sh", "-c", "sleep infinity")
_SPEC_OPTIONS = {"engine", "engine_options", "route", "runtime", "as_docker", "trust_environment"}


class FarhandEnvironmentOptions(EnvironmentOptions):
    """The options that Harbor's configuration may give `FarhandEnvironment`."""

    engine: str = Field("docker", description="docker or kubernetes.")
    engine_options: dict[str, JsonValue] = Field({}, description="Settings of that engine.")
    route: RouteName = Field("auto", description="How the host reaches the sandbox.")
    runtime: str | None = Field(None, description="An OCI runtime, such as runsc.")
    labels: dict[str, str] = Field({}, description="Set on each sandbox.")
    as_docker: bool = Field(True, description="False: fewer privileges, and no entrypoint or health check.")
    trust_environment: bool = Field(
        False, description="A Compose file may use the host's files and variables."
    )
    keep_containers: bool = Field(False, description="Stop each sandbox after its trial, but keep it.")


class FarhandEnvironment(BaseEnvironment):
    """A Harbor environment that is one Farhand sandbox, with the task's sidecars beside it."""

    options_model = FarhandEnvironmentOptions
    options: FarhandEnvironmentOptions
    _box: Sandbox | None = None

    @property
    def box(self) -> Sandbox:
        """The sandbox itself."""
        if self._box is None:
            raise UsageError("The environment has not been started.")
        return self._box

    # ---- What it can do ----

    @staticmethod
    def type() -> str:
        return "farhand"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    def _validate_definition(self) -> None:
        if self._uses_compose and not self.options.as_docker:
            raise UsageError(f"{self.environment_name} has Compose services, which run only with as_docker.")
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    # ---- Life ----

    async def start(self, force_build: bool) -> None:
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = None
        try:
            with TemporaryDirectory() as scratch:
                spec = await (self._group(image, Path(scratch)) if self._uses_compose else self._alone(image))
                self._box = await Sandbox.create(spec)
        except ImageError as error:
            raise SandboxBuildFailedError(str(error)) from error
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """As with Docker, only `keep_containers` keeps it: to that environment, `delete` speaks of images."""
        if self._box is not None:
            await self._box.stop()

    async def stop_service(self, service: str) -> None:
        await end_processes(self._service(service))

    def _spec(self, **fields: Any) -> SandboxSpec:
        """The settings that a task has with or without Compose files, and `fields`."""
        options = self.options
        return SandboxSpec(
            **options.model_dump(include=_SPEC_OPTIONS),
            workdir=self.task_env_config.workdir,
            own_workdir=False,
            mounts=[_mount(mount) for mount in self._host_mounts],
            network="open" if self._network_is_public else "none",
            allow_hosts=self.network_policy.allowed_hosts,
            labels={**options.labels, "farhand.host": "harbor"},
            keep=options.keep_containers,
            **fields,
        )

    def _limits(self) -> tuple[float | None, int | None]:
        """Processors, and MiB of memory."""
        limit = ResourceMode.LIMIT
        return self._resource_limit_value("cpu", auto_mode=limit), self._resource_limit_value(
            "memory", auto_mode=limit
        )

    async def _alone(self, image: str | None) -> SandboxSpec:
        """The spec of a task with no Compose file. With no `image`, its Dockerfile is built."""
        cpus, memory = self._limits()
        spec = self._spec(image=image, env=self._startup_env(), cpus=cpus, memory=memory and memory * MIB)
        if not image:
            spec = await with_built_image(spec, self.environment_dir / DOCKERFILE_NAME)
        if spec.mounts and not spec.as_docker:
            # Or commands would run as the owner of a mount.
            spec = SandboxSpec.of(spec, user=await _image_user(spec))
        return with_idle_command(spec, _KEEP_ALIVE)

    async def _group(self, image: str | None, scratch: Path) -> SandboxSpec:
        """The spec of a task with Compose files. It is good while `scratch` lasts."""
        cpus, memory = self._limits()
        own = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(self.environment_dir.resolve()),
            prebuilt_image_name=image,
            cpus=self._effective_cpus,
            memory=f"{self._effective_memory_mb}M" if self._effective_memory_mb else None,
        ).to_env_dict() | legacy_log_mount_env_vars(self._host_mounts, host_value="source")
        compose = task_compose(
            self.environment_dir,
            self._compose_files,
            limits=write_resources_compose_file(
                scratch / "limits.json", cpu_limit=cpus, memory_limit_mb=memory
            ),
            is_prebuilt=bool(image),
            env=self._startup_env(),
            variables=merge_compose_env(user_env=self._startup_env(), infra_env=own, logger=self.logger),
        )
        spec = self._spec(compose=compose, service=MAIN_SERVICE_NAME)
        return spec if self._network_is_public else await with_shared_network(spec, self._compose_files)

    # ---- Commands and files ----

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        env, user, report = self._merge_env(env), self._resolve_user(user), self._output_callback()
        return await execute(self.box, command, report, cwd=cwd, env=env, timeout=timeout_sec, user=user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        # A sidecar has none of the task's own settings, and Harbor gives it sh.
        box, argv = self._service(service), ["sh", "-c", command]
        return await execute(
            box, argv, self._output_callback(), cwd=cwd, env=env, timeout=timeout_sec, user=user
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.box.upload(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.box.upload(source_dir, target_dir, user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        box = self.box if self.is_main_service(service) else self._service(service)
        await box.download(source_path, target_path, user=_ROOT)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    def _service(self, name: str | None) -> Sandbox:
        if name is None or name not in self.box.services:
            raise ServiceOperationsUnsupportedError(
                f"{self.environment_name} has no Compose service {name!r}."
            )
        return self.box.services[name]


async def _image_user(spec: SandboxSpec) -> str | None:
    """None on an engine that does not tell."""
    if not (docker := find_docker(spec.engine, spec.engine_options)):
        return None
    image = await docker.daemon.call_without_timeout(resolve, spec.image)
    return image.config.get("User") or _ROOT


def _mount(mount: ServiceVolumeConfig) -> Mount:
    if mount["type"] != "bind":
        raise UsageError(f"A farhand environment has only bind mounts, and {mount['target']} is not one.")
    return Mount(mount["source"], mount["target"], mount.get("read_only", False))
