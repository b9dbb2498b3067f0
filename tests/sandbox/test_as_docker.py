"""The `as_docker` profile and the container settings, against what `docker run` itself gives."""

import asyncio
from contextlib import closing

import docker
import pytest

from harness.errors import UsageError
from harness.sandbox import Mount, SandboxSpec
from harness.sandbox.engines.docker.daemon import Daemon
from harness.sandbox.refusals import refusal_hint
from harness.sandbox.ticket import Ticket
from tests import foreign_images
from tests.commands.probes import output
from tests.sandbox.engine import container, inspect

PRIVILEGES = """
grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status
df /dev/shm
chroot / true && mknod /tmp/null c 1 3 && ping -c1 127.0.0.1 >/dev/null && echo allowed
ls /sys/class/net
"""


async def test_commands_have_what_docker_run_gives_and_still_no_network(new_box, busybox):
    def docker_run():
        with closing(docker.from_env()) as client:
            return client.containers.run(busybox, ["sh", "-c", PRIVILEGES], network_mode="none", remove=True)

    box, theirs = await asyncio.gather(new_box(busybox, as_docker=True), asyncio.to_thread(docker_run))
    assert (await box.run(PRIVILEGES)).stdout == theirs
    assert theirs.endswith(b"allowed\nlo\n")
    settings = inspect(container(box))["HostConfig"]
    assert (settings["Memory"], settings["PidsLimit"]) == (0, None)


@pytest.mark.slow
@pytest.mark.parametrize("as_docker", [True, False])
async def test_sudo_ssh_ping_and_setcap_work_or_else_the_option_is_named(new_box, as_docker):
    box = await new_box(await asyncio.to_thread(foreign_images.debian_server), as_docker=as_docker)
    await output(box, "/usr/sbin/sshd -E /tmp/sshd.log")
    login = "until ssh -o StrictHostKeyChecking=no 127.0.0.1 true 2>&1 | { ! grep refused; }; do :; done"
    for user, script in [
        ("dev", "sudo true"),
        ("root", "chroot / true"),
        ("root", "setcap cap_net_raw+ep /bin/ping"),
        ("dev", "ping -c1 127.0.0.1"),
        ("root", f"su dev -c '{login}; ssh 127.0.0.1 true' || ! cat /tmp/sshd.log"),
    ]:
        done = await box.run(script, user=user, merge_output=True)
        hint = refusal_hint(done.stdout.decode())
        # Docker lets any user ping with no capability.
        expected = (True, False) if as_docker or script.startswith("ping") else (False, True)
        assert (done.exit_code == 0, bool(hint)) == expected, done.stdout


def test_only_limits_that_were_asked_for_outlast_a_change_of_profile_or_a_round_trip():
    def limits(spec):
        again = Ticket.decode(Ticket.issue(spec).encode()).spec
        assert again == spec
        return (spec.memory, spec.processes), again

    tight, stored = limits(SandboxSpec.of(SandboxSpec(), cpus=1))
    assert tight == (4 << 30, 4096)
    loose, stored = limits(SandboxSpec.of(stored, as_docker=True))
    assert loose == (None, None)
    assert limits(SandboxSpec.of(stored, as_docker=False))[0] == tight
    _, asked = limits(SandboxSpec(memory="4g"))
    assert limits(SandboxSpec.of(asked, as_docker=True))[0] == (4 << 30, None)


async def test_each_container_setting_is_in_force(new_box, busybox):
    settings = {
        "hostname": "db-1",
        "extra_hosts": {"other": "127.0.0.9"},
        "shm_size": "8m",
        "tmpfs": {"/scratch": "size=2m"},
        "ulimits": {"nofile": (900, 1000)},
        "sysctls": {"net.core.somaxconn": 77},
        "groups": ["nogroup", 55],
        "cap_drop": ["ALL"],
        "cap_add": ["cap_net_raw"],
        "security_options": ["no-new-privileges"],
    }
    box = await new_box(busybox, as_docker=True, container=settings)
    script = """echo $(hostname) $(hostname -i) $(grep other /etc/hosts) $(ulimit -Sn) $(ulimit -Hn) $(id -G)
    echo $(df /dev/shm /scratch | awk 'NR > 1 {print $2}') $(cat /proc/sys/net/core/somaxconn)
    echo $(awk '/^(CapEff|CapBnd|NoNewPrivs)/ {print $2}' /proc/self/status)"""
    assert (await output(box, script)).splitlines() == [
        "db-1 127.0.0.1 127.0.0.9 other 900 1000 0 55 65534",
        "8192 2048 77",
        "0000000000002000 0000000000002000 1",
    ]
    # The agent has kept what it needs to act for another user.
    assert await output(box, "id -G", user="1234:1234") == "1234 55 65534"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cap_add": ["FLY"]}, "'FLY' is not a Linux capability"),
        ({"stop_signal": "SIGNOPE"}, "not a signal"),
        ({"hostname": "two words"}, "hostname"),
        ({"command": "a string"}, "command"),
        ({"tmpfs": {"relative": ""}}, "absolute"),
        ({"health_check": {"retrys": 1}}, "no option 'retrys'"),
    ],
)
def test_a_bad_container_setting_is_named(settings, words):
    with pytest.raises(UsageError, match=words):
        SandboxSpec(container=settings)


async def test_another_user_starts_in_a_directory_that_it_could_not_enter(new_box):
    box = await new_box(foreign_images.with_config(WorkingDir="/root"))
    await output(box, "mkdir /root/inner; echo seen >/root/inner/file; echo secret >/root/file")
    assert await output(box, ["pwd"], user="nobody") == "/root"
    assert await output(box, "cat file", user="nobody", cwd="inner") == "seen"
    assert b"denied" in (await box.run("cat file", user="nobody")).stderr
    missing = await box.run(["pwd"], user="nobody", cwd="/absent")
    assert missing.spawn_error == "/absent: No such file or directory"


async def test_own_name_resolves_and_shared_memory_follows_the_memory_limit(box):
    script = """
import socket
from multiprocessing.shared_memory import SharedMemory
shared = SharedMemory(create=True, size=100_000_000)
shared.buf[:] = bytes(100_000_000)
shared.unlink()
print(socket.gethostbyname(socket.gethostname()), socket.getprotobyname("tcp"))
"""
    assert await output(box, ["python", "-c", script]) == "127.0.0.1 6"


async def test_mount_decides_the_user_only_in_the_tight_profile_also_under_wsl_and_selinux(
    new_box, busybox, tmp_path, monkeypatch
):
    daemon = Daemon.find()
    info = await daemon.call(lambda api: daemon.info)
    described = {"OperatingSystem": "Docker Desktop", "SecurityOptions": ["name=selinux"]}
    monkeypatch.setitem(vars(daemon), "info", info | described)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    mounts = [Mount(tmp_path, "/data")]
    tight, loose = await asyncio.gather(
        new_box(busybox, mounts=mounts), new_box(busybox, mounts=mounts, as_docker=True)
    )
    assert (tight.environment.uid, loose.environment.uid) == (1000, 0)
    assert inspect(container(tight))["HostConfig"]["SecurityOpt"] == ["no-new-privileges", "label=disable"]
