"""Stores the baseline and the checkpoints on the host, in a git repository of Farhand's own."""
