"""Measures sandboxes. `farhand bench` and the project's comparison with its peers both use this."""
