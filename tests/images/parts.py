"""Small stand-ins for the agent's source, each with content of its own."""

import secrets

from harness.images.runtime import agent_part


def new_part(folder):
    folder.mkdir(exist_ok=True)
    (folder / "__init__.py").write_text(f"MARK = {secrets.token_hex()!r}\n")
    return agent_part(folder)
