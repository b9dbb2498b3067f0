"""A session's history: its items, its inbox, and where it is stored."""
