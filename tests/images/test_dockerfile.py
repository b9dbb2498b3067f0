import asyncio
import os
import secrets
import threading

import docker
import pytest

from harness import images
from harness.concurrency import in_daemon_thread, in_thread
from harness.errors import UsageError
from harness.images import heredocs
from harness.images.catalog import engine_architecture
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
    assert (seen[-1].done, seen[-1].total) == (1, 2)

    os.utime(tmp_path / "data", (1, 1))
    (tmp_path / "unrelated").touch()
    assert build(tmp_path).name == first.name

    (tmp_path / "data").write_text("two")
    assert run(api, build(tmp_path).name, ["cat", "/data"]) == "two"


async def test_a_build_ends_when_its_caller_is_cancelled(build, base, tmp_path):
    (tmp_path / "Dockerfile").write_text(base + 'RUN echo "slee"p; sleep 600\n')
    sleeping, ended = threading.Event(), threading.Event()

    def work():
        try:
            build(tmp_path, progress=lambda step: step.detail.endswith(" sleep") and sleeping.set())
        finally:
            ended.set()

    building = asyncio.create_task(in_daemon_thread(work))
    assert await in_thread(sleeping.wait, 120)
    building.cancel()
    assert await in_thread(ended.wait, 120)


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
    with pytest.raises(images.ImageError, match=r"(?s)42 apples.*exit code: 3"):
        build(tmp_path)


def test_what_only_buildkit_does_is_done(api, build, base, tmp_path):
    (tmp_path / "tool").write_text("mounted")
    text = f"""
        FROM {foreign_images.busybox()} AS unused
        RUN false
        {base}
        ARG TARGETARCH TARGETOS
        COPY --chmod=751 tool /copied
        RUN --mount=type=cache,target=/cache --mount=source=tool,target=/tool \\
            echo $TARGETOS $TARGETARCH $(cat /tool) $(stat -c %a /copied) $(grep -c pg /etc/hosts) >/seen
    """
    image = build(None, text=text, context=tmp_path, labels={"a": "b, c=d"}, extra_hosts=["pg:127.0.0.9"])
    assert run(api, image.name, ["cat", "/seen"]) == f"linux {engine_architecture(api)} mounted 751 1"
    assert image.config["Labels"]["a"] == "b, c=d"
    assert not api.inspect_image(image.id)["RepoTags"][1:]


HEREDOCS = """
ARG WORD=argument
RUN <<EOF
# Not the Dockerfile's comment, and the next line is empty.

printf '%s\\n' "it's $WORD" \\
  'a\\b' >/out
EOF
run cat <<-"ONE" >>/out && \\
    cat <<TWO >>/out
\t$WORD
\tONE
RUN $WORD
TWO
RUN echo $((1 << 3)) '<<EOF' >>/out
RUN <<EOF
#!/bin/sed 1d;w /script
interpreted
EOF
COPY --chown=7:8 <<-'EOF' /file
\t$copied
\tEOF
COPY <<a.txt plain <<b.txt /many/
first
a.txt
second
b.txt
"""


@pytest.mark.parametrize("newline", ["\n", pytest.param("\r\n", marks=pytest.mark.slow)])
def test_here_documents_give_the_same_files_on_every_engine(api, build, base, tmp_path, newline):
    (tmp_path / "Dockerfile").write_text(base + HEREDOCS, newline=newline)
    (tmp_path / "plain").write_text("third\n")
    image = build(tmp_path)
    shown = run(api, image.name, ["sh", "-c", "cat /out /script /file /many/*; stat -c '%a %u:%g' /file"])
    assert shown.splitlines() == [
        *("it's argument", "a\\b", "$WORD", "RUN argument", "8 <<EOF"),
        *("interpreted", "$copied", "first", "second", "third", "644 7:8"),
    ]
    assert build(tmp_path).id == image.id


def test_a_copied_document_that_old_docker_cannot_expand_is_refused_by_line():
    text = "FROM scratch\nCOPY <<EOF /file\n$NAME\nEOF\n"
    with pytest.raises(UsageError, match=r"Line 2 .*Docker 23"):
        heredocs.rewrite(text, "helper")
    with_parser = "# syntax=parser\n" + text
    assert heredocs.rewrite(with_parser, "helper") == (with_parser, {})


def test_excluded_paths_stay_out_whatever_their_names_and_the_ignore_file(api, build, base, tmp_path):
    excluded = [".env", "keys", "sub/[id] (1)+$.pem", "!a", "#b", " c ", "d\ne", "f*", "g\\h", "é{2}|^"]
    kept = ["sub/.env", "sub/i", "fine", "xenv"]
    for name in [*excluded, *kept]:
        path = tmp_path / name / "id" if name == "keys" else tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / ".dockerignore").write_text(".dockerignore\n!.env\n!keys/id")
    image = build(None, text=base + "COPY . /app", context=tmp_path, exclude=excluded)
    found = run(api, image.name, ["find", "/app", "-type", "f"])
    assert sorted(found.splitlines()) == sorted(f"/app/{name}" for name in kept)
    with pytest.raises(UsageError, match="inside its context"):
        build(None, text=base, context=tmp_path, exclude=[str(tmp_path / ".env")])


def test_a_build_for_another_architecture_says_so_to_its_steps(build, tmp_path):
    other = "arm64" if os.uname().machine == "x86_64" else "amd64"
    text = "FROM scratch\nARG TARGETARCH\nLABEL for=$TARGETARCH\nCOPY <<EOF /file\ntext\nEOF\n"
    image = build(None, text=text, context=tmp_path, platform=f"linux/{other}")
    assert (image.architecture, image.config["Labels"]["for"]) == (other, other)


@pytest.mark.parametrize("content", [None, "FROM scratch".encode("utf-16")])
def test_a_missing_or_unreadable_dockerfile_is_named(build, tmp_path, content):
    if content:
        (tmp_path / "Dockerfile").write_bytes(content)
    with pytest.raises(UsageError, match=r"Cannot read .*Dockerfile"):
        build(tmp_path)


@pytest.mark.slow
def test_a_baked_image_needs_no_volume_and_keeps_its_settings(own_images, monkeypatch, tmp_path, request):
    (tmp_path / "config.json").write_text('{"credsStore": "gone"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    api = docker.from_env().api
    request.addfinalizer(api.close)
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
