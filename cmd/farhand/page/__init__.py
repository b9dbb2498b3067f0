"""A session as one HTML page, which needs no other file and runs no script."""
