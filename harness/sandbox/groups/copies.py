"""Puts the copies of bound files, secrets and configs into a service, through its agent."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.images.definition import PYTHON
from harness.sandbox.groups.description import FileCopy
from harness.sandbox.transfer.folders import send_archive
from sandbox_agent.shared.files import packing, reading, worker
from sandbox_agent.shared.files.listing import walk

if TYPE_CHECKING:
    from harness.sandbox.sandbox import Sandbox

logger = logging.getLogger(__name__)

_ROOT = "0:0"
_CHOWN = """\
import os, sys
user, group, *tops = sys.argv[1:]
for top in tops:
    below = (os.path.join(at, name) for at, folders, files in os.walk(top) for name in folders + files)
    for path in (top, *below):
        os.lchown(path, int(user), int(group))
"""
"""Run by the agent's own Python, since an image may have no `chown`."""


async def put_copies(box: Sandbox, copies: Sequence[FileCopy]) -> None:
    """Write the copies as root, in order, and then give each to its owner. Raises OSError."""
    owned: dict[tuple[int, int], list[str]] = {}
    for copy in copies:
        await _put(box, copy)
        owned.setdefault(copy.owner or (box.environment.uid, box.environment.gid), []).append(copy.target)
    owned.pop((0, 0), None)
    for (user, group), targets in owned.items():
        done = await box.run([*PYTHON, "-c", _CHOWN, str(user), str(group), *targets], user=_ROOT, cwd="/")
        if done.exit_code:
            logger.warning("Copies still belong to root, as with cap_drop: %s", ", ".join(targets))


async def _put(box: Sandbox, copy: FileCopy) -> None:
    if copy.source is None:
        await box.write_file(copy.target, copy.content, mode=copy.mode, user=_ROOT)
    elif not copy.is_directory:
        async with worker.producing(reading.read_chunks(copy.source)) as chunks:
            await box.write_file(copy.target, chunks, mode=copy.mode, user=_ROOT)
    else:
        left_out = set(map(os.fsencode, copy.exclude))
        members = (path for path, _ in walk(bytes(Path(copy.source)), left_out) if path not in left_out)
        async with worker.producing(packing.pack_members(copy.source, members)) as chunks:
            await send_archive(box, chunks, copy.target, user=_ROOT)
