"""The REST API that manages sandboxes, snapshots and templates."""
