"""Reads a `devcontainer.json` as a Compose file, with commands to run in its main service."""
