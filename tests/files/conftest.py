import shutil
import tempfile
from pathlib import Path

import pytest

from sandbox_agent.server.boot import boot
from tests.files.boxes import LocalBox


@pytest.fixture
def inside():
    """The local agent's workdir. Unlike tmp_path, every user can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="farhand-test-")).resolve()
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
async def local(inside):
    async with boot(workdir=str(inside)) as (manager, _):
        yield LocalBox(manager)
