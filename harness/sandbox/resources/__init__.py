"""Handles on a sandbox's named resources, such as terminals and processes, which outlive their client."""
