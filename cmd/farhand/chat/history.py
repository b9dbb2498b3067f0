"""What the user typed in earlier chats."""

from prompt_toolkit.history import FileHistory

from harness.home import state_folder


def private_history() -> FileHistory:
    """People paste secrets into prompts, so only its owner may read the file."""
    path = state_folder() / "chat-history"
    path.touch(mode=0o600)
    return FileHistory(path)
