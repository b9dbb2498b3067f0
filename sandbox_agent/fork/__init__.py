"""Finds what differs from the image, and applies that to another sandbox of the same image."""
