"""A real one-node Kubernetes cluster with a registry, for tests and benchmarks.

It needs root, Docker, and Debian's containerd, runc, containernetworking-plugins, iproute2 and iptables.
Kubernetes and etcd come from conda-forge. To keep one up between test runs:

    python -m tests.kubernetes.cluster      # prints a FARHAND_TEST_CLUSTER to export; Ctrl-C ends it
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import docker

from harness import images
from harness.images import cache
from harness.images.definition import content_hash
from harness.images.progress import silent
from harness.sandbox import Sandbox
from tests import foreign_images
from tests.images.registries import registry
from tests.kubernetes import cgroups, node

VARIABLE = "FARHAND_TEST_CLUSTER"
PROJECT = Path(__file__).parents[2]
MANIFEST = PROJECT / "deploy/farhand.yaml"
GROUPS_MANIFEST = PROJECT / "deploy/farhand-groups.yaml"
# Later kubelets refuse cgroup v1.
PACKAGES = ["kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "kubernetes-client=1.34.3", "etcd=3"]
NEEDED = ["containerd", "runc", "ip", "iptables-restore", "unshare", "openssl", "/usr/lib/cni/ptp"]


class Cluster:
    def __init__(self, state):
        self.state = Path(state)
        self._settings = json.loads((self.state / "settings.json").read_text())
        self.registry = self._settings["registry"]
        self.kubectl_program = f"{self._settings['programs']}/kubectl"
        self.admin = self.kubeconfig({"token": self._settings["token"]})

    def kubeconfig(self, user, namespace="default"):
        """The path of a new one."""
        path = self.state / f"kubeconfig-{secrets.token_hex(4)}"
        authority = f"{self.state}/pki/apiserver.crt"
        path.write_text(node.kubeconfig(self._settings["server"], authority, user, namespace))
        return str(path)

    def kubectl(self, *arguments, stdin=None, check=True):
        """Acts as the administrator, and returns what was printed."""
        argv = [self.kubectl_program, f"--kubeconfig={self.admin}", f"--cache-dir={self.state}/kubectl"]
        done = subprocess.run([*argv, *arguments], input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def namespace(self, prefix="test", security="baseline"):
        """A new one, set up as the manual says."""
        return Namespace(self, f"{prefix}-{secrets.token_hex(3)}", security)

    def push(self, image):
        """Returns the name by which the cluster can pull one of Docker's images."""
        return _push(image, self.registry)

    def push_defaults(self):
        with closing(docker.from_env().api) as api, ThreadPoolExecutor() as threads:
            builds = (lambda: images.runtime_image(api), lambda: images.build_workspace(api).name)
            list(threads.map(lambda build: self.push(build()), builds))

    def cut_connections(self):
        """Drops every connection to the API server from outside, as a restart of a load balancer would."""
        os.kill(int((self.state / "pid").read_text()), signal.SIGHUP)


class Namespace:
    """`options` are engine options that give only the rights in deploy/."""

    def __init__(self, cluster, name, security):
        self.cluster = cluster
        self.name = name
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.kubectl("apply", f"--filename={MANIFEST}")
        self.token = self.kubectl("create", "token", "farhand", "--duration=24h")
        kubeconfig = cluster.kubeconfig({"token": self.token}, name)
        self.options = {"kubeconfig": kubeconfig, "registry": cluster.registry}

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, **options)

    def create(self, manifest):
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))

    def allow_groups(self):
        self.kubectl("apply", f"--filename={GROUPS_MANIFEST}")
        return self

    def add_disk(self, volumes=1):
        """Returns a new storage class with its volumes. The cluster has no provisioner or default class."""
        name = f"disk-{secrets.token_hex(3)}"
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
        self.create(kind | {"provisioner": "kubernetes.io/no-provisioner"})
        spec = {"storageClassName": name, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}}
        for volume in (f"{name}-{number}" for number in range(volumes)):
            spec["hostPath"] = {"path": f"{self.cluster.state}/{volume}", "type": "DirectoryOrCreate"}
            self.create(
                {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}
            )
        return name

    def pods(self):
        return json.loads(self.kubectl("get", "pods", "--output=json"))["items"]

    def open(self, image=None, *, engine_options=(), **options):
        """As `Sandbox.open`, here."""
        engine_options = {**self.options, **dict(engine_options)}
        return Sandbox.open(image, engine="kubernetes", engine_options=engine_options, **options)

    def exec_argv(self, box, *command):
        """The `kubectl exec` that runs a command in a sandbox's pod, with the same rights."""
        client = [self.cluster.kubectl_program, f"--kubeconfig={self.options['kubeconfig']}"]
        pod = [f"farhand-{box.id}", "--container=sandbox"]
        return [*client, f"--cache-dir={self.cluster.state}/kubectl", "exec", *pod, "--", *command]


