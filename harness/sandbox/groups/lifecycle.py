"""Starts a group, or attaches to one, on any engine.

All containers boot at once with their entrypoints held, whatever `depends_on` says. Files are copied in, and
only then do the entrypoints run, in order. So a chain of dependencies costs one boot, not one for each link.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from harness.concurrency import to_completion
from harness.errors import UsageError
from harness.sandbox.engine import Engine, Instance, OnProgress
from harness.sandbox.errors import (
    ArchitectureError,
    EngineError,
    EngineUnavailableError,
    SandboxLostError,
    ServiceError,
    StartError,
)
from harness.sandbox.groups.copies import put_copies
from harness.sandbox.groups.description import Group, Service
from harness.sandbox.groups.engine import GroupEngine
from harness.sandbox.groups.members import Members
from harness.sandbox.ticket import ServiceRecord, Ticket
from harness.text import harmless
from sandbox_agent.shared.tasks import together

if TYPE_CHECKING:
    from harness.sandbox.sandbox import Sandbox

logger = logging.getLogger(__name__)


async def start_group(
    ticket: Ticket,
    engine: Engine,
    progress: OnProgress | None,
    boot: Callable[[Ticket, Instance], Awaitable[Sandbox]],
) -> Members:
    """Start the group that a ticket's spec names. After a failure, the caller removes it from the engine.

    Args:
        ticket: The new group's ticket.
        engine: Where it runs.
        progress: Called from a worker thread while something is fetched or built.
        boot: Starts one instance, and connects to it.
    """
    from harness.sandbox.compose.read import read_group

    if not isinstance(engine, GroupEngine):
        raise UsageError(f"The {ticket.spec.engine} engine cannot run the services of a Compose file.")
    group = await read_group(ticket.spec, progress)
    members = Members(group.main, {name: _record(service) for name, service in group.services.items()})
    ticket = members.recorded_in(ticket)
    tickets = {name: ticket.for_service(name) for name in group.services}
    instances = await engine.make_group(group, {name: each.id for name, each in tickets.items()}, progress)

    async def boot_one(name: str) -> Sandbox:
        try:
            return await boot(tickets[name], instances[name])
        except (StartError, EngineError) as error:
            if isinstance(error, ArchitectureError | EngineUnavailableError):
                raise
            raise ServiceError(name, str(error)) from error

    async def furnish(name: str) -> None:
        box, service = members.boxes[name], group.services[name]
        try:
            await put_copies(box, service.copies)
        except OSError as error:
            raise ServiceError(name, f"A file could not be copied into it: {error}.") from error

    async def after_start(name: str) -> None:
        for hook in group.services[name].post_start:
            done = await members.boxes[name].run(
                hook.command, user=hook.user, cwd=hook.workdir, env=hook.env, merge_output=True
            )
            if done.exit_code:
                output = harmless(done.stdout[-4000:].decode(errors="replace"))
                raise ServiceError(name, f"Its post_start failed with status {done.exit_code}:\n{output}")

    try:
        await members.connect(boot_one)
        await together(*map(furnish, group.services))
        await members.run_entrypoints(after_start)
        await _publish(members, group)
    except BaseException:
        await to_completion(members.detach_all())
        raise
    return members


async def attach_group(
    ticket: Ticket, attach: Callable[[Ticket], Awaitable[Sandbox]], restart: bool
) -> Members:
    """Connect to every service of a group, and run the entrypoints again if it has been restarted.

    A companion that is gone, or fails now, is only a warning, so that the group's files stay within reach.
    """
    members = Members(ticket.main, ticket.services)
    lost: dict[str, SandboxLostError] = {}

    async def attach_one(name: str) -> Sandbox | None:
        try:
            return await attach(ticket.for_service(name))
        except SandboxLostError as error:
            if name == ticket.main:
                raise
            lost[name] = error
            return None

    try:
        await members.connect(attach_one)
        for name, error in lost.items():
            logger.warning("The service %r is gone. %s", name, error)
        if restart and members.records != ticket.services:
            await members.rerun_entrypoints()
    except BaseException:
        await to_completion(members.detach_all())
        raise
    return members


async def _publish(members: Members, group: Group) -> None:
    """Forward the published ports. Each closes with its service's handle."""
    for name, service in group.services.items():
        for local_port, port in service.published:
            forwarded = await members.boxes[name].forward(port, local_port=local_port)
            logger.info("Port %d of the service %r is at %s", port, name, forwarded.url)


def _record(service: Service) -> ServiceRecord:
    return ServiceRecord(
        depends_on=service.depends_on,
        network_of=service.network_of,
        has_proxy=service.spec.has_proxy,
    )
