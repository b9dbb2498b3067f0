"""The translators and skills against real sandboxes."""

import asyncio
import io
import re
import uuid
from pathlib import Path

from PIL import Image

from harness.sandbox import Sandbox
from harness.skills import find_skills, install_skills
from harness.tools import ToolRegistry, default_tools
from sandbox_agent.manager import OPERATION_VERSION
from sandbox_agent.state import OperationState
from tests import foreign_images
from tests.skills.folders import write_skill
from tests.tools.calls import REGISTRY, call, text


async def use(box, made, registry=REGISTRY):
    (operation,) = registry.translate(made).operations
    operation.version, operation.boot_id = OPERATION_VERSION, box.operations.boot_id
    operation.id = uuid.uuid4().hex
    state, updates = OperationState(operation), asyncio.Queue()
    box.operations.submit(operation, updates.put_nowait)
    while state.result is None:
        state.apply(await updates.get())
    return registry.format(made, [state])


async def bash(box, command, **arguments):
    return text(await use(box, call("Bash", command=command, **arguments)))


async def test_whatever_is_cut_is_in_the_log(box):
    for count in (3500, 500_000):
        log = re.search(r"Full log: `(.*)`", await bash(box, f"seq {count}"))[1]
        assert await bash(box, f"seq {count} | cmp - {log}") == "[Exit code 0. No output.]"


async def test_a_progress_line_leaves_its_last_redraw(box):
    script = r"for n in $(seq 5000); do printf '\r\033[32m%d\033[0m' $n; done; printf '\r\ndone\r\n' >&2"
    assert await bash(box, script) == "5000\ndone\n[Exit code 0.]"


async def test_a_flood_that_times_out_is_short_and_says_so(box):
    shown = await bash(box, "yes", timeout=0.3)
    assert len(shown) < 16_500
    assert "bytes omitted" in shown
    assert "[Timed out after 0.3 s" in shown


async def test_a_wide_picture_is_scaled_and_a_missing_one_is_named(box):
    file = io.BytesIO()
    Image.new("RGB", (9000, 60), "red").save(file, "BMP")
    await box.write_file("/tmp/tools/wide.png", file.getvalue())
    caption, picture = (await use(box, call("ViewImage", path="/tmp/tools/wide.png"))).content
    assert "scaled down from 9000x60" in caption.text
    assert Image.open(io.BytesIO(picture.data)).size == (picture.width, picture.height)
    assert "No such file" in text(await use(box, call("ViewImage", path="/tmp/tools/none.png")))


async def test_the_documented_tool_works(box):
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    await box.write_file("tools-haystack", b"a needle\n")
    output = await use(box, call("Search", pattern="a ne+dle"), ToolRegistry([example["Search"]()]))
    await box.run("rm tools-haystack")
    assert "./tools-haystack:1:a needle" in text(output)


async def test_a_private_linked_skill_is_usable_by_any_user_on_a_read_only_root(tmp_path):
    source = write_skill(tmp_path / "dotfiles/charts")
    (source / "plot").write_text("#!/bin/sh\necho plotted\n")
    for path in (source, *source.iterdir()):
        path.chmod(0o700)
    (tmp_path / ".claude/skills").mkdir(parents=True)
    (tmp_path / ".claude/skills/charts").symlink_to(source)
    skills = find_skills(None, tmp_path).skills
    async with Sandbox.open(foreign_images.non_root(), read_only=True) as box:
        for _ in range(2):
            assert await install_skills(box, skills) == ()
        registry = ToolRegistry(default_tools(skills=skills, shell=box.environment.shell))
        assert text(await use(box, call("SkillUse", name="charts"), registry)).endswith("Do it.")
        assert (await box.run([f"{skills[0].path}/plot"], user="77")).stdout == b"plotted\n"


async def test_bash_runs_a_program_in_an_image_with_no_shell():
    async with Sandbox.open(foreign_images.no_shell()) as box:
        registry = ToolRegistry(default_tools(shell=box.environment.shell))
        assert text(await use(box, call("Bash", command="echo 'a  b'"), registry)) == "a  b\n[Exit code 0.]"
        assert "Could not start" in text(await use(box, call("Bash", command="absent"), registry))
