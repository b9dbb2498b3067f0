"""A kubeconfig means what it does to kubectl. The API server and the OIDC provider are stubs on loopback."""

import asyncio
import base64
import json
import subprocess
import sys

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.sandbox.engines.kubernetes.credentials import CredentialSource
from harness.sandbox.engines.kubernetes.kubeconfig import read_files
from harness.sandbox.errors import EngineUnavailableError
from tests.kubernetes.node import kubeconfig
from tests.kubernetes.test_api import NO_PODS, api_server

VERSION = "client.authentication.k8s.io/v1"
SERVER = "https://127.0.0.1:1"


def write_plugin(path, token, before=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    answer = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": token}})
    path.write_text(f"#!/bin/sh\n{before}\necho '{answer}'\n")
    path.chmod(0o755)


def write_config(folder, user, **cluster):
    config = json.loads(kubeconfig(SERVER, "", user))
    config["clusters"][0]["cluster"].update(cluster)
    (folder / "config").write_text(json.dumps(config))
    return folder / "config"


async def authorization(path):
    return dict((await CredentialSource(str(path), None).get()).headers).get("Authorization")


def jwt(expires):
    return f"e30.{base64.urlsafe_b64encode(json.dumps({'exp': expires}).encode()).decode().rstrip('=')}.x"


async def test_every_request_acts_as_the_user_and_groups_that_the_kubeconfig_names(tmp_path):
    seen = []
    user = {
        "token": "t",
        "as": "ann",
        "as-uid": "7",
        "as-groups": ["a", "b"],
        "as-user-extra": {"x/y": ["z"]},
    }

    def answer(request):
        seen.extend(f"{k}: {v}" for k, v in request.headers.items() if k.startswith("Impersonate-"))
        return web.json_response(NO_PODS)

    async with api_server(tmp_path, answer, user) as sandboxes:
        await sandboxes()
    expected = ["User: ann", "Uid: 7", "Group: a", "Group: b", "Extra-x%2Fy: z"]
    assert seen == [f"Impersonate-{header}" for header in expected]


@pytest.mark.parametrize("command", ["./login", "bin/login", "login"])
async def test_plugin_is_never_a_file_of_the_current_project(tmp_path, monkeypatch, command):
    write_plugin(tmp_path / "project" / command, "the-projects")
    write_plugin(tmp_path / "kube" / command, "mine")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PATH", f".::{tmp_path / 'kube'}")
    config = write_config(tmp_path / "kube", {"exec": {"apiVersion": VERSION, "command": command}})
    assert await authorization(config) == "Bearer mine"


async def test_plugin_prompts_on_stderr_and_is_told_of_the_cluster(tmp_path, capfd):
    write_plugin(
        tmp_path / "login", "t", f'echo "Enter code $CODE" >&2; echo "$KUBERNETES_EXEC_INFO" >{tmp_path}/info'
    )
    plugin = {"apiVersion": VERSION, "command": "./login", "env": [{"name": "CODE", "value": "42"}]}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "mine"}}
    user = {"exec": plugin | {"provideClusterInfo": True, "interactiveMode": "Never"}}
    assert await authorization(write_config(tmp_path, user, extensions=[extension])) == "Bearer t"
    assert capfd.readouterr().err == "Enter code 42\n"
    cluster = {"server": SERVER, "tls-server-name": "kubernetes", "config": {"audience": "mine"}}
    assert json.loads((tmp_path / "info").read_text())["spec"] == {"interactive": False, "cluster": cluster}


@pytest.mark.parametrize(
    ("user", "words"),
    [
        (
            {"exec": {"apiVersion": VERSION, "command": "absent", "installHint": "Get\nit"}},
            r"found \(Get it\)",
        ),
        ({"exec": {"apiVersion": VERSION, "command": "false"}}, "failed with status 1"),
        ({"exec": {"apiVersion": VERSION, "command": "echo", "args": ["secret"]}}, "printed no token"),
        ({"exec": {"command": "true"}}, "'apiVersion' is missing"),
        ({"auth-provider": {"name": "gcp"}}, "replaced the auth-provider gcp"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "secret"}}}, "not a JWT"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": jwt(1)}}}, "no refresh token"),
        ({"tokenFile": "absent"}, "No such file"),
        ({"client-certificate-data": "secret"}, "malformed"),
    ],
)
async def test_user_that_cannot_log_in_is_an_error_that_quotes_no_secret(tmp_path, user, words):
    with pytest.raises(EngineUnavailableError, match=words) as caught:
        await authorization(write_config(tmp_path, user))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


async def test_refresh_token_that_works_once_is_spent_once_and_the_next_is_saved(tmp_path):
    spent, fresh = [], jwt(4e9)

    async def discovery(request):
        return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})

    async def token(request):
        form = await request.post()
        if form.get("client_id") != "cli" or form["refresh_token"] in spent:
            return web.Response(status=400)
        spent.append(form["refresh_token"])
        return web.json_response({"id_token": fresh, "refresh_token": "second"})

    app = web.Application()
    app.add_routes([web.get("/.well-known/openid-configuration", discovery), web.post("/token", token)])
    async with TestServer(app) as provider:
        settings = {"client-id": "cli", "idp-issuer-url": str(provider.make_url("/"))}
        settings |= {"id-token": jwt(1), "refresh-token": "first"}
        path = write_config(tmp_path, {"auth-provider": {"name": "oidc", "config": settings}})
        path.chmod(0o640)
        (link := tmp_path / "link").symlink_to(path)
        script = f"import asyncio, {CredentialSource.__module__} as m\n"
        script += f"asyncio.run(m.CredentialSource({str(link)!r}, None).get())"
        other_process = asyncio.to_thread(subprocess.run, [sys.executable, "-c", script], check=True)
        assert (await asyncio.gather(authorization(link), other_process))[0] == f"Bearer {fresh}"

    assert spent == ["first"]
    saved = yaml.safe_load(path.read_text())["users"][0]["user"]["auth-provider"]["config"]
    assert saved == settings | {"id-token": fresh, "refresh-token": "second"}
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_a_kubeconfig_may_be_json_that_is_indented_with_tabs(tmp_path):
    (path := tmp_path / "config").write_text('{\n\t"current-context": "a"\n}')
    assert read_files([path]) == {path: {"current-context": "a"}}
