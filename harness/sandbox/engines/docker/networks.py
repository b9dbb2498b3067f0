"""Makes the Docker networks of a group."""

from __future__ import annotations

import random
from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import TYPE_CHECKING, Any

from harness.sandbox.errors import EngineError
from harness.sandbox.groups.description import GroupNetwork

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.client import Client

_SMALLEST_PREFIX = 28
_RESERVED_ADDRESSES = 3
_PRIVATE = {
    # An internal network still reaches the host through the bridge's own address, so it gets none.
    "com.docker.network.bridge.inhibit_ipv4": "true",
    # It would still have a link-local IPv6 address, but Linux turns IPv6 off on a link below 1,280.
    "com.docker.network.driver.mtu": "1279",
}


def make_network(
    api: Client, name: str, network: GroupNetwork, labels: Mapping[str, str], pool: IPv4Network, size: int
) -> str:
    """Make a network for `size` containers, and return its subnet.

    Docker's own pools last for about thirty networks, so each gets a small random part of `pool`.

    Raises:
        EngineError: No subnet is free.
    """
    prefix = max(pool.prefixlen, min(_SMALLEST_PREFIX, 32 - (size + _RESERVED_ADDRESSES - 1).bit_length()))
    width = 1 << (32 - prefix)
    starts = range(int(pool.network_address), int(pool.broadcast_address) + 1, width)
    chosen = (str(IPv4Network((start, prefix))) for start in random.sample(starts, min(len(starts), 200)))
    for subnet in [network.subnet] if network.subnet else chosen:
        if _try_subnet(api, name, network, labels, subnet):
            return subnet
    if network.subnet:
        raise EngineError(
            f"The subnet {network.subnet} is in use. Leave it out, and each group gets its own."
        )
    raise EngineError(f"No subnet of {pool} is free. Name another in the engine option `subnet_pool`.")


def _try_subnet(
    api: Client, name: str, network: GroupNetwork, labels: Mapping[str, str], subnet: str
) -> bool:
    from docker.errors import APIError

    addresses: Any = {"Driver": "default", "Config": [{"Subnet": subnet, "Gateway": network.gateway or ""}]}
    try:
        api.create_network(
            name,
            driver="bridge",
            options={} if network.is_open else _PRIVATE,
            ipam=addresses,
            internal=not network.is_open,
            labels=dict(labels),
        )
    except APIError as error:
        if "overlap" in str(error.explanation):
            return False
        raise
    return True
