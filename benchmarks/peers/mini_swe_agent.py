"""One run of mini-swe-agent, in its own environment: `python -P THIS_FILE PROVIDER/MODEL IMAGE TASK URL`.

It has its stock prompts. To be at its quickest it draws nothing, saves no trajectory, and starts no
login shell.
"""

import sys

import litellm.cost_calculator  # noqa: F401 (mini-swe-agent uses it, and litellm does not load it)
import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models import get_model


def main(model: str, image: str, task: str, url: str) -> None:
    config = yaml.safe_load((package_dir / "config" / "mini.yaml").read_text())
    config["model"]["model_kwargs"]["api_base"] = url
    environment = DockerEnvironment(
        image=image,
        interpreter=["bash", "-c"],
        run_args=["--rm", "--network=none", "--stop-timeout=0"],
        **config["environment"],
    )
    try:
        prompts = {name: config["agent"][name] for name in ("system_template", "instance_template")}
        llm = get_model(model, config["model"])  # It switches the cache marks on for Anthropic's models.
        ending = DefaultAgent(llm, environment, cost_limit=0, **prompts).run(task)
    finally:
        environment.cleanup()
    sys.exit(ending["exit_status"] != "Submitted")


if __name__ == "__main__":
    main(*sys.argv[1:])
