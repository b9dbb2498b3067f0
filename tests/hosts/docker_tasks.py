"""Tasks that Harbor and Inspect each run twice: in their own Docker environment, and in Farhand's.

No task names an address outside its own services, or an image that would have to be pulled.
"""

import json
import platform
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import yaml

from harness.images.host_programs import HostProgram, find_or_fetch
from tests import foreign_images

# Later builds on conda-forge call themselves "dev", which Inspect refuses. This one also needs no buildx.
COMPOSE = HostProgram("docker-compose", oldest=(2, 32), fetched="2.32.4")
ERROR = "error"


@dataclass(frozen=True)
class Case:
    """The agent runs `script`, and the grader `check`. The score is 1 if together they print `answer`."""

    script: str = "true"
    answer: str = ""
    check: str = "true"
    expected: int | str = 1
    because: str = ""
    """With a score of 0, this is in the output. With an error, it is in Farhand's message."""
    dockerfile: str = ""
    """The main service's, after FROM. It has no RUN, for which Inspect's engine lacks a bridge."""
    services: dict | None = None
    """Those of a Compose file. "main" is the agent's, and any other has the base image."""
    top: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    on_debian: bool = False
    host: dict = field(default_factory=dict)
    """What only one of the frameworks has."""

    @property
    def image(self):
        return foreign_images.debian_server() if self.on_debian else _small_image()

    def write(self, folder, compose_name, main_name="main", **main):
        """Write the task's environment. `main` is what the framework needs said of the main service."""
        files = {"Dockerfile": f"FROM {self.image}\n{self.dockerfile}\n", **self.files}
        if self.services is not None:
            base = {"image": self.image, "pull_policy": "never"}
            services = {name: base | keys for name, keys in self.services.items() if name != "main"}
            services[main_name] = main | self.services.get("main", {})
            files[compose_name] = yaml.safe_dump({"services": services, **self.top})
        write_files(folder, files)


class Result(NamedTuple):
    outcome: int | str
    text: str
    """What the task printed, or the error."""


def assert_same_and_expected(case, on_docker, on_farhand):
    assert (on_docker.outcome, on_farhand.outcome) == (case.expected,) * 2, (on_docker.text, on_farhand.text)
    assert case.because in on_farhand.text
    if case.expected != ERROR:
        assert on_farhand.text == on_docker.text


def docker_config(folder):
    """Make a DOCKER_CONFIG in which `docker compose` works."""
    (folder / "cli-plugins").mkdir(parents=True)
    (folder / "cli-plugins" / COMPOSE.name).symlink_to(find_or_fetch(COMPOSE))
    return str(folder)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


_small_image = cache(foreign_images.with_bash)


def entrypoint(script):
    return "ENTRYPOINT " + json.dumps(["sh", "-c", f'{script}\nexec "$@"', "-"])


def healthy_when(test, retries=200):
    return {"healthcheck": {"test": test, "interval": "500ms", "retries": retries}}


def server(page, before="true", **keys):
    """A service whose port 80 answers with what the shell makes of `page`."""
    script = f"{before}; mkdir -p /www; echo {page} >/www/index.html; exec httpd -f -h /www"
    return {"command": ["sh", "-c", script], **healthy_when("wget -qO- 127.0.0.1"), **keys}


def after(*names, condition="service_healthy"):
    return {"depends_on": {name: {"condition": condition} for name in names}}


MEMORY_LIMIT = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes"
SPLIT = {
    "services": {
        "main": {"networks": ["front"], **after("web")},
        "web": server("$$(wget -qO- vault)", networks=["front", "back"], **after("vault")),
        "vault": server("gold", networks=["back"]),
    },
    "top": {"networks": {"front": {"internal": True}, "back": {"internal": True}}},
}

