"""A deepagents backend on a Farhand sandbox: `create_deep_agent(backend=FarhandSandbox(box))`."""

import errno

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from harness.errors import UsageError
from harness.sandbox import CommandOptions, Completed, SyncSandbox, TooLargeError
from harness.sandbox.commands import DEFAULT_TIMEOUT

_TIMED_OUT, _REFUSED = 124, 126
_FILE_ERRORS = (OSError, UsageError, TooLargeError)
_CODES: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.EINVAL: "invalid_path",
}


class FarhandSandbox(BaseSandbox):
    """A backend on a sandbox that the caller opens and closes.

    The file tools of deepagents are scripts of its own, which need `python3` in the image.
    """

    def __init__(self, box: SyncSandbox, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """`timeout` is for commands that name none."""
        self.box = box
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return _response(self.box.run(command, **self._options(timeout)))
        except UsageError as error:
            return ExecuteResponse(str(error), _REFUSED)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited one, which waits in a thread, this kills the command when it is cancelled."""
        try:
            return _response(await self.box.arun(command, **self._options(timeout)))
        except UsageError as error:
            return ExecuteResponse(str(error), _REFUSED)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _options(self, timeout: int | None) -> CommandOptions:
        """To deepagents, a timeout of zero means no limit."""
        return {"timeout": self._timeout if timeout is None else timeout or None, "merge_output": True}

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.box.write_file(_absolute(path), content)
        except _FILE_ERRORS as error:
            return FileUploadResponse(path, error=_code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.box.read_file(_absolute(path)))
        except _FILE_ERRORS as error:
            return FileDownloadResponse(path, error=_code(error))


def _response(done: Completed) -> ExecuteResponse:
    output = done.stdout.decode(errors="replace")
    if done.timed_out:
        return ExecuteResponse(f"{output}\n[Timed out, and was killed.]", _TIMED_OUT, done.truncated)
    return ExecuteResponse(output, done.exit_code, done.truncated)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise OSError(errno.EINVAL, "The paths of a deepagents backend are absolute.", path)
    return path


def _code(error: Exception) -> str:
    return _CODES.get(error.errno if isinstance(error, OSError) else None, str(error))
