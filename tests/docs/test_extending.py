import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    return subprocess.run(
        [sys.executable, EXAMPLES / name], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_a_custom_tool_gets_the_results_of_both_its_operations():
    assert run("custom_tool.py").endswith(" red\n-green\n+blue\n")


def test_a_swapped_store_holds_the_whole_session(farhand_home):
    assert run("custom_store.py") == "4 turns; changed: greeting.txt\n"
    assert [path for path in farhand_home.rglob("*") if path.is_file()] == []
