"""Turns a spec into a pod's manifest. No I/O.

A sandbox's pod has three containers. `runtime` copies the agent and its Python into a volume. `describe` runs
in the user's image, as that would, to learn its user and workdir. `sandbox` is the agent.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from harness import images
from harness.images.catalog import own_kind
from harness.sandbox.engine import ID_LABEL, NAME_PREFIX, TUNNEL_SOCKET, serve_arguments
from harness.sandbox.engines.kubernetes import settings
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.spec import MIB, SandboxSpec
from sandbox_agent.shared.pod import LOADER_VARIABLES, WORK_FOLDER, WORK_VOLUME

RUNTIME, DESCRIBE, SANDBOX, PROBE, ANCHOR = "runtime", "describe", "sandbox", "probe", "anchor"
NETWORK_LABEL = "farhand.network"
PROBE_LABEL = "farhand.probe"
GROUP_LABEL = "farhand.group"
"""On a group's objects, except the anchor's pod, which has the next. The value of both is the group's id."""
ANCHOR_LABEL = "farhand.anchor"
LABELS_ANNOTATION = "farhand.labels"
"""A spec's labels may be any text, which a cluster's may not."""
POD_STEP = (*images.PYTHON, "-m", "sandbox_agent.pod")

_NOBODY = 65532
_NOTICE_SECONDS = 60
"""The longest that a host should take to hear that its pod runs."""
_UNMOVABLE = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
"""A sandbox cannot be moved, so an autoscaler must not drain its node to save money."""
_CLEAR_LOADER = """set -- "$@" --env="LD_PRELOAD=$LD_PRELOAD" --env="LD_AUDIT=$LD_AUDIT"
unset LD_PRELOAD LD_AUDIT; exec "$@"
"""


@dataclass(frozen=True, slots=True)
class PodVariant:
    """Adjustments to a sandbox's pod, which only a failed first try can show to be needed."""

    restricted: bool = False
    """Nothing runs as root, so the agent runs as the same user as commands do."""
    own_workdir: str | None = None
    """The image's workdir, which cannot be written without a volume."""
    through_shell: bool = False
    """The image preloads a library that stops the runtime, so its own shell must take that away."""


def sandbox_pod(
    sandbox_id: str,
    spec: SandboxSpec,
    options: KubernetesOptions,
    token_hash: str,
    variant: PodVariant,
    main: Sequence[str] = (),
    patience: float = 0,
) -> dict[str, Any]:
    """The manifest of a sandbox's pod, with the user's overlay applied.

    `main` is from `main_arguments`. With `patience`, the agent waits that many seconds for its late settings.
    """
    resources = _resources(spec, options)
    copy = "/.farhand-copy"
    runtime = _container(RUNTIME, options.runtime(), resources) | {
        "args": [copy],
        "securityContext": _unprivileged(),
        "volumeMounts": [{"name": "farhand", "mountPath": copy}],
    }
    image = spec.image or options.default_image()
    workdir = spec.workdir or variant.own_workdir or spec.default_workdir
    volume = workdir if (variant.restricted or spec.read_only) and workdir not in ("/", "/tmp") else None
    describe: dict[str, Any] = _container(DESCRIBE, image, resources) | {
        "command": _describe(spec, variant, volume),
        "securityContext": _security(spec, variant),
        "volumeMounts": [{"name": "farhand", "mountPath": images.ROOT}],
    }
    sandbox: dict[str, Any] = _container(SANDBOX, image, resources) | {
        "command": _launch(spec, token_hash, main, patience),
        "workingDir": "/",
        "env": [{"name": name, "value": ""} for name in LOADER_VARIABLES],
        "securityContext": _security(spec, variant) | ({} if variant.restricted else {"runAsUser": 0}),
        "volumeMounts": [{"name": "farhand", "mountPath": images.ROOT, "readOnly": True}],
    }
    volumes = ["farhand"]
    in_memory = settings.memory_volumes(spec)
    if spec.read_only and "/tmp" not in in_memory:
        volumes.append("farhand-tmp")
        sandbox["volumeMounts"].append({"name": "farhand-tmp", "mountPath": "/tmp"})
    if volume:
        volumes.append("farhand-work")
        describe["volumeMounts"].append({"name": "farhand-work", "mountPath": WORK_VOLUME})
        sandbox["volumeMounts"].append({"name": "farhand-work", "mountPath": volume, "subPath": WORK_FOLDER})
    pod_spec = merge(_pod_spec(spec, options, options.deadline), settings.pod_settings(spec)) | {
        "initContainers": [runtime, describe],
        "containers": [sandbox],
        "volumes": [{"name": name, "emptyDir": {}} for name in volumes],
    }
    for number, (path, source) in enumerate(in_memory.items()):
        pod_spec["volumes"].append({"name": f"farhand-memory-{number}", "emptyDir": source})
        sandbox["volumeMounts"].append({"name": f"farhand-memory-{number}", "mountPath": path})
    annotations = {
        LABELS_ANNOTATION: json.dumps(spec.labels),
        "kubectl.kubernetes.io/default-container": SANDBOX,
        **_UNMOVABLE,
    }
    own = {"name": NAME_PREFIX + sandbox_id, "labels": {ID_LABEL: sandbox_id, NETWORK_LABEL: spec.network}}
    metadata = merge(merge({"annotations": annotations}, options.overlay("metadata")), own)
    return _pod(metadata, _one_mount_for_each_path(merge(pod_spec, options.overlay("spec"))))


def probe_pod(
    name: str, network: str, spec: SandboxSpec, options: KubernetesOptions, life: int
) -> dict[str, Any]:
    """The manifest of a pod for the network test."""
    own = {"name": name, "labels": {PROBE_LABEL: "true", NETWORK_LABEL: network}}
    return _helper_pod(own, PROBE, ["listen"], spec, options, life)


