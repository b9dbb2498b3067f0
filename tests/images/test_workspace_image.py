import socket
import zipfile

import pytest

from harness import images
from harness.errors import UsageError
from harness.images.build import workspace_name
from harness.images.catalog import engine_architecture
from harness.images.definition import runtime_definition
from tests.images.containers import run


def bash(api, script, image=None, **options):
    return run(
        api, images.resolve(api, image).name, ["/bin/bash", "-euo", "pipefail", "-c", script], **options
    )


def test_the_usual_tools_work(api):
    script = """
        pwd; id -un nobody; stat -c %a /tmp; printf é | wc -m
        printf '#!/usr/bin/env python3\\nprint("env")' >a; printf '#!/bin/sh\\necho sh' >b
        chmod +x a b; ./a; ./b
        echo 'x y' | awk '{print $2}' | sed s/y/z/ | grep z
        git init -q; git add .; git -c user.name=t -c user.email=t@t.test commit -qm first
        git log --format=%s
        tar czf /tmp/t.tgz a; tar tf /tmp/t.tgz; rg -l python3; find . -name b
        ps -o comm= -p 1; curl -s file:///etc/group | head -1; echo '{"a": 5}' | jq .a
        python -c 'import ssl; print(len(ssl.create_default_context().get_ca_certs()) > 50)'
    """
    expected = "/workspace nobody 1777 1 env sh z first a a ./b bash root:x:0: 5 True"
    assert bash(api, script).split() == expected.split()


def test_what_programs_expect_of_a_system_is_there(api):
    script = """
        python -c 'import socket as s; print(s.getprotobyname("tcp"), s.getservbyname("https"))'
        TERM=xterm-256color tput colors; editor --version | grep -o -m1 nano; echo paged | pager
        test "$(hostname)" = $HOSTNAME; date -d @0 +%Z; TZ=Asia/Tokyo date -d @0 +%H
    """
    assert bash(api, script).split() == ["6", "443", "256", "nano", "paged", "UTC", "09"]


def test_root_can_add_a_user_and_become_it(api):
    script = """
        useradd -m app; export KEPT=yes
        su app -c 'echo $(id -u):$(id -G) $HOME $PWD $KEPT $1' -- name argument
        su - app -c 'touch mine; echo $PWD ${KEPT-no}; yes | head -0; echo ${PIPESTATUS[0]}'
        runuser -u app -- id -un; su -s /bin/sh nobody -c 'exit 7' || echo $?
        su app -c 'su -c id' 2>&1 || true; su ghost 2>&1 || true; useradd app 2>&1 || echo $?
    """
    assert bash(api, script).splitlines() == [
        *("1000:1000 /home/app /workspace yes argument", "/home/app no", "141", "app", "7"),
        *("su: only root may change user", "su: user ghost does not exist"),
        *("useradd: user 'app' already exists", "9"),
    ]


def test_pip_installs_a_wheel_whose_script_then_runs(api, tmp_path):
    wheel = tmp_path / "hello-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("hello.py", "def main(): print('hello')")
        archive.writestr("hello-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hello\nVersion: 1\n")
        archive.writestr("hello-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("hello-1.dist-info/entry_points.txt", "[console_scripts]\nhello = hello:main\n")
        archive.writestr("hello-1.dist-info/RECORD", "")
    script = f"pip install -q --no-index /{wheel.name}; hello"
    assert bash(api, script, binds=[f"{wheel}:/{wheel.name}:ro"]) == "hello"


def test_manylinux_wheels_are_accepted_and_load(api):
    wheels = f"/.farhand/runtime/lib/python{runtime_definition().python_series}/site-packages"
    script = f"""PYTHONPATH={wheels} python -c '
import grpc, PIL.Image
from pip._vendor.packaging.tags import platform_tags
print(any(tag.startswith("manylinux_2_34") for tag in platform_tags()))'"""
    assert bash(api, script, volumes=images.runtime_volumes(api, engine_architecture(api))) == "True"


def test_a_package_that_is_not_one_is_refused(api):
    with pytest.raises(UsageError, match="is not a package"):
        images.build_workspace(api, ["nodejs=>=["])


def test_a_package_that_does_not_exist_is_named(api):
    with pytest.raises(images.ImageError, match=r"(?s)no such set of packages.*bash.*99"):
        images.build_workspace(api, ["bash=99"])


@pytest.mark.slow
def test_a_channel_out_of_reach_says_what_to_do(api, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FARHAND_CONDA_CHANNEL", f"http://127.0.0.1:{unused.getsockname()[1]}/forge")
        with pytest.raises(images.ImageError, match=r"(?s)Cannot fetch packages.*Check the network"):
            images.build_workspace(api, ["bash=99"])


def test_a_cache_folder_that_cannot_be_made_says_what_to_do(api, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(images.ImageError, match="XDG_CACHE_HOME"):
        images.build_workspace(api, ["bash=99"])


@pytest.mark.slow
def test_extra_packages_are_added_and_replace_pinned_ones(api, own_images):
    if api.images(name := workspace_name(engine_architecture(api), ["nodejs", "python=3.12"])):
        api.remove_image(name)  # A run that was killed left it.
    seen = []
    image = images.build_workspace(api, ["nodejs", "python=3.12"], progress=seen.append)
    own_images.append(image.name)
    script = "node -p 6*7; npm config get fund; python -c 'import sys; print(sys.version_info[1])'"
    assert bash(api, script, image.name).split() == ["42", "true", "12"]
    assert seen[-1].done == seen[-1].total

    seen.clear()
    assert images.build_workspace(api, ["python=3.12", "nodejs"], progress=seen.append).id == image.id
    assert seen == []
    [listed] = [each for each in images.list_images(api) if each.name == image.name]
    assert (listed.kind, listed.packages) == ("workspace", "nodejs python=3.12")
