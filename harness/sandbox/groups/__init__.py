"""Groups: a sandbox and its companions, with one private network, one lease and one end."""
