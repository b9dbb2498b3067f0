"""What `--with` adds works as it would on a developer's machine. The image is built once, and kept."""

import io

import docker
import pytest
from PIL import Image, ImageOps

from harness import images
from harness.concurrency import in_thread
from harness.sandbox import Sandbox
from tests.commands.probes import output

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
async def tools(anyio_backend):
    api = docker.from_env().api
    # No C compiler is named: Rust must bring one.
    image = await in_thread(images.build_workspace, api, ["firefox", "nodejs", "postgresql", "rust"])
    api.close()
    async with Sandbox.open(image.name) as box:
        yield box


C_PROGRAM = """
#define _GNU_SOURCE
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <zstd.h>
int half(int);
int main(int count, char **words) {
    /* With newer headers than the image's C library, strtol would be a symbol that it lacks. */
    printf("%d %g %d", half(strtol(words[1], NULL, 0)), sqrt(count + 7), ZSTD_versionNumber() > 0);
}
"""


async def test_c_builds_against_installed_libraries_and_its_own(tools):
    await tools.write_file("main.c", C_PROGRAM)
    script = """
        set -e
        echo 'int half(int number) { return number / 2; }' >half.c
        gcc -shared -fPIC half.c -o /usr/local/lib/libhalf.so; ldconfig
        make --silent main LDFLAGS=-L/usr/local/lib LDLIBS="-lhalf -lm $(pkg-config --libs libzstd)"
        cc -c half.c; ar rc libhalf.a half.o; strip main; ./main 84
    """
    assert await output(tools, script) == "42 3 1"


async def test_cargo_builds_and_tests(tools):
    script = "cargo new -q hello && cd hello && cargo run -q --offline && cargo test -q --offline"
    shown = await output(tools, script, timeout=300)
    assert shown.startswith("Hello, world!")
    assert "test result: ok" in shown


async def test_npm_runs_a_script(tools):
    script = """mkdir web; cd web; npm init -y >/dev/null; npm pkg set 'scripts.answer=node -p "6*7"'"""
    assert await output(tools, f"{script}; npm run -s answer") == "42"


async def test_postgres_runs_as_its_own_user(tools):
    script = """
        set -e
        su - postgres -c 'initdb --no-sync -D data && pg_ctl -D data -l log start' >/dev/null
        runuser -u postgres -- psql -h localhost -Atc "select current_user, upper('é')"
    """
    assert await output(tools, script) == "postgres|É"


async def test_packages_scripts_have_run_and_their_variables_reach_any_command(tools):
    variables = (await output(tools, ["env"])).splitlines()
    assert "GSETTINGS_SCHEMA_DIR=/usr/share/glib-2.0/schemas" in variables
    assert not [variable for variable in variables if "CONDA_" in variable]
    await output(tools, "test -s /usr/lib/gdk-pixbuf-*/*/loaders.cache")


async def test_a_browser_draws_letters_and_not_boxes(tools):
    families = ("serif", "sans-serif", "monospace")
    cell = "position: absolute; top: 0; font-size: 150px"
    page = (
        f'<div style="{cell}; left: {200 * index}px; font-family: {family}">L</div>'
        for index, family in enumerate(families)
    )
    await tools.write_file("page.html", "<!doctype html>" + "".join(page))
    script = "firefox --headless --window-size 600,200 --screenshot $PWD/page.png file://$PWD/page.html"
    await output(tools, script, timeout=300)
    ink = ImageOps.invert(Image.open(io.BytesIO(await tools.read_file("page.png"))).convert("L"))
    for index, family in enumerate(families):
        column = ink.crop((200 * index, 0, 200 * (index + 1), 200))
        letter = column.crop(column.getbbox())
        width, height = letter.size
        # A box for a missing glyph has ink in every corner. An L has none in the upper right.
        assert letter.crop((0, height // 2, width // 2, height)).getbbox(), family
        assert not letter.crop((width * 3 // 4, 0, width, height // 2)).getbbox(), family
