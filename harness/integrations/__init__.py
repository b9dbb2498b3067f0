"""Adapters for other agent frameworks. Each module needs the extra of its name."""
