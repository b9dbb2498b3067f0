"""Bedrock, Vertex and Azure, through the real SDKs and credential libraries, with made-up credentials."""

import json
import os
import sys
from contextlib import AsyncExitStack

import pytest
import trustme

from harness.errors import UsageError
from harness.llm import open_adapter
from harness.llm.adapter import BilledAttempt
from harness.llm.catalog import look_up
from harness.llm.endpoint import ModelEndpoint
from harness.llm.errors import ContextOverflowError, ModelAccessError
from harness.llm.open import WIRES
from harness.llm.types import Thinking
from harness.testing import bash, reply
from harness.testing.servers import HttpFault, StreamFault
from tests.llm.clouds import AWS_SECRET, CLOUDS, TOKEN, Tokens
from tests.llm.histories import answer, ask, user

PROVIDER_VARIABLES = (
    *("AWS_", "BOTO_", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUD", "AZURE_", "IDENTITY_", "MSI_", "IMDS_"),
    *("ANTHROPIC_", "OPENAI_"),
)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, loopback_only):
    """Sets variables. To begin with there are no credentials, and nowhere to look for any."""
    for name in list(os.environ):
        if name.startswith(PROVIDER_VARIABLES):
            monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    set_variables(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=tmp_path / "aws-config",
        AWS_SHARED_CREDENTIALS_FILE=tmp_path / "aws-credentials",
        BOTO_CONFIG=tmp_path / "boto",
        GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "google.json",
        NO_GCE_CHECK="true",
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
        ANTHROPIC_API_KEY="canary",
        ANTHROPIC_AUTH_TOKEN="canary",
        OPENAI_API_KEY="canary",
    )
    return set_variables


@pytest.fixture
async def tokens(environment, tmp_path):
    """Signs in to all three clouds: an AWS profile, a Google service account, an Azure managed identity."""
    async with Tokens() as service:
        url = f"http://127.0.0.1:{service.port}/token"
        profile = f"region = eu-west-3\naws_access_key_id = AKIDFAKE\naws_secret_access_key = {AWS_SECRET}"
        (tmp_path / "aws-config").write_text(f"[default]\n{profile}")
        account = {"type": "service_account", "project_id": "farm", "client_email": "a@farm.invalid"}
        key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
        (tmp_path / "google.json").write_text(json.dumps({**account, "private_key": key, "token_uri": url}))
        environment(
            CLOUD_ML_REGION="us-east5",
            AZURE_TOKEN_CREDENTIALS="ManagedIdentityCredential",
            IDENTITY_ENDPOINT=url,
            IDENTITY_HEADER="made-up",
        )
        yield service


@pytest.fixture
async def cloud():
    async with AsyncExitStack() as stack:

        async def start(wire, script, name="m"):
            server = await stack.enter_async_context(CLOUDS[wire](script))
            adapter = open_adapter(f"{wire}:{name}", base_url=f"http://127.0.0.1:{server.port}", backoff=0)
            stack.push_async_callback(adapter.aclose)
            return server, adapter

        yield start


@pytest.mark.parametrize("wire", CLOUDS)
async def test_a_session_runs_on_the_clouds_own_sign_in(cloud, tokens, wire):
    said = reply(Thinking(text="Hm."), "Look é🙂", call := bash("ls"))
    script = [StreamFault(said), HttpFault(429), said, "Done.", ContextOverflowError(""), HttpFault(403)]
    server, adapter = await cloud(wire, script, name := "eu.maker.model-v1:0")
    seen = []
    first = await ask(adapter, progress=seen.append)
    second = await ask(adapter, user("Hi"), first.message, user(answer(call, "a.py")))
    assert (first.message.text, second.message.text, server.refusals) == ("Look é🙂", "Done.", [])
    assert server.requests[-1].messages[1].parts[0] == Thinking(text="Hm.")
    assert second.usage.cache_read_tokens == first.usage.input_tokens > 0
    assert sum(isinstance(event, BilledAttempt) for event in seen) == 1
    with pytest.raises(ContextOverflowError):
        await ask(adapter)
    with pytest.raises(ModelAccessError, match=r"Check your (AWS|Google|Azure)"):
        await ask(adapter)
    assert server.last_body["model"] == name
    aws = wire.startswith("bedrock")
    assert (set(server.signers), len(tokens.paths)) == (({"AKIDFAKE eu-west-3"}, 0) if aws else ({TOKEN}, 1))


