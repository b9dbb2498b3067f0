"""Spawns and kills processes: their pipes, users and resource limits."""
