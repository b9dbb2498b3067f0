"""Images that nobody prepared for Farhand, made with no container registry.

Each function returns the name of an image, building it on first use. They block, and are safe under xdist.
busybox and musl are Debian's packages, which apt fetches without root from the mirrors this machine uses.
"""

import inspect
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache as once

import docker

from harness.images import build_dockerfile, cache, layers
from harness.images.catalog import engine_architecture, ensure
from harness.images.definition import architecture_named, content_hash
from harness.images.progress import silent

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MODES = {"tmp": 0o1777, "root": 0o700}
SERVER_PACKAGES = [
    *("sudo", "iputils-ping", "libcap2-bin", "openssh-server", "openssh-client", "libwrap0", "libssl3"),
    *("libgssapi-krb5-2", "libkrb5-3", "libk5crypto3", "libkrb5support0", "libkeyutils1", "libnsl2"),
    "libtirpc3",
]
SERVER_STEPS = r"""
COPY . /packages
RUN tar -C /packages -c . | tar -C / -x --keep-directory-symlink \
 && chmod u+s /usr/bin/sudo && echo 'dev ALL=NOPASSWD: ALL' >/etc/sudoers \
 && useradd -m -p '*' dev && useradd -r sshd && mkdir -p /run/sshd && touch /etc/ssh/sshd_config \
 && ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key \
 && su dev -c 'ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/id_ed25519; cp ~/.ssh/*.pub ~/.ssh/authorized_keys'
"""


def busybox():
    """One static program. No libc, no bash, no Python."""
    return with_config()


def with_config(**config):
    """busybox with some OCI configuration, such as `Env=["LD_PRELOAD=/lib/x.so"]` or `User="nobody"`."""
    return _image("busybox", [_busybox], **config)


def with_bash():
    """busybox with what Harbor's and Inspect's Docker environments ask of an image. It stops at once."""
    return _image("bash", [_busybox, _bash], StopSignal="SIGKILL")


def non_root():
    """USER 4321, who is not in /etc/passwd, with a WORKDIR, variables and an ENTRYPOINT."""
    return _image(
        "non-root",
        [_busybox, _app_folder],
        User="4321",
        WorkingDir="/srv/app",
        Env=["PATH=/opt/a/bin:/usr/bin:/bin", "GREETING=hello from the image"],
        Entrypoint=["/bin/sh"],
    )


def musl():
    """Laid out like Alpine: busybox, with musl as the only loader and libc."""
    return _image("musl", [_busybox, _musl])


def old_glibc():
    """glibc 2.17, as in CentOS 7, with a bash that runs on it. No Python."""
    return _image("old-glibc", [_busybox, _old_glibc])


def no_shell():
    """Only /bin/cat, /bin/echo, /bin/env, /bin/false, /bin/id, /bin/ls, /bin/sleep and /bin/true."""
    return _image("no-shell", [_few_programs], Cmd=None)


def debian():
    """Debian's minbase, which has no Python. For slow tests: it needs mmdebstrap, and takes a while."""

    def bootstrap(work):
        _run("mmdebstrap", "--variant=minbase", "bookworm", work / "debian.tar")
        return work / "debian.tar"

    return _load(
        "farhand-test-debian:bookworm",
        lambda architecture: cache.product("test-debian-bookworm.tar", bootstrap, silent),
        {"Env": [PATH], "Cmd": ["bash"]},
    )


def web_stack():
    """Debian's Postgres, Flask, psycopg2 and pytest, unpacked with no installer's scripts. For slow tests."""
    options = [
        "--variant=extract",
        "--include=postgresql-15,python3-flask,python3-psycopg2,python3-pytest,"
        "bash,dash,coreutils,base-files",
        '--extract-hook=printf "root:x:0:0::/root:/bin/bash\\npostgres:x:70:70::/tmp:/bin/sh\\n"'
        ' >"$1/etc/passwd"',
        # Half of the size, which only Postgres's just-in-time compiler and people would read.
        '--extract-hook=cd "$1/usr" && rm -rf lib/*/libLLVM* lib/*/libz3* lib/postgresql/*/lib/bitcode'
        " share/doc share/man share/locale share/i18n",
    ]
    recipe = content_hash(options)

    def bootstrap(work):
        _run("mmdebstrap", *options, "bookworm", work / "stack.tar")
        return work / "stack.tar"

    return _load(
        f"farhand-test-web-stack:{recipe}",
        lambda architecture: cache.product(f"test-web-stack-{recipe}.tar", bootstrap, silent),
        {"Env": [f"{PATH}:/usr/lib/postgresql/15/bin"], "Cmd": ["bash"]},
    )


