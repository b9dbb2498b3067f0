"""The command operation: runs a script in a fresh shell, or an argv with no shell."""
