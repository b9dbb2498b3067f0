"""Real programs, unchanged, in a real sandbox with no network. `localhost` is the test's own server."""

import asyncio
import contextlib
import io
import json
import ssl
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import docker
import pytest

from harness.images import build_workspace, cache, conda
from harness.images.progress import silent
from harness.sandbox import Hooks, Mount, Sandbox
from tests.egress.servers import web_server

CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
    "-addext subjectAltName=DNS:localhost -keyout - -out -"
)


@pytest.fixture(scope="module")
async def site(box, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pem = (await box.run(CERTIFICATE)).stdout
    (folder / "key.pem").write_bytes(pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "key.pem")
    (folder / "hello").write_text("hello\n")
    add_wheel(folder / "simple" / "tiny")
    add_repository(folder / "project")
    with web_server(folder) as plain, web_server(folder, tls) as secure:
        hosts = [f"localhost:{server.server_port}" for server in (plain, secure)]
        yield SimpleNamespace(
            folder=folder, pem=pem, hosts=hosts, urls=[f"http://{hosts[0]}", f"https://{hosts[1]}"]
        )


def add_wheel(folder):
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('from pip')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")


def add_repository(folder):
    folder.mkdir()
    (folder / "file").write_text("from git\n")
    commit = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm first"
    subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=folder, check=True)


def add_npm_package(folder, url):
    about = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        for name, text in (("package.json", json.dumps(about)), ("index.js", "console.log('from npm')")):
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    versions = {"1.0.0": {**about, "dist": {"tarball": f"{url}/tiny.tgz"}}}
    (folder / "tiny").write_text(
        json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


async def output(box, command):
    done = await box.run(f"set -e; cd $(mktemp -d); {command}", timeout=120)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("route", ["direct", pytest.param("tunnel", marks=pytest.mark.slow)])
async def test_curl_git_and_pip_work_unchanged(site, route):
    refused = []
    hooks = Hooks(host_refused=lambda *where: refused.append(where))
    async with Sandbox.open(allow_hosts=site.hosts, route=route, hooks=hooks) as box:
        await box.write_file("/tmp/trusted.pem", site.pem)
        assert await output(box, "ls /sys/class/net") == "lo\n"
        for url in site.urls:
            assert await output(box, f"curl -fsS --cacert /tmp/trusted.pem {url}/hello") == "hello\n"
            git = f"GIT_SSL_CAINFO=/tmp/trusted.pem git clone -q {url}/project; cat project/file"
            assert await output(box, git) == "from git\n"
        pip = f"pip install -q --cert /tmp/trusted.pem -t . -i {site.urls[1]}/simple tiny"
        assert await output(box, f"{pip}; python -m tiny") == "from pip\n"
        assert "Farhand refused other.test" in await output(box, "curl -sS http://other.test/")
        assert refused == [("other.test", 80)]


@pytest.mark.slow
async def test_npm_works_unchanged(site):
    add_npm_package(site.folder, site.urls[1])
    with contextlib.closing(docker.from_env()) as client:
        image = await asyncio.to_thread(build_workspace, client.api, ["nodejs"])
    async with Sandbox.open(image.id, allow_hosts=site.hosts) as box:
        await box.write_file("/tmp/trusted.pem", site.pem)
        npm = f"npm install -s --cafile /tmp/trusted.pem --registry {site.urls[1]} tiny"
        assert await output(box, f"{npm}; node -e 'require(\"tiny\")'") == "from npm\n"


async def test_a_port_of_the_hosts_loopback_leaves_the_sandbox_its_other_ports(site):
    told = []

    async def ask(*where):
        told.append(where)

    port = site.hosts[0].partition(":")[2]
    hooks = Hooks(ask_host=ask, host_refused=lambda *where: told.append(where))
    async with Sandbox.open(allow_hosts=[f"127.0.0.1:{port}"], hooks=hooks) as box:
        await output(box, "echo own >hello; python -m http.server 5000 >/dev/null 2>&1 &")
        own = "curl -fsS --retry 50 --retry-delay 1 http://127.0.0.1:5000/hello"
        assert await output(box, f"{own}; {own} --proxytunnel") == "own\nown\n"
        assert await output(box, f"curl -fsS http://127.0.0.1:{port}/hello") == "hello\n"
        assert "sandbox's own port 5001" in await output(box, "curl -sS http://127.0.0.1:5001")
    assert told == []


@pytest.mark.slow
async def test_maven_works_unchanged(site):
    def install(work):
        packages = ["maven=3.9", "openjdk=17"]
        conda.install(
            packages, work / "tree", subdir=conda.host_subdir(), glibc="2.28", as_of=None, progress=silent
        )
        return work / "tree"

    tools = await asyncio.to_thread(cache.product, "test-maven-3.9", install, silent)
    about = "<groupId>g</groupId><artifactId>parent</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    (site.folder / "g/parent/1").mkdir(parents=True)
    (site.folder / "g/parent/1/parent-1.pom").write_text(project.format(about))
    source = (
        f"<repositories><repository><id>central</id><url>{site.urls[0]}</url></repository></repositories>"
    )
    child = project.format(f"<parent>{about}</parent><artifactId>child</artifactId>{source}")
    env = {"JAVA_HOME": "/tools/lib/jvm", "MAVEN_OPTS": "-Dmaven.repo.local=/tmp/kept"}
    mounts = [Mount(tools, "/tools", read_only=True)]
    async with Sandbox.open(allow_hosts=site.hosts, mounts=mounts, env=env) as box:
        await output(box, f"echo '{child}' >pom.xml; /tools/bin/mvn -q validate >&2; ls /tmp/kept/g/parent")
