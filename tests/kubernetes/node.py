"""The test cluster's one node: PID 1 of its own process, network, mount, cgroup and host-name namespaces.

It lives until its stdin closes, and all else in the cluster ends with it. It inherits a socket that listens
on the machine's loopback, and carries those connections to the API server. SIGHUP cuts them all.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.kubernetes import cgroups, policies

NAME = "node"
ADDRESS = "10.213.0.1"
API_PORT = 6443
POD_PROCESSES = 128
CONTAINERD = "/run/containerd/containerd.sock"


def run(command):
    subprocess.run(command.split(), check=True)


def isolate():
    socket.sethostname(NAME)
    cgroups.remount()
    for folder in ("/run", "/var/lib", "/var/log"):
        run(f"mount -t tmpfs none {folder}")
    # The kubelet would change these for the whole machine. It is shown copies that already suit it.
    wanted = {"kernel": {"panic": 10, "panic_on_oops": 1}, "vm": {"overcommit_memory": 1, "panic_on_oom": 0}}
    for group, settings in wanted.items():
        run(f"mount --bind --read-only /proc/sys/{group} /proc/sys/{group}")
        for name, value in settings.items():
            Path(f"/run/{name}").write_text(f"{value}\n")
            run(f"mount --bind /run/{name} /proc/sys/{group}/{name}")
    run("mount --make-rshared /")
    run("ip link set lo up")
    run("ip link add uplink up type bridge")
    run(f"ip address add {ADDRESS}/24 dev uplink")


def configure(state, pause_image):
    # With ptp, traffic between pods is routed by the node, and so passes its FORWARD chain.
    addresses = {"type": "host-local", "subnet": "10.214.0.0/22", "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
    Path("cni").mkdir()
    Path("cni/pods.conflist").write_text(json.dumps(network))
    Path("containerd.toml").write_text(f"""
        version = 2
        root = "{state}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{pause_image}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni.bin_dir = "/usr/lib/cni"
        cni.conf_dir = "{state}/cni"
    """)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "featureGates": {"KubeletInUserNamespace": True},
        "podPidsLimit": POD_PROCESSES,
        "singleProcessOOMKill": True,
        "volumePluginDir": f"{state}/plugins",
        "volumeStatsAggPeriod": "2s",
        "resolvConf": "",
        "failSwapOn": False,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "serializeImagePulls": False,
    }
    Path("kubelet.json").write_text(json.dumps(kubelet))
    run("openssl ecparam -genkey -name prime256v1 -noout -out accounts.key")


def start(command):
    program, *arguments = command.split()
    with open(f"{Path(program).name}.log", "w") as log:
        subprocess.Popen([program, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def start_all(state, settings):
    start(f"{settings['registry_program']} serve registry/config.yml")
    start("containerd --config containerd.toml")
    start("etcd --data-dir etcd --unsafe-no-fsync")
    start(f"""
        kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {ADDRESS}
        --secure-port {API_PORT} --cert-dir pki --token-auth-file tokens.csv --authorization-mode RBAC
        --service-account-issuer https://cluster.test --service-account-key-file accounts.key
        --service-account-signing-key-file accounts.key --service-cluster-ip-range 10.215.0.0/24
        --kubelet-preferred-address-types InternalIP --watch-cache=false
    """)
    server, authority = f"https://{ADDRESS}:{API_PORT}", f"{state}/pki/apiserver.crt"
    Path("inside.yaml").write_text(kubeconfig(server, authority, {"token": settings["token"]}))
    ready = ["kubectl", "--kubeconfig=inside.yaml", "--cache-dir=kubectl", "get", "--raw=/readyz"]
    while subprocess.run(ready, capture_output=True).returncode:
        time.sleep(0.3)
    client = "--kubeconfig inside.yaml"
    controllers = "serviceaccount,resourcequota,namespace,nodelifecycle,root-ca-cert-publisher"
    controllers += ",job,ttl-after-finished,garbagecollector,persistentvolume-binder,pvc-protection"
    start(f"kube-controller-manager {client} --leader-elect=false --controllers {controllers}")
    start(f"kube-scheduler {client} --leader-elect=false")
    folders = f"--root-dir {state}/kubelet --cert-dir pki"
    start(f"kubelet {client} {folders} --config kubelet.json --node-ip {ADDRESS}")
    policies.enforce(server, settings["token"], authority)


def kubeconfig(server, authority, user, namespace="default"):
    cluster = {"server": server, "certificate-authority": authority, "tls-server-name": "kubernetes"}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
        }
    )


async def forward(listener):
    transports = set()

    async def pump(reader, writer):
        transports.add(writer.transport)
        with suppress(OSError):
            while data := await reader.read(1 << 18):
                writer.write(data)
                await writer.drain()
        transports.discard(writer.transport)
        writer.close()

    async def join(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", API_PORT)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    def cut():
        for transport in list(transports):
            transport.abort()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, cut)
    loop.add_reader(sys.stdin, os._exit, 0)
    await (await asyncio.start_server(join, sock=listener)).serve_forever()


def main(state, listener):
    os.chdir(state)
    settings = json.loads(Path("settings.json").read_text())
    isolate()
    configure(state, settings["pause_image"])
    # A child does the work, so that PID 1 is free to reap what containerd's shims leave to it.
    if worker := os.fork():
        signal.signal(signal.SIGHUP, lambda *_: os.kill(worker, signal.SIGHUP))
        while os.wait()[0] != worker:
            pass
    else:
        threading.Thread(target=start_all, args=(state, settings), daemon=True).start()
        asyncio.run(forward(socket.socket(fileno=int(listener))))


if __name__ == "__main__":
    main(*sys.argv[1:])
