"""Runs a session: a pure fold and decision step, with a thin async loop round them."""
