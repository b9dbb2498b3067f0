import json
import subprocess
import sys
import threading

import pytest
import yaml
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted
from minisweagent.models.test_models import DeterministicModel, make_output

from harness.errors import UsageError
from harness.sandbox import SandboxLostError
from tests import foreign_images

MODULE = "harness.integrations.mini_swe_agent"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def new_environment(**settings):
    return get_environment({"environment_class": f"{MODULE}.MiniSweEnvironment", **settings})


def turns(*commands):
    return [make_output("", [{"command": command}]) for command in commands]


@pytest.fixture(scope="module")
def environment():
    made = new_environment(cwd="/project", env={"SET": "set"}, forward_env=["SET", "PASSED"])
    yield made
    made.cleanup()


def test_the_agent_finishes_a_task(environment, tmp_path):
    script = turns("echo 'print(6 * 7)' > answer.py", "python answer.py >&2; pwd", f"{SUBMIT}; cat answer.py")
    settings = get_config_from_spec("default")["agent"] | {"output_path": tmp_path / "run.json"}
    agent = DefaultAgent(DeterministicModel(outputs=script), environment, **settings)
    assert agent.run("Print the answer.") == {"exit_status": "Submitted", "submission": "print(6 * 7)\n"}
    assert "42\n/project\n" in agent.messages[5]["content"]
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["info"]["config"]["environment_type"] == f"{MODULE}.MiniSweEnvironment"


def test_the_prompt_describes_the_sandbox(environment):
    variables = environment.get_template_vars()
    assert (
        "{system} {node} {machine}\n".format(**variables).encode() == environment.box.run("uname -snm").stdout
    )


def test_only_named_variables_are_passed(environment, monkeypatch):
    for name in ("SET", "PASSED", "SECRET"):
        monkeypatch.setenv(name, "host")
    assert environment.execute({"command": "echo $SET,$PASSED,$SECRET"})["output"] == "set,host,\n"


def test_what_stops_a_command_is_told_to_the_model(environment):
    late = environment.execute({"command": "echo begun; sleep 60"}, timeout=1)
    assert (late["output"], late["returncode"]) == ("begun\n", -1)
    assert "timed out" in late["exception_info"]
    assert "NUL" in environment.execute({"command": "echo \0"})["exception_info"]
    assert "/absent" in environment.execute({"command": "true"}, cwd="/absent")["exception_info"]


def test_a_submission_is_whole_and_exact_or_is_not_made(environment):
    assert environment.execute({"command": f"{SUBMIT}; false"})["returncode"] == 1
    assert "cut" in environment.execute({"command": f"{SUBMIT}; head -c 17M /dev/zero"})["exception_info"]
    with pytest.raises(Submitted) as raised:
        environment.execute({"command": rf"{SUBMIT}; printf '+line\r\n'"})
    assert raised.value.messages[0]["extra"]["submission"] == "+line\r\n"


def test_a_docker_setting_is_refused_rather_than_ignored():
    with pytest.raises(UsageError, match="run_args"):
        new_environment(run_args=["--volume", "/data:/data"])


def test_a_lost_sandbox_ends_the_run(own_labels, own_containers):
    environment = new_environment(sandbox={"labels": own_labels})
    own_containers()[0].remove(force=True)
    with pytest.raises(SandboxLostError):
        environment.execute({"command": "true"})
    environment.cleanup()


def test_a_dropped_environment_leaves_no_container(own_labels, own_containers):
    environment = new_environment(sandbox={"labels": own_labels})
    assert len(own_containers()) == 1
    del environment
    for thread in threading.enumerate():
        if thread.name == "farhand-cleanup":
            thread.join()
    assert own_containers() == []


@pytest.mark.parametrize("ending", ["", "del environment"])
def test_a_program_that_never_cleans_up_leaves_no_container(own_labels, own_containers, ending):
    settings = {"sandbox": {"labels": own_labels}}
    code = f"import {MODULE} as ours; environment = ours.MiniSweEnvironment(**{settings}); {ending}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (done.stderr, own_containers()) == (b"", [])


def test_the_swebench_runner_gives_each_instance_its_image(tmp_path, own_labels, own_containers):
    instances = [
        {
            "instance_id": name,
            "problem_statement": "?",
            "image_name": foreign_images.with_config(Env=[f"NAME={name}"]),
        }
        for name in ("first", "second")
    ]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/test.jsonl").write_text("\n".join(map(json.dumps, instances)))
    settings = {
        "environment": {"interpreter": ["/bin/sh", "-c"], "sandbox": {"labels": own_labels}},
        "model": {"model_class": "deterministic", "outputs": turns(f"{SUBMIT}; echo $NAME $PWD")},
    }
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(settings))
    arguments = ["--subset=data", "--split=test", "-w2", "-oout", "-cswebench.yaml", "-cours.yaml"]
    subprocess.run([sys.executable, "-m", MODULE, *arguments], cwd=tmp_path, check=True)
    predictions = json.loads((tmp_path / "out/preds.json").read_text())
    patches = {name: prediction["model_patch"] for name, prediction in predictions.items()}
    assert patches == {"first": "first /testbed\n", "second": "second /testbed\n"}
    saved = json.loads((tmp_path / "out/first/first.traj.json").read_text())
    assert saved["info"]["config"]["environment_type"] == f"{MODULE}.MiniSweEnvironment"
    assert own_containers() == []


def test_a_trajectory_holds_no_value_of_a_variable():
    made = new_environment(env={"ONE": "first-value"}, sandbox={"env": {"TWO": "second-value"}})
    try:
        assert made.execute({"command": "echo $ONE $TWO"})["output"] == "first-value second-value\n"
        stored = json.dumps(made.serialize())
    finally:
        made.cleanup()
    assert ("ONE" in stored, "TWO" in stored, "-value" in stored) == (True, True, False)


def test_commands_have_dockers_privileges_unless_the_tight_profile_is_chosen(environment):
    chroot = {"command": "chroot / true"}
    tight = new_environment(sandbox={"as_docker": False})
    try:
        assert environment.execute(chroot)["returncode"] == 0
        assert "not permitted" in tight.execute(chroot)["output"]
    finally:
        tight.cleanup()
