"""Validates messages from a sandbox's agent, which commands that ran there may have taken over."""

from harness.proxy.errors import ProtocolError
from harness.text import printable
from sandbox_agent.manager import PROTOCOL_VERSION
from sandbox_agent.shared.failure import MAX_MESSAGE_CHARACTERS
from sandbox_agent.shared.pictures import picture_problem
from sandbox_agent.shared.resources import (
    MAX_READ_BYTES,
    MAX_SCREEN_CHARACTERS,
    MAX_TERMINAL_SIDE,
    is_valid_name,
    is_valid_size,
    read_offsets,
)
from sandbox_agent.wire import sandbox_pb2 as wire

_PATH_CHARACTERS = 4096
_WELCOME_BYTES = 32 << 10
_ERRNOS = range(4096)
_RESULT_KINDS = {
    "command": "command",
    "view_image": "picture",
    "read_file": "file",
    "list_ports": "ports",
    "stat_path": "status",
    "read_usage": "usage",
    "lifetime": "lifetime",
    "use_main": "main",
    "send_changes": "omissions",
    "apply_changes": "omissions",
    "read_variables": "variables",
    "list_resources": "resources",
    "open_shell": "resource",
    **dict.fromkeys(("open_process", "use_process", "close_resource", "drive_terminal"), "resource"),
}
_FILE_BYTES = 3 << 20


def excerpt(text: str | None) -> str:
    """The start of untrusted text, made safe to put in an error message."""
    return printable((text or "")[:300])


def validate_welcome(welcome: wire.Welcome) -> None:
    """Raise ProtocolError if the agent's greeting is malformed or of another protocol version."""
    if welcome.protocol_version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"The sandbox's agent speaks protocol version {welcome.protocol_version}, and this host "
            f"speaks {PROTOCOL_VERSION}. Use the release of Farhand that made the sandbox, or make a new one."
        )
    if not 0 < len(welcome.boot_id) <= 256 or welcome.ByteSize() > _WELCOME_BYTES:
        raise ProtocolError("The sandbox's agent sent a malformed greeting. Make a new sandbox.")


def validate_update(operation: wire.Operation, update: wire.Update) -> str | None:
    """Say what is wrong with an update, if anything. Text that is merely too long is cut, in place."""
    update.DiscardUnknownFields()
    if len(update.started.log_path) > _PATH_CHARACTERS:
        return "a log's path is too long"
    if update.output and not operation.HasField("command"):
        return "it has output, and is not a command"
    for output in update.output:
        if output.stream not in (wire.STREAM_STDOUT, wire.STREAM_STDERR) or output.offset >> 62:
            return "its output has no known stream, or an impossible offset"
    return _validate_result(operation, update.result) if update.HasField("result") else None


def _validate_result(operation: wire.Operation, result: wire.Result) -> str | None:
    kind = result.WhichOneof("kind")
    if kind == "failure":
        failure = result.failure
        failure.message = failure.message[:MAX_MESSAGE_CHARACTERS]
        known = failure.kind and failure.kind in wire.FailureKind.values() and failure.errno in _ERRNOS
        return None if known else "its failure is of no known kind"
    if kind != _RESULT_KINDS.get(operation.WhichOneof("kind") or "", "done"):
        return "its result is of the wrong kind"
    match kind:
        case "command" if not _is_valid_command(result.command):
            return "its result is not one that a process can have"
        case "main" if result.main.HasField("end") and not _is_valid_command(result.main.end):
            return "its result is not one that a process can have"
        case "picture" if problem := picture_problem(operation.view_image, result.picture):
            return f"its picture {problem}"
        case "file" if len(result.file.data) > (operation.read_file.max_bytes or _FILE_BYTES):
            return "it holds more of the file than was asked for"
        case "resource" if not _is_valid_resource(result.resource, read_offsets(operation.use_process)):
            return "it describes no resource that can exist, or holds output that was not asked for"
        case "resources" if not all(_is_valid_resource(each, {}) for each in result.resources.resources):
            return "it lists a resource that cannot exist"
    return None


def _is_valid_resource(resource: wire.Resource, offsets: dict[wire.Stream.ValueType, int]) -> bool:
    """`offsets` has the streams that were read, and from where."""
    for output in resource.output:
        least = offsets.pop(output.stream, 1 << 62)
        if not (least <= output.offset < 1 << 62 and 0 < len(output.data) <= MAX_READ_BYTES):
            return False
    return (
        is_valid_name(resource.ref.name)
        and len(resource.screen.text) <= MAX_SCREEN_CHARACTERS
        and (resource.kind != wire.RESOURCE_KIND_TERMINAL or is_valid_size(resource.terminal))
        and max(resource.terminal.columns, resource.terminal.rows) <= MAX_TERMINAL_SIDE
        and (not resource.HasField("end") or _is_valid_command(resource.end))
    )


def _is_valid_command(result: wire.CommandResult) -> bool:
    return (
        result.HasField("end")
        and 0 <= result.exit_code < 256
        and 0 <= result.signal < 128
        and result.spawn_errno in _ERRNOS
        and 0 <= result.duration_seconds < 1e10
        and not (result.stdout_bytes | result.stderr_bytes) >> 62
        and len(result.log_path) <= _PATH_CHARACTERS
        and len(result.spawn_path) <= 1 << 20
    )