@pytest.mark.parametrize(
    ("wire", "key_variable", "url_variable"),
    [
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_BEDROCK_BASE_URL"),
        ("bedrock-openai", "AWS_BEARER_TOKEN_BEDROCK", "AWS_BEDROCK_BASE_URL"),
        ("azure", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"),
        ("azure-chat", "AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_ENDPOINT"),
        ("azure-anthropic", "ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_BASE_URL"),
    ],
)
async def test_a_key_and_a_url_come_from_the_sdks_variables(environment, wire, key_variable, url_variable):
    async with CLOUDS[wire](["Hello.", HttpFault(401, f"Bad {TOKEN}")]) as server:
        environment(AWS_REGION="eu-west-3", **{key_variable: TOKEN})
        environment(**{url_variable: f"http://127.0.0.1:{server.port}/"})
        adapter = open_adapter(f"{wire}:m")
        await ask(adapter)
        with pytest.raises(ModelAccessError, match=rf"Bad \[key\]\. Check the key in {key_variable}"):
            await ask(adapter)
        await adapter.aclose()
    assert set(server.signers) == {TOKEN}


@pytest.mark.parametrize(
    ("wire", "url"),
    [
        ("bedrock", "https://bedrock-runtime.eu-west-3.amazonaws.com"),
        ("bedrock-openai", "https://bedrock-mantle.eu-west-3.api.aws/openai/v1"),
        ("vertex", "https://us-east5-aiplatform.googleapis.com/v1"),
        (
            "vertex-chat",
            "https://us-east5-aiplatform.googleapis.com/v1/projects/farm/locations/us-east5/endpoints/openapi",
        ),
        ("azure-anthropic", "https://farm.services.ai.azure.com/anthropic"),
    ],
)
async def test_the_default_url_follows_from_the_region_or_resource(environment, tokens, wire, url):
    environment(ANTHROPIC_FOUNDRY_RESOURCE="farm")
    adapter = open_adapter(f"{wire}:m")
    # Only the client is made. Nothing is sent.
    assert str(adapter.load().connection.result()._client.base_url).rstrip("/") == url
    await adapter.aclose()


@pytest.mark.parametrize("wire", CLOUDS)
async def test_missing_credentials_are_named_and_nothing_is_sent(cloud, environment, wire):
    environment(AWS_REGION="us-west-1")
    server, adapter = await cloud(wire, [])
    with pytest.raises(ModelAccessError, match=r"sign.* Check your (AWS|Google|Azure)"):
        await ask(adapter)
    assert server.signers == ()


@pytest.mark.parametrize("wire", ["vertex", "vertex-chat", "azure", "azure-anthropic"])
async def test_a_revoked_sign_in_is_named(cloud, tokens, wire):
    tokens.revoked = True
    _, adapter = await cloud(wire, [])
    with pytest.raises(ModelAccessError, match=r"signing in failed.* Check your (Google|Azure)"):
        await ask(adapter)
    assert tokens.paths


def test_a_missing_aws_profile_is_named_at_once(environment):
    environment(AWS_PROFILE="typo")
    with pytest.raises(ModelAccessError, match=r"typo.* Check AWS_PROFILE"):
        open_adapter("bedrock:m", load=False)


@pytest.mark.parametrize(
    ("wire", "variable"),
    [
        ("bedrock", "AWS_REGION"),
        ("bedrock-openai", "AWS_REGION"),
        ("vertex", "CLOUD_ML_REGION"),
        ("azure", "AZURE_OPENAI_ENDPOINT"),
        ("azure-anthropic", "FOUNDRY_RESOURCE"),
    ],
)
def test_a_missing_location_is_named_at_once(wire, variable):
    with pytest.raises(ModelAccessError, match=variable):
        open_adapter(f"{wire}:m", load=False)


@pytest.mark.parametrize(
    ("extra", "module"), [("bedrock", "boto3"), ("vertex", "google.auth"), ("azure", "azure.identity")]
)
def test_a_missing_extra_is_named_at_once(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModelAccessError, match=rf"farhand\[{extra}\]"):
        open_adapter(f"{extra}:m", load=False)


def test_a_key_for_vertex_is_refused_and_not_ignored():
    with pytest.raises(UsageError, match="takes no API key"):
        open_adapter("vertex:m", api_key="a", load=False)


def test_an_error_that_quotes_a_sign_ins_token_is_cleaned():
    text = "x-amz-security-token:IQoJb3/+= ya29.a0Af-H6 eyJ0eXAiOiJKV1QiLCJhbGciOi.x.y"
    assert ModelEndpoint(WIRES["bedrock"][1], "", "").redact(text) == "x-amz-security-token:[key] [key] [key]"


@pytest.mark.parametrize(
    ("model", "dollars_per_million_in", "window"),
    [
        ("bedrock:global.anthropic.claude-haiku-4-5-20251001-v1:0", 1, 200_000),
        ("bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0", 1.1, 200_000),
        (
            "bedrock:arn:aws:bedrock:eu-west-3:1:inference-profile/eu.anthropic.claude-opus-4-6-v1",
            5.5,
            1_000_000,
        ),
        ("bedrock-openai:openai.gpt-5.4", 2.75, 1_050_000),
        ("vertex:claude-haiku-4-5@20251001", 1, 200_000),
        ("vertex:claude-opus-4-5@20251101", 5, 200_000),
        ("vertex-chat:google/gemini-2.5-flash", 0.3, 1_048_576),
        ("azure:gpt-5", 1.25, 400_000),
        ("azure-anthropic:claude-haiku-4-5", 1, 200_000),
        ("azure:my-deployment", None, None),
    ],
)
def test_prices_and_windows_are_found_for_the_clouds_names(model, dollars_per_million_in, window):
    wire, _, name = model.partition(":")
    listing = look_up(name, ModelEndpoint(WIRES[wire][1], "", ""))
    found = listing.prices and listing.prices.input * 1e6
    assert (found, listing.context_window) == (pytest.approx(dollars_per_million_in), window)
