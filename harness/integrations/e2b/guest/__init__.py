"""The API of one sandbox: its processes, files and watches. In E2B, a daemon in the guest serves it."""
