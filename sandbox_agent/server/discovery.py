"""gRPC's standard health and reflection services, for hosts in other languages and their tools."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from sandbox_agent.server.router import Methods


class _Collector:
    """Stands in for a server, which takes no handlers once it has started."""

    def __init__(self) -> None:
        self.methods: Methods = {}

    def add_generic_rpc_handlers(self, _: object) -> None:
        pass

    def add_registered_method_handlers(self, _: str, methods: Methods) -> None:
        self.methods = methods


def health(services: Iterable[str]) -> Methods:
    """The health service's handlers, which report each of these services as serving."""
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc

    servicer: Any = health.aio.HealthServicer()
    # Its own setter is a coroutine, and a handler is looked up in a plain call.
    servicer._server_status.update(dict.fromkeys(services, health_pb2.HealthCheckResponse.SERVING))
    collector: Any = _Collector()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, collector)
    return dict(collector.methods)


def reflection(services: Iterable[str]) -> Methods:
    """The reflection service's handlers, which describe these services."""
    from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

    # Reflection can describe only what has been imported.
    import_module("grpc_health.v1.health_pb2")
    collector: Any = _Collector()
    register: Any = reflection_pb2_grpc.add_ServerReflectionServicer_to_server
    register(reflection.aio.ReflectionServicer(services), collector)
    return dict(collector.methods)
