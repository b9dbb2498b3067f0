"""Harbor's `BaseEnvironment`, on one Farhand sandbox. It follows what Harbor's Docker environment does."""

from functools import partial
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode, ServiceVolumeConfig
from pydantic import Field, JsonValue

from harness.errors import UsageError
from harness.images import ImageError, resolve
from harness.integrations.harbor.streaming import run_streamed
from harness.sandbox import Mount, Sandbox, SandboxSpec
from harness.sandbox.commands import LARGEST_MAX_OUTPUT
from harness.sandbox.engines.docker.build import with_built_image
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.main_plan import with_idle_command
from harness.sandbox.spec import MIB, RouteName

_ROOT = "0"
"""Harbor moves files as `docker cp` does, whoever the commands run as."""
_KEEP_ALIVE = ("sh", "-c", "sleep infinity")


class FarhandEnvironmentOptions(EnvironmentOptions):
    """The options that Harbor's configuration may give `FarhandEnvironment`."""

    engine: str = Field("docker", description="docker or kubernetes. Only docker builds Dockerfiles.")
    engine_options: dict[str, JsonValue] = Field({}, description="Settings of that engine.")
    route: RouteName = Field("auto", description="How the host reaches the sandbox.")
    runtime: str | None = Field(None, description="An OCI runtime, such as runsc.")
    labels: dict[str, str] = Field({}, description="Set on each sandbox.")
    as_docker: bool = Field(True, description="False: fewer privileges, and no entrypoint or health check.")
    keep_containers: bool = Field(False, description="Stop each sandbox after its trial, but keep it.")


class FarhandEnvironment(BaseEnvironment):
    """A Harbor environment that is one Farhand sandbox."""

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

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise UsageError(
                f"A farhand environment is one container, and cannot follow the {COMPOSE_FILE_NAME} "
                f"of {self.environment_name}. Run that task with --env docker."
            )
        image = self.task_env_config.docker_image
        require_agent_environment_definition(self.environment_dir, docker_image=image)

    # ---- Life ----

    async def start(self, force_build: bool) -> None:
        try:
            spec = await self._with_image(self._spec(), force_build)
            image = await _image_config(spec)
            # With no folder named anywhere, Docker starts in /, and Farhand would in /workspace.
            unnamed = "/" if image is not None and not image.get("WorkingDir") else None
            # Named, since in the tight profile commands would otherwise run as the owner of a mount.
            user = None if image is None or not spec.mounts else image.get("User") or _ROOT
            spec = SandboxSpec.of(spec, workdir=spec.workdir or unnamed, user=user)
            self._box = await Sandbox.create(with_idle_command(spec, _KEEP_ALIVE))
        except ImageError as error:
            raise SandboxBuildFailedError(str(error)) from error
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """As with Docker, only `keep_containers` keeps it: to that environment, `delete` speaks of images."""
        if self._box is not None:
            await self._box.stop()

    def _spec(self) -> SandboxSpec:
        options, task = self.options, self.task_env_config
        memory = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        return SandboxSpec(
            **options.model_dump(include={"engine", "engine_options", "route", "runtime", "as_docker"}),
            image=task.docker_image,
            workdir=task.workdir,
            env=self._startup_env(),
            mounts=[_mount(mount) for mount in self._host_mounts],
            memory=memory and memory * MIB,
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            network="open" if self._network_is_public else "none",
            allow_hosts=self.network_policy.allowed_hosts,
            labels={**options.labels, "farhand.host": "harbor"},
            keep=options.keep_containers,
        )

    async def _with_image(self, spec: SandboxSpec, force_build: bool) -> SandboxSpec:
        folder = self.environment_dir
        if should_use_prebuilt_docker_image(folder, docker_image=spec.image, force_build=force_build):
            return spec
        return await with_built_image(spec, folder / DOCKERFILE_NAME)

    # ---- Commands and files ----

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        report = self._output_callback()
        run = partial(run_streamed, self.box, report=report) if report else partial(self.box.run)
        done = await run(
            command,
            cwd=cwd,
            env=self._merge_env(env),
            user=None if user is None else str(user),
            timeout=timeout_sec or None,
            max_output=LARGEST_MAX_OUTPUT,
        )
        await self.box.main.check()
        stdout, stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if done.spawn_errno is not None:
            stderr = f"{done.spawn_error}\n"
        if done.timed_out:
            # Harbor would take a TimeoutError for the end of the whole phase's time.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=stdout or None, stderr=stderr or None, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.box.upload(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.box.upload(source_dir, target_dir, user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.box.download(source_path, target_path, user=_ROOT)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.box.download(source_dir, target_dir, user=_ROOT)


async def _image_config(spec: SandboxSpec) -> dict[str, Any] | None:
    """None on an engine that does not tell."""
    if not (docker := find_docker(spec.engine, spec.engine_options)):
        return None
    image = await docker.daemon.call_without_timeout(resolve, spec.image)
    return dict(image.config)


def _mount(mount: ServiceVolumeConfig) -> Mount:
    if mount["type"] != "bind":
        raise UsageError(f"A farhand environment has only bind mounts, and {mount['target']} is not one.")
    return Mount(mount["source"], mount["target"], mount.get("read_only", False))
