"""The operations of a lasting shell: OpenShell, and a Command that names one."""

import os
from contextlib import suppress

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.command.runner import check_command, record_spawn_error
from sandbox_agent.operations.command.variables import start_up_files
from sandbox_agent.resources.registry import ResourceRegistry
from sandbox_agent.resources.shell.resource import ShellResource
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.wire import sandbox_pb2 as wire


async def open_shell(job: LocalJob, registry: ResourceRegistry) -> wire.Result:
    """Run an OpenShell operation."""
    asked, user, context = job.operation.open_shell, job.operation.user, registry.context
    command = wire.Command(script="", cwd=asked.cwd, env=asked.env)
    check_command(command, registry.commands.variables.shell)
    options = await registry.commands.spawn_options(command, user)
    home = dict(options.env)["HOME"]
    # On someone's own machine these files would bring back the keys that the host left out.
    files = start_up_files(home, registry.commands.variables.shell) if context.processes.is_init else []
    # A start-up file may end the shell, as with `exec zsh`. The second try does without them.
    for to_read in (files, []) if files else ([],):
        await context.processes.wait_to_spawn()
        with suppress(OperationFailedError):
            if not (running := registry.find(wire.ResourceRef(name=asked.ref.name), ShellResource)).ended:
                return wire.Result(resource=running.describe())
        registry.admit(asked.ref)
        if options.cwd == context.workdir and not os.path.isdir(options.cwd):
            context.make_workdir()
        try:
            shell = ShellResource(asked.ref, user, options, registry)
        except OSError as error:
            failed = wire.Resource(ref=asked.ref, kind=wire.RESOURCE_KIND_SHELL)
            record_spawn_error(failed.end, error)
            return wire.Result(resource=failed)
        registry.add(shell)
        await shell.start_up(to_read, may_add_to_path="PATH" not in asked.env)
        if not registry.find(asked.ref, ShellResource).ended:  # It raises if the shell was closed meanwhile.
            break
    return wire.Result(resource=shell.describe())


async def run_in_shell(job: LocalJob, registry: ResourceRegistry) -> wire.Result:
    """Run a Command that names a shell."""
    command = job.operation.command
    shell = registry.find(command.shell, ShellResource)
    if not command.HasField("script") or command.cwd or command.env or job.operation.user:
        problem = "A shell takes only a script, and has a directory, variables and a user of its own."
        raise OperationFailedError(wire.FAILURE_KIND_INVALID, problem)
    check_command(command, registry.commands.variables.shell)
    return await shell.run(job)
