"""The agent's commits: saved from the sandbox's `.git`, put back in a new one, and delivered as a branch."""
