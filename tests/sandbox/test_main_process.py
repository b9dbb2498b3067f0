"""An image's entrypoint and health check, run by the agent."""

import asyncio

import pytest

from harness.sandbox import (
    MainProcessError,
    Sandbox,
    SandboxSpec,
    SyncSandbox,
    list_sandboxes,
    remove_snapshot,
)
from harness.sandbox.main_plan import main_arguments
from sandbox_agent.resources.health import HealthRules
from sandbox_agent.shared.main_plan import HealthPlan, MainPlan
from sandbox_agent.wire import sandbox_pb2 as wire
from tests import foreign_images
from tests.commands.probes import output

IMAGE = {"Entrypoint": ["init"], "Cmd": ["serve"], "Healthcheck": {"Test": ["CMD", "ok"], "Interval": 2e9}}
HOUR = 3600


def script(text, **settings):
    return {"container": {"command": ["sh", "-c", text], **settings}}


def service_image():
    """Its health check would first run after an hour, by Docker's rules."""
    return foreign_images.with_config(
        User="nobody",
        WorkingDir="/tmp",
        Env=[foreign_images.PATH, "WORD=hello"],
        Entrypoint=["sh", "-c", 'echo $WORD $(id -un) $PWD $PPID; sleep 0.3; date >>ready; exec "$@"', "-"],
        Cmd=["httpd", "-f", "-p", "8000"],
        Healthcheck={"Test": ["CMD-SHELL", "netstat -ltn | grep :8000"], "Interval": HOUR * 10**9},
    )


@pytest.mark.parametrize(
    ("options", "argv", "test"),
    [
        ({}, ["init", "serve"], ["ok"]),
        ({"command": ["other"]}, ["init", "other"], ["ok"]),
        ({"command": []}, ["init"], ["ok"]),
        ({"entrypoint": ["own"]}, ["own"], ["ok"]),
        ({"entrypoint": [], "command": ["sleep", "infinity"]}, [], ["ok"]),
        ({"health_check": {"test": "a || b"}}, ["init", "serve"], ["/bin/sh", "-c", "a || b"]),
        ({"health_check": {"test": ()}}, ["init", "serve"], None),
    ],
)
def test_settings_are_laid_over_the_image_as_docker_does(options, argv, test):
    (argument,) = main_arguments(SandboxSpec(as_docker=True, container=options), IMAGE)
    plan = MainPlan.decode(argument.removeprefix("--main="))
    assert (plan.argv, plan.health) == (argv, test and HealthPlan(test, 2, 30, 3, 0, 5))


def test_the_tight_profile_takes_nothing_to_run_from_the_image():
    assert main_arguments(SandboxSpec(), IMAGE) == []


def test_only_failures_in_a_row_that_were_due_and_after_the_start_period_count():
    rules = HealthRules(HealthPlan(["x"], 10, 30, retries=2, start_period=8, start_interval=5))

    def after(*results):
        for passed, at in results:
            rules.record(passed, at, at)
        return rules.health, rules.due

    assert after((False, 1), (False, 2), (False, 5)) == (wire.HEALTH_STARTING, 10)
    assert after((False, 10), (False, 11), (False, 19)) == (wire.HEALTH_STARTING, 20)
    assert after((False, 20)) == (wire.HEALTH_UNHEALTHY, 30)
    assert after((True, 30), (False, 40), (True, 50), (False, 60)) == (wire.HEALTH_HEALTHY, 70)


async def test_a_start_and_a_restart_run_the_entrypoint_as_the_image_says_and_await_health(new_box):
    box = await new_box(service_image(), as_docker=True, user="root", workdir="/work", keep=True)
    assert await output(box, "wc -l </tmp/ready; pgrep -f httpd.-f.-p | grep -cx 1; true") == "1\n0"
    status = await box.main.status()
    assert (status.running, status.health, status.log) == (True, "healthy", "hello nobody /tmp 1\n")
    assert [process.name for process in await box.processes()] == ["entrypoint"]

    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert await output(again, "wc -l </tmp/ready") == "1"
    await box.stop()
    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert await output(again, "wc -l </tmp/ready; netstat -ltn | grep -c :8000") == "2\n1"


