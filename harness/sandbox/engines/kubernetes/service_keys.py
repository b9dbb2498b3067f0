"""Follows the Compose keys that only an engine can, and names all that a cluster cannot follow. No I/O."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.errors import UsageError
from harness.sandbox.compose.source import ComposeError
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.settings import check_settings
from harness.sandbox.groups.description import Group, Service
from harness.sandbox.spec import SandboxSpec

_FOLLOWED = ("cpu_shares", "cpu_period", "cpu_quota", "mem_reservation", "dns", "dns_opt", "dns_search")
NO_BUILDS = (
    "a cluster builds no image. Set the engine option build_registry, to build with this machine's Docker "
    "and push there. Or push it yourself, and give only `image`"
)


def check_group(group: Group, options: KubernetesOptions) -> None:
    """Raise one ComposeError for all the keys that a cluster cannot follow."""
    problems = [
        f"services.{name}{key}: {why}"
        for name, service in group.services.items()
        for key, why in _refusals(service, options)
    ]
    for name, network in group.networks.items():
        if network.external:
            problems.append(f"networks.{name}.external: a cluster has no networks to join")
        if network.subnet or network.gateway:
            problems.append(f"networks.{name}.ipam: the cluster chooses the addresses of pods")
    if problems:
        raise refusal(problems)


def refusal(problems: list[str]) -> ComposeError:
    """The error for some keys, each given with its reason."""
    lines = "\n".join(f"- {problem}." for problem in problems)
    return ComposeError(f"The Compose file is refused on Kubernetes.\n{lines}")


def resources(keys: Mapping[str, Any], limits: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The requests and limits for a service's `engine_keys`, to lay over those of its spec."""
    found: dict[str, dict[str, str]] = {"requests": {}, "limits": {}}
    most = int(limits["cpu"].removesuffix("m")) if "cpu" in limits else None
    if (quota := int(keys.get("cpu_quota", 0))) > 0:
        most = max(quota * 1000 // int(keys.get("cpu_period") or 100_000), 10)
        found = {"requests": {"cpu": f"{min(most, 100)}m"}, "limits": {"cpu": f"{most}m"}}
    if shares := int(keys.get("cpu_shares", 0)):  # The kubelet turns a request back into these shares.
        wanted = max(shares * 1000 // 1024, 1)
        found["requests"]["cpu"] = f"{min(wanted, most or wanted)}m"
    if reserved := int(keys.get("mem_reservation", 0)):
        found["requests"]["memory"] = str(reserved)
    return found


def dns_settings(keys: Mapping[str, Any], *, is_open: bool) -> dict[str, Any]:
    """The fields of a pod's spec for `dns`, `dns_opt` and `dns_search`. A closed pod reaches no server."""
    options = [
        dict(zip(("name", "value"), each.split(":", 1), strict=False)) for each in keys.get("dns_opt", ())
    ]
    config = {"searches": keys.get("dns_search"), "options": options or None}
    if is_open and keys.get("dns"):
        return {"dnsPolicy": "None", "dnsConfig": config | {"nameservers": keys["dns"]}}
    return {"dnsConfig": config}


def _refusals(service: Service, options: KubernetesOptions) -> Iterator[tuple[str, str]]:
    spec = service.spec
    if service.build and not options.build_registry:
        yield ".build", NO_BUILDS
    if service.network_of:
        yield ".network_mode", "each service is a pod, with a network stack of its own"
    if service.host_network:
        yield ".network_mode", "a pod cannot use this machine's network"
    for name, use in service.networks.items():
        if use.address:
            yield f".networks.{name}.ipv4_address", "the cluster chooses the addresses of pods"
    if any(address == "host-gateway" for _, address in spec.container.extra_hosts):
        yield ".extra_hosts", "a pod has no host-gateway"
    for mount in spec.mounts:
        yield ".volumes", f"a pod cannot mount {mount.source} from this machine"
    if spec.processes not in (None, SandboxSpec.model_fields["processes"].default):
        yield ".pids_limit", "a pod cannot set its own. Set podPidsLimit on the kubelets"
    # A pod has no swap.
    met = {"mem_swappiness": "0", "memswap_limit": str(spec.memory)}
    for key, value in service.engine_keys.items():
        if key not in _FOLLOWED and met.get(key) != str(value):
            yield f".{key}", "a pod has no such setting" + ". Use the pod overlay" * (key == "gpus")
    try:
        check_settings(spec)
    except UsageError as error:
        yield "", str(error).rstrip(".")
