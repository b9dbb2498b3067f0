import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from harbor.environments.base import ServiceOperationsUnsupportedError

from harness.errors import UsageError
from harness.testing import bash
from harness.testing.servers import MessagesServer
from tests import foreign_images
from tests.hosts.docker_tasks import after, server
from tests.hosts.harbor.tasks import AGENT, ENVIRONMENT, SOLUTION, reward


@asynccontextmanager
async def started(tasks, task, **settings):
    environment = (await tasks.trial(task, **settings)).agent_environment
    try:
        await environment.start(force_build=False)
        yield environment
    finally:
        await environment.stop(delete=True)


async def test_the_oracle_solves_a_task_that_an_idle_agent_fails(tasks, own_containers):
    task = tasks.write()
    trial = await tasks.trial(task)
    result = await trial.run()
    assert (result.exception_info, reward(result)) == (None, 1)
    assert (trial.paths.artifacts_dir / "logs/artifacts/note").read_text() == "made\n"
    assert reward(await (await tasks.trial(task, name="nop")).run()) == 0
    assert own_containers() == []


def test_harbors_command_line_takes_the_environment_and_the_agent(tasks, tmp_path):
    with MessagesServer([bash(SOLUTION), "Sorted."]) as model:
        words = ["run", "--path", tasks.write(), "--jobs-dir", tmp_path / "jobs", "--env", ENVIRONMENT]
        words += ["--agent", AGENT, "--model", "anthropic/test-model", "--base-url", model.url]
        words += ["--ek", f"labels={json.dumps(tasks.labels)}", "--ak", "max_turns=5"]
        subprocess.run(
            [Path(sys.executable).with_name("harbor"), *words], check=True, stdin=subprocess.DEVNULL
        )
    (result,) = (tmp_path / "jobs").glob("*/*/result.json")
    assert json.loads(result.read_text())["verifier_result"]["rewards"] == {"reward": 1}


async def test_a_callback_gets_output_while_the_command_runs(tasks):
    async with started(tasks, tasks.write()) as environment:
        heard = {"stdout": "", "stderr": ""}

        async def hear(text, stream):
            heard[stream] += text
            await environment.box.run("touch /tmp/heard")

        script = r"printf 'a\303'; until [ -e /tmp/heard ]; do sleep 0.02; done; printf '\251'"
        script += "; echo bad >&2; exit 3"
        with environment.scoped_output_callback(hear):
            done = await environment.exec(script, timeout_sec=60)
            assert heard == {"stdout": "aé", "stderr": "bad\n"}
            assert (done.stdout, done.stderr, done.return_code) == ("aé", "bad\n", 3)
            with pytest.raises(RuntimeError, match="timed out"):
                await environment.exec("echo begun; sleep 60", timeout_sec=1)
        assert heard["stdout"].endswith("begun\n")


async def test_a_tasks_settings_reach_the_container(tasks, own_containers):
    task = tasks.write(environment='cpus = 0.5\nmemory_mb = 300\nworkdir = "/srv"\nenv = { COLOUR = "red" }')
    async with started(tasks, task) as environment:
        limits = own_containers()[0].attrs["HostConfig"]
        assert (limits["NanoCpus"], limits["Memory"], limits["NetworkMode"]) == (5e8, 300 << 20, "none")
        assert (await environment.exec("echo $PWD $COLOUR")).stdout == "/srv red\n"
        with environment.with_default_user("nobody"), environment.scoped_exec_env({"COLOUR": "blue"}):
            done = await environment.exec("echo $PWD $COLOUR $(id -un); echo bad >&2; exit 3", cwd="/tmp")
            assert (done.stdout, done.stderr, done.return_code) == ("/tmp blue nobody\n", "bad\n", 3)
            assert (await environment.exec("id -u", user=0)).stdout == "0\n"
        assert "/absent" in (await environment.exec("true", cwd="/absent")).stderr
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 60", timeout_sec=1)


@pytest.mark.parametrize(
    ("policy", "network", "hosts"),
    [('"public"', "open", ()), ('"allowlist"\nallowed_hosts = ["*.a.test"]', "none", ("*.a.test",))],
)
async def test_a_network_policy_becomes_the_sandboxs(tasks, policy, network, hosts):
    settings = tasks.write() / "task.toml"
    settings.write_text(settings.read_text().replace('"no-network"', policy))
    spec = (await tasks.trial(settings.parent)).agent_environment._spec()
    assert (spec.network, spec.allow_hosts) == (network, hosts)


