"""What a session stores and emits: history items, inputs and events, and the stores that keep them."""
