"""Both ends of the connection that shows whether a cluster enforces its network policies."""

import socket
import time

from sandbox_agent.shared.pod import PROBE_LIFE_SECONDS

PORT = 7411
_WAIT_SECONDS = 2


def open_listener(port: int) -> socket.socket:
    """Listen on every address of the pod, whichever family the cluster uses."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both)


def listen() -> int:
    """Listen on the probe's port for the pod's life. The kernel completes each connection by itself."""
    with open_listener(PORT):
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
