"""`Shell`, the handle on a lasting shell."""

import os
from collections.abc import Mapping
from typing import Self, TypedDict, Unpack

from harness.concurrency import to_completion
from harness.errors import UsageError
from harness.sandbox.commands import Completed, command_operation, set_input
from harness.sandbox.resources.client import ResourceClient
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.wire import sandbox_pb2 as wire


class ScriptOptions(TypedDict, total=False):
    """The keyword arguments that `Shell.run` shares with `Sandbox.run`. Each is optional."""

    timeout: float | None
    """Seconds from its start until the script is ended: 30 minutes unless given. None: never."""
    merge_output: bool
    """Send stderr to stdout, in the order written."""
    max_output: int
    """The bytes kept of each stream, half from its start and half from its end: 16 MiB unless given."""


class Shell:
    """One shell that runs script after script, from `Sandbox.shell`.

    Its directory, variables, functions, options and background jobs last from each script to the next.
    """

    def __init__(self, caller: OperationClient, client: ResourceClient, pid: int, is_named: bool) -> None:
        self._caller = caller
        self._client = client
        self._pid = pid
        self._is_named = is_named

    @classmethod
    async def _open(
        cls,
        caller: OperationClient,
        name: str | None,
        cwd: str | os.PathLike[str] | None,
        env: Mapping[str, str] | None,
        user: str | None,
    ) -> Self:
        checked = command_operation("", cwd=cwd, env=env, user=user)
        client = ResourceClient.unnamed(caller, "shell") if name is None else ResourceClient(caller, name)
        asked = wire.OpenShell(ref=client.ref, cwd=checked.command.cwd, env=checked.command.env)
        resource = (await client.open(wire.Operation(user=checked.user, open_shell=asked))).resource
        if resource.HasField("end"):
            await client.close()
            end = Completed.of(resource.end, OutputBuffer(0, 0), OutputBuffer(0, 0))
            raise UsageError(f"The shell could not start: {end.spawn_error or f'exit code {end.exit_code}'}.")
        client.ref.id = resource.ref.id  # It differs if the shell was running already.
        return cls(caller, client, resource.pid, name is not None)

    def __repr__(self) -> str:
        return f"<Shell {self.name!r}>"

    @property
    def name(self) -> str:
        """What `Sandbox.processes` lists it as, and `Sandbox.shell` finds it by."""
        return self._client.ref.name

    @property
    def pid(self) -> int:
        """The shell's process id in the sandbox."""
        return self._pid

    async def run(
        self,
        script: str,
        *,
        stdin: bytes | str | None = None,
        id: str | None = None,
        **options: Unpack[ScriptOptions],
    ) -> Completed:
        """Run a script to its end, after any that the shell was given earlier.

        A timeout, or cancelling the calling task, skips the rest of the script and kills the processes that
        it started. The shell lives on, with the background jobs of earlier scripts.

        Args:
            script: For the sandbox's shell: bash, or else sh.
            stdin: The script's whole input. Text is sent as UTF-8.
            id: As for `Sandbox.run`: a script with an id runs at most once, and each call gets its result.
            **options: `timeout`, `merge_output` and `max_output`: see `ScriptOptions`.

        Returns:
            The exit code and the output, which holds nothing of earlier scripts' background jobs. If the
            script ended the shell, as with `exit`, then `shell_exited` is set.

        Raises:
            NoSuchResourceError: The shell has exited or was closed, or the sandbox restarted. Nothing ran.
        """
        if not isinstance(script, str) or not options.keys().isdisjoint(("cwd", "env", "user")):
            raise UsageError("A shell runs a string. Its cwd, env and user are set as it opens.")
        operation = command_operation(script, **options)
        operation.command.shell.CopyFrom(self._client.ref)
        source = set_input(operation, stdin, named=id is not None) if stdin else None
        call = self._caller.submit(operation, id)
        await call.finish(source)
        return Completed.of(self._caller.command_result(call), call.state.stdout, call.state.stderr)

    async def aclose(self) -> None:
        """Kill the shell and all that its scripts started, and forget it. It is safe to repeat."""
        await to_completion(self._client.close())

    async def _leave(self) -> None:
        if not self._is_named:
            await self.aclose()
