import os
import secrets

import pytest

from harness import images
from harness.errors import UsageError
from tests import foreign_images
from tests.images.containers import run


@pytest.fixture
def base():
    return f"FROM {foreign_images.busybox()}\nLABEL test={secrets.token_hex()}\n"


@pytest.fixture
def build(api, own_images):
    def build(path, **options):
        image = images.build_dockerfile(api, path, network=False, **options)
        own_images.append(image.name)
        return image

    return build


def test_an_image_is_built_again_only_when_its_content_changes(api, build, base, tmp_path):
    (tmp_path / "Dockerfile").write_text(base + "COPY data /data\n")
    (tmp_path / "data").write_text("one")
    seen = []
    first = build(tmp_path, progress=seen.append)
    assert first.name.startswith("farhand-dockerfile:")
    assert (seen[-1].done, seen[-1].total) == (2, 3)

    os.utime(tmp_path / "data", (1, 1))
    (tmp_path / "unrelated").touch()
    assert build(tmp_path).name == first.name

    (tmp_path / "data").write_text("two")
    assert run(api, build(tmp_path).name, ["cat", "/data"]) == "two"


def test_files_saved_on_windows_still_keep_a_secret_out(api, build, base, tmp_path):
    context = tmp_path / "project"
    context.mkdir()
    text = base + "ARG NAME\nCOPY . /$NAME\n"
    (tmp_path / "dev.Dockerfile").write_text(text, "utf-8-sig", newline="\r\n")
    (context / ".dockerignore").write_text(".env\n# a comment\n.dockerignore\n", "utf-8-sig", newline="\r\n")
    (context / ".env").write_text("KEY=1")
    (context / "kept").touch()
    image = build(tmp_path / "dev.Dockerfile", context=context, arguments={"NAME": "app"})
    assert run(api, image.name, ["ls", "-A", "/app"]) == "kept"


def test_a_failed_step_is_reported_with_its_output(build, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {foreign_images.busybox()}\nRUN echo $((6*7)) apples; exit 3\n"
    )
    with pytest.raises(images.ImageError, match=r"(?s)non-zero code: 3.*42 apples"):
        build(tmp_path)


def test_a_dockerfile_that_needs_buildkit_says_how_to_go_on(build, tmp_path):
    text = f"FROM {foreign_images.busybox()}\nRUN --mount=type=cache,target=/c true\n"
    (tmp_path / "Dockerfile").write_text(text)
    with pytest.raises(images.ImageError, match="build it with `docker build`"):
        build(tmp_path)


@pytest.mark.parametrize("content", [None, "FROM scratch".encode("utf-16")])
def test_a_missing_or_unreadable_dockerfile_is_named(build, tmp_path, content):
    if content:
        (tmp_path / "Dockerfile").write_bytes(content)
    with pytest.raises(UsageError, match=r"Cannot read .*Dockerfile"):
        build(tmp_path)


@pytest.mark.slow
def test_a_baked_image_needs_no_volume_and_keeps_its_settings(api, own_images):
    base = images.resolve(api, foreign_images.non_root())
    baked = images.bake(api, base.name)
    own_images.append(baked.name)
    assert baked.has_runtime
    assert not base.has_runtime
    for key in ("User", "WorkingDir", "Env", "Entrypoint", "Cmd"):
        assert baked.config[key] == base.config[key]
    script = "import grpc, os, sandbox_agent; print(os.getuid())"
    assert run(api, baked.name, [*images.PYTHON, "-c", script]) == "4321"
    assert images.bake(api, base.name).id == images.bake(api, baked.name).id == baked.id
