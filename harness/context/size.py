"""The token estimates that context builders use. Adapters bill by the same ones."""

from harness.llm.estimate import Leaf, frame_tokens, leaf_tokens, leaves, message_tokens, text_tokens

__all__ = ["Leaf", "frame_tokens", "leaf_tokens", "leaves", "message_tokens", "text_tokens"]
