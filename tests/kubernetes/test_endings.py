"""Pods that do not start, and pods that end. Most of each test is waiting, so alike cases run together."""

import asyncio
import json

import pytest

from harness.errors import HarnessError
from harness.images import ImageError
from harness.sandbox import Sandbox, SandboxLostError, list_sandboxes, prune_sandboxes, remove_sandbox
from harness.sandbox.errors import EngineError, StartError
from tests.commands.probes import output
from tests.kubernetes.looking import pod_of, staying, until

pytestmark = pytest.mark.slow


async def test_each_failure_to_start_is_told_in_the_clusters_words_and_leaves_nothing(
    cluster, namespace, busybox, own_labels
):
    broken = f"{namespace.name}-broken"
    handler = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "absent"}
    namespace.create({**handler, "metadata": {"name": broken}})

    async def fails(kind, words, image=busybox, engine=(), **options):
        engine = {"schedule_timeout": 2, **dict(engine)}
        with pytest.raises(kind, match=words):
            async with namespace.open(
                image, network="open", labels=own_labels, engine_options=engine, **options
            ):
                pass

    starved = {"name": "sandbox", "resources": {"requests": {"memory": "12Mi"}, "limits": {"memory": "12Mi"}}}
    await asyncio.gather(
        fails(StartError, "Unschedulable.*Insufficient cpu.*schedule_timeout", engine={"cpu_request": 9000}),
        fails(ImageError, "cannot pull .*missing:1.*not found", f"{cluster.registry}/missing:1"),
        fails(ImageError, "InvalidImageName", "No Such:Name"),
        fails(ImageError, "ErrImageNeverPull.*Push Farhand.s images", engine={"registry": None}),
        fails(StartError, "OOM", engine={"pod": {"spec": {"containers": [starved]}}}),
        fails(StartError, "no user 'stranger'", user="stranger"),
        fails(StartError, 'FailedCreatePodSandBox.*"absent"', runtime=broken),
        fails(EngineError, 'RuntimeClass "unknown" not found', runtime="unknown"),
        fails(EngineError, 'unknown field "spec.toleration"', engine={"pod": {"spec": {"toleration": []}}}),
        fails(EngineError, "cannot create resource.*deploy/farhand.yaml", engine={"namespace": "default"}),
    )
    assert staying(namespace, own_labels) == []


async def test_cancelled_start_leaves_nothing(namespace, busybox, own_labels):
    starting = asyncio.create_task(namespace.open(busybox, network="open", labels=own_labels).__aenter__())
    await until(lambda: staying(namespace, own_labels))
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()
    assert staying(namespace, own_labels) == []


async def test_full_quota_is_waited_for_and_then_named(cluster, busybox):
    small = cluster.namespace()
    small.kubectl("create", "quota", "one", "--hard=pods=1")
    await until(lambda: small.kubectl("get", "quota", "one", "--output=jsonpath={.status.used}"))
    async with small.open(busybox, network="open"):
        with pytest.raises(StartError, match="exceeded quota: one"):
            await small.open(busybox, network="open", engine_options={"schedule_timeout": 0.5}).__aenter__()
    async with small.open(busybox, network="open", engine_options={"schedule_timeout": 60}) as box:
        assert await output(box, "echo ok") == "ok"


async def test_user_who_may_not_exec_is_told_so(cluster, busybox):
    limited = cluster.namespace()
    limited.kubectl("patch", "role", "farhand", "--type=json", '--patch=[{"op":"remove","path":"/rules/1"}]')
    with pytest.raises(EngineError, match=r"pods/exec.*deploy/farhand\.yaml"):
        await limited.open(busybox, network="open").__aenter__()
    assert staying(limited) == []


async def test_each_end_of_a_running_pod_is_told_in_the_clusters_words(namespace, busybox, own_labels):
    async def ends(words, script="sleep 600", act=None, **options):
        async with namespace.open(busybox, labels=own_labels, **options) as box:
            running = asyncio.create_task(box.run(script))
            if act:
                await asyncio.to_thread(act, f"farhand-{box.id}")
            with pytest.raises(SandboxLostError, match=words):
                await running

    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    # Under cgroup v1 the kernel kills one process, so the agent is made the likeliest.
    hog = "echo 1000 >/proc/1/oom_score_adj; while :; do cat /dev/zero >>/dev/shm/hog; done"
    shared_memory = {
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "containers": [{"name": "sandbox", "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}],
    }
    await asyncio.gather(
        ends("was deleted", act=lambda name: namespace.kubectl("delete", "pod", name, "--wait=false")),
        ends("EvictionByEvictionAPI", act=evict),
        ends("OOMKilled", hog, memory="128m", engine_options={"pod": {"spec": shared_memory}}),
        ends(
            "Evicted.*ephemeral",
            "head -c 60000000 /dev/zero >/tmp/big; sleep 600",
            read_only=True,
            engine_options={"disk": "120Mi"},
        ),
    )
    assert staying(namespace, own_labels) == []


async def test_pods_end_by_lease_and_deadline_with_no_host_and_prune_spares_the_living(
    namespace, busybox, own_labels
):
    def create(lease, **options):
        labels = {**own_labels, "any text": "é / ?"}
        options = {**namespace.options, **options}
        return Sandbox.create(
            busybox, engine="kubernetes", engine_options=options, lease=lease, labels=labels
        )

    where = {"engine": "kubernetes", "engine_options": namespace.options}
    leased, late, living = await asyncio.gather(create(30), create(600), create(600))
    leased.set_lease(0.5)
    await asyncio.gather(*(box.detach() for box in (leased, late, living)))
    namespace.kubectl("patch", "pod", f"farhand-{late.id}", '--patch={"spec":{"activeDeadlineSeconds":1}}')
    await until(lambda: pod_of(namespace, leased)["status"]["phase"] == "Succeeded")
    await until(lambda: pod_of(namespace, late)["status"]["phase"] == "Failed")

    listed = await list_sandboxes(labels=own_labels, **where)
    assert {info.id: info.state for info in listed} == {
        leased.id: "stopped",
        late.id: "stopped",
        living.id: "running",
    }
    assert (listed[0].image, listed[0].labels["any text"]) == (busybox, "é / ?")
    with pytest.raises(HarnessError, match="DeadlineExceeded"):
        await Sandbox.attach(late.ticket)
    assert [info.id for info in await prune_sandboxes(labels=own_labels, **where)] == [leased.id]
    async with Sandbox.attach(living.ticket) as again:
        assert await output(again, "echo ok") == "ok"
    assert [await remove_sandbox(living.id, **where) for _ in range(2)] == [True, False]
    assert await list_sandboxes(labels=own_labels, **where) == []
