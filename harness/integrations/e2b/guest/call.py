"""`GuestCall`: the sandbox and the user that one admitted request is for."""

import posixpath
from dataclasses import dataclass

from harness.integrations.e2b.hosted import HostedSandbox
from harness.sandbox import Sandbox


@dataclass(frozen=True, slots=True)
class GuestCall:
    """What a handler knows of its request, besides the message."""

    hosted: HostedSandbox
    box: Sandbox
    user: str
    timeout: float | None = None
    """The seconds that the client will wait, if it has said."""

    async def path(self, given: str) -> str:
        """Make a path absolute. A relative one starts at the user's home, and none means the workdir."""
        home = await self.hosted.home(self.user)
        given = given or self.hosted.record.plan.profile.workdir or ""
        if given == "~" or given.startswith("~/"):
            given = f".{given[1:]}"
        return posixpath.normpath(posixpath.join(home, given))
