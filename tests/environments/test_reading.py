"""What a dev container, and a workspace in a Compose file, are read as. Nothing is started."""

import pytest

from harness import SandboxSpec, UsageError, WorkspaceSpec
from harness.sandbox import ComposeError, DevContainerError, read_group
from harness.workspace.groups import place_in_group
from harness.workspace.setup import prepare
from tests.environments.files import compose_file, devcontainer, put


async def main_of(project, trust=False, **properties):
    devcontainer(project, **{"image": "base", **properties})
    group = await read_group(SandboxSpec(devcontainer=project, trust_environment=trust))
    return group.services[group.main]


async def test_comments_commas_and_windows_text_are_read(project):
    text = '// A comment\r\n{"image": "base", /* more */ "containerEnv": {"URL": "http://a//b",},\r\n}'
    (project / ".devcontainer.json").write_bytes(text.encode("utf-8-sig"))
    group = await read_group(SandboxSpec(devcontainer=project))
    assert group.services["main"].spec.env == {"URL": "http://a//b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{\n\n,", "line 3"),
        ("[]", "JSON object"),
        ("{}", "has no image"),
        ('{"capAdd": 1}', "capAdd is invalid"),
    ],
)
async def test_a_bad_file_is_explained(project, text, message):
    put(project, {".devcontainer.json": text})
    with pytest.raises(DevContainerError, match=message):
        await read_group(SandboxSpec(devcontainer=project))


async def test_docker_options_are_followed_or_named(project, caplog):
    main = await main_of(
        project,
        runArgs=[
            "-e",
            "A=$b",
            "--memory=512m",
            "--oom-kill-disable",
            "--ulimit",
            "nofile=9:10",
            "-v",
            "data:/c",
        ],
        mounts=["source=cache-${devcontainerId},target=/cache,type=volume"],
        containerUser="one",
        remoteUser="two",
        forwardPorts=[3000, "elsewhere:1"],
        features={"example/node:1": {}},
        customizations={"vscode": {}},
    )
    spec = main.spec
    assert (spec.env, spec.memory, spec.container.ulimits) == ({"A": "$b"}, 512 << 20, {"nofile": (9, 10)})
    assert (spec.container.user, spec.user, main.forwarded) == ("one", "two", ((0, 3000),))
    assert {"/c", "/cache", "/workspaces/project"} <= {use.target for use in main.volumes}
    for name in ("--oom-kill-disable", "elsewhere:1", "example/node:1"):
        assert name in caplog.text
    assert "customizations" not in caplog.text


@pytest.mark.parametrize(
    "properties",
    [
        {"initializeCommand": "touch ran"},
        {"capAdd": ["SYS_PTRACE"]},
        {"runArgs": ["--network", "host"]},
        {"mounts": [{"type": "bind", "source": "${localWorkspaceFolder}/../other", "target": "/other"}]},
        {"dockerComposeFile": "../../compose.yaml", "service": "main"},
    ],
    ids=lambda properties: next(iter(properties)),
)
async def test_nothing_reaches_the_host_without_trust(project, properties):
    compose_file(project.parent, "base", main={})
    with pytest.raises(DevContainerError, match=r"trust.environment"):
        await main_of(project, **properties)
    assert not (project / "ran").exists()
    await main_of(project, trust=True, **properties)
    assert (project / "ran").exists() == ("initializeCommand" in properties)


async def test_the_hosts_variables_need_trust_and_stay_out_of_start_scripts(project, monkeypatch, caplog):
    monkeypatch.setenv("HUSH", "secret")
    properties = {"remoteEnv": {"A": "${localEnv:HUSH}${localEnv:NO:b:c}"}, "postStartCommand": "${env:HUSH}"}
    assert (await main_of(project, **properties)).spec.env["A"] == "b:c"
    assert "not set: HUSH" in caplog.text
    group = await read_group(SandboxSpec(devcontainer=project, trust_environment=True))
    assert group.services["main"].spec.env["A"] == "secretb:c"
    assert "secret" not in str(group.start)


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"volumes": [".:/app"], "working_dir": "/app/src"}, "/app"),
        ({"volumes": ["./src:/srv/code/src"]}, "/srv/code"),
        ({"working_dir": "/srv"}, "/srv"),
        ({"volumes": ["./src:/elsewhere"]}, "/workspace"),
        ({"volumes": ["./src:/etc/src"]}, "/workspace"),
        ({"volumes": ["./src:/app"], "working_dir": "/app"}, "/workspace"),
    ],
)
async def test_the_workspace_goes_where_the_file_has_the_project(project, keys, place):
    put(project, {"src/a.py": ""})
    spec = SandboxSpec(compose=compose_file(project, "base", main=keys))
    assert (await place_in_group(spec, WorkspaceSpec(str(project)))).workdir == place


async def group_with(project, workspace, **services):
    spec = SandboxSpec(compose=compose_file(project, "base", **services), trust_environment=True)
    prepared = await prepare(spec, await place_in_group(spec, workspace))
    return await read_group(prepared.sandbox)


async def test_an_excluded_file_is_in_no_copy_and_no_build(project):
    put(project, {"data/answers": "", "data/rows": "", ".gitignore": "data\n", "Dockerfile": "FROM scratch"})
    workspace = WorkspaceSpec(str(project), exclude=["data/answers"])
    main = (await group_with(project, workspace, main={"build": ".", "volumes": ["./data:/d"]})).services[
        "main"
    ]
    assert (main.build.exclude, main.copies[0].exclude) == (("data/answers",), ("answers",))
    with pytest.raises(ComposeError, match="excluded"):
        await group_with(project, workspace, main={"volumes": ["./data/answers:/a"]})


async def test_the_hosts_version_of_a_file_does_not_replace_the_workspaces(project):
    volumes = [".:/app", "./notes.txt:/app/notes.txt", "./notes.txt:/etc/notes"]
    group = await group_with(project, WorkspaceSpec(str(project)), main={"volumes": volumes})
    assert [copy.target for copy in group.services["main"].copies] == ["/etc/notes"]


async def test_a_workspace_never_overlaps_a_live_directory_of_the_host(project, tmp_path):
    (tmp_path / "cache").mkdir()
    with pytest.raises(ComposeError, match="overlap"):
        await group_with(
            project, WorkspaceSpec(str(project)), main={"volumes": [".:/app", "../cache:/app/c"]}
        )
    with pytest.raises(UsageError, match="works on a copy"):
        await group_with(project, WorkspaceSpec(str(project), mode="mount"), main={})
