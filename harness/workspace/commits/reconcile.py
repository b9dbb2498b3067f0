"""Corrects the sandbox's files for what its git did to them."""

from harness.workspace.layout import Layout


def obstacles(layout: Layout, checkpoint: str) -> dict[str, str]:
    """The changed files of a checkpoint that must not be applied as they are, each with the reason."""
    return {}
