"""The labels by which a session's sandboxes are found."""

SESSION_LABEL = "farhand.session"
OWNER_LABEL = "farhand.session.folder"
"""Unlike a session's id, the name of its folder is not shared with a session of another store."""
