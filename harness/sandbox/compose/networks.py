"""Translates networks, and the keys that put a service on them."""

from typing import Any

from harness.sandbox.compose.section import Section
from harness.sandbox.groups.description import GroupNetwork, NetworkUse

DEFAULT = "default"


class Networks:
    """Collects the networks of a group. One that is not `internal` opens only if the sandbox's network is."""

    def __init__(self, top: Section, *, is_open: bool) -> None:
        self._is_open = is_open
        self._internal: set[str] = set()
        self.networks = {name: self._network(name, body) for name, body in top.named("networks").items()}

    def read(self, service: Section) -> dict[str, Any]:
        """Return the fields of a `Service` that say where it is connected."""
        fields: dict[str, Any] = {"published": _published(service)}
        aliases = list(service.take_all("container_name").values())
        uses = {
            name: NetworkUse(aliases=[*use.take("aliases", ()), *aliases], address=use.take("ipv4_address"))
            for name, use in service.named("networks").items()
        }
        match service.take("network_mode", "").split(":"):
            case [""] | ["none"]:
                pass
            case ["bridge"] | ["default"]:
                uses = {self._default(): NetworkUse(aliases=aliases)}
            case ["service", name]:
                fields["network_of"] = name
            case ["host"]:
                service.require_trust("network_mode", "it uses the host's network")
                fields["host_network"] = True
            case _:
                service.refuse("network_mode", "Farhand follows none, bridge, host and service:NAME")
        return fields | {"networks": uses}

    def for_visitor(self) -> dict[str, NetworkUse]:
        """The networks of a sandbox that the file does not describe: all, so that it finds every service."""
        self._default()
        return dict.fromkeys(self.networks, NetworkUse())

    def lead_outside(self, names: dict[str, NetworkUse]) -> bool:
        """Whether a service on these networks would reach the outside under Docker."""
        return not self._internal.issuperset(names)

    def _default(self) -> str:
        self.networks.setdefault(DEFAULT, GroupNetwork(is_open=self._is_open))
        return DEFAULT

    def _network(self, name: str, network: Section) -> GroupNetwork:
        # Each group has networks of its own, whatever the file calls them. Any bridge is attachable.
        engine_name = network.take_all("name", "attachable").get("name")
        network.take_if("driver", "bridge")
        network.take_if("enable_ipv6", False)
        if network.take("external"):
            network.require_trust("external", "it joins a network of the host")
            return GroupNetwork(external=engine_name)
        if network.take("internal"):
            self._internal.add(name)
        is_open = self._is_open and name not in self._internal
        ipam = network.section("ipam")
        ipam.take_if("driver", "default")
        ranges = [each.take_all("subnet", "gateway") for each in ipam.sections("config")]
        if len(ranges) > 1 or ":" in str([*ranges, {}][0].get("subnet")):
            ipam.refuse("config", "Farhand follows one IPv4 subnet for each network")
        if ranges and is_open:
            ipam.require_trust("config", "the subnet of an open network changes the host's routes")
        return GroupNetwork(is_open=is_open, **(ranges[0] if ranges else {}))


def _published(service: Section) -> list[tuple[int, int]]:
    """The ports to publish. With no trust there are none, and the caller forwards those that it wants."""
    if not service.project.is_trusted:
        service.take("ports")
    published = []
    for port in service.sections("ports"):
        # Whatever the address, a forwarded port is on the loopback. Of a range, the first is taken.
        port.take_all("mode", "name", "app_protocol", "host_ip")
        port.take_if("protocol", "tcp")
        published.append((int(str(port.take("published", 0)).partition("-")[0]), port.take("target")))
    return published