@pytest.mark.slow
async def test_a_snapshot_has_the_images_entrypoint_health_check_and_stop_signal(new_box):
    saved = await (await new_box(service_image())).snapshot()
    try:
        async with Sandbox.open(saved, as_docker=True) as box:
            status = await box.main.stop()
        assert (status.health, status.exit_code) == ("healthy", 128 + 15)
    finally:
        await remove_snapshot(saved)


async def test_a_failure_is_an_error_with_its_output_and_leaves_nothing(busybox, own_labels):
    async def fails(words, **options):
        with pytest.raises(MainProcessError, match=f"(?s){words}") as caught:
            await Sandbox.create(busybox, labels=own_labels, **options)
        assert "\x1b" not in str(caught.value)
        assert len(str(caught.value)) < 10_000

    sick = {"test": "echo not yet; false", "interval": 0.05, "retries": 2}
    stuck = {"test": ["sleep", "100"], "interval": 0.01, "timeout": 0.05, "retries": 1}
    await asyncio.gather(
        fails("status 3.*no config", **script(r"seq 99999; printf '\033[2Jno config' >&2; exit 3")),
        fails("status 127.*absent: No such file", container={"entrypoint": ["absent"]}),
        fails("unhealthy.*not yet.*starting", **script("echo starting; sleep 100", health_check=sick)),
        fails("unhealthy.*killed after 0.05 seconds", container={"health_check": stuck}),
    )
    assert await list_sandboxes(labels=own_labels) == []


async def test_a_held_one_shot_runs_once_and_the_sandbox_outlives_it(new_box, busybox):
    box = await new_box(busybox, **script("cat /tmp/input; exit 4", autostart=False))
    assert not (await box.main.status()).running
    await box.write_file("/tmp/input", b"copied in\n")
    await asyncio.gather(box.main.start(), box.main.start())
    status = await box.main.wait()
    assert (status.running, status.exit_code, status.log) == (False, 4, "copied in\n")
    for wait in (box.main.ready, box.main.check):
        with pytest.raises(MainProcessError, match="status 4"):
            await wait()
    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert await again.main.wait() == status


@pytest.mark.parametrize(
    "set_up",
    [
        "for i in 1 2 3 4 5; do sleep 0.1; done",
        pytest.param("sleep 3", marks=pytest.mark.slow),
        pytest.param("timeout 3 sh -c 'while :; do :; done'", marks=pytest.mark.slow),
    ],
)
async def test_a_server_that_the_entrypoint_runs_only_to_set_it_up_is_not_taken_for_health(
    new_box, busybox, set_up
):
    text = f"touch /tmp/up; {set_up}; touch /tmp/done; exec sleep 100"
    box = await new_box(busybox, **script(text, health_check={"test": "test -e /tmp/up", "interval": HOUR}))
    assert await output(box, "ls /tmp/done") == "/tmp/done"


def test_restart_policy_and_stop_signal_through_the_blocking_handle(busybox):
    text = """echo run >>/tmp/runs; [ $(wc -l </tmp/runs) = 3 ] || { echo failed; exit 1; }
    trap 'echo asked; exit 0' USR1; touch /tmp/up; cat </proc/$$/fd/0 & wait"""
    check = {"test": "test -e /tmp/up", "interval": 0.05, "start_period": HOUR, "start_interval": 0.05}
    settings = {"restart": "always", "stop_signal": "usr1", "stdin_open": True, "health_check": check}
    with SyncSandbox.open(busybox, **script(text, **settings)) as box:
        box.main.check()
        status = box.main.stop()
        assert (status.exit_code, status.restarts, status.log) == (0, 2, "failed\nfailed\nasked\n")
        assert box.run(["pidof", "cat"]).exit_code == 1


@pytest.mark.slow
async def test_restarts_end_at_their_limit_and_a_deaf_process_is_killed(new_box, busybox):
    deaf = script("trap '' TERM; touch /tmp/up; exec sleep 100", stop_timeout=0.05)
    deaf["container"]["health_check"] = {"test": "test -e /tmp/up"}
    limited, deaf = await asyncio.gather(
        new_box(busybox, **script("echo x; false", restart="on-failure", max_restarts=2, autostart=False)),
        new_box(busybox, **deaf),
    )
    assert (await limited.main.wait()).log == "x\n" * 3
    assert (await deaf.main.stop()).exit_code == 137
    await deaf.main.check()


async def test_a_sandbox_with_no_main_process_is_always_ready(box):
    assert (await box.main.ready()).running
    await box.main.check()
