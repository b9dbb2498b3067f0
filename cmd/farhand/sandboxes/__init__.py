"""Opens sandboxes for the commands that work in one, and joins them to this process's streams and ports."""
