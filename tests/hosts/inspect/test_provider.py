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
from harness.integrations.inspect.config import TRUST_VARIABLE, FarhandConfig, resolve
from harness.integrations.inspect.services import check_compose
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


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("network_mode: host", "network_mode"),
        ("volumes: ['/etc:/host:ro']", "outside the project"),
        ("environment: [PASSED]", "PASSED"),
        ("environment: {LEVEL: '${PASSED:-easy}'}", "PASSED"),
    ],
)
async def test_what_would_reach_the_host_is_refused_until_it_is_trusted(tmp_path, monkeypatch, keys, reason):
    monkeypatch.setenv("PASSED", "from the host")
    (file := tmp_path / "compose.yaml").write_text(f"services: {{default: {{image: x, {keys}}}}}")
    with pytest.raises(UsageError, match=f"(?s){reason}.*{TRUST_VARIABLE}=1"):
        await check_compose(await resolve(str(file)))
    await check_compose(await resolve(FarhandConfig(compose=file, trust_environment=True)))
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    await check_compose(await resolve(str(file)))


@pytest.mark.parametrize(
    ("options", "network"),
    [({}, "open"), ({"network": "none"}, "none"), ({"allow_hosts": ["a.test"]}, "none")],
)
async def test_a_compose_file_has_a_network_unless_the_config_restricts_it(options, network):
    config = FarhandConfig(compose="compose.yaml", **options)
    logged = InspectEnvironment.config_deserialize(config.model_dump(mode="json"))
    assert (await resolve(config)).network == (await resolve(logged)).network == network
