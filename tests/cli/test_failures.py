"""Each gives one clear message, a status that is not 0, and no container."""

import pytest

from tests.cli.driving import through


def only_error(done):
    (message,) = [line for line in done.err.splitlines() if line.startswith("error: ")]
    return message


def test_no_docker(farhand, model, tmp_path):
    host = f"unix://{tmp_path}/absent.sock"
    assert "Docker" in only_error(farhand("run", "Go", *through(model()), status=1, DOCKER_HOST=host))
    assert "Docker" in only_error(farhand("exec", "true", status=125, DOCKER_HOST=host))
    assert "Docker" in only_error(farhand("image", "list", status=1, DOCKER_HOST=host))
    assert farhand("sessions", "--json").out == ""


def test_a_missing_image(farhand, model, dead_port):
    image = f"127.0.0.1:{dead_port}/absent:1"
    assert image in only_error(farhand("run", "Go", "--image", image, *through(model()), status=1))
    assert farhand.containers() == []


def test_a_missing_key(farhand):
    assert "ANTHROPIC_API_KEY" in only_error(farhand("run", "Go", "--model", "anthropic:any", status=1))
    assert farhand.containers() == []


def test_an_unreachable_model(farhand, dead_port):
    url = f"http://127.0.0.1:{dead_port}/v1"
    assert url in only_error(farhand("run", "Go", "--model", "openai-chat:any", "--base-url", url, status=1))
    assert farhand.containers() == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "Go"], "Name a model"),
        (["run", "--model", "openai:any"], "Give the task"),
        (["image", "build", "--with", "jq", "--from", "other"], "only one of"),
        (["sandbox", "cp", "a", "b"], "exactly one side"),
    ],
)
def test_wrong_usage(farhand, words, message):
    assert message in only_error(farhand(*words, status=2))
