"""All that the host may import from the sandbox's package, besides `wire`, `state` and `manager`."""
