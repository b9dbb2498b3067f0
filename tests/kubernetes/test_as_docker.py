"""The `as_docker` profile and container settings in a pod, and namespaces and nodes that are particular."""

import asyncio

import pytest

from harness.errors import UsageError
from harness.images import ImageError
from harness.sandbox import EngineError, MainProcessError, StartError
from tests.commands.probes import output
from tests.kubernetes.looking import pod_of, staying
from tests.sandbox.test_main_process import service_image

pytestmark = pytest.mark.slow


async def test_pod_runs_the_images_entrypoint_with_dockers_privileges_and_its_settings(cluster, namespace):
    settings = {
        "hostname": "db-1",
        "extra_hosts": {"other": "127.0.0.9"},
        "shm_size": "8m",
        "tmpfs": {"/scratch": "mode=1777,size=2m"},
        "ulimits": {"nofile": (900, 1000)},
        "sysctls": {"net.ipv4.tcp_syncookies": 0},
        "groups": ["55"],
        "cap_drop": ["CHOWN"],
    }
    image = await asyncio.to_thread(cluster.push, service_image())
    async with namespace.open(image, as_docker=True, user="root", container=settings) as box:
        status = await box.main.status()
        assert (status.health, status.log) == ("healthy", "hello nobody /tmp 1\n")
        script = """chroot / true; echo $? $(hostname) $(grep other /etc/hosts) $(ulimit -n) $(id -G)
        echo $(df /dev/shm /scratch | awk 'NR > 1 {print $2}') $(cat /proc/sys/net/ipv4/tcp_syncookies)
        echo $(awk '/^(CapEff|NoNewPrivs)/ {print $2}' /proc/self/status)"""
        assert (await output(box, script)).splitlines() == [
            "0 db-1 127.0.0.9 other 900 0 55",
            "8192 2048 0",
            "00000000a80405fa 0",  # Docker's, without CHOWN, and with no network without NET_RAW.
        ]
        assert "limits" not in pod_of(namespace, box)["spec"]["containers"][0]["resources"]


async def test_what_cannot_run_as_on_docker_is_an_error(cluster, namespace, busybox, own_labels):
    async def fails(kind, words, image=busybox, engine=(), **options):
        options |= {"as_docker": True, "network": "open", "labels": own_labels}
        with pytest.raises(kind, match=f"(?s){words}"):
            await namespace.open(image, engine_options=engine, **options).__aenter__()

    await asyncio.gather(
        fails(MainProcessError, "status 3.*oops", container={"command": ["sh", "-c", "echo oops; exit 3"]}),
        fails(ImageError, "Cannot read the entrypoint.*404", f"{cluster.registry}/missing:1"),
        fails(UsageError, "restricted.*as_docker=False", engine={"restricted": True}),
        fails(
            UsageError, "security option 'label=disable'", container={"security_options": ["label:disable"]}
        ),
    )
    assert staying(namespace, own_labels) == []


async def test_limit_range_admits_the_network_test_and_a_pod_that_it_refuses_gets_advice(cluster, busybox):
    strict = cluster.namespace()
    limits = [{"type": "Container", "min": {"cpu": "50m", "memory": "100Mi"}}]
    strict.create(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "a"}, "spec": {"limits": limits}}
    )
    async with strict.open(busybox) as box:
        assert await output(box, "head -c 100000000 /dev/zero >/dev/shm/big; echo $?") == "0"
    with pytest.raises(EngineError, match=r"minimum cpu usage.*LimitRange.*cpu_request"):
        await strict.open(busybox, engine_options={"cpu_request": "10m"}).__aenter__()


async def test_nodes_of_another_architecture_are_named_as_the_likely_cause(namespace, busybox):
    own = namespace.kubectl("get", "nodes", "--output=jsonpath={.items[0].status.nodeInfo.architecture}")
    other = "arm64" if own == "amd64" else "amd64"
    with pytest.raises(StartError, match=f"asks for an {other} node.*images for {own}.*architecture={own}"):
        await namespace.open(
            busybox, architecture=other, network="open", engine_options={"schedule_timeout": 1}
        ).__aenter__()
