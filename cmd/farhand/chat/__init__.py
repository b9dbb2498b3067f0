"""`farhand chat`: a prompt that stays usable while the agent works."""
