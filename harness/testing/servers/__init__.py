"""Model servers on loopback that play a script, and refuse what their provider documents as invalid."""

from harness.testing.servers.chat import ChatServer
from harness.testing.servers.faults import CutStream, HttpFault, StalledStream, StreamFault
from harness.testing.servers.messages import MessagesServer
from harness.testing.servers.responses import ResponsesServer
from harness.testing.servers.server import ModelServer

SERVERS: dict[str, type[ModelServer]] = {
    server.wire: server for server in (MessagesServer, ResponsesServer, ChatServer)
}

__all__ = [
    "SERVERS",
    "ChatServer",
    "CutStream",
    "HttpFault",
    "MessagesServer",
    "ModelServer",
    "ResponsesServer",
    "StalledStream",
    "StreamFault",
]
