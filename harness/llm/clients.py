"""Creates the Anthropic or OpenAI SDK client for an endpoint, signed in to its cloud if it has one."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from harness.concurrency import in_thread
from harness.llm.endpoint import ModelEndpoint, aws_region, first_variable
from harness.llm.errors import ModelAccessError
from harness.llm.vendors import VERTEX_PROJECT, VERTEX_REGION

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AZURE_SCOPES = {
    "openai": "https://cognitiveservices.azure.com/.default",
    "anthropic": "https://ai.azure.com/.default",
}


def sdk_client(sdk: ModuleType, endpoint: ModelEndpoint, http_client: Any) -> Any:
    """Return the async client of `sdk` for the endpoint. It may block while it looks for credentials.

    Raises:
        ModelAccessError: Signing in to the cloud failed.
    """
    options = {"default_query": endpoint.query, "max_retries": 0, "http_client": http_client}
    cloud = endpoint.vendor.cloud
    if cloud is None:
        client = sdk.AsyncAnthropic if endpoint.vendor.sdk == "anthropic" else sdk.AsyncOpenAI
        return client(api_key=endpoint.key or "none", base_url=endpoint.url, **options)
    try:
        return {"bedrock": _bedrock, "vertex": _vertex, "azure": _azure}[cloud.extra](sdk, endpoint, options)
    except ModelAccessError:
        raise
    except Exception as error:  # Each cloud's library has errors of its own.
        cause = endpoint.redact(str(error)).rstrip(".")
        raise ModelAccessError(
            f"Cannot sign in to {cloud.name}: {cause}. Check {endpoint.credentials_hint}."
        ) from None


def _bedrock(sdk: ModuleType, endpoint: ModelEndpoint, options: dict[str, Any]) -> Any:
    region = aws_region()
    place = {"base_url": endpoint.url or None, "api_key": endpoint.key or None}
    if endpoint.vendor.sdk == "anthropic":
        return sdk.AsyncAnthropicBedrock(aws_region=region, **place, **options)
    provider = import_module("openai.providers").bedrock(region=region, **place)
    return sdk.AsyncOpenAI(provider=provider, **options)


def _vertex(sdk: ModuleType, endpoint: ModelEndpoint, options: dict[str, Any]) -> Any:
    # Anthropic's client would look for credentials only after it needs their project.
    credentials, own_project = import_module("google.auth").default(scopes=[_GOOGLE_SCOPE])
    project = first_variable(*VERTEX_PROJECT) or own_project
    region = first_variable(*VERTEX_REGION) or "global"
    if not project:
        raise ModelAccessError(f"Vertex AI needs a project. Set {' or '.join(VERTEX_PROJECT)}.")
    if endpoint.vendor.sdk == "anthropic":
        return sdk.AsyncAnthropicVertex(
            region=region,
            project_id=project,
            credentials=credentials,
            base_url=endpoint.url or None,
            **options,
        )
    # The provider's own default is the root of Responses, which Gemini does not have.
    host = "aiplatform.googleapis.com" if region == "global" else f"{region}-aiplatform.googleapis.com"
    url = endpoint.url or f"https://{host}/v1/projects/{project}/locations/{region}/endpoints/openapi"
    provider = import_module("openai.providers").vertex(base_url=url, credentials=credentials)
    return sdk.AsyncOpenAI(provider=provider, **options)


def _azure(sdk: ModuleType, endpoint: ModelEndpoint, options: dict[str, Any]) -> Any:
    key = endpoint.key or _entra_token(_AZURE_SCOPES[endpoint.vendor.sdk])
    if endpoint.vendor.sdk == "openai":
        # The plain client is the one that OpenAI documents for Azure's v1 API.
        return sdk.AsyncOpenAI(api_key=key, base_url=endpoint.url, **options)
    sign_in = {"api_key" if endpoint.key else "azure_ad_token_provider": key}
    return sdk.AsyncAnthropicFoundry(base_url=endpoint.url or None, **sign_in, **options)


def _entra_token(scope: str) -> Callable[[], Awaitable[str]]:
    identity = import_module("azure.identity")
    # It keeps a token until that is about to expire.
    provider: Callable[[], str] = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), scope)
    return lambda: in_thread(provider)
