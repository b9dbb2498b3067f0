"""Makes a group on Kubernetes: its images, its anchor, its policies and claim, and a pod for each service."""

from __future__ import annotations

import asyncio

from harness import images
from harness.concurrency import to_completion
from harness.images.progress import silent
from harness.sandbox.egress import Allowlist
from harness.sandbox.engine import OnProgress
from harness.sandbox.engines.kubernetes.anchor import AnchorStartup
from harness.sandbox.engines.kubernetes.api import KubernetesApi, Object
from harness.sandbox.engines.kubernetes.isolation import IsolationCheck
from harness.sandbox.engines.kubernetes.layout import ClusterLayout
from harness.sandbox.engines.kubernetes.manifest import GROUP_LABEL, PodVariant, sandbox_pod
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.pod import Pod
from harness.sandbox.engines.kubernetes.service_image import service_image
from harness.sandbox.engines.kubernetes.service_keys import check_group, refusal
from harness.sandbox.engines.kubernetes.service_manifest import add_service, claim
from harness.sandbox.spec import SandboxSpec
from sandbox_agent.shared.pod import LateSettings, Membership
from sandbox_agent.shared.tasks import together

_PROVISION_SECONDS = 120
"""The least `schedule_timeout` of a pod with a claim, which has to wait for its disk."""


class ServicePod(Pod):
    """The pod of one service. Its agent starts only once all the group's pods have addresses."""

    def __init__(self, maker: ClusterGroup, name: str, spec: SandboxSpec, options: KubernetesOptions) -> None:
        super().__init__(maker.api, maker.layout.ids[name], spec, options)
        self._maker = maker
        self._service = name

    def manifest(self, token_hash: str, variant: PodVariant) -> Object:
        patience = self._options.start_timeout
        pod = sandbox_pod(self._id, self._spec, self._options, token_hash, variant, self._main, patience)
        add_service(pod, self._maker.layout, self._service)
        return self._maker.owned(pod)

    async def _require_isolation(self, token_hash: str, progress: OnProgress) -> None:
        """Do nothing: that was checked before any part of the group was made."""

    async def _late_settings(self, pod: Object) -> LateSettings:
        group = await self._maker.membership(self._service, pod["status"]["podIP"])
        return {"variables": self._spec.env, "group": group}


class ClusterGroup:
    """Prepares one group, and tells its pods of each other as they start."""

    def __init__(self, api: KubernetesApi, layout: ClusterLayout, options: KubernetesOptions) -> None:
        self.api = api
        self.layout = layout
        self._options = options
        self._anchor = AnchorStartup(api, self._options_for(layout.group.main), layout)
        self._owners: list[Object] = []
        self._pods: dict[str, ServicePod] = {}
        self._addresses: dict[str, str] = {}
        self._anchor_address = ""
        self._all_running = asyncio.Barrier(len(layout.ids))

    async def make(self, progress: OnProgress | None) -> dict[str, ServicePod]:
        """Check the keys and the network, get the images, and only then make what must be removed."""
        layout, report = self.layout, progress or silent
        check_group(layout.group, self._options)
        await together(*(self._prepare(name, report) for name in layout.ids))
        main = self._pods[layout.group.main].manifest("", PodVariant())
        self._owners.append(await self._anchor.create_job(main["spec"]["containers"][0]["resources"]))
        policies = (self.api.create("networkpolicies", self.owned(each)) for each in layout.policies())
        outcomes = asyncio.gather(self._make_claim(), *policies, return_exceptions=True)
        for outcome in await to_completion(outcomes):
            if outcome:
                raise outcome
        return self._pods

    def owned(self, manifest: Object) -> Object:
        """Label a manifest as the group's, and have the cluster delete it with the anchor."""
        metadata = manifest["metadata"]
        metadata.setdefault("labels", {})[GROUP_LABEL] = self.layout.id
        metadata["ownerReferences"] = list(self._owners)
        return manifest

    async def membership(self, name: str, address: str) -> Membership:
        """Note a running service's address, wait for all the others, and return what it must know of them."""
        layout, is_main = self.layout, name == self.layout.group.main
        self._addresses[name] = address
        if is_main:
            self._anchor_address = (await self._anchor.run())["status"]["podIP"]
        await self._all_running.wait()
        peers = {self._addresses[peer]: names for peer, names in layout.peers(name).items()}
        spec = layout.group.services[name].spec
        proxy = Allowlist(spec.allow_hosts).agent_arguments([*spec.direct_hosts, *peers])
        return Membership(
            id=layout.ids[name],
            is_main=is_main,
            anchor=self._anchor_address,
            hosts="".join(f"{peer}\t{' '.join(names)}\n" for peer, names in peers.items()),
            arguments=proxy if spec.has_proxy else [],
        )

    def _options_for(self, name: str) -> KubernetesOptions:
        return self._options.for_spec(self.layout.group.services[name].spec)

    async def _prepare(self, name: str, progress: OnProgress) -> None:
        layout, options = self.layout, self._options_for(name)
        service = layout.group.services[name]
        spec = service.spec
        if spec.network == "open" and not layout.is_open(name):
            spec = spec.model_copy(update={"network": "none", "ask_hosts": False})
        if any(layout.needs_claim(use.volume) for use in service.volumes):
            patience = max(options.schedule_timeout, _PROVISION_SECONDS)
            options = options.model_copy(update={"schedule_timeout": patience})
        if spec.network == "none" or layout.is_split:
            closed = ServicePod(self, name, spec.model_copy(update={"network": "none"}), options)
            await IsolationCheck(self.api, service.spec, options).require(
                closed.manifest("", PodVariant()), progress
            )
        if service.build:
            spec = spec.model_copy(update={"image": (await service_image(service, options, progress)).name})
        self._pods[name] = ServicePod(self, name, spec, options)

    async def _make_claim(self) -> None:
        layout = self.layout
        if not (shared := list(filter(layout.needs_claim, layout.group.volumes))):
            return
        made = await self.api.ensure("persistentvolumeclaims", self.owned(claim(layout, self._options)))
        if "storageClassName" not in made["spec"]:  # The API server fills in the default.
            raise refusal(
                [
                    f"services.{name}.volumes: to share {use.target} with another service takes a claim, and "
                    "the cluster has no default storage class. Set the engine option storage_class"
                    for name, service in layout.group.services.items()
                    for use in service.volumes
                    if use.volume in shared and not use.target.startswith(images.ROOT)
                ]
            )
