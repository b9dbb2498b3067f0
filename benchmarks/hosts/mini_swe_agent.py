"""A command through mini-swe-agent's environments: Farhand's, and its own for Docker."""

import asyncio
import logging
import os
import tempfile

from benchmarks.hosts.timing import Side, compare, default_image


def main() -> None:
    from minisweagent import Environment
    from minisweagent.environments.docker import DockerEnvironment

    from harness.integrations.mini_swe_agent import MiniSweEnvironment

    def side(environment: Environment) -> Side:
        return lambda command: environment.execute({"command": command})["output"]

    logging.getLogger("minisweagent").setLevel(logging.WARNING)  # It logs to stdout.
    image = default_image()
    ours = MiniSweEnvironment(image=image)
    # At its best: by default it starts a login shell for each command.
    theirs = DockerEnvironment(image=image, interpreter=["bash", "-c"], run_args=["--rm", "--stop-timeout=0"])
    try:
        asyncio.run(
            compare("mini-swe-agent", "its DockerEnvironment", farhand=side(ours), docker=side(theirs))
        )
    finally:
        ours.cleanup()


if __name__ == "__main__":
    # On import, mini-swe-agent prints a greeting and makes a folder for its settings.
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MSWEA_SILENT_STARTUP": "1", "MSWEA_GLOBAL_CONFIG_DIR": folder}
        main()