@contextmanager
def running_cluster():
    """The cluster that FARHAND_TEST_CLUSTER names, or else a new one for the length of the block.

    Its registry holds the runtime and the default image.
    """
    if state := os.environ.get(VARIABLE):
        cluster = Cluster(state)
        cluster.push_defaults()
        yield cluster
        return
    assert os.geteuid() == 0, "The test cluster needs root."
    missing = [program for program in NEEDED if not shutil.which(program)]
    assert not missing, f"The test cluster needs {missing}. {__name__} names the packages."
    with ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farhand-cluster-")))
        (state / "registry").mkdir()
        address = stack.enter_context(registry(state / "registry"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _write_settings(state, address, listener.getsockname()[1])
        launcher = stack.enter_context(_node(state, listener))
        cluster = Cluster(state)
        cluster.push_defaults()
        _wait_until_ready(cluster, launcher)
        (state / "pid").write_text(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text())
        yield cluster


def _programs():
    def install(work):
        from harness.images import conda

        subdir = conda.host_subdir()
        conda.install(PACKAGES, work / "tree", subdir=subdir, glibc="2.28", as_of=None, progress=silent)
        return work / "tree"

    # In a thread, since an install runs an event loop of its own.
    with ThreadPoolExecutor(1) as thread:
        name = f"test-kubernetes-{content_hash(PACKAGES)}"
        return thread.submit(cache.product, name, install, silent).result() / "bin"


def _push(image, address):
    with closing(docker.from_env().api) as api:
        name = images.push(api, image, f"{address}/{image.partition(':')[0]}")
        with suppress(docker.errors.NotFound):
            api.remove_image(name)  # Only the name, which would outlive the registry.
        return name


def _write_settings(state, address, port):
    settings = {
        "server": f"https://127.0.0.1:{port}",
        "token": secrets.token_hex(16),
        "programs": str(_programs()),
        # The node runs a second registry, at the same address in its own network, on the same folder.
        "registry": address,
        "registry_program": str(foreign_images.debian_file(["docker-registry"], "bin/docker-registry")),
        "pause_image": _push(foreign_images.with_config(Cmd=["sleep", "inf"]), address),
    }
    (state / "settings.json").write_text(json.dumps(settings))
    (state / "tokens.csv").write_text(f"{settings['token']},admin,admin,system:masters\n")


@contextmanager
def _node(state, listener):
    groups = cgroups.make(state.name)
    joining = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups)
    namespaces = ["--pid", "--net", "--mount", "--cgroup", "--uts", "--mount-proc", "--kill-child"]
    program = [sys.executable, "-m", node.__name__, state, str(listener.fileno())]
    try:
        with (
            (state / "node.log").open("w") as log,
            subprocess.Popen(
                ["sh", "-ec", f'{joining}exec "$@"', "sh", "unshare", *namespaces, *program],
                cwd=PROJECT,
                env={"PATH": f"{_programs()}:{os.environ['PATH']}"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            ) as launcher,
        ):
            try:
                yield launcher
            finally:
                launcher.communicate()  # Closes its stdin, and waits even after Ctrl-C.
    finally:
        cgroups.remove(groups)


def _wait_until_ready(cluster, launcher):
    deadline = time.monotonic() + 180
    query = ["get", "nodes", "--request-timeout=5s", "--output=jsonpath={.items[*].spec}"]
    # A node's taints are lifted once it is ready.
    while cluster.kubectl(*query, check=False) != "{}":
        if launcher.poll() is not None or time.monotonic() > deadline:
            logs = (f"--- {log.name}\n{log.read_text()[-1500:]}" for log in cluster.state.glob("*.log"))
            raise AssertionError("The cluster did not start.\n" + "\n".join(logs))
        time.sleep(0.3)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), running_cluster() as kept:
        print(f"export {VARIABLE}={kept.state} KUBECONFIG={kept.admin}", flush=True)
        signal.pause()
