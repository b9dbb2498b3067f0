import os
import secrets
import socket
from contextlib import closing

import pytest

from harness import images
from harness.errors import UsageError
from harness.images import layers
from harness.images.catalog import engine_architecture
from harness.images.progress import silent
from tests import foreign_images
from tests.cli.driving import Farhand
from tests.images.registries import registry


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.mark.parametrize("name", ["", "my image", "a\nRUN b", "../containers/x", "a/../../info", "a?b"])
def test_a_name_that_is_not_one_never_reaches_the_engine(name):
    with pytest.raises(UsageError, match="not the name of an image"):
        images.resolve(None, name)


def test_farhands_own_names_are_never_asked_of_a_registry(api, monkeypatch):
    monkeypatch.setattr(api, "pull", lambda *arguments, **options: pytest.fail("It was pulled."))
    with pytest.raises(images.ImageError, match="build_workspace"):
        images.resolve(api, "farhand-workspace:0123456789abcdef")


def test_a_registry_out_of_reach_is_named(api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{unused.getsockname()[1]}/app:1"
        with pytest.raises(images.ImageError, match=f"Cannot find the image {name}.*refused.*Check its name"):
            images.resolve(api, name)


@pytest.mark.slow
def test_an_image_that_the_registry_lacks_is_named(api, address):
    with pytest.raises(images.ImageError, match=r"absent:1.*manifest unknown.*docker login"):
        images.resolve(api, f"{address}/absent:1")


@pytest.mark.slow
def test_a_pushed_image_is_pulled_when_missing_with_progress_both_ways(api, address, own_images, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/noise").write_bytes(os.urandom(4 << 20))
    version = secrets.token_hex(4)
    name = f"farhand-test-noise:{version}"
    layers.load(api, name, [layers.pack(tmp_path / "tree")], engine_architecture(api), {}, silent)
    own_images.append(name)
    original = images.resolve(api, name).id

    up, down = [], []
    remote = images.push(api, name, f"{address}/team/noise", up.append)
    own_images.append(remote)
    assert remote == f"{address}/team/noise:{version}"
    api.remove_image(name)
    api.remove_image(remote)
    assert images.resolve(api, remote, down.append).id == original
    for seen in (up, down):
        assert seen[-1].done == seen[-1].total >= 4 << 20


@pytest.mark.slow
def test_the_command_builds_bakes_and_pushes_for_another_architecture(api, address, own_images, tmp_path):
    other = "arm64" if engine_architecture(api) == "amd64" else "amd64"
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nLABEL test={secrets.token_hex()}\nCOPY Dockerfile /")
    with closing(Farhand(tmp_path)) as farhand:
        built = farhand("image", "build", "-f", ".", "--architecture", other).out.strip()
        own_images.append(built)
        pushed = farhand("image", "build", "--from", built, "--bake", "--push", address).out.split()
        own_images += [pushed[0].removeprefix(f"{address}/"), *pushed]
        refused = farhand(
            "image", "build", "--from", built, "--architecture", engine_architecture(api), status=1
        )
    assert f"is for {other}" in refused.err
    assert [images.resolve(api, name).architecture for name in pushed] == [other, other]


@pytest.mark.slow
def test_a_push_that_fails_is_an_error(api, own_images):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{unused.getsockname()[1]}/app:1"
        own_images.append(name)
        with pytest.raises(images.ImageError, match=f"Cannot push {name}.*refused"):
            images.push(api, foreign_images.busybox(), name)
