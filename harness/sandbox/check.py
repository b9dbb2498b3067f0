"""Checks an image: starts a real sandbox from it, and reports what works there."""

import secrets
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, Unpack

from harness.errors import HarnessError, UsageError
from harness.sandbox.engine import capabilities_of
from harness.sandbox.errors import SandboxLostError, SandboxUnreachableError, StartError
from harness.sandbox.sandbox import Hooks, Sandbox
from harness.sandbox.spec import SandboxOptions, SandboxSpec

Status = Literal["works", "limited", "fails"]

_TIMEOUT = 20
_TOOLS = ("git", "python3", "pip", "rg", "grep", "sed", "find", "curl", "make")
_PICTURE = b"P6 2 1 255\n\xff\x00\x00\x00\x00\xff"
_CERTIFICATES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)


@dataclass(frozen=True, slots=True)
class Finding:
    """The outcome of checking one subject, such as the shell or /tmp."""

    subject: str
    status: Status
    """What is limited makes the model's work harder. What fails stops a session."""
    detail: str
    """May quote the image: untrusted text."""


@dataclass(frozen=True, slots=True)
class ImageReport:
    """All that `check` found."""

    findings: tuple[Finding, ...]

    @property
    def usable(self) -> bool:
        """Whether a session can work in the image, which is so if nothing fails."""
        return all(finding.status != "fails" for finding in self.findings)


async def check(
    image: str | SandboxSpec | None = None, *, hooks: Hooks | None = None, **options: Unpack[SandboxOptions]
) -> ImageReport:
    """Start a sandbox from an image, and test its files, shell, tools and certificates.

    The arguments are those of `Sandbox.create`.

    Returns:
        The findings. An image that does not start is a finding, not an error.

    Raises:
        UsageError: The spec has mounts, or its engine does not isolate.
        EngineError: The engine refused, or cannot be reached.
        ImageError: The image could not be pulled or built.
    """
    spec = SandboxSpec.of(image, **options)
    if spec.mounts or not capabilities_of(spec.engine).isolates:
        raise UsageError("A check writes files, so it takes neither mounts nor the host engine.")
    try:
        async with Sandbox.open(spec, hooks=hooks) as box:
            found = box.environment
            detail = f"{found.architecture}, as user {found.uid}:{found.gid}, by the {box.route} route"
            findings = [Finding("start", "works", detail)]
            probes = _FILE_PROBES | _SHELL_PROBES if found.shell else _FILE_PROBES | {"shell": _shell}
            findings += [await _try(subject, probe, box) for subject, probe in probes.items()]
    except (StartError, SandboxLostError, SandboxUnreachableError) as error:
        findings = [Finding("start", "fails", str(error))]
    return ImageReport(tuple(findings))


_Verdict = tuple[Status, str]
_Probe = Callable[[Sandbox], Awaitable[_Verdict]]


async def _try(subject: str, probe: _Probe, box: Sandbox) -> Finding:
    try:
        return Finding(subject, *await probe(box))
    except (HarnessError, OSError) as error:
        return Finding(subject, "fails", str(error))


async def _output(box: Sandbox, script: str) -> str:
    done = await box.run(script, timeout=_TIMEOUT)
    if done.timed_out:
        raise TimeoutError(f"A trivial command took over {_TIMEOUT} seconds.")
    return done.stdout[:4096].decode(errors="replace").strip()


async def _workspace(box: Sandbox) -> _Verdict:
    folder = box.environment.workdir
    path = f"{folder}/.farhand-check-{secrets.token_hex(4)}"
    await box.write_file(path, _PICTURE)
    if await box.read_file(path) != _PICTURE:
        return "fails", f"A file in {folder} did not read back as it was written."
    picture = await box.view_image(path)
    if (picture.width, picture.height) != (2, 1):
        return "fails", "A picture came back at the wrong size."
    return "works", f"files and pictures in {folder}"


async def _temporary_folder(box: Sandbox) -> _Verdict:
    try:
        await box.write_file(f"/tmp/.farhand-check-{secrets.token_hex(4)}", b"")
    except OSError as error:
        return "limited", f"/tmp cannot be written ({error.strerror}), which many programs need."
    return "works", "can be written"


async def _shell(box: Sandbox) -> _Verdict:
    shell = box.environment.shell
    if not shell:
        return "fails", "There is no bash or sh, so the model's Bash tool cannot work. An argv still runs."
    if await _output(box, "echo $((6 * 7))") != "42":
        return "fails", f"{shell} does not run scripts."
    if not await _output(box, 'echo "${BASH_VERSION-}"'):
        return "limited", f"There is no bash. Scripts run in {shell}, and the model is told so."
    return "works", shell


async def _tools(box: Sandbox) -> _Verdict:
    script = f'for t in {shlex.join(_TOOLS)}; do command -v "$t" >/dev/null && echo "$t"; done'
    present = (await _output(box, script)).split()
    if missing := [tool for tool in _TOOLS if tool not in present]:
        return "limited", f"Models often reach for these, which are missing: {', '.join(missing)}."
    return "works", ", ".join(_TOOLS)


async def _certificates(box: Sandbox) -> _Verdict:
    paths = f'"${{SSL_CERT_FILE-}}" {shlex.join(_CERTIFICATES)}'
    if path := await _output(box, f'for f in {paths}; do [ -s "$f" ] && echo "$f" && break; done'):
        return "works", path
    return "limited", "There are no CA certificates in the usual places, so HTTPS to allowed hosts may fail."


_FILE_PROBES: dict[str, _Probe] = {"workspace": _workspace, "/tmp": _temporary_folder}
_SHELL_PROBES: dict[str, _Probe] = {"shell": _shell, "tools": _tools, "certificates": _certificates}
