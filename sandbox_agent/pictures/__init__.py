"""Turns picture files into what a model can be shown. Pillow is loaded only in a child process."""

from sandbox_agent.shared.pictures import MAX_BYTES, MAX_SIDE

__all__ = ["MAX_BYTES", "MAX_SIDE"]
