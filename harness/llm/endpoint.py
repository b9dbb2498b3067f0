"""Where a provider is, and the key that it wants."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Literal, Self
from urllib.parse import parse_qsl, urlsplit

from harness.errors import UsageError
from harness.llm.errors import ModelAccessError


@dataclass(frozen=True, slots=True)
class Vendor:
    """The maker of an SDK, with the defaults that the SDK itself has."""

    sdk: Literal["anthropic", "openai"]
    url: str
    url_variable: str
    key_variables: tuple[str, ...]


ANTHROPIC = Vendor(
    "anthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)
OPENAI = Vendor("openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))


@dataclass(frozen=True, slots=True)
class Endpoint:
    vendor: Vendor
    url: str = field(repr=False)
    key: str = field(repr=False)
    """Empty for a server that needs none."""
    query: dict[str, str] = field(default_factory=dict, repr=False)
    """Taken off the URL, since the SDKs would add their paths after it."""

    @classmethod
    def find(cls, vendor: Vendor, url: str | None, key: str | None) -> Self:
        """Fill in what is not given from the environment, and check both."""
        url, _, query = (url or os.environ.get(vendor.url_variable) or vendor.url).strip().partition("?")
        url = url.rstrip("/")
        if not _is_http(url):
            raise UsageError(
                "The model's base URL must look like http://localhost:8000/v1 or https://HOST/PATH."
            )
        if vendor is ANTHROPIC:
            # This SDK adds the version itself and the other does not, which nobody should have to know.
            url = url.removesuffix("/v1")
        key = (key or next(filter(None, map(os.environ.get, vendor.key_variables)), "")).strip()
        endpoint = cls(vendor, url, key, dict(parse_qsl(query)))
        if not re.fullmatch(r"[ -~]*", key):
            raise ModelAccessError(
                f"The API key has a character that no key has. Check {endpoint.key_variable}."
            )
        if not key and endpoint.official:
            raise ModelAccessError(
                f"There is no API key for {endpoint}. Set {endpoint.key_variable}, "
                "or give the base URL of a server of your own."
            )
        return endpoint

    def __str__(self) -> str:
        """The URL without any credentials in it."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def key_variable(self) -> str:
        return self.vendor.key_variables[0]

    @property
    def official(self) -> bool:
        return urlsplit(self.url).hostname == urlsplit(self.vendor.url).hostname

    @property
    def loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def quote(self, text: str) -> str:
        """Make a server's words fit to show and store: one short line, with no key or control code."""
        # A short key is a placeholder such as "ollama", and hiding that word would garble the message.
        keys = [key for key in (self.key, *self.query.values()) if len(key) >= 7]
        for secret in filter(None, (*keys, urlsplit(self.url).password)):
            text = text.replace(secret, "[key]")
        text = re.sub(r"\bsk-[\w*.-]{8,}", "[key]", text[:2000])
        line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return line if len(line) <= 600 else line[:600] + "…"


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and url.isprintable()
        )
    except ValueError:
        return False
