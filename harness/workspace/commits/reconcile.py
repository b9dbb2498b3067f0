"""Corrects the sandbox's files for what its git did to them."""

from harness.workspace.layout import Layout


def obstacles(layout: Layout, checkpoint: str) -> dict[str, str]:
    """The changed files of a checkpoint that must not be applied as they are, each with the reason."""
    return {}


class Reconciler:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def deliverable(self, files: str, state_id: str | None, state: object) -> str:
        return files
