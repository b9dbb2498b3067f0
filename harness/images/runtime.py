"""The runtime as two layers: a large one that seldom changes, and a small one with the agent's own code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path

import sandbox_agent
from harness.images import cache, layers, toolchain
from harness.images.definition import (
    AGENT,
    RUNTIME,
    architecture_named,
    content_hash,
    recipe,
    runtime_definition,
)
from harness.images.progress import OnProgress


@dataclass(frozen=True, slots=True)
class RuntimePart:
    """One layer, which fills the folder `path` of a container. `name` ends in a hash of its content."""

    name: str
    path: str
    assemble: Callable[[Path, OnProgress], Path]

    def layer(self, progress: OnProgress) -> Path:
        """Return the path of the layer's archive, building it if the cache lacks it."""
        return cache.product(f"{self.name}.tar", lambda work: self.assemble(work, progress), progress)


def parts(architecture: str) -> tuple[RuntimePart, RuntimePart]:
    """The runtime's two layers: Python with its wheels, and the agent's code."""
    return _python(architecture), _agent()


def runtime_hash(architecture: str) -> str:
    """A hash that changes whenever either layer does."""
    return content_hash(*(part.name for part in parts(architecture)))


@once
def _python(architecture_name: str) -> RuntimePart:
    architecture = architecture_named(architecture_name)

    def assemble(work: Path, progress: OnProgress) -> Path:
        from harness.images import runtime_files

        return runtime_files.assemble(work, architecture, progress)

    digest = content_hash(runtime_definition(), recipe("runtime_files"), architecture)
    return RuntimePart(f"farhand-runtime-{architecture.name}-{digest}", RUNTIME, assemble)


@once
def _agent() -> RuntimePart:
    return agent_part(Path(sandbox_agent.__file__).parent)


def agent_part(package: Path) -> RuntimePart:
    """The layer for the agent's source. It is read once, so a later edit cannot get the old name."""
    files = sorted(package.rglob("*.py"))
    sources = {str(path.relative_to(package)): path.read_bytes() for path in files}

    def assemble(work: Path, progress: OnProgress) -> Path:
        tree, folder = work / "tree", AGENT.lstrip("/")
        for name, source in sources.items():
            path = tree / folder / "sandbox_agent" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)
        toolchain.compile_bytecode(tree, folder, "unchecked-hash", progress)
        return layers.pack(tree)

    digest = content_hash(sources, runtime_definition().python_series)
    return RuntimePart(f"farhand-agent-{digest}", AGENT, assemble)
