"""Keeps the logs of a session's services while its sandbox is stopped, since they end with it."""

import asyncio
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.agent.settings import Settings
from harness.concurrency import finish_in_thread
from harness.errors import HarnessError
from harness.home import session_folder
from harness.sandbox.logs import ServiceLog, read_logs
from harness.workspace.store.layout import replace_file

if TYPE_CHECKING:
    from harness.sandbox import Sandbox

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0


async def save(settings: Settings, box: "Sandbox") -> None:
    """Store the logs of a sandbox that is about to stop, if it has services. A failure is not raised."""
    if box.services or settings.start:
        try:
            logs = await asyncio.wait_for(read_logs(box), _PATIENCE_SECONDS)
            _file(settings).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            await finish_in_thread(replace_file, _file(settings), json.dumps(logs).encode())
        except (HarnessError, OSError) as error:
            logger.info("The services' logs were not saved: %r", error)


def forget(settings: Settings) -> None:
    """Delete them, once a running sandbox has newer ones."""
    with suppress(OSError):
        _file(settings).unlink()


def load(settings: Settings) -> list[ServiceLog] | None:
    """Return them, or None if the sandbox must be asked. It blocks."""
    try:
        return [ServiceLog(*each) for each in json.loads(_file(settings).read_bytes())]
    except (OSError, ValueError):
        return None


def _file(settings: Settings) -> Path:
    return session_folder(settings.folder_name) / "logs.json"
