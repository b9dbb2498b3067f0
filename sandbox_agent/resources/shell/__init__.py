"""The lasting shell: one bash or sh that runs script after script, and keeps its state between them."""