CASES = {
    # ---- One container ----
    "defaults": Case(
        "echo $PWD $HOME $(id -u) $(umask) $PATH; df -k /dev/shm | grep -o ' 65536 ' | head -1 | xargs",
        "/ /root 0 0022 /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n65536",
    ),
    "a server outlives its command": Case(
        "mkdir /www; echo served >/www/index.html; httpd -f -h /www >/dev/null 2>&1 &",
        "served",
        check="until wget -qO- 127.0.0.1 2>/dev/null; do sleep 0.1; done",
    ),
    "an entrypoint prepares": Case(
        "until [ -s /made ]; do sleep 0.1; done; cat /made /etc/hosts | grep -e hello -e blocked",
        "hello from /srv\n127.0.0.9 blocked.test",
        dockerfile="WORKDIR /srv\nENV WORD=hello\n"
        + entrypoint("echo 127.0.0.9 blocked.test >>/etc/hosts; echo $WORD from $PWD >/made"),
    ),
    "an entrypoint fails": Case(
        expected=ERROR, because="no database", dockerfile=entrypoint("echo no database; exit 3")
    ),
    "a health check is awaited": Case(
        "cat /up",
        "late",
        dockerfile="HEALTHCHECK --interval=500ms --retries=200 CMD test -s /up\n"
        + entrypoint("(sleep 3; echo late >/up) &"),
    ),
    "a build fails": Case(expected=ERROR, because="absent", dockerfile="COPY absent /"),
    "a user with no name": Case(
        "echo $(id -u):$(id -g) $HOME $PWD", "4321:0 / /root", dockerfile="WORKDIR /root\nUSER 4321"
    ),
    "the workdir is root's": Case(
        "touch mine", expected=0, because="Permission denied", dockerfile="WORKDIR /app\nUSER nobody"
    ),
    "sudo, chroot and setcap": Case(
        "exec 2>/dev/null\n"  # With no network, sudo warns that the host's name does not resolve.
        "sudo chroot / id -un; sudo setcap cap_net_raw+ep /bin/ping && "
        "ping -c1 127.0.0.1 | grep -o '1 received'",
        "root\n1 received",
        dockerfile="USER dev",
        on_debian=True,
    ),
    # ---- Keys of one service ----
    "sudo is forbidden": Case(
        "sudo -n true",
        expected=0,
        because="no new privileges",
        services={"main": {"user": "dev", "security_opt": ["no-new-privileges:true"]}},
        on_debian=True,
    ),
    "a capability is dropped": Case(
        "chroot / true", expected=0, because="not permitted", services={"main": {"cap_drop": ["SYS_CHROOT"]}}
    ),
    "settings": Case(
        f"echo $PWD $(hostname) $COLOUR $(ulimit -n); {MEMORY_LIMIT}; ls /ran 2>&1 | grep -c 'No such'\n"
        "df -m /dev/shm /scratch | awk 'NR > 1 { print $2 }'; grep -c 'db.test' /etc/hosts",
        f"/made/by/docker box red 777\n{200 << 20}\n1\n100\n8\n1",
        dockerfile=entrypoint("touch /ran"),
        files={"task.env": "COLOUR=red\n"},
        services={
            "main": {
                "platform": f"linux/{platform.machine()}",
                "entrypoint": [],
                "working_dir": "/made/by/docker",
                "deploy": {"resources": {"limits": {"memory": "200m"}}},
                "shm_size": "100m",
                "hostname": "box",
                "env_file": "task.env",
                "ulimits": {"nofile": 777},
                "tmpfs": ["/scratch:size=8m"],
                "extra_hosts": ["db.test:127.0.0.9"],
            }
        },
    ),
    "files named like secrets": Case(
        "cat /task/keys/server.key /keys/id_rsa",
        "built\nbound",
        dockerfile="COPY . /task",
        files={"keys/server.key": "built\n", "keys/id_rsa": "bound\n"},
        services={"main": {"volumes": ["./keys:/keys:ro"]}},
    ),
    "a bind is read-only": Case(
        "touch /data/mine",
        expected=0,
        because="Read-only",
        files={"data/theirs": ""},
        services={"main": {"volumes": ["./data:/data:ro"]}},
    ),
    "the file is invalid": Case(expected=ERROR, because="nowhere", services={"main": after("nowhere")}),
    # ---- Several services ----
    "two services on one port": Case(
        "for name in red blue sky; do wget -qO- $name; done",
        "red\nblue\nblue",
        services={
            "main": after("red", "blue"),
            "red": server("red", before="sleep 1"),
            "blue": server("blue", networks={"default": {"aliases": ["sky"]}}),
        },
    ),
    "ssh": Case(
        "ssh -o StrictHostKeyChecking=no -o LogLevel=error server 'id -un; hostname'",
        "dev\nfar",
        services={
            "main": {"user": "dev", **after("server")},
            "server": {
                "command": "/usr/sbin/sshd -D",
                "hostname": "far",
                **healthy_when("test -s /run/sshd.pid"),
            },
        },
        on_debian=True,
    ),
    "a job fills a volume": Case(
        "cat /data/*",
        "from the image\nfrom the job",
        dockerfile="COPY first /data/",
        files={"first": "from the image\n"},
        services={
            "main": {"volumes": ["data:/data"], **after("job", condition="service_completed_successfully")},
            "job": {
                "command": "sh -c 'sleep 1; echo from the job >/out/second'",
                "volumes": ["data:/out"],
            },
        },
        top={"volumes": {"data": {}}},
    ),
    "a job fails": Case(
        expected=ERROR,
        because="bad migration",
        services={
            "main": after("job", condition="service_completed_successfully"),
            "job": {"command": "sh -c 'echo bad migration; exit 1'"},
        },
    ),
    "a dependency is unhealthy": Case(
        expected=ERROR,
        because="'db'",
        services={"main": after("db"), "db": {"command": "sleep 600", **healthy_when("false", retries=2)}},
    ),
    "a sidecar shares localhost": Case(
        "wget -qO- 127.0.0.1",
        "near",
        services={"main": {"network_mode": "service:web", **after("web")}, "web": server("near")},
    ),
    "split networks, through the middle": Case("wget -qO- web", "gold", **SPLIT),
    "split networks, directly": Case("wget -qO- vault", "gold", expected=0, because="bad address", **SPLIT),
}
