"""Describes what a fork copies, and how its copies start. No I/O."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.sandbox.fields import StrictModel
from harness.sandbox.spec import SandboxSpec
from harness.text import one_line
from sandbox_agent.wire import sandbox_pb2 as wire

if TYPE_CHECKING:
    from harness.sandbox.groups.description import Group

ALONE = ""
"""Stands for the service's name in a sandbox that is no group."""
_NAMED_OMISSIONS = 200
_PATH_BYTES = 4096


class NotCopied(StrictModel):
    """Something that a copy lacks. Its text comes from a sandbox, and is untrusted."""

    path: str
    """The entry, which the copy may have without some property. Empty for a count of further ones."""
    reason: str
    service: str | None = None
    """Where it is, in a group."""

    @classmethod
    def listed(cls, omissions: wire.Omissions, service: str) -> list[NotCopied]:
        """Read an agent's report."""
        named = omissions.first[:_NAMED_OMISSIONS]
        found = [(os.fsdecode(each.path[:_PATH_BYTES]), one_line(each.reason)) for each in named]
        if omissions.total > len(named):
            found.append(("", f"{omissions.total - len(named):,} more are not named"))
        return [cls(path=path, reason=reason, service=service or None) for path, reason in found]


class ServicePlan(StrictModel):
    """What is copied of one sandbox. All of it comes from the engine, and none from the sandbox."""

    image_id: str | None = None
    volumes: tuple[str, ...] = ()
    copied_elsewhere: tuple[str, ...] = ()
    workdir_only: bool = False

    @property
    def scope(self) -> wire.ForkScope:
        """The same in the protocol's terms."""
        return wire.ForkScope(
            volumes=self.volumes, copied_elsewhere=self.copied_elsewhere, workdir_only=self.workdir_only
        )


ForkPlan = Mapping[str, ServicePlan]
"""By the name of each service."""


@dataclass(frozen=True, slots=True)
class CopyStart:
    """How the start of a copy differs from that of its parent."""

    plan: ForkPlan
    by_id: bool
    """Ask for images by their ids, since a name may have moved."""
    group: Group | None = None
    """The parent's. None: the Compose files are read again."""

    def pinned(self, spec: SandboxSpec, service: str = ALONE) -> SandboxSpec:
        """The spec to give to the engine."""
        self._require_services({service} if service == ALONE else set(self.plan))
        image = self.plan[service].image_id
        return spec.model_copy(update={"image": image}) if self.by_id and image else spec

    def adapted(self, group: Group) -> Group:
        """The group to start. It needs no files from the host and no set-up, since the parent had those."""
        self._require_services(set(group.services))
        services = {}
        for name, service in group.services.items():
            spec = self.pinned(service.spec, name)
            as_is = {} if spec is service.spec else {"build": None, "pull": "missing"}
            services[name] = service.model_copy(update={"spec": spec, "copies": (), **as_is})
        return group.model_copy(update={"services": services, "setup": {}})

    def _require_services(self, names: set[str]) -> None:
        if names != self.plan.keys():
            raise UsageError("The settings no longer name the services of the sandbox that is forked.")
