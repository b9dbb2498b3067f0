"""Farhand as a user gets it: installed outside the checkout."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from harness.testing import bash, call, reply
from tests import foreign_images
from tests.cli.driving import Farhand, records, through

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*argv, cwd=None):
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        run(UV, "build", "--quiet", "--wheel", "--out-dir", folder, CHECKOUT)
        (source,) = folder.glob("*.whl")
    else:
        source = f"git+{CHECKOUT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=CHECKOUT).strip()}"
    run(UV, "venv", "--quiet", "--python", sys.executable, folder / "venv")
    run(UV, "pip", "install", "--quiet", "--python", folder / "venv/bin/python", source, cwd=folder)
    return folder / "venv/bin/farhand"


@pytest.fixture
def farhand(program, tmp_path, farhand_home):
    """In a clone of this very repository."""
    run("git", "clone", "--quiet", CHECKOUT, tmp_path / "clone")
    with closing(Farhand(tmp_path / "clone", program)) as command:
        command.env.pop("PYTHONDONTWRITEBYTECODE", None)
        yield command


@pytest.mark.parametrize("image", [None, foreign_images.debian, foreign_images.busybox])
def test_a_task_is_completed_on_a_real_repository(farhand, model, image):
    chosen = ("--image", image()) if image else ()
    has_python = farhand("exec", *chosen, "sh", "-c", "command -v python3 || true").out
    assert bool(has_python) == (image is None)
    server = model(
        reply(
            bash("""sed -i 's/^version = .*/version = "9.9.9"/' pyproject.toml"""),
            bash(r"printf 'P6 2 1 255\n\377\0\0\0\0\377' > /tmp/two.ppm"),
        ),
        call("ViewImage", path="/tmp/two.ppm"),
        "The version is 9.9.9.",
    )
    check = "grep -q 9.9.9 pyproject.toml"
    events = records(farhand("run", "Bump it", "--json", "--check", check, *chosen, *through(server)).out)
    assert [each["is_error"] for each in events if each["type"] == "call_finished"] == [False] * 3
    assert '+version = "9.9.9"' in farhand("diff").out
    farhand("apply")
    assert run("git", "status", "--porcelain", cwd=farhand.folder) == " M pyproject.toml\n"
    farhand("rm", events[-1]["session"])
    assert farhand.containers() == []


def test_the_demos_project_is_shipped(farhand):
    assert "The check passed." in farhand("demo").out
