"""Engines other than the machine's own, each in namespaces of its own so that it cannot disturb that one.

They need root, and Debian's docker.io, runsc, podman, rootlesskit, slirp4netns, uidmap and openssl.
"""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.sandbox.engine import docker

NOBODY = 65534


@contextlib.contextmanager
def _engine(script, image, **popen):
    """Runs a script that serves $D/api.sock, and gives that engine the image."""
    folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/var/tmp"))
    address = f"unix://{folder}/api.sock"
    isolated = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f"D={folder}; cd $D; mount -t tmpfs none /run; echo {{}} > none.json; {script}"
    with open(folder / "log", "w") as log:
        # The shell stays, as the namespace's init.
        process = subprocess.Popen(
            [*isolated, "sh", "-ec", f"{script}\nexit"], stdout=log, stderr=log, **popen
        )
    try:
        deadline = time.monotonic() + 90
        while subprocess.run(["docker", "-H", address, "version"], capture_output=True).returncode:
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            assert time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.1)
        docker("save", "-o", folder / "image.tar", image)
        docker("-H", address, "load", "-qi", folder / "image.tar")
        yield address
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


_DOCKERD = (
    "dockerd --data-root $D/data --exec-root $D/exec --pidfile $D/pid --config-file $D/none.json "
    "--storage-driver vfs --bridge none --iptables=false -H unix://$D/api.sock"
)


@contextlib.contextmanager
def second_docker(image, *options):
    """Has gVisor, listens on a loopback port too, and sees another /dev/shm than this process does."""
    runsc = '#!/bin/sh\\nexec runsc --network=none "$@"'
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # The port is handed over as systemd would, since the daemon has a loopback of its own.
        daemon = f"LISTEN_FDS=1 LISTEN_PID=$$ exec {_DOCKERD} -H fd:// --add-runtime runsc=$D/runsc"
        script = (
            f"mount -t tmpfs none /dev/shm; printf '{runsc}' > runsc; chmod +x runsc; "
            f"D=$D sh -c '{daemon} {' '.join(options)}' 3<&0 </dev/null"
        )
        with _engine(script, image, stdin=listener) as address:
            yield address, f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def rootless_docker(image):
    script = f"""
        echo nobody:200000:65536 > ids; mount --bind ids /etc/subuid; mount --bind ids /etc/subgid
        mkdir /run/net; mknod -m 666 /run/net/tun c 10 200; mount --bind /run/net /dev/net
        chown {NOBODY} .
        HOME=$D XDG_RUNTIME_DIR=$D PATH=/usr/sbin:/usr/bin \\
            setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups \\
            rootlesskit --state-dir $D/kit --net slirp4netns --copy-up /etc --copy-up /run \\
            --propagation rslave {_DOCKERD} --rootless"""
    return _engine(script, image)


def podman(image):
    script = """
        mount -t tmpfs none /var/lib
        podman --root $D/data --runroot $D/run --tmpdir $D/tmp --storage-driver vfs \\
            --cgroup-manager cgroupfs --events-backend file system service --time 0 unix://$D/api.sock"""
    return _engine(script, image)


def certificates(folder):
    """One self-signed certificate, as the authority, the server and the client. Returns dockerd's options."""
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True)
    shutil.copy(folder / "cert.pem", folder / "ca.pem")
    return (
        "--tlsverify",
        f"--tlscacert={folder}/ca.pem",
        f"--tlscert={folder}/cert.pem",
        f"--tlskey={folder}/key.pem",
    )
