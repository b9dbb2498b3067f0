"""Forks: new sandboxes of the same image, plus all in their parent that differs from that image."""
