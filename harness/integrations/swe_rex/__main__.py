"""SWE-agent's command line, with the deployment type `farhand` added."""

from importlib import import_module

from swerex.deployment import config

from harness.integrations.swe_rex import FarhandDeploymentConfig


def main() -> None:
    """Add the type to SWE-ReX's closed list, before SWE-agent builds its own settings from that."""
    config.DeploymentConfig |= FarhandDeploymentConfig
    import_module("sweagent.run.run").main()


if __name__ == "__main__":
    main()
