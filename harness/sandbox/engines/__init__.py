"""The engines that run sandboxes: Docker, Kubernetes and a plain process on the host."""
