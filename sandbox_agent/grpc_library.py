"""gRPC, set up alike at both ends. Import it from here, before any generated stub."""

import os

from sandbox_agent.manager import MAX_MESSAGE_BYTES

# gRPC takes these only from the environment, and only as it loads. Its fork handlers would run in each
# of the program's own subprocess calls, and its log would go to stderr.
_SETTINGS = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}
for _name, _value in _SETTINGS.items():
    os.environ.setdefault(_name, _value)

import grpc  # noqa: E402

__all__ = ["CHANNEL_OPTIONS", "SERVER_OPTIONS", "grpc"]

_BOTH_ENDS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_channelz", 0),
    # A tunnel can die without closing. Pings find that out, so that the host dials and the lease runs.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
CHANNEL_OPTIONS = (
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
