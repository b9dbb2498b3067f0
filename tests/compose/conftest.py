import pytest
import yaml

from tests import foreign_images


@pytest.fixture(scope="session")
def busybox():
    return foreign_images.busybox()


@pytest.fixture
def write(tmp_path, busybox):
    """Writes a Compose file into a project of its own, and returns its path. A service's image is busybox."""

    def write(services, files=None, name="compose.yaml", **top):
        folder = tmp_path / "project"
        services = {name: {"image": busybox, **service} for name, service in services.items()}
        for path, text in {**(files or {}), name: yaml.safe_dump({"services": services, **top})}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        return folder / name

    return write
