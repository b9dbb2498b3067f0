"""`ServerMetrics`: what the server tells Prometheus. Nothing in it names a key or a sandbox."""

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.requests import Request
from starlette.responses import Response

from harness.integrations.e2b.builds import Builds
from harness.integrations.e2b.fleet import Fleet
from harness.integrations.e2b.launcher import Launcher


class ServerMetrics:
    """Counts requests, and reads the other figures when they are asked for."""

    def __init__(self, fleet: Fleet, launcher: Launcher, builds: Builds) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "farhand_requests", "Requests answered.", ["api", "status"], registry=registry
        )
        self._seconds = Histogram(
            "farhand_response_seconds", "Time to a reply's status.", ["api"], registry=registry
        )
        self.open = Gauge("farhand_open_requests", "Requests and streams under way.", registry=registry)
        sandboxes = Gauge("farhand_sandboxes", "Sandboxes.", ["state"], registry=registry)
        hosted = fleet.sandboxes.values()
        sandboxes.labels("running").set_function(lambda: sum(not each.record.paused for each in hosted))
        sandboxes.labels("paused").set_function(lambda: sum(each.record.paused for each in hosted))
        sandboxes.labels("spare").set_function(lambda: launcher.spare_count)
        building = Gauge("farhand_builds", "Template builds under way.", registry=registry)
        building.set_function(lambda: sum(each.status == "building" for each in builds.builds.values()))

    def count(self, api: str, status: int, seconds: float) -> None:
        """Count a request whose reply has begun."""
        self._requests.labels(api, status).inc()
        self._seconds.labels(api).observe(seconds)

    async def serve(self, _: Request) -> Response:
        """Answer a scrape."""
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
