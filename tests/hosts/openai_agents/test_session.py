import asyncio
import io
import random
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from agents.sandbox import errors

from harness.integrations.openai_agents import FarhandSandboxClient


def archive(name, content, mode="w"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
    return io.BytesIO(data.getvalue())


async def test_a_command_has_the_manifests_folder_and_variables(session):
    done = await session.exec("echo $PWD $COLOUR; echo bad >&2; exit 3")
    assert (done.stdout, done.stderr, done.exit_code) == (b"/project red\n", b"bad\n", 3)


async def test_only_a_login_shell_sees_what_an_installer_added_to_the_profile(session):
    await session.exec("echo 'export TOOL=installed' >> ~/.profile")
    assert (await session.exec("echo $TOOL")).stdout == b"installed\n"
    assert (await session.exec("echo $TOOL", shell=["sh", "-c"])).stdout == b"\n"


async def test_an_argv_meets_no_shell_and_a_user_needs_no_sudo(session):
    assert (await session.exec("echo", "$HOME *", shell=False)).stdout == b"$HOME *\n"
    assert (await session.exec("id", "-un", user="nobody")).stdout == b"nobody\n"


@pytest.mark.parametrize(("argv", "reason"), [(["absent"], b"absent: No such"), (["echo", "\0"], b"NUL")])
async def test_a_command_that_cannot_start_fails_with_the_reason(session, argv, reason):
    done = await session.exec(*argv, shell=False)
    assert reason in done.stderr
    update = await session.pty_exec_start(*argv, shell=False)
    assert reason in update.output
    assert update.exit_code == done.exit_code != 0


async def test_a_timeout_kills_the_command(session):
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("setsid sleep 987 & sleep 987", timeout=0.3)
    assert (await session.exec("pgrep", "-fx", "sleep 987", shell=False)).exit_code == 1


async def test_ctrl_c_ends_a_command_that_takes_no_input(session):
    number = (await session.pty_exec_start("sleep 600", yield_time_s=0)).process_id
    with pytest.raises(RuntimeError, match="stdin is not available"):
        await session.pty_write_stdin(session_id=number, chars="hello")
    assert (await session.pty_write_stdin(session_id=number, chars="\x03", yield_time_s=30)).exit_code == 137
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=number, chars="")


async def test_ctrl_d_ends_the_input_and_a_character_survives_being_split_between_answers(session):
    first = await session.pty_exec_start(
        r"stty -echo; printf 'a\303'; wc -c >/tmp/n; printf '\251'; cat /tmp/n", tty=True, yield_time_s=0
    )
    while not first.output:
        first = await session.pty_write_stdin(session_id=first.process_id, chars="")
    last = await session.pty_write_stdin(session_id=first.process_id, chars="abc\n\x04", yield_time_s=30)
    assert (first.output + last.output).decode() == "aé4\r\n"


async def test_a_tty_is_a_terminal_whose_ctrl_c_is_a_signal(session):
    update = await session.pty_exec_start("python3", tty=True, yield_time_s=0)
    number = update.process_id
    typed = [("", b">>> "), ("import os; os.isatty(0)\n", b"True"), ("\x03", b"KeyboardInterrupt")]
    for keys, awaited in typed:
        shown = (
            update.output + (await session.pty_write_stdin(session_id=number, chars=keys)).output
            if keys
            else update.output
        )
        while awaited not in shown:
            shown += (await session.pty_write_stdin(session_id=number, chars="")).output
    last = await session.pty_write_stdin(session_id=number, chars="exit(4)\n", yield_time_s=30)
    assert (last.exit_code, last.process_id) == (4, None)
    assert (await session.pty_exec_start("true", tty=True, user="stranger")).exit_code == 126


async def test_only_exposed_ports_are_forwarded_also_after_a_resume(own_labels, own_containers):
    client = FarhandSandboxClient(labels=own_labels, exposed_ports=[8000])

    async def fetch_through(session):
        await session.pty_exec_start("echo served >page; python3 -m http.server 8000", yield_time_s=0)
        async for _ in session._inner.box.watch_ports():
            break
        endpoint = await session.resolve_exposed_port(8000)
        assert endpoint == await session.resolve_exposed_port(8000)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        with closing(writer):
            writer.write(b"GET /page HTTP/1.0\r\n\r\n")
            assert (await reader.read()).endswith(b"served\n")

    async with await client.create() as session:
        await fetch_through(session)
        with pytest.raises(errors.ExposedPortUnavailableError, match="not configured"):
            await session.resolve_exposed_port(8001)
    with pytest.raises(errors.ExposedPortUnavailableError, match="could not be resolved"):
        await session.resolve_exposed_port(8000)
    async with await client.resume(session.state) as resumed:
        await fetch_through(resumed)


async def test_a_flood_of_output_is_cut_in_the_middle(session):
    update = await session.pty_exec_start("echo first; yes | head -c 40000000; echo last", yield_time_s=30)
    assert (update.output[:5], update.output[-5:], update.exit_code) == (b"first", b"last\n", 0)
    assert b"bytes left out" in update.output
    assert len(update.output) < 2 << 20


@pytest.mark.parametrize("size", [0, 5, 6 << 20])
async def test_a_file_comes_back_as_it_was_written(session, size):
    data = random.Random(0).randbytes(size)
    await session.write(Path("new/folder/file"), io.BytesIO(data))
    assert (await session.read(Path("/project/new/folder/file"))).read() == data
    assert [(entry.path, entry.size) for entry in await session.ls("new/folder")] == [
        ("/project/new/folder/file", size)
    ]


async def test_file_errors_are_the_sdks(session):
    await session.exec("echo secret > mine; chmod 600 mine; ln -s /etc out")
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("absent"))
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("mine"), user="nobody")
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.write(Path("mine"), io.BytesIO(b""), user="nobody")
    with pytest.raises(errors.InvalidManifestPathError):
        await session.read(Path("out/passwd"))


async def test_the_workspace_goes_in_and_out_as_a_tar_file(session):
    await session.hydrate_workspace(archive("packed/note", b"hello", "w:gz"))
    with await session.persist_workspace() as data, tarfile.open(fileobj=data) as tar:
        assert tar.extractfile("packed/note").read() == b"hello"


async def test_an_archive_cannot_leave_the_workspace(session):
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.hydrate_workspace(archive("../escaped", b""))
    assert not (await session.exec("test -e /escaped")).ok()