async def test_files_move_as_root_in_an_image_of_another_user(tasks, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/run").write_text("echo ran")
    (tmp_path / "in/deep/run").chmod(0o755)
    async with started(tasks, tasks.write(dockerfile="USER nobody")) as environment:
        await environment.upload_dir(tmp_path / "in", "/opt/in")
        await environment.upload_file(tmp_path / "in/deep/run", "/opt/other")
        assert (await environment.exec("/opt/in/deep/run; /opt/other; id -un")).stdout == "ran\nran\nnobody\n"
        await environment.download_dir("/opt/in", tmp_path / "out")
        await environment.download_file("/opt/other", tmp_path / "new/file")
    assert os.access(tmp_path / "out/deep/run", os.X_OK)
    assert (tmp_path / "new/file").read_text() == "echo ran"


async def test_as_on_docker_the_entrypoint_runs_and_the_folder_is_the_root(tasks):
    entrypoint = json.dumps(["sh", "-c", 'echo "$@" > /served; exec "$@"', "-"])
    task = tasks.write(dockerfile=f"ENTRYPOINT {entrypoint}")
    recipe = task / "environment/Dockerfile"
    recipe.write_text(recipe.read_text().replace(tasks.image, foreign_images.busybox()))
    async with started(tasks, task) as environment:
        done = await environment.exec("until [ -s served ]; do sleep 0.01; done; cat served", timeout_sec=30)
    assert done.stdout == "sh -c sleep infinity\n"


async def test_a_health_check_is_awaited_and_a_failed_entrypoint_is_an_error_with_its_output(tasks):
    def dockerfile(script):
        entrypoint = json.dumps(["sh", "-c", script, "-"])
        return f"WORKDIR /app\nCOPY words .\nHEALTHCHECK CMD test -e /up\nENTRYPOINT {entrypoint}"

    task = tasks.write(
        dockerfile=dockerfile('(sleep 1; touch /up) & exec "$@"'), check="chroot / test -e /up"
    )
    assert reward(await (await tasks.trial(task)).run()) == 1
    task = tasks.write(dockerfile=dockerfile("echo no database; exit 3"))
    result = await (await tasks.trial(task)).run()
    assert result.verifier_result is None
    assert "no database" in result.exception_info.exception_message


@pytest.mark.parametrize("as_docker", [True, False])
async def test_the_owner_of_a_mount_is_not_the_tasks_user(tasks, tmp_path, as_docker):
    (shared := tmp_path / "shared").mkdir()
    if os.geteuid() == 0:
        os.chown(shared, 1000, 1000)
    mounts = {"mounts": [{"type": "bind", "source": str(shared), "target": "/shared"}]}
    async with started(tasks, tasks.write(), options={"as_docker": as_docker}, environment=mounts) as running:
        assert (await running.exec("id -u")).stdout == "0\n"


async def test_a_prebuilt_image_gets_the_tasks_files_and_a_mount_and_can_be_kept(
    tasks, own_containers, tmp_path
):
    task = tasks.write(environment=f'docker_image = "{tasks.image}"')
    (task / "environment/Dockerfile").unlink()
    mounts = [{"type": "bind", "source": str(task), "target": "/task", "read_only": True}]
    async with started(
        tasks, task, options={"keep_containers": True}, environment={"mounts": mounts}
    ) as running:
        assert (await running.exec("cat words /task/environment/words")).stdout == "b\na\n" * 2
    assert [container.status for container in own_containers()] == ["exited"]


async def test_a_failed_build_is_harbors_own_error(tasks):
    result = await (await tasks.trial(tasks.write(dockerfile="COPY absent /"))).run()
    assert result.exception_info.exception_type == "SandboxBuildFailedError"
    assert "absent" in result.exception_info.exception_message


def with_services(task, **services):
    (task / "environment/docker-compose.yaml").write_text(json.dumps({"services": services}))
    return task


async def test_what_would_reach_the_host_is_refused_until_it_is_trusted(tasks, monkeypatch):
    monkeypatch.setenv("PASSED", "from the host")
    task = with_services(tasks.write(), main={"environment": ["PASSED"]})
    result = await (await tasks.trial(task)).run()
    assert result.verifier_result is None
    assert "trust_environment" in result.exception_info.exception_message
    async with started(tasks, task, options={"trust_environment": True}) as running:
        assert (await running.exec("echo $PASSED")).stdout == "from the host\n"
    with pytest.raises(UsageError, match="only with as_docker"):
        await tasks.trial(task, options={"as_docker": False})


async def test_restricted_sidecars_share_localhost_and_the_allowlist(tasks, tmp_path, own_containers):
    sidecar = {"image": foreign_images.busybox()}
    task = with_services(tasks.write(), main=after("web", "apart"), web=sidecar | server("near"))
    (extra := tmp_path / "extra.yaml").write_text(
        json.dumps({"services": {"apart": sidecar | server("far", networks=["default"])}})
    )
    settings = task / "task.toml"
    settings.write_text(
        settings.read_text().replace('"no-network"', '"allowlist"\nallowed_hosts = ["a.test"]')
    )
    async with started(tasks, task, environment={"extra_docker_compose": [extra]}) as running:
        done = await running.exec("for name in 127.0.0.1 web apart; do curl -sS $name; done")
        assert (done.stdout, done.stderr) == ("near\nnear\nfar\n", None)
        assert "403" in (await running.exec("curl -si b.test")).stdout
        assert "403" in (await running.service_exec("wget -qO- http://b.test", service="web")).stderr
        await running.stop_service("apart")
        assert (await running.exec("curl -sS apart")).return_code == 7
        with pytest.raises(ServiceOperationsUnsupportedError, match="absent"):
            await running.service_exec("true", service="absent")
    assert own_containers() == []
