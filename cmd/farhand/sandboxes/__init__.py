"""Sandboxes that belong to no session, as `farhand exec`, `farhand sandbox` and `farhand mcp` use them."""
