import json
import os
import subprocess
import sys
import tarfile

import pytest

from harness import images
from harness.images import toolchain
from harness.images.catalog import engine_architecture
from harness.images.definition import architecture_named
from harness.images.progress import silent
from harness.images.runtime import parts
from tests import foreign_images
from tests.images.containers import run

pytestmark = pytest.mark.slow

LOAD_EVERYTHING = """
import glob, importlib, io, json, os, pwd, subprocess, sys
for path in glob.glob(sys.path[1] + "/*.so"):
    importlib.import_module(os.path.basename(path).partition(".")[0])
import asyncio, grpc.aio, grpc_health.v1.health, grpc_reflection.v1alpha.reflection, hashlib
import sandbox_agent.wire.sandbox_pb2_grpc
from PIL import Image
for format in ("PNG", "JPEG", "WEBP", "TIFF", "AVIF"):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), format)
    Image.open(picture).load()
print(json.dumps({
    "nobody": pwd.getpwnam("nobody").pw_uid,
    "sha256": hashlib.sha256(b"abc").hexdigest()[:8],
    "machine": os.uname().machine,
    "libraries": sorted({line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}),
}))
"""


@pytest.fixture(scope="module")
def volumes(api):
    return images.runtime_volumes(api, engine_architecture(api))


@pytest.mark.parametrize("image", ["busybox", "musl", "old_glibc", "non_root"])
def test_runtime_loads_only_its_own_libraries(api, volumes, image):
    hostile = ["LD_LIBRARY_PATH=/lib64:/lib", "PYTHONHOME=/nowhere", "PYTHONPATH=/bin", "LANG=xx_XX.KOI8-R"]
    argv = [*images.PYTHON, "-c", LOAD_EVERYTHING]
    name = getattr(foreign_images, image)()
    seen = json.loads(run(api, name, argv, volumes=volumes, environment=hostile, read_only=True))
    assert (seen["nobody"], seen["sha256"]) == (65534, "ba7816bf")
    assert "/.farhand/runtime/lib/libnss_files.so.2" in seen["libraries"]
    assert [path for path in seen["libraries"] if not path.startswith("/.farhand/runtime/")] == []


def test_child_python_starts_from_sys_executable_with_no_shell_and_no_variables(api, volumes):
    child = "import sandbox_agent; print(sandbox_agent.__file__)"
    parent = f"import os, sys; os.execve(sys.executable, [sys.executable, '-I', '-c', {child!r}], {{}})"
    output = run(api, foreign_images.no_shell(), [*images.PYTHON, "-c", parent], volumes=volumes)
    assert output == "/.farhand/agent/sandbox_agent/__init__.py"


def test_every_module_has_bytecode_that_is_never_checked_against_its_source(api):
    for part in parts(engine_architecture(api)):
        with tarfile.open(part.layer(silent)) as layer:
            members = {member.name: member for member in layer}
            sources = [name for name in members if name.endswith(".py")]
            assert sources
            for source in sources:
                folder, file = os.path.split(source)
                bytecode = members[f"{folder}/__pycache__/{file[:-3]}.cpython-313.pyc"]
                assert layer.extractfile(bytecode).read(8)[4] == 0b01  # Hash-based, with no check.


def test_a_warm_start_makes_one_call_and_imports_no_build_tools(api, volumes):
    script = f"""
import sys, docker
from harness import images
api = docker.from_env().api
calls = []
api.hooks["response"].append(lambda response, **options: calls.append(response.url))
images.runtime_volumes(api, {engine_architecture(api)!r})
print(len(calls), "rattler" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n"


def test_an_architecture_with_no_runtime_is_named(api):
    with pytest.raises(images.ImageError, match=r"no runtime for the architecture 's390x'.*amd64 or arm64"):
        images.runtime_volumes(api, "s390x")


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"])
def test_wheels_come_from_the_users_index(variable, monkeypatch, tmp_path):
    page = tmp_path / "index/grpcio/index.html"
    page.parent.mkdir(parents=True)
    page.write_text('<!DOCTYPE html><a href="grpcio-0.0.7-py3-none-any.whl">wheel</a>')
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_REQUIRE_VIRTUALENV", "1")
    monkeypatch.setenv(variable, (tmp_path / "index").as_uri())
    with pytest.raises(images.ImageError, match=r"(?s)PIP_INDEX_URL.*from versions: 0\.0\.7\)"):
        toolchain.install_wheels(tmp_path / "wheels", architecture_named("amd64"), silent)


def test_runtime_image_copies_itself_as_any_user_and_again_after_a_restart(api, tmp_path):
    tmp_path.chmod(0o777)
    user = str(os.getuid() or 4321)
    for _ in range(2):
        run(api, images.runtime_image(api), [], command=["/out"], binds=[f"{tmp_path}:/out"], user=user)
    argv = [*images.PYTHON, "-c", LOAD_EVERYTHING]
    seen = json.loads(run(api, foreign_images.busybox(), argv, binds=[f"{tmp_path}:/.farhand:ro"]))
    assert seen["nobody"] == 65534


def test_runtime_for_the_other_architecture_runs_under_emulation(api):
    other = architecture_named("arm64" if engine_architecture(api) == "amd64" else "amd64")
    qemu = foreign_images.debian_file(["qemu-user-static"], f"bin/qemu-{other.machine}-static").resolve()
    output = run(
        api,
        foreign_images.busybox(),
        ["/qemu", *images.PYTHON, "-c", LOAD_EVERYTHING],
        volumes=images.runtime_volumes(api, other.name),
        binds=[f"{qemu}:/qemu:ro"],
    )
    seen = json.loads(output)
    assert (seen["machine"], seen["nobody"]) == (other.machine, 65534)
