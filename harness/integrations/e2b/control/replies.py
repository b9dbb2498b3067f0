"""Turns records into the JSON that the SDKs expect."""

import math
import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

from starlette.responses import JSONResponse

from harness.integrations.e2b.control.messages import PageQuery
from harness.integrations.e2b.records import SandboxRecord, TemplateRecord
from harness.sandbox import ResourceUsage, SandboxSpec

T = TypeVar("T")
Json = dict[str, Any]

GUEST_VERSION = "0.6.4"
"""The version of E2B's guest daemon whose protocol is served. The SDKs choose their features by it."""


def timestamp(seconds: float) -> str:
    """A time as RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def page(
    items: Iterable[T], query: PageQuery, time_of: Callable[[T], float], describe: Callable[[T], Json]
) -> JSONResponse:
    """One page of a listing. The next begins after a time, so that no item moves when another is removed."""
    sign = 1 if query.order == "asc" else -1
    rest = [
        each for each in items if query.next_token is None or sign * (time_of(each) - query.next_token) > 0
    ]
    shown = sorted(rest, key=lambda each: sign * time_of(each))[: query.limit]
    headers = {"x-next-token": repr(time_of(shown[-1]))} if len(rest) > len(shown) else {}
    return JSONResponse([describe(each) for each in shown], headers=headers)


def connection(record: SandboxRecord, domain: str) -> Json:
    """What a client needs to use a sandbox, with its tokens."""
    tokens = {"envdAccessToken": record.access_token, "trafficAccessToken": record.traffic_token}
    return _identity(record) | tokens | {"domain": domain}


def details(record: SandboxRecord, domain: str, base: SandboxSpec) -> Json:
    """A sandbox's settings and state, without its tokens."""
    plan, rules = record.plan, record.plan.network
    network: Json = {"allowOut": rules.allow, "denyOut": rules.deny, "allowPublicTraffic": rules.open_ports}
    if rules.host_mask:
        network["maskRequestHost"] = rules.host_mask
    return _identity(record) | {
        "domain": domain,
        "state": "paused" if record.paused else "running",
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.ends_at),
        "expiresAt": timestamp(record.due_at) if record.paused and record.due_at else None,
        "pausedRetentionSeconds": plan.retention,
        "cpuCount": plan.shape.cpus or math.ceil(base.cpus or os.cpu_count() or 1),
        "memoryMB": plan.shape.memory_mb or (base.memory or 0) >> 20,
        "diskSizeMB": 0,
        "metadata": plan.metadata,
        "allowInternetAccess": rules.internet,
        "network": network,
        "lifecycle": {
            "onTimeout": "pause" if plan.pause_on_timeout else "kill",
            "autoResume": plan.auto_resume,
        },
    }


def snapshot(template: TemplateRecord) -> Json:
    """A snapshot's id and names."""
    return {"snapshotID": template.id, "names": [template.name] if template.name else []}


def tag(template: TemplateRecord) -> Json:
    """A template as one of the tags of its name."""
    return {"tag": template.tag, "buildID": template.build_id, "createdAt": timestamp(template.created)}


def metric(at: float, usage: ResourceUsage, cpu_seconds: float, seconds: float) -> Json:
    """One reading of a sandbox's usage, which took `cpu_seconds` in the `seconds` before it."""
    share = cpu_seconds / seconds / usage.cpus if seconds > 0 and usage.cpus > 0 else 0
    return {
        "timestamp": timestamp(at),
        "timestampUnix": int(at),
        "cpuCount": math.ceil(usage.cpus),
        "cpuUsedPct": round(100 * min(1, max(0, share)), 2),
        "memUsed": usage.memory,
        "memTotal": usage.memory_limit or 0,
        "memCache": 0,
        "diskUsed": usage.disk_used,
        "diskTotal": usage.disk_used + usage.disk_free,
    }


def _identity(record: SandboxRecord) -> Json:
    alias = {"alias": record.plan.template_name} if record.plan.template_name else {}
    return alias | {
        "sandboxID": record.id,
        "templateID": record.plan.template_id,
        "clientID": "farhand",
        "envdVersion": GUEST_VERSION,
    }
