"""`farhand serve key`: adds, lists and revokes a server's API keys, whether or not it is running."""

import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from farhand.display import terminal, words
from harness.errors import UsageError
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

    With the name of a revoked key, it gets what that key owned.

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
        valid = store.valid_keys()
        rows = [
            (
                key.name if key.id in valid else f"{key.name} (revoked)",
                words.age(time.time() - key.created),
                f"{sandboxes[key.id]} of {key.max_sandboxes}",
                f"{templates[key.id]} of {key.max_templates}",
            )
            for key in store.all_keys()
        ]
    terminal.stdout.print_table(("NAME", "ADDED", "SANDBOXES", "TEMPLATES"), rows)


def revoke(
    name: KeyName,
    remove: Annotated[
        bool, typer.Option("--remove", help="Also delete its sandboxes, snapshots and templates.")
    ] = False,
    state: StateFolder = None,
) -> None:
    """Revoke a key at once. Its sandboxes are paused, and what it owns is kept, unless --remove is given.

    Example:
      farhand serve key revoke ada
    """
    with closing(ServerStore(state or default_folder())) as store:
        if not (key := store.key_named(name)):
            raise UsageError(f"There is no key named {name}.")
        store.revoke_key(key)
        owners = {each.owner for each in store.sandboxes()} | {each.owner for each in store.templates()}
        if remove or key.id not in owners:
            store.remove_key(key)
        else:
            terminal.note(f"What {name} owns is kept for a new key of that name. --remove deletes it.")
