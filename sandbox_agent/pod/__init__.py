"""What runs in a Kubernetes pod before the agent does, and in the pods that test a cluster's network.

A cluster does not tell its clients an image's USER, WORKDIR or ENV. So an init container runs `describe` in
the image as it is, and the sandbox's container, which runs `launch`, reads what that found.
"""
