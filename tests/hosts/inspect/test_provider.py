"""What Inspect's own checks leave out."""

from contextlib import closing

import pytest
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from harness.errors import UsageError
from harness.integrations.inspect import InspectEnvironment
from harness.integrations.inspect.config import FarhandConfig, resolve
from harness.sandbox import Sandbox, SandboxSpec, remove_sandbox
from tests import foreign_images
from tests.cli.driving import Farhand


@pytest.fixture
def environment(box):
    return InspectEnvironment(box)


async def test_a_timeout_keeps_the_output_so_far(environment):
    with pytest.raises(SandboxTimeoutError) as raised:
        await environment.exec(["sh", "-c", "echo begun; sleep 60"], timeout=1)
    assert (raised.value.truncated_output, raised.value.reason) == ("begun\n", "command")


async def test_output_over_the_limit_is_never_returned_as_whole(environment):
    with override_max_exec_output_size(4):
        assert (await environment.exec(["printf", "1234"])).stdout == "1234"
        with pytest.raises(OutputLimitExceededError):
            await environment.exec(["printf", "12345"])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"cmd": ["absent"]}, "absent: No such"),
        ({"cmd": ["ls"], "cwd": "/absent"}, "/absent"),
        ({"cmd": ["echo", "\0"]}, "NUL"),
    ],
)
async def test_a_command_that_cannot_start_fails_with_the_reason(environment, call, reason):
    result = await environment.exec(**call)
    assert not result.success
    assert reason in result.stderr


async def test_a_file_is_not_read_as_somebody_else_when_the_user_is_unknown(environment):
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.read_file("/etc/passwd", user="stranger")


async def test_the_connection_is_a_shell_in_the_sandbox(environment, box, tmp_path):
    command = (await environment.connection(user="nobody")).command
    name = (await box.run("uname -n")).stdout.decode().strip()
    with closing(Farhand(tmp_path, program="/bin/sh")) as user:
        terminal = user.at_terminal("-c", command, FARHAND_HOME="", PATH="/usr/bin:/bin")
        terminal.type("echo $(id -un) on $(uname -n); exit\r")
        terminal.expect(f"nobody on {name}")
        assert terminal.wait() == 0


async def test_a_lost_sandbox_is_unavailable(new_box):
    environment = InspectEnvironment(await new_box())
    await remove_sandbox(environment.box.id)
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])
    with pytest.raises(SandboxUnavailableError):
        await environment.read_file("/etc/passwd")


async def test_a_compose_service_becomes_a_spec(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "from the host")
    (tmp_path / "compose.yaml").write_text("""
services:
  default:
    image: project:dev
    x-local: true
    x-default: true
    init: true
    command: ["tail", "-f", "/dev/null"]
    working_dir: /src
    user: nobody
    cpus: 1.5
    mem_limit: 0.5gb
    environment: [A=b=c, EMPTY=, PASSED, NOT_SET_ANYWHERE]
""")
    assert await resolve(str(tmp_path / "compose.yaml")) == SandboxSpec(
        image="project:dev",
        workdir="/src",
        user="nobody",
        cpus=1.5,
        memory="512m",
        network="open",
        env={"A": "b=c", "EMPTY": "", "PASSED": "from the host"},
        as_docker=True,
        container={"command": ["tail", "-f", "/dev/null"], "user": "nobody", "workdir": "/src"},
    )


async def test_as_on_docker_the_entrypoint_runs_and_its_late_failure_is_no_score():
    script = 'echo "$@" >/given; mkfifo /end; read word </end; echo $word; exit 3'
    image = foreign_images.with_config(Entrypoint=["sh", "-c", script, "-"])
    async with Sandbox.open(await resolve(image)) as box:
        environment = InspectEnvironment(box)
        assert (await environment.exec(["chroot", "/", "cat", "/given"])).stdout == "tail -f /dev/null\n"
        await box.run("echo crashed >/end")
        await box.main.wait()
        with pytest.raises(SandboxUnavailableError, match="crashed"):
            await environment.exec(["true"])
    tight = await resolve(FarhandConfig(image=image, as_docker=False))
    assert tight == SandboxSpec(image=image)


async def test_a_compose_build_is_relative_to_its_file(tmp_path):
    (tmp_path / "app/docker").mkdir(parents=True)
    (tmp_path / "app/note").write_text("copied")
    (tmp_path / "app/docker/Recipe").write_text(f"FROM {foreign_images.busybox()}\nCOPY note /note\n")
    (tmp_path / "compose.yaml").write_text(
        "services: {default: {build: {context: app, dockerfile: docker/Recipe}, network_mode: none}}"
    )
    async with Sandbox.open(await resolve(str(tmp_path / "compose.yaml"))) as box:
        assert (await box.read_file("/note"), box.spec.network) == (b"copied", "none")


@pytest.mark.parametrize(
    ("services", "reason"),
    [
        ("a: {image: x}, b: {image: x}", "2 services"),
        ("a: {image: x, volumes: ['./data:/data']}", "`volumes`"),
        ("a: {image: x, command: start-the-server}", "`command`"),
        ("a: {image: x, network_mode: host}", "`network_mode`"),
        ("a: {image: '${SAMPLE_METADATA_IMAGE}'}", "variable in `image`"),
    ],
)
async def test_a_compose_file_is_followed_whole_or_refused(tmp_path, services, reason):
    (tmp_path / "compose.yaml").write_text(f"services: {{{services}}}")
    with pytest.raises(UsageError, match=reason):
        await resolve(str(tmp_path / "compose.yaml"))
