"""Starts a sample's sandbox, and finds the services that Inspect's Docker sandbox would offer."""

from harness.integrations.inspect.config import TRUST_VARIABLE
from harness.sandbox import ComposeError, Sandbox, SandboxSpec, read_group
from harness.sandbox.compose.project import trust_option


async def check_compose(spec: SandboxSpec) -> None:
    """Raise ComposeError, in the terms of Inspect's user, if the spec's Compose file cannot be started."""
    try:
        group = await read_group(spec)
    except ComposeError as error:
        remedy = f"{TRUST_VARIABLE}=1 or FarhandConfig({trust_option()})"
        raise ComposeError(str(error).replace(trust_option(), remedy)) from None
    main = group.services[group.main]
    if not main.build and not main.spec.image:
        raise ComposeError("The Compose file needs a service named 'default', or one with 'x-default: true'.")


async def running_services(box: Sandbox) -> dict[str, Sandbox]:
    """The main service, which Inspect expects first, and then the others that have not ended."""
    services = sorted(box.services.items())
    main = next((name for name, each in services if each is box), "default")
    return {main: box} | {name: each for name, each in services if (await each.main.status()).running}
