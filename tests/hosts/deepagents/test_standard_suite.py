"""LangChain's `SandboxIntegrationTests`, which were written for deepagents 0.6.

In 0.7, `write` replaces a file, and `glob` gives absolute paths and no folders. Both are code that every
backend inherits. So seven tests cannot pass there, and the whole suite is run on 0.6 as well.
"""

import os
import subprocess
import sys
from xml.etree import ElementTree

import deepagents
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

OLDER = "0.6.12"
OUTDATED = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.fixture(autouse=True)
def expect_the_outdated_to_fail(request):
    if request.node.name in OUTDATED and deepagents.__version__ != OLDER:
        reason = "deepagents 0.7 documents the opposite"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")
class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend


def test_every_one_passes_on_the_deepagents_it_was_written_for(tmp_path):
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, f"deepagents=={OLDER}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    report = tmp_path / "report.xml"
    suite = [sys.executable, "-m", "pytest", "--quiet", f"--junitxml={report}", f"{__file__}::TestStandard"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""}
    done = subprocess.run(suite, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = ElementTree.parse(report).find("testsuite").attrib
    count = sum(name.startswith("test_") for name in dir(TestStandard))
    assert (totals["tests"], totals["skipped"]) == (str(count), "0"), done.stdout
