"""A server for E2B's protocol, through which its unmodified SDKs use Farhand's sandboxes.

`server.serve` runs it. Each request passes `gate`, which asks `access` who may do what, and goes on to
`control` (the API that manages sandboxes and templates), `guest` (the API of one sandbox) or `ports`.
`fleet` holds the sandboxes, and `store` is all that outlives the process.
"""
