"""Resolves and validates a model's base URL and API key, and keeps secrets out of error messages."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from harness.errors import UsageError
from harness.llm.errors import ModelAccessError
from harness.llm.vendors import Vendor
from harness.text import printable

# API keys, and the tokens of Google, Azure and AWS, which an error may quote.
_SECRETS = r"\bsk-[\w*.-]{8,}|\bya29\.[\w.-]+|\beyJ[\w.-]{20,}|(?<=security-token:)[\w+/=]+"


@dataclass(frozen=True, slots=True)
class ModelEndpoint:
    """The base URL and credentials with which to reach a model."""

    vendor: Vendor
    url: str = field(repr=False)
    """Empty where a cloud's SDK makes it."""
    key: str = field(repr=False)
    """Empty for a server that needs none, or a cloud with a sign-in of its own."""
    query: dict[str, str] = field(default_factory=dict, repr=False)
    """Taken off the URL, since the SDKs would add their paths after it."""

    @classmethod
    def find(cls, vendor: Vendor, url: str | None, key: str | None) -> Self:
        """Make an endpoint, taking a missing `url` or `key` from the vendor's environment variables.

        Raises:
            UsageError: The URL is malformed, or the cloud takes no key.
            ModelAccessError: The key, a cloud's package extra or its location is missing or invalid.
        """
        url, _, query = (url or first_variable(vendor.url_variable) or vendor.url).strip().partition("?")
        url = url.rstrip("/")
        if (url or not vendor.cloud) and not _is_http(url):
            raise UsageError(
                "The model's base URL must look like http://localhost:8000/v1 or https://HOST/PATH."
            )
        if url and not urlsplit(url).path:
            url += vendor.root
        if vendor.sdk == "anthropic" and not vendor.rewrites_body:
            # This SDK adds the version itself and the other does not, which nobody should have to know.
            url = url.removesuffix("/v1")
        key = (key or first_variable(*vendor.key_variables)).strip()
        endpoint = cls(vendor, url, key, dict(parse_qsl(query)))
        endpoint._check()
        return endpoint

    def _check(self) -> None:
        vendor, cloud = self.vendor, self.vendor.cloud
        if not re.fullmatch(r"[ -~]*", self.key):
            raise ModelAccessError(
                f"The API key has a character that no key has. Check {self.credentials_hint}."
            )
        if not self.key and self.is_official:
            raise ModelAccessError(
                f"There is no API key for {self}. Set {vendor.key_variables[0]}, "
                "or give the base URL of a server of your own."
            )
        if cloud is None:
            return
        if self.key and not vendor.key_variables:
            raise UsageError(f"{cloud.name} takes no API key. It uses {cloud.sign_in}.")
        # Bedrock's streams need its library even with a key.
        if (not self.key or cloud.extra == "bedrock") and not _is_installed(cloud.module):
            other = f", or set {vendor.key_variables[-1]}" if cloud.extra == "azure" else ""
            raise ModelAccessError(f"{cloud.name} needs the extra farhand[{cloud.extra}]. Install it{other}.")
        if cloud.extra == "bedrock":
            aws_region()
        if not self.url and vendor.needs and not first_variable(*vendor.needs):
            raise ModelAccessError(
                f"{cloud.name} needs to know where the model is. Set {' or '.join(vendor.needs)}."
            )

    def __str__(self) -> str:
        """The URL without any credentials in it, or else the cloud's name."""
        if self.vendor.cloud and not self.url:
            return self.vendor.cloud.name
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def credentials_hint(self) -> str:
        """Names the credentials in use, for an error's advice on what to check."""
        names, cloud = self.vendor.key_variables, self.vendor.cloud
        if cloud and not self.key:
            return cloud.sign_in
        return f"the key in {next(filter(first_variable, names), names[-1 if cloud else 0])}"

    @property
    def is_official(self) -> bool:
        """Whether this is Anthropic's or OpenAI's own API."""
        return not self.vendor.cloud and urlsplit(self.url).hostname == urlsplit(self.vendor.url).hostname

    @property
    def is_loopback(self) -> bool:
        """Whether the server is on this machine."""
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    def redact(self, text: str) -> str:
        """Return a server's text as one short line with no key or control code, safe to show and store."""
        # A short key is a placeholder such as "ollama", and hiding that word would garble the message.
        keys = [key for key in (self.key, *self.query.values()) if len(key) >= 7]
        for secret in filter(None, (*keys, urlsplit(self.url).password)):
            text = text.replace(secret, "[key]")
        text = re.sub(_SECRETS, "[key]", text[:2000])
        line = " ".join(printable(text).split())
        return line if len(line) <= 600 else line[:600] + "…"


def first_variable(*names: str) -> str:
    """The value of the first of these environment variables that has one, or else an empty string."""
    return next(filter(None, map(os.environ.get, names)), "")


def aws_region() -> str:
    """The region in the environment, or else the AWS profile's. Raises `ModelAccessError` without one."""
    if region := first_variable("AWS_REGION", "AWS_DEFAULT_REGION"):
        return region
    try:
        region = import_module("botocore.session").Session().get_config_variable("region")
    except import_module("botocore.exceptions").BotoCoreError as error:
        raise ModelAccessError(f"Cannot read your AWS profile: {error}. Check AWS_PROFILE.") from None
    if not region:
        raise ModelAccessError("Amazon Bedrock needs a region. Set AWS_REGION, or give your AWS profile one.")
    return str(region)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing too.
        return False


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
