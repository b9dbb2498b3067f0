"""Turns history into a model request, and shrinks it when it must. No I/O."""
