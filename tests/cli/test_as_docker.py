import json

import pytest

from harness.testing import bash
from tests import foreign_images
from tests.cli.driving import through

CHROOT = "chroot / true"
HINT = "The sandbox refused chroot a privilege. For those that Docker gives, use --as-docker."


def test_exec_names_the_flag_that_lets_a_refused_command_work(farhand):
    command = ("--image", foreign_images.busybox(), "--", "sh", "-c", CHROOT)
    assert HINT in farhand("exec", *command, status=1).err
    assert farhand("exec", "--as-docker", *command).err == ""


@pytest.mark.slow
def test_a_session_names_the_flag_once(farhand, model):
    server = model(bash(CHROOT), bash(CHROOT), "It is refused.")
    assert farhand("run", "Try it", "--env", farhand.mark, *through(server)).err.count(HINT) == 1


@pytest.mark.slow
def test_a_task_of_a_batch_takes_the_profile_and_a_failed_entrypoint_is_no_score(farhand, model, tmp_path):
    broken = foreign_images.with_config(Entrypoint=["sh", "-c", "echo no database; exit 9"])
    common = {"prompt": "Nothing", "as_docker": True, "check": CHROOT}
    tasks = [{"id": "works", **common}, {"id": "broken", "image": broken, **common}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    results = tmp_path / "results.jsonl"
    options = ("--results", results, "--env", farhand.mark, *through(model("Done.")))
    farhand("batch", tmp_path / "tasks.jsonl", *options, status=1)
    found = {line["id"]: line for line in map(json.loads, results.read_text().splitlines())}
    assert (found["works"]["status"], found["broken"]["status"]) == ("passed", "error")
    assert "no database" in json.dumps(found["broken"])
