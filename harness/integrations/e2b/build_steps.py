"""Carries out a template's steps in a sandbox, where they can reach no more than any command can."""

import codecs
import posixpath
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Unpack

from harness.concurrency import in_thread
from harness.integrations.e2b.bodies import gunzip
from harness.integrations.e2b.control.messages import BuildStep
from harness.integrations.e2b.errors import ApiError, unsupported
from harness.integrations.e2b.records import Profile
from harness.integrations.e2b.settings import MAX_UPLOAD_BYTES
from harness.integrations.e2b.startup import command_options, home_of
from harness.sandbox import CommandOptions, Sandbox
from harness.sandbox.transfer import send_archive

_MAX_UNPACKED_BYTES = 4 * MAX_UPLOAD_BYTES
_MAX_VALUE_BYTES = 128 << 10
_VARIABLE = re.compile(r"\$(\w+|\{\w+(:?[-+][\w./:$-]*)?\})", re.ASCII)
_MAKE_WORKDIR = '[ -d "$1" ] || { mkdir -p "$1" && chown "$2" "$1"; }'
_COPY = r"""
set -e
stage=$1 pattern=$2 target=$3 owner=$4 mode=$5
trap 'rm -rf "$stage"' EXIT
cd "$stage"
chown -hR "$owner" .
[ -z "$mode" ] || chmod -R "$mode" .
shopt -s dotglob globstar nullglob
IFS=
if [ -e "$pattern" ] || [ -L "$pattern" ]; then sources=("$pattern"); else sources=($pattern); fi
[ ${#sources[@]} -gt 0 ] || { echo "Nothing matches $pattern"; exit 1; }
folder() { [ -d "$1" ] || { mkdir -p "$1" && chown "$owner" "$1"; }; }
for source in "${sources[@]}"; do
  if [ -d "$source" ] && [ ! -L "$source" ]; then
    folder "$target"
    for entry in "./$source"/*; do cp -a "$entry" "$target/"; done
  elif [ ${#sources[@]} -gt 1 ] || [ -d "$target" ] || [ "${target%/}" != "$target" ]; then
    folder "$target"
    cp -a "./$source" "$target/"
  else
    folder "${target%/*}/"
    cp -a "./$source" "$target"
  fi
done
"""


class StepRunner:
    """Runs one build's steps in turn.

    Args:
        box: The sandbox that becomes the template.
        profile: That of the template which the build starts from.
        uploads: The archives that the client has sent, by their hash.
        log: Given each piece of the steps' output.

    Attributes:
        profile: The user, directory and variables after the steps so far.
    """

    def __init__(
        self, box: Sandbox, profile: Profile, uploads: Mapping[str, Path], log: Callable[[str], None]
    ) -> None:
        self._box = box
        self._uploads = uploads
        self._log = log
        self.profile = profile

    async def run(self, step: BuildStep) -> None:
        """Carry out a step. Raises ApiError if it is unknown or fails."""
        match step.type.upper(), step.args:
            case "RUN", [script, *user] if len(user) <= 1:
                profile = self.profile.model_copy(update={"user": user[0]}) if any(user) else self.profile
                await self._bash(script, **await command_options(self._box, profile))
            case "ENV" | "ARG", pairs if len(pairs) % 2 == 0:
                values = [await self._expand(value) for value in pairs[1::2]]
                self._set(env=self.profile.env | dict(zip(pairs[::2], values, strict=True)))
            case "USER", [user]:
                await home_of(self._box, user := await self._expand(user))
                self._set(user=user)
            case "WORKDIR", [path]:
                path = posixpath.normpath(await self._absolute(path))
                await self._bash(_MAKE_WORKDIR, path, _owner(self.profile.user))
                self._set(workdir=path)
            case "COPY", [source, target, *rest] if len(rest) <= 2:
                user, mode = [*rest, "", ""][:2]
                await self._copy(step.files_hash, source, target, user or self.profile.user, mode)
            case _:
                raise unsupported(f"the build step {step.type} with {len(step.args)} arguments")

    async def _copy(self, files_hash: str | None, source: str, target: str, user: str, mode: str) -> None:
        if not (archive := self._uploads.get(files_hash or "")):
            raise ApiError(400, f"The files for {source} were not uploaded")
        stage = f"/tmp/.copy-{secrets.token_hex(8)}"
        await send_archive(self._box, _tar_chunks(archive), stage)
        await self._bash(_COPY, stage, source, await self._absolute(target), _owner(user), mode)

    async def _absolute(self, path: str) -> str:
        here = self.profile.workdir or await home_of(self._box, self.profile.user)
        return posixpath.join(here, await self._expand(path))

    async def _expand(self, text: str) -> str:
        """Replace $NAME and ${NAME} as the sandbox's shell does. All else stays as it is."""
        values = {}
        for reference in {match[0] for match in _VARIABLE.finditer(text)}:
            done = await self._box.run(
                ["/bin/bash", "-c", f'printf %s "{reference}"'],
                env=self.profile.env,
                user=self.profile.user,
                max_output=2 * _MAX_VALUE_BYTES,
            )
            values[reference] = done.stdout.decode(errors="replace")
        size = len(text) + sum(len(values[match[0]]) for match in _VARIABLE.finditer(text))
        if size + sum(map(len, self.profile.env.values())) > _MAX_VALUE_BYTES:
            raise ApiError(400, f"A template's variables take at most {_MAX_VALUE_BYTES >> 10} KiB")
        return _VARIABLE.sub(lambda match: values[match[0]], text)

    async def _bash(self, script: str, *arguments: str, **options: Unpack[CommandOptions]) -> None:
        options["timeout"], options["merge_output"] = None, True
        decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
        async with self._box.start(["/bin/bash", "-c", script, "bash", *arguments], **options) as process:
            async for chunk in process.stdout:
                self._log(text := decoder.decode(chunk))
                tail = (tail + text)[-1000:]
            done = await process.wait()
        if done.exit_code:
            raise ApiError(400, f"It exited with status {done.exit_code}. {done.spawn_error or tail}".strip())

    def _set(self, **fields: object) -> None:
        self.profile = self.profile.model_copy(update=fields)


def _owner(user: str) -> str:
    """What `chown` takes for a user. A final colon stands for the user's own group."""
    return user if ":" in user else f"{user}:{user if user.isdecimal() else ''}"


async def _tar_chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:

        async def read() -> AsyncIterator[bytes]:
            while chunk := await in_thread(file.read, 256 << 10):
                yield chunk

        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        async for chunk in gunzip(read(), _MAX_UNPACKED_BYTES) if is_gzip else read():
            yield chunk
