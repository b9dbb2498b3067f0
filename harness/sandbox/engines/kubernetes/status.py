"""Reads a pod's status and events: whether it runs, and why it cannot start or has ended. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.text import printable

PodObject = dict[str, Any]

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError")
_SET_UP_FAILURES = ("FailedCreatePodSandBox", "FailedMount")
_REMOVALS = ("Evicted", "Preempted", "TaintManagerEviction")


@dataclass(frozen=True, slots=True)
class ContainerExit:
    """How a container ended."""

    container: str
    status: int
    reason: str
    last_line: str
    """Untrusted text."""


def _reason_text(said: dict[str, Any]) -> str:
    """A reason and its message, on one line that is safe to print."""
    text = ": ".join(filter(None, (said.get("reason"), said.get("message"))))
    return " ".join(printable(text[:1000]).split()).rstrip(".")


def _states(pod: PodObject, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    status = pod["status"]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if kind in container["state"]:
            yield container, container["state"][kind]


def _condition(pod: PodObject, kind: str, value: str) -> str | None:
    conditions = pod["status"].get("conditions", ())
    return next((_reason_text(c) for c in conditions if (c["type"], c["status"]) == (kind, value)), None)


def is_running(pod: PodObject, container: str) -> bool:
    """Whether this container of the pod is running."""
    return any(found["name"] == container for found, _ in _states(pod, "running"))


def is_being_deleted(pod: PodObject) -> bool:
    """Whether the pod has been asked to go."""
    return "deletionTimestamp" in pod["metadata"]


def has_finished(pod: PodObject) -> bool:
    """Whether the pod has succeeded or failed."""
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def fatal_exit(pod: PodObject, main: str) -> ContainerExit | None:
    """How the main container ended, or the init container that kept it from starting."""
    regular = {container["name"] for container in pod["spec"]["containers"]}
    for container, state in _states(pod, "terminated"):
        if container["name"] == main or (state["exitCode"] and container["name"] not in regular):
            lines = state.get("message", "").strip().splitlines()
            return ContainerExit(
                container["name"], state["exitCode"], state.get("reason", ""), "".join(lines[-1:])
            )
    return None


def end_reason(pod: PodObject, main: str) -> str | None:
    """None while the pod lives. Else what became of it, in the cluster's words."""
    if pod["status"].get("reason") and has_finished(pod):
        return f"its pod was ended ({_reason_text(pod['status'])})"
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        return f"its pod was evicted ({disruption})"
    if is_being_deleted(pod):
        return "its pod was deleted"
    match fatal_exit(pod, main):
        case None:
            return "its pod has stopped" if has_finished(pod) else None
        case ContainerExit(status=0):
            return "its pod stopped when its lease ended"
        case ContainerExit(reason="OOMKilled"):
            return "its pod ran out of memory (OOMKilled)"
        case ContainerExit(container, status, reason, last_line):
            words = _reason_text({"reason": reason, "message": last_line})
            return f"its pod's container {container!r} stopped with status {status} ({words})"


def removal_reason(events: Sequence[dict[str, Any]]) -> str:
    """What became of a pod that is no longer there."""
    told = [_reason_text(event) for event in events if event.get("reason") in _REMOVALS]
    return f"its pod was evicted ({told[-1]})" if told else "its pod was deleted"


def awaits_set_up(pod: PodObject) -> bool:
    """Whether the node has yet to set up the pod's runtime sandbox and network."""
    return _condition(pod, "PodReadyToStartContainers", "True") is None


def set_up_failure(events: Sequence[dict[str, Any]]) -> str | None:
    """Why the node cannot set a pod up, if the newest event says so. Older troubles have passed."""
    return newest_failure(events, _SET_UP_FAILURES)


def newest_failure(events: Sequence[dict[str, Any]], reasons: Sequence[str]) -> str | None:
    """What the newest event says, if it has one of these reasons."""
    in_order = sorted(events, key=_time)
    return _reason_text(in_order[-1]) if in_order and in_order[-1].get("reason") in reasons else None


def _time(event: dict[str, Any]) -> str:
    """An event's time to the second, since some have no more."""
    return str(event.get("lastTimestamp") or event.get("eventTime"))[:19]


def pull_failure(pod: PodObject) -> tuple[str, str] | None:
    """An image, and why it cannot be had. A kubelet that is only rationing its pulls will try again."""
    for container, state in _states(pod, "waiting"):
        if state.get("reason") in _PULL_FAILURES and not _is_rationed(state):
            return container["image"], _reason_text(state)
    return None


def _is_rationed(state: dict[str, Any]) -> bool:
    """Whether a pull failed only because the kubelet limits its rate of pulls."""
    message = state.get("message", "")
    # A back-off that gives no cause follows an error that has been judged already.
    return "pull QPS exceeded" in message or (state["reason"] == "ImagePullBackOff" and message.endswith('"'))


def create_failure(pod: PodObject) -> str | None:
    """Why a container of the pod cannot be created, if that is so."""
    return next(
        (_reason_text(s) for _, s in _states(pod, "waiting") if s.get("reason") in _CREATE_FAILURES), None
    )


def unschedulable(pod: PodObject) -> str | None:
    """Why no node fits the pod, if none does."""
    words = _condition(pod, "PodScheduled", "False")
    # A queue such as Kueue holds a pod back on purpose.
    return None if words and words.startswith("SchedulingGated") else words
