"""Writes tasks in Harbor's format, and runs them as Harbor does."""

from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from harness.images import resolve
from harness.integrations.harbor import FarhandEnvironment

ENVIRONMENT = "harness.integrations.harbor:FarhandEnvironment"
AGENT = "harness.integrations.harbor:FarhandAgent"
SOLUTION = "sort /app/words > /tmp/sorted"


class Tasks:
    def __init__(self, folder, engine, labels):
        self.folder = folder
        self.image = resolve(engine.api, None).name
        self.labels = labels

    def write(self, *, agent="", environment="", dockerfile="WORKDIR /app\nCOPY words .", check="true"):
        """A task whose reward is 1 if the words have been sorted, and `check` passes."""
        verdict = f'[ "$(cat /tmp/sorted)" = "$(printf "a\\nb")" ] && {{ {check}; }}'
        files = {
            "task.toml": f'[agent]\n{agent}\n[environment]\nnetwork_mode = "no-network"\n{environment}\n',
            "instruction.md": "Sort /app/words into /tmp/sorted.",
            "environment/Dockerfile": f"FROM {self.image}\n{dockerfile}\n",
            "environment/words": "b\na\n",
            "solution/solve.sh": f"#!/bin/bash\n{SOLUTION}\necho made > /logs/artifacts/note\n",
            "tests/test.sh": f"#!/bin/bash\n({verdict} && echo 1 || echo 0) >/logs/verifier/reward.txt",
        }
        for name, text in files.items():
            path = self.folder / "task" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return self.folder / "task"

    async def trial(self, task, *, options=(), environment=(), **agent):
        kwargs = {"labels": self.labels, **dict(options)}
        config = TrialConfig(
            task=TaskConfig(path=task),
            trials_dir=self.folder / "trials",
            agent=AgentConfig(**agent or {"name": "oracle"}),
            environment=EnvironmentConfig(import_path=ENVIRONMENT, kwargs=kwargs, **dict(environment)),
        )
        trial = await Trial.create(config)
        assert isinstance(trial.agent_environment, FarhandEnvironment)
        return trial


def reward(result):
    return result.verifier_result.rewards["reward"]
