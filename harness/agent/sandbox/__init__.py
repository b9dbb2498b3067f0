"""A session's sandbox: finding or making it, its companions, and the people who visit it."""
