"""`NetworkPolicy`: what a served sandbox may reach through the proxy, which is its only way out."""

import errno
import ipaddress
import socket
from collections.abc import Collection, Sequence

from harness.errors import UsageError
from harness.integrations.e2b.records import NetworkRules
from harness.sandbox.egress.allowlist import Address, Allowlist, Host, is_public

_EVERYTHING = "0.0.0.0/0"


def check_rules(rules: NetworkRules) -> NetworkRules:
    """Return the rules. Raises UsageError if an entry is malformed."""
    Allowlist(rules.allow)
    for entry in rules.deny:
        try:
            ipaddress.ip_network(entry, strict=False)
        except ValueError:
            raise UsageError(f"Only an address or a CIDR block can be denied, and not {entry!r}.") from None
    return rules


class NetworkPolicy(Allowlist):
    """Allows what both the operator and the sandbox's owner allow. It begins by allowing nothing.

    The operator allows public addresses that are not the server's, and those that it lists. The owner's rules
    can only narrow that. Among them, as in E2B, an entry that allows wins over one that denies.

    Args:
        entries: The operator's exceptions, as for `Allowlist`.
        own: Addresses that lead to the server, besides those of this machine.
    """

    def __init__(self, entries: Sequence[str], own: Collection[Address]) -> None:
        super().__init__(entries)
        self._own = own
        self.apply(NetworkRules(internet=False))

    def apply(self, rules: NetworkRules) -> None:
        """Take the owner's rules, for all connections that are opened from now on."""
        self._allowed = Allowlist(rules.allow)
        self._denied = [ipaddress.ip_network(entry, strict=False) for entry in rules.deny]
        self._denies_all = not rules.internet or any(block.prefixlen == 0 for block in self._denied)
        self._allows_all = _EVERYTHING in rules.allow

    def allows(self, host: Host, port: int) -> bool:
        if isinstance(host, str):
            return not self._denies_all or self._allows_all or self._allowed.allows(host, port)
        return self._operator_allows(host, port) and self._owner_allows(host, port)

    def may_lead_to(self, name: str, address: Address, port: int) -> bool:
        address = getattr(address, "ipv4_mapped", None) or address
        is_wanted = self._allowed.allows(name, port) or self._owner_allows(address, port)
        return is_wanted and self._operator_allows(address, port)

    def _owner_allows(self, address: Address, port: int) -> bool:
        is_denied = self._denies_all or any(address in block for block in self._denied)
        return not is_denied or self._allowed.allows(address, port)

    def _operator_allows(self, address: Address, port: int) -> bool:
        if is_public(address):
            return address not in self._own and not _is_this_machine(address)
        return super().allows(address, port)


def _is_this_machine(address: Address) -> bool:
    """Whether one of this machine's interfaces has the address. No packet is sent."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True
