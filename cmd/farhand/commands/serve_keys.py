"""`farhand serve key`: adds, lists and revokes a server's API keys, whether or not it is running."""

import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from farhand.display import terminal, words
from harness.integrations.e2b.settings import default_folder
from harness.integrations.e2b.store import DEFAULT_MAX_SANDBOXES, DEFAULT_MAX_TEMPLATES, ServerStore

StateFolder = Annotated[
    Path | None,
    typer.Option("--state", metavar="DIR", help="The server's database. Default: serve, in Farhand's home."),
]
KeyName = Annotated[str, typer.Argument(metavar="NAME", help="Whose key it is.")]


def add(
    name: KeyName,
    max_sandboxes: Annotated[
        int, typer.Option(min=0, metavar="N", help="Its quota, paused ones included.")
    ] = DEFAULT_MAX_SANDBOXES,
    max_templates: Annotated[
        int, typer.Option(min=0, metavar="N", help="Its quota, snapshots included.")
    ] = DEFAULT_MAX_TEMPLATES,
    state: StateFolder = None,
) -> None:
    """Add a key, and print its secret. Only a hash is stored, so it cannot be shown again.

    Example:
      farhand serve key add ada --max-sandboxes 20
    """
    with closing(ServerStore(state or default_folder())) as store:
        terminal.stdout.print(store.add_key(name, max_sandboxes, max_templates))


def list_all(state: StateFolder = None) -> None:
    """List the keys, with what each has and may have.

    Example:
      farhand serve key list
    """
    with closing(ServerStore(state or default_folder())) as store:
        sandboxes = Counter(record.owner for record in store.sandboxes())
        templates = Counter(record.owner for record in store.templates())
        rows = [
            (
                key.name,
                words.age(time.time() - key.created),
                f"{sandboxes[key.id]} of {key.max_sandboxes}",
                f"{templates[key.id]} of {key.max_templates}",
            )
            for key in store.all_keys()
        ]
    terminal.stdout.print_table(("NAME", "ADDED", "SANDBOXES", "TEMPLATES"), rows)


def revoke(name: KeyName, state: StateFolder = None) -> None:
    """Revoke a key at once. The server then removes its sandboxes, snapshots and templates.

    Example:
      farhand serve key revoke ada
    """
    with closing(ServerStore(state or default_folder())) as store:
        store.revoke_key(name)
