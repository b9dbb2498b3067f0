"""The local operation manager, which runs each operation once and keeps its result."""
