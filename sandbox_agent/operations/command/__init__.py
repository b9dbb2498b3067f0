"""The command operation: a script for a fresh shell, or a true argv."""
