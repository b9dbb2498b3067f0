"""Turns picture files into what a model can be shown. Pillow is loaded only in a child process."""
