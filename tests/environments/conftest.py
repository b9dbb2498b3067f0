from tests.agent.conftest import events
from tests.cli.conftest import farhand, model
from tests.compose.conftest import busybox

__all__ = ["busybox", "events", "farhand", "model"]
