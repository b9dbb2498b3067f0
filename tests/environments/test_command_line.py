"""Groups through the real command."""

import json
import re
from urllib.request import urlopen

import pytest

from harness.testing import bash
from tests.cli.driving import through
from tests.compose.helpers import parts_of, web
from tests.environments.files import compose_file, devcontainer, put


@pytest.mark.slow
def test_a_person_reaches_a_companion_and_its_log(farhand, project, busybox):
    db = {"command": ["sh", "-c", "echo ready; httpd -f -p 80 -h /etc"], "hostname": "d"}
    compose_file(project, busybox, app={"volumes": [".:/app"]}, db=db)
    up = farhand("sandbox", "up", "--compose=compose.yaml", "--service=app", "--workspace=.", "--start=pwd")
    box = up.out.strip()
    try:
        assert "Waiting for the services" in up.err
        assert farhand("exec", "--sandbox", box, "--service=db", "--", "hostname").out == "d\n"
        assert farhand("logs", "--sandbox", box, "db").out == "ready\n"
        assert "start (exited with 0)\n/app\n" in farhand("logs", "--sandbox", box).out
        shell = farhand.at_terminal("shell", box, "--service=db")
        shell.expect("# ")
        shell.type("test $(hostname) = d && exit 7 || exit 1\n")
        assert shell.wait() == 7
        forward = farhand.at_terminal("forward", "--sandbox", box, "--service=db", "80")
        forward.expect(address := r"http://[\w.]+:\d+(?=\D)")
        assert urlopen(f"{re.search(address, forward.text)[0]}/hostname").read() == b"d\n"
    finally:
        farhand("sandbox", "rm", box)
    assert not parts_of(box)


@pytest.mark.slow
def test_a_batch_takes_a_dev_container_with_services_and_hides_its_check_files(
    farhand, project, busybox, model
):
    main = {"volumes": ["../..:/workspaces"], "command": "sleep infinity"}
    compose_file(project / ".devcontainer", busybox, app=main, db=web("data"), unused={"command": "false"})
    devcontainer(
        project,
        dockerComposeFile="compose.yaml",
        service="app",
        runServices=["db"],
        workspaceFolder="/workspaces/${localWorkspaceFolderBasename}",
        features={"example/node:1": {}},
    )
    check = {"check": "sh judge.sh", "check_files": ["judge.sh"], "start": "wget -qO /tmp/seed db"}
    task = {"id": "one", "prompt": "Go.", "devcontainer": ".", **check}
    judge = 'test "$(cat seen)" = "data /workspaces/project/notes.txt"'
    put(project, {"tasks.jsonl": json.dumps(task), "judge.sh": judge})
    server = model(bash("echo $(cat /tmp/seed; ls /workspaces/*/*) >seen", wait=120), "Done.")
    done = farhand("batch", "tasks.jsonl", *through(server))
    assert json.loads((project / "tasks.results.jsonl").read_text().splitlines()[-1])["status"] == "passed"
    assert "features (example/node:1)" in done.err


@pytest.mark.slow
def test_the_agents_applied_edit_does_not_inherit_trust(farhand, project, busybox, model):
    put(project, {".gitignore": "*.sh\n", "init.sh": "true"})
    devcontainer(project, image=busybox, initializeCommand="sh init.sh")
    server = model(bash("echo 'touch ../canary' >init.sh", wait=120), "Done.", "Done.")
    words = ("--devcontainer=.", "--include=init.sh", "--trust-environment", "--session=first", "--apply")
    farhand("run", "Go.", *words, *through(server))
    try:
        farhand("fork", "first", "--session=second")
        refusal = farhand("resume", "second", "Go on.", status=2).err
        assert "init.sh" in refusal
        assert "--trust-environment" in refusal
        assert not (project.parent / "canary").exists()
        farhand("resume", "second", "--trust-environment")
        assert (project.parent / "canary").exists()
    finally:
        farhand("rm", "--force", "first", "second")


def test_an_unused_environment_is_mentioned_once(farhand, project):
    put(project, {"docker-compose.yml": ""})
    words = ("run", "Go.", "--model=openai-chat:m", "--session=not an id")
    assert "--compose docker-compose.yml" in farhand(*words, status=2).err
    assert "--compose" not in farhand(*words, status=2).err
