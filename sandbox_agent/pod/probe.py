"""Both ends of the connection that shows whether a cluster enforces its network policies."""

import socket
import time

from sandbox_agent.shared.pod import PROBE_LIFE_SECONDS

PORT = 7411
_WAIT_SECONDS = 2


def listen() -> int:
    """Listen on the probe's port for the pod's life. The kernel completes each connection by itself."""
    both = socket.has_dualstack_ipv6()
    with socket.create_server(
        ("", PORT), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    ):
        time.sleep(PROBE_LIFE_SECONDS)
    return 0


def reach(address: str) -> int:
    """Print "reached" or "blocked", according to whether the listening pod takes a connection."""
    try:
        socket.create_connection((address, PORT), _WAIT_SECONDS).close()
    except OSError:
        print("blocked")
    else:
        print("reached")
    return 0
