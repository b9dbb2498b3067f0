"""Images that nobody prepared for a cluster, and what their pods are given."""

import asyncio
import json
from contextlib import closing

import docker
import pytest

from harness import images
from harness.sandbox.errors import StartError
from tests import foreign_images
from tests.commands.probes import output
from tests.kubernetes.looking import pod_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def non_root(cluster):
    return cluster.push(foreign_images.non_root())


@pytest.fixture(scope="module")
def restricted(cluster):
    return cluster.namespace(security="restricted")


async def test_user_folder_and_variables_are_the_images(namespace, non_root):
    async with namespace.open(non_root) as box:
        shown = await output(box, "touch made; echo $(id -u) $PWD $HOME $PATH $GREETING")
        assert shown == "4321 /srv/app / /opt/a/bin:/usr/bin:/bin hello from the image"
        assert await output(box, "echo $(id -u) $HOME", user="root") == "0 /root"


async def test_image_with_no_shell_and_no_workdir(cluster, namespace):
    async with namespace.open(await asyncio.to_thread(cluster.push, foreign_images.no_shell())) as box:
        await box.write_file("note", b"hi")
        assert await output(box, ["cat", "/workspace/note"]) == "hi"


async def test_preloaded_library_that_stops_the_runtime_still_reaches_commands(cluster, namespace, tmp_path):
    # A libc older than the runtime's, in place of its own.
    base = foreign_images.old_glibc()
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\nENV LD_PRELOAD=/lib64/libc.so.6 PYTHONHOME=/x\n")
    with closing(docker.from_env().api) as api:
        built = await asyncio.to_thread(images.build_dockerfile, api, tmp_path / "Dockerfile")
    async with namespace.open(await asyncio.to_thread(cluster.push, built.name)) as box:
        assert (
            await output(box, "echo $LD_PRELOAD $PYTHONHOME ${LD_AUDIT-none}") == "/lib64/libc.so.6 /x none"
        )
        assert pod_of(namespace, box)["spec"]["initContainers"][1]["command"][0] == "/bin/sh"


async def test_restricted_namespace_takes_an_image_or_a_user_that_is_not_root(restricted, non_root, busybox):
    async def identity(image, **options):
        async with restricted.open(image, **options) as box:
            return await output(box, "touch made && echo $(id -u) $(stat -c %u .) $PWD")

    own, given, root = await asyncio.gather(
        identity(non_root), identity(busybox, user="1000"), identity(busybox), return_exceptions=True
    )
    assert (own, given) == ("4321 4321 /srv/app", "1000 1000 /workspace")
    assert isinstance(root, StartError)
    assert "image will run as root" in str(root)
    assert "give a numeric user" in str(root)


async def test_read_only_root_keeps_the_images_files_in_a_workdir_that_can_be_written(namespace, busybox):
    async with namespace.open(busybox, read_only=True, workdir="/etc") as box:
        assert await output(box, "touch made /tmp/made && grep -c nobody passwd") == "1"
        assert b"Read-only" in (await box.run("touch /bin/made")).stderr


async def test_pod_has_its_settings_and_shows_no_variable_and_no_part_of_the_cluster(namespace, busybox):
    handler = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    namespace.create({**handler, "metadata": {"name": namespace.name}})
    env = {"KEY": "hidden $(HOME) $$ é\n" * 5000, "odd name": "x"}
    overlay = {
        "metadata": {"labels": {"team": "a"}},
        "spec": {"containers": [{"name": "sandbox", "env": [{"name": "ADDED", "value": "yes"}]}]},
    }
    options = {"pod": overlay, "pull_secrets": "one, two", "memory_request": "100Mi", "deadline": "900"}
    async with namespace.open(
        busybox,
        env=env,
        memory="200m",
        cpus=0.5,
        workdir="/$(HOME)",
        runtime=namespace.name,
        engine_options=options,
    ) as box:
        pod = pod_of(namespace, box)
        variables = (await box.run(["env"])).stdout.decode()
        assert f"KEY={env['KEY']}\n" in variables
        assert {"odd name=x", "ADDED=yes"} <= set(variables.splitlines())
        assert "KUBERNETES" not in variables
        assert "LD_" not in variables
        assert await output(box, "pwd; ls /var/run/secrets /run/secrets 2>&-; true") == "/$(HOME)"
        assert "hidden" not in json.dumps(pod) + await output(box, "cat /proc/1/cmdline")
        assert (await box.run("touch /.farhand/made")).exit_code == 1

    spec = pod["spec"]
    assert spec["containers"][0]["resources"] == {
        "requests": {"cpu": "100m", "memory": "100Mi"},
        "limits": {"cpu": "500m", "memory": str(200 << 20)},
    }
    assert spec["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]
    assert (spec["runtimeClassName"], spec["activeDeadlineSeconds"]) == (namespace.name, 900)
    assert pod["metadata"]["labels"]["team"] == "a"
