"""A command through a Harbor environment: Farhand's, and Harbor's own Docker one.

That needs Docker Compose. Where Docker has none, conda-forge's is installed for this run alone.
"""

import asyncio
import os
import secrets
import subprocess
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.hosts.timing import Side, compare, default_image

CHECKOUT = Path(__file__).parents[2]


def provide_compose(folder: Path) -> None:
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return
    packages = CHECKOUT / ".cache/compose"
    subprocess.run([CHECKOUT / "scripts/conda-install", packages, "docker-compose"], check=True)
    (folder / "cli-plugins").mkdir()
    (folder / "cli-plugins/docker-compose").symlink_to(packages / "bin/docker-compose")
    os.environ["DOCKER_CONFIG"] = str(folder)


async def main(image: str, folder: Path) -> None:
    from harbor.environments.docker.docker import DockerEnvironment
    from harbor.models.task.config import EnvironmentConfig, NetworkMode, NetworkPolicy
    from harbor.models.trial.paths import TrialPaths

    from harness.integrations.harbor import FarhandEnvironment

    # Harbor's own way to take the network away needs an image from a registry.
    offline = folder / "offline.yaml"
    offline.write_text("services: {main: {network_mode: none}}")
    async with AsyncExitStack() as stack:

        async def side(kind, **settings) -> Side:
            environment = kind(
                environment_dir=Path(tempfile.mkdtemp(dir=folder)),
                environment_name="benchmark",
                session_id=f"benchmark-{secrets.token_hex(4)}",
                trial_paths=TrialPaths(Path(tempfile.mkdtemp(dir=folder))),
                task_env_config=EnvironmentConfig(docker_image=image),
                **settings,
            )
            # With `delete`, Harbor would ask Compose to remove images.
            stack.push_async_callback(environment.stop, delete=False)
            await environment.start(force_build=False)

            async def run(command: str) -> str:
                return (await environment.exec(command)).stdout

            return run

        no_network = NetworkPolicy(network_mode=NetworkMode.NO_NETWORK)
        await compare(
            "harbor",
            "DockerEnvironment",
            farhand=await side(FarhandEnvironment, network_policy=no_network),
            docker=await side(DockerEnvironment, extra_docker_compose=[offline]),
        )


if __name__ == "__main__":
    # Harbor reads these on import.
    os.environ |= {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with tempfile.TemporaryDirectory() as scratch:
        provide_compose(Path(scratch))
        asyncio.run(main(default_image(), Path(scratch)))
