"""Runs tasks in Inspect's Docker sandbox and in Farhand's: `python -m THIS FOLDER NAME...`."""

import json
import os
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, parse_compose_yaml, sandbox
from inspect_ai.util._sandbox.context import sandbox_environments_context_var

from tests.hosts import docker_tasks
from tests.hosts.docker_tasks import ERROR, Case, Result, after, server

PROVIDERS = ("docker", "farhand")
MAIN = {"build": ".", "command": "tail -f /dev/null"}
IDLE = {"command": "sleep 600"}
JOB = {"command": "true"}

CASES = docker_tasks.CASES | {
    "a Dockerfile has no network": Case("ls /sys/class/net | grep -c eth", "0"),
    "x-default, and a check in another service": Case(
        "hostname; wget -qO- web",
        "agent\npage\nweb\n/\nfrom the sample\nset up\nagent default web",
        check="hostname; pwd; cat /note",
        services={
            "main": {"x-default": True, "hostname": "agent", "depends_on": ["job"], **after("web")},
            "default": IDLE,
            "job": JOB,
            "web": server("page", hostname="web"),
        },
        host={
            "main": "agent",
            "check_in": "web",
            "last": "cat /tmp/setup",
            "sample": {"files": {"web:note": "from the sample\n"}, "setup": "echo set up >/tmp/setup"},
        },
    ),
    "there is no default service": Case(
        expected=ERROR, because="x-default", services={}, host={"main": "agent"}
    ),
    "sample metadata": Case(
        'echo "$FLAG" $LEVEL $BUILT',
        "a $b 'c' easy 7",
        dockerfile="ARG SIZE\nENV BUILT=$SIZE",
        services={
            "main": {
                "build": {"args": {"SIZE": "${SAMPLE_METADATA_SIZE}"}},
                "environment": {
                    "FLAG": "${SAMPLE_METADATA_THE_FLAG}",
                    "LEVEL": "${SAMPLE_METADATA_LEVEL:-easy}",
                },
            }
        },
        host={"sample": {"metadata": {"the flag": "a $b 'c'", "size": 7, "unused": "\0"}}},
    ),
    "a config held as data": Case(
        "cat /note; wget -qO- web",
        "copied\npage",
        dockerfile="COPY note /",
        files={"note": "copied\n"},
        services={"main": after("web"), "web": server("page")},
        host={"as_data": True},
    ),
}


async def output(script, service=None):
    return (await sandbox(service).exec(["bash", "-c", f"exec 2>&1\n{script}"], timeout=200)).stdout


@solver
def run_script(name):
    async def solve(state, generate):
        state.output.completion = await output(CASES[name].script)
        return state

    return solve


@scorer(metrics=[])
def prints_answer(name):
    async def score(state, target):
        case = CASES[name]
        text = state.output.completion + await output(case.check, case.host.get("check_in"))
        if last := case.host.get("last"):
            text += await output(last) + " ".join(sandbox_environments_context_var.get())
        return Score(value=int(text.rstrip("\n") == case.answer), answer=text)

    return score


def task(folder, name, provider):
    case = CASES[name]
    case.write(folder, "compose.yaml", case.host.get("main", "default"), **MAIN)
    config = str(folder / ("Dockerfile" if case.services is None else "compose.yaml"))
    if case.host.get("as_data"):
        config = parse_compose_yaml(config)
        config.services["default"].build = str(folder)
    return Task(
        [Sample(input="?", **case.host.get("sample", {}))],
        solver=run_script(name),
        scorer=prints_answer(name),
        sandbox=SandboxEnvironmentSpec(provider, config),
        name=folder.name,
    )


def result(log):
    if log.error:
        return Result(ERROR, log.error.message)
    (score,) = log.samples[0].scores.values()
    return Result(score.value, score.answer)


def main(folder, names):
    os.environ["DOCKER_CONFIG"] = docker_tasks.docker_config(folder / "docker")
    titles = {name: [f"{list(CASES).index(name)}-{each}" for each in PROVIDERS] for name in names}
    tasks = [
        task(folder / title, name, provider)
        for name in names
        for title, provider in zip(titles[name], PROVIDERS, strict=True)
    ]
    logs = eval(tasks, model="mockllm/model", log_dir=str(folder / "logs"), display="none", max_tasks=8)
    results = {log.eval.task: result(log) for log in logs}
    (folder / "results.json").write_text(
        json.dumps({name: [results[t] for t in titles[name]] for name in names})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
