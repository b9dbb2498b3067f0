import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.errors import UsageError
from harness.sandbox import Sandbox, SandboxLostError, StartError, list_sandboxes, prune_sandboxes
from tests.sandbox.engine import until


async def test_commands_get_no_key_from_the_host_or_its_start_up_files(new_box, monkeypatch, tmp_path):
    (tmp_path / ".bashrc").write_text("export ANTHROPIC_API_KEY=canary")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", "canary")
    box = await new_box(engine="host", env={"GIVEN": "on-purpose"})
    seen = (await box.run("env")).stdout
    assert b"GIVEN=on-purpose" in seen
    assert b"canary" not in seen


async def test_destroy_takes_its_own_folder_and_the_processes_of_commands(new_box, own_labels):
    box = await new_box(engine="host")
    pid = int((await box.run("sleep 99 & echo $!")).stdout)
    assert os.path.isdir(box.environment.workdir)
    await box.destroy()
    assert not os.path.exists(box.environment.workdir)
    await until(lambda: not Path(f"/proc/{pid}").exists())
    assert await list_sandboxes("host", labels=own_labels) == []


async def test_a_kept_one_restarts_and_the_user_s_workdir_survives_it(new_box, own_labels, tmp_path):
    box = await new_box(engine="host", workdir=str(tmp_path), keep=True, env={"A": "kept"})
    await box.stop()
    with pytest.raises(SandboxLostError):
        await Sandbox.attach(box.ticket)
    again = await Sandbox.attach(box.ticket, restart=True)
    await again.run("echo $A > note")
    assert await prune_sandboxes("host", labels=own_labels) == []
    await again.stop()
    assert [info.id for info in await prune_sandboxes("host", labels=own_labels)] == [box.id]
    assert (tmp_path / "note").read_text() == "kept\n"


@pytest.mark.parametrize("options", [{"image": "debian"}, {"memory": "1g"}, {"allow_hosts": ["a.test"]}])
async def test_what_it_cannot_enforce_is_refused(options):
    with pytest.raises(UsageError, match=f"cannot give you {next(iter(options))}"):
        await Sandbox.create(engine="host", **options)


async def test_a_failed_start_says_why(own_labels):
    with pytest.raises(StartError, match="no-such-user"):
        await Sandbox.create(engine="host", user="no-such-user", labels=own_labels)
    assert await list_sandboxes("host", labels=own_labels) == []


async def test_streamed_reads_leave_no_task_behind(new_box):
    box = await new_box(engine="host")
    await box.write_file("large", bytes(4 << 20))
    before = len(asyncio.all_tasks())
    for _ in range(30):
        await box.read_file("large")
    assert len(asyncio.all_tasks()) - before < 5


def test_read_only_folders_are_removed_by_a_user_with_no_power_to_override_them(tmp_path):
    (tmp_path / "tree/locked/inner").mkdir(parents=True)
    for name in ("locked/inner", "locked"):
        (tmp_path / "tree" / name).chmod(0)
    plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    script = "import sys; from harness.sandbox.private_folder import remove_tree; remove_tree(sys.argv[1])"
    subprocess.run([*plain, sys.executable, "-c", script, tmp_path / "tree"], check=True)
    assert not (tmp_path / "tree").exists()
