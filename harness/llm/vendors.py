"""The API vendors (Anthropic, OpenAI, Bedrock, Vertex, Azure): SDK, URL and environment variables."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Cloud:
    """A cloud that resells models, and how to sign in to it."""

    name: str
    extra: Literal["bedrock", "vertex", "azure"]
    """Farhand's extra that installs `module`."""
    module: str
    """The Python module that signs in when there is no key."""
    price_list: str
    """Its id in genai-prices."""
    sign_in: str
    """What to check when the sign-in fails."""


@dataclass(frozen=True, slots=True)
class Vendor:
    """One kind of SDK client, with the environment variables that the SDK itself reads."""

    sdk: Literal["anthropic", "openai"]
    url: str
    """The default. For a cloud it is empty, and the SDK makes one from a region or a resource."""
    url_variable: str
    key_variables: tuple[str, ...]
    cloud: Cloud | None = None
    root: str = ""
    """The path to add to a URL that has none."""
    needs: tuple[str, ...] = ()
    """With no base URL, one of these variables must be set."""
    rewrites_body: bool = False
    """The client moves the model's name from the body to the path, so it must be given the body parsed."""


_AWS = Cloud(
    "Amazon Bedrock",
    "bedrock",
    "boto3",
    "aws",
    "your AWS credentials (AWS_PROFILE, AWS_ACCESS_KEY_ID or AWS_BEARER_TOKEN_BEDROCK)",
)
_GOOGLE = Cloud(
    "Vertex AI",
    "vertex",
    "google.auth",
    "google",
    "your Google credentials (`gcloud auth application-default login`, or GOOGLE_APPLICATION_CREDENTIALS)",
)
_AZURE = Cloud("Azure", "azure", "azure.identity", "azure", "your Azure sign-in (`az login`)")

VERTEX_REGION = ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")
VERTEX_PROJECT = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")

ANTHROPIC = Vendor(
    "anthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)
OPENAI = Vendor("openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
BEDROCK_OPENAI = Vendor("openai", "", "AWS_BEDROCK_BASE_URL", ("AWS_BEARER_TOKEN_BEDROCK",), _AWS)
BEDROCK_ANTHROPIC = replace(
    BEDROCK_OPENAI, sdk="anthropic", url_variable="ANTHROPIC_BEDROCK_BASE_URL", rewrites_body=True
)
VERTEX_OPENAI = Vendor("openai", "", "", (), _GOOGLE, needs=VERTEX_REGION)
VERTEX_ANTHROPIC = replace(
    VERTEX_OPENAI, sdk="anthropic", url_variable="ANTHROPIC_VERTEX_BASE_URL", root="/v1", rewrites_body=True
)
AZURE_OPENAI = Vendor(
    "openai",
    "",
    "AZURE_OPENAI_ENDPOINT",
    ("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),
    _AZURE,
    root="/openai/v1",
    needs=("AZURE_OPENAI_ENDPOINT",),
)
AZURE_ANTHROPIC = Vendor(
    "anthropic",
    "",
    "ANTHROPIC_FOUNDRY_BASE_URL",
    ("ANTHROPIC_FOUNDRY_API_KEY",),
    _AZURE,
    root="/anthropic",
    needs=("ANTHROPIC_FOUNDRY_RESOURCE", "ANTHROPIC_FOUNDRY_BASE_URL"),
)
