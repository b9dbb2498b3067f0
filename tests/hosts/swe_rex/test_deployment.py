import asyncio
import subprocess
import sys

import pytest
from swerex import exceptions
from swerex.deployment.config import get_deployment
from swerex.runtime import abstract as rex

from harness.integrations.swe_rex import FarhandDeployment, FarhandDeploymentConfig
from tests import foreign_images


def execute(deployment, command, **options):
    return asyncio.run(deployment.runtime.execute(rex.Command(command=command, **options)))


def test_execute_acts_as_subprocess_run(deployment):
    done = execute(deployment, "echo $A; pwd >&2; kill -9 $$", shell=True, env={"A": "a"}, cwd="/tmp")
    assert (done.stdout, done.stderr, done.exit_code) == ("a\n", "/tmp\n", -9)
    assert execute(deployment, ["printf", r"$A\377"]).stdout == r"$A\xff"
    assert execute(deployment, "echo a >&2; echo b", shell=True, merge_output_streams=True).stdout == "a\nb\n"
    with pytest.raises(FileNotFoundError):
        execute(deployment, "echo a")
    with pytest.raises(exceptions.CommandTimeoutError):
        execute(deployment, ["sleep", "99"], timeout=0.05)
    with pytest.raises(exceptions.NonZeroExitCodeError):
        execute(deployment, "false", check=True)


async def test_files_go_in_and_come_out(deployment, tmp_path):
    runtime = deployment.runtime
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").write_bytes(b"\xe9\r\n")
    await runtime.upload(rex.UploadRequest(source_path=str(tmp_path), target_path="/new/folder"))
    await runtime.upload(rex.UploadRequest(source_path=str(tmp_path / "bin/tool"), target_path="/new/a/file"))
    for path in ("/new/folder/bin/tool", "/new/a/file"):
        assert (await runtime.read_file(rex.ReadFileRequest(path=path, encoding="latin-1"))).content == "é\n"
    await runtime.write_file(rex.WriteFileRequest(path="/new/b/text", content="é"))
    assert (await runtime.read_file(rex.ReadFileRequest(path="/new/b/text"))).content == "é"
    with pytest.raises(FileNotFoundError):
        await runtime.read_file(rex.ReadFileRequest(path="/new/missing"))


def test_the_profile_is_docker_s_unless_the_tight_one_is_asked_for(deployment, own_labels, own_containers):
    options = {"as_docker": False, "labels": own_labels, "env": {"KEY": "secret"}}
    config = FarhandDeploymentConfig(image=foreign_images.busybox(), sandbox=options)
    assert "secret" not in config.model_dump_json()
    tight = get_deployment(config)
    with pytest.raises(exceptions.DeploymentNotStartedError):
        asyncio.run(tight.is_alive())
    asyncio.run(tight.start())
    probe = "grep NoNewPrivs /proc/self/status; echo $KEY"
    assert execute(tight, probe, shell=True).stdout.split()[1:] == ["1", "secret"]
    assert execute(deployment, probe, shell=True).stdout.split()[1:] == ["0"]
    with pytest.raises(exceptions.SessionNotInitializedError, match="bash"):
        asyncio.run(tight.runtime.create_session(rex.CreateBashSessionRequest()))
    assert asyncio.run(tight.is_alive(timeout=30))
    asyncio.run(tight.stop())
    assert not own_containers()


def test_a_lost_sandbox_is_one_of_swe_rex_s_errors(own_labels, own_containers):
    lost = FarhandDeployment(image=foreign_images.busybox(), sandbox={"labels": own_labels})
    asyncio.run(lost.start())
    own_containers()[0].remove(force=True)
    with pytest.raises(exceptions.SwerexException, match="gone"):
        execute(lost, "true")
    assert not asyncio.run(lost.is_alive())
    asyncio.run(lost.stop())


def test_a_deployment_that_is_never_stopped_is_removed_at_exit(own_labels, own_containers):
    program = f"""
import asyncio
from harness.integrations.swe_rex import FarhandDeployment
kept = FarhandDeployment(image={foreign_images.busybox()!r}, sandbox={{"labels": {own_labels!r}}})
asyncio.run(kept.start())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr, own_containers()) == (0, "", [])