@once
def debian_server():
    """`debian` with sudo, ping, setcap and OpenSSH. The user dev may use sudo, and has a key to log in."""
    text = f"FROM {debian()}{SERVER_STEPS}STOPSIGNAL SIGKILL"
    with closing(docker.from_env().api) as api:
        return build_dockerfile(api, text=text, context=debian_file(SERVER_PACKAGES, ""), network=False).name


def _busybox(tree, architecture):
    for folder in ("bin", "etc", "root", "tmp", "usr/bin"):
        (tree / folder).mkdir(parents=True)
    program = shutil.copy(_debian_file("bin/busybox"), tree / "bin")
    for applet in set(_run(program, "--list").split()) - {"busybox"}:
        (tree / "bin" / applet).symlink_to("busybox")
    (tree / "usr/bin/env").symlink_to("/bin/busybox")
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
    (tree / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")


def _bash(tree, architecture):
    shutil.copy(debian_file(["bash-static"], "bin/bash-static"), tree / "bin/bash")
    (tree / "usr/bin/timeout").symlink_to("/bin/busybox")


def _app_folder(tree, architecture):
    (tree / "srv/app").mkdir(parents=True)


def _musl(tree, architecture):
    loader = f"lib/ld-musl-{architecture.machine}.so.1"
    (tree / "lib").mkdir()
    shutil.copy(_debian_file(f"lib/{architecture.machine}-linux-musl/libc.so"), tree / loader)
    (tree / loader).chmod(0o755)
    (tree / f"lib/libc.musl-{architecture.machine}.so.1").symlink_to(f"/{loader}")
    (tree / "usr/bin/ldd").symlink_to(f"/{loader}")


def _old_glibc(tree, architecture):
    from harness.images import conda

    system = conda.install_glibc("2.17", tree.parent / "glibc", architecture, silent)
    packages = tree.parent / "bash"
    conda.install(
        ["bash=5.2"], packages, subdir=architecture.subdir, glibc="2.17", as_of=None, progress=silent
    )
    (tree / "lib64").mkdir()
    (tree / "lib").symlink_to("lib64")
    wanted = ("libreadline.so.8", "libtinfo*.so.6", "libncurses*.so.6")
    for library in [*system.glob("lib64/*.so.*"), *(p for w in wanted for p in packages.glob(f"lib/{w}"))]:
        shutil.copy(library, tree / "lib64")
    shutil.copy(packages / "bin/bash", tree / "bin")


def _few_programs(tree, architecture):
    (tree / "bin").mkdir()
    first = shutil.copy(_debian_file("bin/busybox"), tree / "bin/true")
    for applet in ("cat", "echo", "env", "false", "id", "ls", "sleep"):
        (tree / "bin" / applet).hardlink_to(first)


def _debian_file(path):
    return debian_file(["busybox-static", "musl"], path)


def debian_file(packages, path):
    """A file from some Debian packages, which are unpacked in the cache and never installed."""

    def fetch(work):
        (work / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}", "-qq"]
        _run(*apt, "update", check=False)  # An unrelated source may be out of reach.
        _run(*apt, "download", *packages, cwd=work)
        for package in work.glob("*.deb"):
            _run("dpkg-deb", "--extract", package, work / "tree")
        return work / "tree"

    tree = cache.product(f"test-debian-{content_hash(packages)}", fetch, silent)
    return tree / path if (tree / path).exists() else tree / "usr" / path


def _run(*argv, check=True, cwd=None):
    assert shutil.which(argv[0]), f"The test images need {argv[0]}, which is not installed."
    done = subprocess.run(argv, capture_output=True, text=True, cwd=cwd)
    assert not (check and done.returncode), f"{argv[0]} failed:\n{done.stderr[-2000:]}"
    return done.stdout


def _image(kind, steps, **config):
    config = {"Env": [PATH], "Cmd": ["sh"], **config}
    files = content_hash([_source(step) for step in steps])

    def layer(architecture):
        def assemble(work):
            (work / "tree").mkdir()
            for step in steps:
                step(work / "tree", architecture)
            return layers.pack(work / "tree", MODES)

        return cache.product(f"test-{architecture.name}-{files}.tar", assemble, silent)

    return _load(f"farhand-test-{kind}:{content_hash(files, config)}", layer, config)


_source = once(inspect.getsource)


def _load(name, layer, config):
    def build():
        architecture = architecture_named(engine_architecture(api))
        layers.load(api, name, [layer(architecture)], architecture.name, config, silent)

    # In a thread, since a build runs an event loop of its own and the caller may be an async test.
    with closing(docker.from_env().api) as api, ThreadPoolExecutor(1) as thread:
        return thread.submit(ensure, api, name, build, silent).result().name
