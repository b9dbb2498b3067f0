"""Harbor's own E2B environment, unmodified, against `farhand serve`."""

import os
from contextlib import closing

from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from tests import foreign_images
from tests.hosts.e2b.servers import Server
from tests.hosts.harbor.tasks import reward


async def test_the_oracle_solves_a_task_in_a_served_sandbox(tasks, tmp_path, monkeypatch):
    tasks.image = foreign_images.debian()
    with closing(Server(tmp_path / "state", "--allow-image", tasks.image, "--warm", "0")) as server:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        config = TrialConfig(
            task=TaskConfig(path=tasks.write()),
            trials_dir=tmp_path / "trials",
            agent=AgentConfig(name="oracle"),
            environment=EnvironmentConfig(type="e2b"),
        )
        trial = await Trial.create(config)
        result = await trial.run()
        assert (result.exception_info, reward(result)) == (None, 1)
        assert (trial.paths.artifacts_dir / "logs/artifacts/note").read_text() == "made\n"
        assert server.containers() == set()
