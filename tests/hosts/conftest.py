import os
import tempfile

import docker
import pytest

_settings = tempfile.TemporaryDirectory()

# The hosts read these on import. With them, none calls home or touches the user's own folders.
os.environ |= {
    "HARBOR_TELEMETRY": "off",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HOME": _settings.name,
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_GLOBAL_CONFIG_DIR": _settings.name,
    "MSWEA_SILENT_STARTUP": "1",
    "XDG_DATA_HOME": _settings.name,
}


def pytest_unconfigure():
    _settings.cleanup()


@pytest.fixture(scope="session")
def engine():
    client = docker.from_env()
    yield client
    client.close()


@pytest.fixture
def own_containers(engine, own_labels):
    """`own_containers()` lists those that have `own_labels`. Any left at the end are removed."""

    def find():
        wanted = [f"{name}={value}" for name, value in own_labels.items()]
        return engine.containers.list(all=True, filters={"label": wanted}, ignore_removed=True)

    yield find
    for container in find():
        container.remove(force=True)