def anchor_pod(
    name: str, ids: Sequence[str], spec: SandboxSpec, options: KubernetesOptions
) -> dict[str, Any]:
    """The manifest of the pod that joins the services with these ids. The first is the main one."""
    own = {"name": name, "labels": {ANCHOR_LABEL: ids[0]}, "annotations": _UNMOVABLE}
    step = ["anchor", str(options.start_timeout), *ids]
    return _helper_pod(own, ANCHOR, step, spec, options, options.deadline)


def _helper_pod(
    own: dict[str, Any],
    container: str,
    step: list[str],
    spec: SandboxSpec,
    options: KubernetesOptions,
    life: int,
) -> dict[str, Any]:
    """A small pod that runs one step of the runtime. It is placed as a sandbox's would be."""
    resources = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "64Mi"}}
    helper = _container(container, options.runtime(), resources)
    helper |= {"command": [*POD_STEP, *step], "securityContext": _unprivileged()}
    placed = merge(_pod_spec(spec, options, life), options.overlay("spec"))
    alone = {"containers": [helper], "initContainers": [], "volumes": []}
    return _pod(merge(options.overlay("metadata"), own), placed | alone)


def awaits_host(spec: SandboxSpec) -> bool:
    """Whether the agent starts only once it is sent its variables. A short lease must not run sooner."""
    return bool(spec.env) or spec.lease < _NOTICE_SECONDS


def _pod(metadata: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _one_mount_for_each_path(pod_spec: dict[str, Any]) -> dict[str, Any]:
    """Let an overlay's mount, such as its own /dev/shm, replace Farhand's. A cluster refuses two."""
    for container in pod_spec.get("containers", ()):
        if container.get("name") == SANDBOX and _is_named(mounts := container.get("volumeMounts")):
            container["volumeMounts"] = list({mount.get("mountPath"): mount for mount in mounts}.values())
    return pod_spec


def _pod_spec(spec: SandboxSpec, options: KubernetesOptions, deadline: int) -> dict[str, Any]:
    # With no network, a look-up should fail at once, and not wait for a server that it cannot reach.
    no_names = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    return {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": deadline,
        # The agent ignores SIGTERM, which a command could send.
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "runtimeClassName": spec.runtime,
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": options.architecture},
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        **(no_names if spec.network == "none" else {}),
    }


def _container(name: str, image: str, resources: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        # A name that Farhand gave to a build is no registry's to answer for.
        **({"imagePullPolicy": "Never"} if own_kind(image) else {}),
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _resources(spec: SandboxSpec, options: KubernetesOptions) -> dict[str, Any]:
    millicores = round(spec.cpus * 1000) if spec.cpus else None
    requests = {
        "cpu": options.cpu_request or f"{min(100, millicores or 100)}m",
        "memory": options.memory_request or str(min(256 * MIB, spec.memory or 256 * MIB)),
        # Left out, the request would be the whole limit.
        "ephemeral-storage": options.disk and "100Mi",
    }
    limits = {
        "cpu": millicores and f"{millicores}m",
        "memory": spec.memory,
        "ephemeral-storage": options.disk,
    }
    return {
        kind: {name: str(amount) for name, amount in amounts.items() if amount}
        for kind, amounts in (("requests", requests), ("limits", limits))
    }


def _unprivileged() -> dict[str, Any]:
    return {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "runAsUser": _NOBODY,
    }


def _security(spec: SandboxSpec, variant: PodVariant) -> dict[str, Any]:
    security: dict[str, Any] = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": spec.read_only}
    if not variant.restricted:
        return security | settings.security_context(spec)
    security |= {"capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True}
    if ids := re.fullmatch(r"([0-9]+)(?::([0-9]+))?", spec.user or ""):
        security |= {"runAsUser": int(ids[1])} | ({"runAsGroup": int(ids[2])} if ids[2] else {})
    return security


def _describe(spec: SandboxSpec, variant: PodVariant, volume: str | None) -> list[str]:
    command = [*POD_STEP, "describe"]
    if volume:
        command += [f"--volume={volume}"] + ([] if spec.workdir else ["--or-own-workdir"])
    return literal(["/bin/sh", "-c", _CLEAR_LOADER, "sh", *command] if variant.through_shell else command)


def _launch(spec: SandboxSpec, token_hash: str, main: Sequence[str], patience: float) -> list[str]:
    _, *arguments = serve_arguments(spec, token_hash, spec.workdir or spec.default_workdir, spec.user)
    arguments += [*["--own-workdir"] * spec.own_workdir, *main]
    if not spec.workdir:
        arguments.append(f"--default-workdir={spec.default_workdir}")
    patience = patience or (max(spec.lease, _NOTICE_SECONDS) if awaits_host(spec) else 0)
    return literal([*POD_STEP, "launch", str(patience), *arguments, f"--socket={TUNNEL_SOCKET}"])


def literal(words: Iterable[str]) -> list[str]:
    """Escape arguments, in which the kubelet would expand $(NAME) and halve $$."""
    return [word.replace("$", "$$") for word in words]


def merge(base: Any, overlay: Any) -> Any:
    """Lay a user's overlay over a manifest.

    Objects merge by key, and lists of named objects by name. Null removes; all else replaces.
    """
    if isinstance(overlay, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in overlay.items():
            merged[key] = merge(merged.get(key), value)
        return {key: value for key, value in merged.items() if value is not None}
    if _is_named(base) and _is_named(overlay):
        known = {item["name"] for item in base}
        changes = {item["name"]: item for item in overlay}
        changed = [merge(item, changes.get(item["name"], {})) for item in base]
        return changed + [item for item in overlay if item["name"] not in known]
    return overlay


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("name"), str) for item in items
    )
