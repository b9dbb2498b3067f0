"""Commands in images that differ from the default one."""

import asyncio
from contextlib import closing

import docker
import pytest

from harness.errors import HarnessError
from harness.sandbox import Sandbox
from tests import foreign_images
from tests.commands.probes import output

pytestmark = pytest.mark.slow


async def restarted_with(new_box, files, image=None, **options):
    """A sandbox that had these files when its agent started."""
    box = await new_box(image, keep=True, **options)
    for path, text in files.items():
        await output(box, f"mkdir -p $(dirname {path}); cat >{path}; chmod +x {path}", stdin=text)
    await box.stop()
    return Sandbox.attach(box.ticket, restart=True)


async def test_only_sh(new_box):
    box = await new_box(foreign_images.busybox())
    assert box.environment.shell == "/bin/sh"
    text = "é \" ' $x \\\n" * 40_000
    assert await output(box, f"echo $#; cat <<'END'\n{text}END") == f"0\n{text}".strip()
    assert await output(box, "cat", stdin=b"hi") == "hi"
    assert (await box.run("-x")).exit_code == 127
    script = """
        setsid sleep 600 & su -s /bin/sh nobody -c 'setsid env -i /bin/sleep 600 &'
        until ps | grep -q '^ *[0-9]* nobody.*sleep'; do :; done; echo begun; sleep 600
    """
    async with box.start(script) as process:
        assert await process.stdout.receive() == b"begun\n"
        process.cancel()
        assert (await process.wait()).cancelled
    assert "sleep" not in await output(box, ["ps"])


async def test_no_shell(new_box):
    box = await new_box(foreign_images.no_shell())
    assert (box.environment.shell, await output(box, ["echo", "ok"])) == ("", "ok")
    with pytest.raises(HarnessError, match="no shell"):
        await box.run("echo ok")


async def test_user_folder_and_variables_are_the_images(new_box):
    box = await new_box(foreign_images.non_root())
    shown = await output(box, "touch made; echo $(id -u) $PWD $HOME $PATH $GREETING")
    assert shown == "4321 /srv/app / /opt/a/bin:/usr/bin:/bin hello from the image"
    assert await output(box, "echo $(id -u) $HOME", user="root") == "0 /root"


async def test_variables_differ_from_those_of_docker_exec_only_as_documented(new_box):
    hostile = ["PYTHONPATH=/x", "PYTHONHOME=/x", "LD_PRELOAD=/x.so", "LD_LIBRARY_PATH=/x", "EMPTY=", "A=b=c"]
    image = foreign_images.with_config(Env=[foreign_images.PATH, *hostile])
    ours = set((await output(await new_box(image), ["env"])).splitlines())
    with closing(docker.from_env()) as client:
        plain = client.containers.run(image, ["sleep", "60"], detach=True, network_mode="none")
        try:
            theirs = set(plain.exec_run(["env"]).output.decode().splitlines())
        finally:
            plain.remove(force=True)
    differing = {line.partition("=")[0] for line in ours ^ theirs}
    assert differing == {"HOSTNAME", "EDITOR", "VISUAL", "GIT_EDITOR", "PAGER", "SHELL"}


@pytest.mark.parametrize("profile", ["", ". ~/.bashrc"], ids=["bashrc alone", "through the profile"])
async def test_start_up_files_are_read_once_and_add_to_the_images_path(new_box, profile):
    files = {
        "/opt/a/bin/a": "#!/bin/sh\necho a",
        "/opt/b/bin/b": "#!/bin/sh\necho b",
        "/etc/profile": "PATH=/usr/bin:/bin",
        "/root/.profile": f"# Some read .bashrc here.\n{profile}",
        "/root/.bashrc": """
            case $- in *i*) ;; *) return;; esac
            echo Welcome; read answer; echo once >>/readings; cd /
            export PATH=/opt/b/bin:$PATH CONDA_PREFIX=/opt/b EDITOR=vi
        """,
    }
    async with await restarted_with(new_box, files, env={"PATH": "/opt/a/bin:/usr/bin:/bin"}) as box:
        for _ in range(3):
            shown = await output(box, "echo $(a) $(b) $CONDA_PREFIX $EDITOR $PWD $(cat /readings)")
            assert shown == "a b /opt/b true /workspace once"


async def test_sh_reads_its_profile_too(new_box):
    files = {"/etc/profile": "export PATH=/opt/b/bin:$PATH"}
    async with await restarted_with(new_box, files, foreign_images.busybox()) as box:
        assert (await output(box, "echo $PATH")).startswith("/opt/b/bin:/usr/local/sbin:")


async def test_start_up_file_that_hangs_is_given_up_on(new_box):
    async with await restarted_with(new_box, {"/root/.bashrc": "sleep 600"}) as box:
        async with asyncio.timeout(5):
            assert await output(box, ["echo", "ok"]) == "ok"
        assert await output(box, "pgrep -c sleep; echo ok") == "0\nok"


async def test_default_image_has_its_character_sets_indexed_so_that_shells_start_quickly(box):
    script = "test -s /usr/lib/gconv/gconv-modules.cache && iconv -f SJIS -t UTF-8"
    assert await output(box, script, stdin="日本".encode("sjis")) == "日本"


async def test_images_user_can_write_to_the_workdir_of_a_read_only_root(new_box):
    box = await new_box(foreign_images.non_root(), read_only=True)
    assert await output(box, "touch made; stat -c %u made") == "4321"
