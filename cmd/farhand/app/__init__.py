"""Finds the command that was typed, calls it, and sees it through errors and interrupts."""
