"""One whole run of mini-swe-agent, in its own environment: `python -P THIS_FILE MODEL URL IMAGE TASK`.

It has its stock prompts. To be at its quickest it draws nothing, saves no trajectory, and starts no
login shell.
"""

import sys

import litellm.cost_calculator  # noqa: F401 (mini-swe-agent uses it, and litellm does not load it)
import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.litellm_model import LitellmModel


def main(model: str, url: str, image: str, task: str) -> None:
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
        llm = LitellmModel(model_name=f"openai/{model}", **config["model"])
        ending = DefaultAgent(llm, environment, cost_limit=0, **prompts).run(task)
    finally:
        environment.cleanup()
    sys.exit(ending["exit_status"] != "Submitted")


if __name__ == "__main__":
    main(*sys.argv[1:])
