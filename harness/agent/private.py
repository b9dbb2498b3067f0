"""The part of a session's settings that may hold secrets, and so stays out of its history.

History is append-only, shared with forks, and may live in someone else's database. This part lives in one
file of the session's folder instead, which only the user can read and which is deleted with the session.
"""

import re
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError

from harness.llm.types import Frozen
from harness.session.errors import StoreError
from harness.workspace.layout import read_file, replace_file

_KEY_PARAMETER = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)


class PrivateSettings(Frozen):
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    base_url: str | None = Field(default=None, repr=False)
    """Set only if it has a query, which may hold a signature under any name."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load the file. One that does not exist holds nothing."""
        try:
            return cls.model_validate_json(read_file(path) or b"{}")
        except OSError as error:
            raise StoreError(f"{path} cannot be read: {error.strerror}.") from None
        except ValidationError:  # Its message would quote the values.
            raise StoreError(f"{path} is damaged. Delete it to go on without its variables.") from None

    def write(self, path: Path) -> None:
        """Save the file durably with mode 0600, unless it already holds the same."""
        if self == self.read(path):
            return
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(path, self.model_dump_json().encode(), durable=True)
        except OSError as error:
            raise StoreError(f"{path} cannot be written: {error.strerror}.") from None


def public_url(url: str) -> str:
    """The URL as history holds it: with no login, query or fragment."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def without_login(url: str) -> str:
    """The URL as the private file holds it. Like an API key, a login or a `key=` parameter is in no file."""
    pairs = urlsplit(url).query.split("&")
    query = "&".join(pair for pair in pairs if not _KEY_PARAMETER.search(pair.partition("=")[0]))
    return urlsplit(public_url(url))._replace(query=query).geturl()
