"""Translates options of `docker run` and `docker build` into the keys of a Compose service."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_SHORT = {"e": "env", "u": "user", "w": "workdir", "h": "hostname", "m": "memory", "v": "volume"}
_SHORT |= {"p": "publish", "l": "label", "i": "interactive", "t": "tty"}

_SWITCHES = {"privileged": "privileged", "read-only": "read_only", "init": "init", "no-cache": "no_cache"}
_SWITCHES |= {"interactive": "stdin_open", "tty": "tty", "rm": "x-rm"}
_RUN = {
    **{name: name.replace("-", "_") for name in ("user", "hostname", "platform", "runtime", "ipc", "pid")},
    **{name: name.replace("-", "_") for name in ("cpus", "cpu-shares", "shm-size", "pids-limit", "restart")},
    "workdir": "working_dir",
    "name": "container_name",
    "memory": "mem_limit",
    "cpuset-cpus": "cpuset",
    "memory-swap": "memswap_limit",
    "network": "network_mode",
    "net": "network_mode",
    "gpus": "gpus",
    "userns": "userns_mode",
    "cgroupns": "cgroup",
    "stop-signal": "stop_signal",
}
_RUN_LISTS = {
    **{name: name.replace("-", "_") for name in ("cap-add", "cap-drop", "security-opt", "group-add")},
    **{name: name.replace("-", "_") for name in ("env-file", "tmpfs", "dns", "dns-search")},
    "add-host": "extra_hosts",
    "sysctl": "sysctls",
    "device": "devices",
    "label": "labels",
    "env": "environment",
    "volume": "volumes",
    "publish": "ports",
    "mount": "mounts",
    "ulimit": "ulimits",
    "device-cgroup-rule": "device_cgroup_rules",
}
_BUILD = {"target": "target", "network": "network", "platform": "platform"}
_BUILD_LISTS = {"add-host": "extra_hosts", "label": "labels", "build-arg": "args"}
_BUILD_LISTS |= {"build-context": "additional_contexts"}

_MOUNT_FIELDS = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}


def run_keys(words: Sequence[str], not_followed: list[str]) -> dict[str, Any]:
    """The keys for `runArgs`. Under "mounts" is the text of each `--mount`, for `mount_entry`."""
    keys = _keys(words, _RUN, _RUN_LISTS, "runArgs", not_followed)
    if "ulimits" in keys:
        limits = ((name, *values.split(":")) for name, values in pairs(keys["ulimits"]).items() if values)
        keys["ulimits"] = {name: {"soft": values[0], "hard": values[-1]} for name, *values in limits}
    return keys


def build_keys(words: Sequence[str], not_followed: list[str]) -> dict[str, Any]:
    """The keys for `build.options`. "platform" belongs to the service, and the rest to its build."""
    return _keys(words, _BUILD, _BUILD_LISTS, "build.options", not_followed)


def pairs(entries: Sequence[str]) -> dict[str, str | None]:
    """Read each NAME=VALUE. A lone name has None."""
    return {name: value if equals else None for name, equals, value in (e.partition("=") for e in entries)}


def mount_entry(mount: str | Mapping[str, str], not_followed: list[str]) -> dict[str, Any]:
    """A value of Docker's `--mount`, or an object with its fields, in the long syntax of `volumes`."""
    given = pairs(next(csv.reader([mount.replace("\n", " ")]), [])) if isinstance(mount, str) else mount
    fields = {_MOUNT_FIELDS.get(key.strip(), key.strip()): value for key, value in given.items()}
    entry: dict[str, Any] = {"type": "volume"}
    entry |= {key: value for key in ("type", "source", "target") if (value := fields.pop(key, None))}
    entry["read_only"] = fields.pop("readonly", "false") not in ("false", "0")
    if size := fields.pop("tmpfs-size", None):
        entry["tmpfs"] = {"size": size}
    fields.pop("consistency", None)  # A hint for caches between a host and a virtual machine.
    not_followed += (f"{key} of the mount at {entry.get('target')}" for key in fields)
    return entry


def _keys(
    words: Sequence[str], single: Mapping[str, str], lists: Mapping[str, str], where: str, left: list[str]
) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, value in _options(words):
        if name in _SWITCHES:
            keys[_SWITCHES[name]] = value != "false"
        elif name in single and value is not None:
            keys[single[name]] = value
        elif name in lists and value is not None:
            keys.setdefault(lists[name], []).append(value)
        else:
            left.append(f"{where} ({'-' * min(len(name), 2)}{name or 'a value with no option'})")
    return keys


def _options(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each option's long name and value. No argument is expected, so any plain word is an option's value."""
    left = list(words)
    while left:
        word = left.pop(0)
        if word in ("-it", "-ti"):
            word = "-t"
        match = re.fullmatch(r"--([\w-]+)(?:=(.*))?|-(\w)=?(.+)?", word, re.DOTALL)
        if not match:
            yield "", word
            continue
        name, value = match[1] or _SHORT.get(match[3], match[3]), match[2] if match[1] else match[4]
        if value is None and name not in _SWITCHES and left and not re.match(r"-\D", left[0]):
            value = left.pop(0)
        yield name, value
