"""gRPC, set up alike at both ends. Import it from here, before any generated stub."""

import os
from urllib.parse import quote

from sandbox_agent.manager import MAX_MESSAGE_BYTES

# gRPC takes these only from the environment, as it loads and starts. Its fork handlers would run in each
# of the program's own subprocess calls, and its log would go to stderr.
_SETTINGS = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}
_borrowed = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
os.environ.update(_borrowed)

import grpc  # noqa: E402

__all__ = ["SERVER_OPTIONS", "close_channel", "grpc", "open_channel"]

_BOTH_ENDS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_channelz", 0),
    # A tunnel can die without closing. Pings find that out, so that the host dials and the lease runs.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CHANNEL_OPTIONS = (
    *_BOTH_ENDS,
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Channels to one address would otherwise share a connection, and commands would queue behind bulk data.
    ("grpc.use_local_subchannel_pool", 1),
)
SERVER_OPTIONS = (
    *_BOTH_ENDS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


def open_channel(path: str) -> grpc.aio.Channel:
    channel = grpc.aio.insecure_channel(f"unix:{quote(path)}", _CHANNEL_OPTIONS)
    # gRPC has started now, and the program's children should not inherit its settings.
    for name in list(_borrowed):
        if _borrowed.pop(name, None):
            os.environ.pop(name, None)
    return channel


async def close_channel(channel: grpc.aio.Channel) -> None:
    """Close a channel whose calls have all ended or been cancelled.

    A cancelled call reports back a little later, and if its event loop has closed by then, gRPC raises in
    some other loop of the process. Reports come in order, so this asks for one more, and waits for it.
    """
    try:
        await channel.wait_for_state_change(grpc.ChannelConnectivity.SHUTDOWN)
    finally:
        await channel.close(None)
