"""A scripted session of realistic size, and a provider that prices it."""
