"""The agent that runs inside a sandbox, and the definitions that it shares with the host.

It imports nothing from `harness`. The host imports only `wire`, `state`, `manager` and `shared`.
"""
