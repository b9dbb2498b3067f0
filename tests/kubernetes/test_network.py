"""Every connection here is aimed at a listener that the test, or Farhand, has started."""

import asyncio

import pytest

from harness.sandbox import Hooks
from harness.sandbox.engines.kubernetes.isolation import NetworkNotIsolatedError
from harness.sandbox.engines.kubernetes.policies import DENY_ALL
from tests.commands.probes import output
from tests.egress.servers import web_server
from tests.kubernetes.looking import pod_of, staying
from tests.kubernetes.policies import UNENFORCED

pytestmark = pytest.mark.slow


async def test_sandbox_reaches_no_pod_but_does_reach_an_allowed_host(namespace, busybox, tmp_path):
    (tmp_path / "hello").write_text("hello")
    with web_server(tmp_path) as allowed, web_server(tmp_path) as other:
        host = f"localhost:{allowed.server_port}"
        async with (
            namespace.open(busybox, network="open") as server,
            namespace.open(allow_hosts=[host]) as box,
        ):
            await output(server, "echo served >page; httpd -p 8000")
            page = f"http://{pod_of(namespace, server)['status']['podIP']}:8000/page"
            assert await output(server, f"wget -qO- {page}") == "served"

            assert (await box.run(["curl", "--noproxy", "*", "--max-time", "1", page])).exit_code == 28
            assert await output(box, f"curl -sf http://{host}/hello") == "hello"
            refused = f"curl -so /dev/null -w '%{{http_code}}' http://localhost:{other.server_port}/hello"
            assert await output(box, refused) == "502"  # An unlisted port is the pod's own, and closed.


async def test_cluster_that_ignores_policies_is_refused_unless_the_network_is_to_be_open(cluster, busybox):
    careless = cluster.namespace(UNENFORCED)
    with pytest.raises(NetworkNotIsolatedError, match=r"does not enforce.*network='open'"):
        await careless.open(busybox).__aenter__()
    assert staying(careless) == []
    async with careless.open(busybox, network="open") as box:
        assert await output(box, "echo ok") == "ok"


async def test_one_test_serves_many_sandboxes_but_a_change_of_policy_counts_at_once(cluster, busybox):
    fresh = cluster.namespace()
    told = []

    async def start(**options):
        async with fresh.open(busybox, hooks=Hooks(progress=told.append), engine_options=options):
            pass

    fresh.kubectl("delete", "networkpolicy", DENY_ALL["metadata"]["name"])
    with pytest.raises(NetworkNotIsolatedError, match=r"no policy.*deploy/farhand\.yaml"):
        await start()

    # An administrator needs no manifest.
    await asyncio.gather(*(start(kubeconfig=cluster.admin, namespace=fresh.name) for _ in range(2)))
    assert any("network policy" in progress.task for progress in told)
    scheduled = fresh.kubectl("get", "events", "--field-selector=reason=Scheduled", "--output=name")
    assert scheduled.count("farhand-probe") == 3
    told.clear()
    await start()
    assert not any("network policy" in progress.task for progress in told)

    hole = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 53}]}]}
    fresh.create({**DENY_ALL, "metadata": {"name": "allow-dns"}, "spec": hole})
    with pytest.raises(NetworkNotIsolatedError, match="'allow-dns' would let"):
        await start()
