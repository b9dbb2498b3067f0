"""Each task gets the same score, or an error, from Inspect's own Docker sandbox and from Farhand's.

Inspect needs Docker 24 or later, so both run on the engine of scripts/with-docker, which needs root.
"""

import json
import subprocess
import sys

import pytest

from tests.hosts.docker_tasks import Result, assert_same_and_expected
from tests.hosts.inspect import on_both

pytestmark = pytest.mark.timeout(1200)  # The first use installs that engine.


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    command = [
        "scripts/with-docker",
        "overlay2-hosts",
        sys.executable,
        "-m",
        on_both.__name__,
        folder,
        *names,
    ]
    subprocess.run(command, cwd=request.config.rootpath, check=True, stdin=subprocess.DEVNULL)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", on_both.CASES)
def test_the_result_is_dockers(name, results):
    assert_same_and_expected(on_both.CASES[name], *(Result(*each) for each in results[name]))
