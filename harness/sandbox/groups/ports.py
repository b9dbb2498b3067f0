"""Forwards the ports that a Compose file publishes, or that a dev container names."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.sandbox.groups.description import Group
from harness.sandbox.groups.members import Members

if TYPE_CHECKING:
    from harness.sandbox.ports import ForwardedPort

logger = logging.getLogger(__name__)


async def publish(members: Members, group: Group) -> None:
    """Forward the published ports, on the very numbers asked for. Each closes with its service's handle."""
    for name, service in group.services.items():
        for local_port, port in service.published:
            forwarded = await members.boxes[name].forward(port, local_port=local_port)
            logger.info("Port %d of the service %r is at %s", port, name, forwarded.url)


async def forward_and_tell(members: Members, tell: Callable[[str, ForwardedPort], None]) -> None:
    """Forward all the ports for someone who will hear where they are, so that any free number will do."""
    for name, box in members.boxes.items():
        for local_port, port in members.records[name].ports:
            try:
                forwarded = await box.forward(port, local_port=local_port)
            except UsageError:
                forwarded = await box.forward(port)
            tell(name, forwarded)
