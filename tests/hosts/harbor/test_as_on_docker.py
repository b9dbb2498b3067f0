"""Each task gets the same score, or an error, from Harbor's own Docker environment and from Farhand's."""

import asyncio

import pytest
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from tests.hosts import docker_tasks
from tests.hosts.docker_tasks import ERROR, MEMORY_LIMIT, Case, Result, after, server
from tests.hosts.harbor.tasks import ENVIRONMENT, reward

# A network mode other than "public" is left out: for those, Harbor pulls images from a registry.
CASES = docker_tasks.CASES | {
    "Harbor's variables": Case(
        f"echo $WORD $LIMITS; {MEMORY_LIMIT}; wget -qO- web; cat /mine/Dockerfile | wc -l",
        f"toml 1 300M\n{400 << 20}\ntoml\n2",
        services={
            "main": {
                "environment": {"WORD": "compose", "LIMITS": "${CPUS} ${MEMORY}"},
                "mem_limit": "400m",
                "volumes": ["${CONTEXT_DIR}:/mine:ro"],
                **after("web"),
            },
            "web": server("${WORD}"),
        },
        host={"toml": '[environment]\ncpus = 1\nmemory_mb = 300\nenv = { WORD = "toml" }'},
    ),
    "a prebuilt image, a user and a workdir": Case(
        f"id -un; pwd; {MEMORY_LIMIT}",
        f"nobody\n/etc\n{300 << 20}\nroot",
        check="id -un",
        dockerfile="RUN false",
        services={"main": {"init": True}},
        host={
            "toml": '[agent]\nuser = "nobody"\n'
            '[environment]\ndocker_image = "IMAGE"\nworkdir = "/etc"\nmemory_mb = 300'
        },
    ),
    "the task's health check fails": Case(
        expected=ERROR,
        because="Healthcheck failed",
        host={"toml": '[environment.healthcheck]\ncommand = "test -e /never"\nretries = 1'},
    ),
    "a bind is shared for writing": Case(
        "echo posted >/shared/index.html; wget -qO- web",
        "posted",
        services={
            "main": {"volumes": ["./shared:/shared"], **after("web")},
            "web": server("empty", volumes=["./shared:/www"]),
        },
    ),
    # The agent leaves a server running. By the time that evidence is collected, it must have been stopped.
    "evidence from a sidecar": Case(
        "mkdir /www; echo alive >/www/index.html; httpd -h /www; wget -qO- 127.0.0.1 | grep -q alive",
        "kept\nmain is stopped",
        check="cat /www/index.html /tmp/evidence",
        services={"main": after("web"), "web": server("kept")},
        host={
            "toml": """
artifacts = [{ source = "/www", service = "web" }, { source = "/tmp/evidence", service = "web" }]
[verifier]
environment_mode = "separate"
[[verifier.collect]]
service = "web"
command = "(wget -T 5 -qO- main 2>/dev/null || echo main is stopped) >/tmp/evidence"
"""
        },
    ),
}


def write(folder, case):
    case.write(folder / "environment", "docker-compose.yaml")
    grade = """
        { cat /tmp/output 2>/dev/null; bash /tests/check.sh 2>&1; } >/logs/verifier/output
        [ "$(cat /logs/verifier/output)" = "$(cat /tests/answer)" ]
        echo $((! $?)) >/logs/verifier/reward.txt"""
    files = {
        "task.toml": case.host.get("toml", "").replace("IMAGE", case.image),
        "instruction.md": "Run the script.",
        "solution/solve.sh": "#!/bin/bash\nbash /solution/script.sh >/tmp/output 2>&1",
        "solution/script.sh": case.script,
        "tests/test.sh": f"#!/bin/bash{grade}",
        "tests/check.sh": case.check,
        "tests/answer": case.answer,
    }
    if "separate" in files["task.toml"]:
        files["tests/Dockerfile"] = f"FROM {case.image}\nCOPY . /tests\n"
    docker_tasks.write_files(folder, files)


async def run(task, environment):
    config = TrialConfig(
        task=TaskConfig(path=task),
        trials_dir=task.parent / "trials",
        agent=AgentConfig(name="oracle", override_timeout_sec=200),
        environment=environment,
    )
    trial = await Trial.create(config)
    result = await trial.run()
    if result.exception_info:
        assert result.verifier_result is None
        return Result(ERROR, result.exception_info.exception_message)
    return Result(reward(result), (trial.paths.verifier_dir / "output").read_text())


@pytest.fixture(scope="module")
async def results(request, tmp_path_factory):
    """A future for each selected task, with its results on Docker and on Farhand. Several run at once."""
    folder, slots = tmp_path_factory.mktemp("tasks"), asyncio.Semaphore(4)
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]

    async def run_both(name):
        async with slots:
            # A folder for each, since on Docker a task may write to its own.
            tasks = [folder / f"task-{list(CASES).index(name)}-{side}" for side in ("docker", "farhand")]
            for task in tasks:
                write(task, CASES[name])
            environments = EnvironmentConfig(type="docker"), EnvironmentConfig(import_path=ENVIRONMENT)
            return await asyncio.gather(*map(run, tasks, environments))

    for name in names:
        await asyncio.to_thread(getattr, CASES[name], "image")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_CONFIG", await asyncio.to_thread(docker_tasks.docker_config, folder / "docker"))
        running = {name: asyncio.create_task(run_both(name)) for name in names}
        yield running
        await asyncio.wait(running.values())


@pytest.mark.parametrize("name", CASES)
async def test_the_result_is_dockers(name, results):
    docker_tasks.assert_same_and_expected(CASES[name], *await results[name])
