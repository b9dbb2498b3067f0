"""The manual's examples run, its commands parse, and its links lead somewhere."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import docker
import pytest

import harness
from harness import Sessions, images
from harness.testing import bash, reply
from harness.testing.servers import ChatServer, MessagesServer

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = {"hosts.md", "embedding.md"}
"""tests/hosts has each framework; tests/sandbox runs the embedding page with warnings on."""


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for named, text in found if named == language]


EXAMPLES = {
    f"{page.name}-{number}": text
    for page in PAGES
    if page.name not in ELSEWHERE
    for number, text in enumerate(blocks(page, "python"), 1)
}
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for text in (*blocks(page, ""), *blocks(page, "sh"))
    for line in text.replace("\\\n", " ").splitlines()
    if line.startswith("farhand ")
]


@pytest.fixture
async def reader(tmp_path, monkeypatch, box):
    """What a page takes for granted: a project, a model, a sandbox, and the names that it showed earlier."""
    for folder in ("my-project", "fixtures"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "README.md").write_text("colour\n")
    monkeypatch.chdir(tmp_path)
    with MessagesServer(lambda request: "Done.") as anthropic, ChatServer(lambda request: "Done.") as chat:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        names = {"box": box, "pytest": pytest, "bash": bash, "reply": reply, "__name__": "example"}
        yield names | {"Agent": harness.Agent, "Sandbox": harness.Sandbox}, chat.url
    async with Sessions() as sessions:
        for info in await sessions.store.sessions():
            await sessions.remove(info.id, force=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_runs(name, reader):
    names, own_server = reader
    source = EXAMPLES[name].replace("http://gpu:8000/v1", own_server)
    if "asyncio.run(" in source or "docker.from_env" in source:
        source = source.replace("my-project:dev", "farhand-test-manual:dev")
        subprocess.run([sys.executable, "-c", source], check=True)
        if "images.tag" in source:
            docker.from_env().api.remove_image("farhand-test-manual:dev")
        return
    source = source.replace("my-project:dev", images.resolve(docker.from_env().api, None).name)
    if running := eval(compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
        await running


def test_every_option_in_a_shown_command_exists():
    helps = {}
    for words in COMMANDS:
        depth = 4 if words[1:3] == ["serve", "key"] else 3 if words[1] in ("image", "sandbox") else 2
        command = tuple(words[1:depth])
        if command not in helps:
            asked = [sys.executable, "-m", "farhand", *command, "--help"]
            helps[command] = subprocess.run(asked, capture_output=True, text=True, check=True).stdout
        own = words[: words.index("--")] if "--" in words else words
        for option in (word.partition("=")[0] for word in own if word.startswith("--")):
            assert re.search(rf"{option}\b(?!-)", helps[command]), f"{shlex.join(words)}: no {option}"
    assert len(helps) > 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
