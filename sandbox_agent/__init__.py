"""All that runs inside a sandbox. Imports nothing from `harness`."""
