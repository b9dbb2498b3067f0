"""What needs no cluster."""

import re

import pytest
import yaml

from harness.errors import UsageError
from harness.sandbox import ComposeError, Mount, Sandbox, SandboxSpec
from harness.sandbox.engines.docker.build import with_built_image
from harness.sandbox.engines.kubernetes import policies, status
from harness.sandbox.engines.kubernetes.isolation import NetworkNotIsolatedError
from harness.sandbox.engines.kubernetes.manifest import merge
from tests.kubernetes.cluster import MANIFEST


def test_shipped_policy_is_the_one_that_the_engine_would_add():
    assert policies.DENY_ALL in yaml.safe_load_all(MANIFEST.read_text())


def test_overlay_merges_objects_and_named_lists_and_replaces_the_rest():
    base = {"keep": 1, "drop": 2, "plain": [1], "named": [{"name": "a", "x": 1}, {"name": "b"}]}
    overlay = {"drop": None, "plain": [2], "named": [{"name": "c"}, {"name": "a", "y": 2}]}
    named = [{"name": "a", "x": 1, "y": 2}, {"name": "b"}, {"name": "c"}]
    assert merge(base, overlay) == {"keep": 1, "plain": [2], "named": named}


@pytest.mark.parametrize(
    ("key", "operator", "selected"),
    [
        ("a", "In", True),
        ("b", "In", False),
        ("a", "NotIn", False),
        ("b", "NotIn", True),
        ("a", "Exists", True),
        ("b", "Exists", False),
        ("a", "DoesNotExist", False),
        ("b", "DoesNotExist", True),
    ],
)
def test_policy_selects_by_expression(key, operator, selected):
    selector = {"matchExpressions": [{"key": key, "operator": operator, "values": ["1"]}]}
    assert bool(policies.selecting([{"spec": {"podSelector": selector}}], {"a": "1"})) == selected


def test_kubelet_that_rations_its_pulls_is_waited_for():
    def failure(message):
        waiting = {"image": "i", "state": {"waiting": {"reason": "ErrImagePull", "message": message}}}
        return status.pull_failure({"status": {"initContainerStatuses": [waiting]}})

    assert failure("pull QPS exceeded") is None
    assert failure("denied\x1b[2J\n") == ("i", "ErrImagePull: denied [2J")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mounts": [Mount("/tmp", "/data")]}, "Upload it instead"),
        ({"route": "direct"}, "only through the tunnel"),
        ({"processes": 100}, "podPidsLimit"),
        ({"engine_options": {"namespace": "../other"}}, "namespace"),
        ({"engine_options": {"memory_request": "1 gig"}}, "memory_request"),
        ({"engine_options": {"regsitry": "r"}}, "regsitry"),
        ({"engine_options": {"pod": {"tolerations": []}}}, "shaped like a pod"),
    ],
)
async def test_what_a_pod_cannot_have_is_refused_before_any_request(options, words, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    with pytest.raises(UsageError, match=words):
        await Sandbox.create(engine="kubernetes", **options)


async def test_every_key_that_a_cluster_cannot_follow_is_named_before_any_request(tmp_path):
    followed = {"cpu_quota": 50000, "dns_search": "test", "mem_limit": "99m", "memswap_limit": "99m"}
    services = {
        "main": {"build": {"context": ".", "dockerfile_inline": "FROM x"}, "cpuset": "0", "pids_limit": 99},
        "fixed": {"image": "x", "networks": {"n": {"ipv4_address": "10.9.0.2"}}, **followed},
        "side": {"image": "x", "network_mode": "service:main", "extra_hosts": ["h:host-gateway"]},
    }
    networks = {"n": {"ipam": {"config": [{"subnet": "10.9.0.0/24"}]}}}
    (file := tmp_path / "compose.yaml").write_text(
        yaml.safe_dump({"services": services, "networks": networks})
    )
    options = {"kubeconfig": str(tmp_path / "absent")}
    with pytest.raises(ComposeError, match="build_registry") as caught:
        await Sandbox.create(compose=file, engine="kubernetes", engine_options=options)
    assert set(re.findall(r"^- (?:services\.)?(\S+):", str(caught.value), re.MULTILINE)) == {
        *("main.build", "main.cpuset", "main.pids_limit", "fixed.networks.n.ipv4_address"),
        *("side.network_mode", "side.extra_hosts", "networks.n.ipam"),
    }


async def test_a_dockerfile_is_pushed_nowhere_unasked():
    spec = SandboxSpec(engine="kubernetes", engine_options={"registry": "registry.invalid"})
    with pytest.raises(UsageError, match="build_registry"):
        await with_built_image(spec, text="FROM x")


async def test_network_of_the_node_is_refused(tmp_path):
    options = {"kubeconfig": str(tmp_path / "absent"), "pod": {"spec": {"hostNetwork": True}}}
    with pytest.raises(NetworkNotIsolatedError, match="hostNetwork"):
        await Sandbox.create(engine="kubernetes", engine_options=options)
