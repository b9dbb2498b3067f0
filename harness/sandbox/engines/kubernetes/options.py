"""The `engine_options` of the Kubernetes engine. Each can be given as text, as the command line does."""

import platform
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue

from harness.errors import UsageError
from harness.images.build import runtime_name, workspace_name
from harness.images.definition import architecture_named
from harness.sandbox.spec import Name, SandboxSpec, StrictModel

Seconds = Annotated[float, Field(gt=0)]
Quantity = Annotated[str, Field(pattern=r"^\d+(\.\d+)?(m|k|[MGT]|[KMGT]i)?$", coerce_numbers_to_str=True)]
Names = Annotated[tuple[Name, ...], BeforeValidator(lambda given: _split(given))]


def _split(given: object) -> object:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given


class KubernetesOptions(StrictModel):
    """Which cluster to use, where Farhand's images are, and how pods are sized and waited for."""

    kubeconfig: Name | None = None
    """None: KUBECONFIG, else ~/.kube/config, else the account of the pod that this process runs in."""
    context: Name | None = None
    namespace: Annotated[str, Field(pattern="^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")] | None = None
    """None: the context's."""

    registry: Name | None = None
    """What was given to `farhand image build --push`. None: Farhand's images are on the nodes already."""
    runtime_image: Name | None = None
    architecture: str = Field(
        pattern="^(amd64|arm64)$", default_factory=lambda: architecture_named(platform.machine()).name
    )
    """Of the nodes to run on. By default this machine's, which is what `farhand image build` builds for."""
    pull_secrets: Names = ()
    build_registry: Name | None = None
    """Where to push the Dockerfiles that this machine's Docker builds. None: a build is refused."""

    cpu_request: Quantity | None = None
    """None: a tenth of a core, or the limit if that is less."""
    memory_request: Quantity | None = None
    """None: 256Mi, or the limit if that is less."""
    disk: Quantity | None = None
    """The most ephemeral storage that a pod may use before it is evicted."""
    storage_class: Name | None = None
    """For the claim that holds the volumes which a group's services share. None: the cluster's default."""
    volume_size: Quantity = "10Gi"
    """The size of that claim."""
    restricted: bool = False
    """Keep to the restricted Pod Security level even where the namespace would admit more."""
    pod: dict[str, JsonValue] = Field(default_factory=dict)
    """Laid over the pod's manifest."""

    deadline: Annotated[int, Field(gt=0)] = 48 * 3600
    """Seconds after which the cluster ends a pod, whatever it is doing."""
    schedule_timeout: Seconds = 15
    """Seconds to wait while the cluster says that it has no room for a pod."""
    start_timeout: Seconds = 900
    """For the whole start, pulls included."""

    def for_spec(self, spec: SandboxSpec) -> Self:
        """These options, with the architecture that a spec asks for."""
        return self.model_copy(update={"architecture": spec.architecture or self.architecture})

    def runtime(self) -> str:
        """The full name of the runtime's image."""
        return self.runtime_image or self._pushed(runtime_name(self.architecture))

    def default_image(self) -> str:
        """The full name of the default image."""
        return self._pushed(workspace_name(self.architecture))

    def overlay(self, part: Literal["metadata", "spec"]) -> dict[str, JsonValue]:
        """One part of the `pod` overlay. Raises UsageError if that is not shaped like a pod."""
        found = self.pod.get(part, {})
        if not isinstance(found, dict) or self.pod.keys() - {"apiVersion", "kind", "metadata", "spec"}:
            raise UsageError('The pod overlay is shaped like a pod: {"metadata": {...}, "spec": {...}}.')
        return found

    def _pushed(self, name: str) -> str:
        return f"{self.registry.rstrip('/')}/{name}" if self.registry else name
