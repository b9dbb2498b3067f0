"""The Docker engine. It also serves whatever speaks Docker's API, such as Podman."""
