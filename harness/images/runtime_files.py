"""Lays out the runtime's files: Python with its own loader, libraries, wheels and bytecode."""

from pathlib import Path

from harness.images import cache, conda, elf, layers, toolchain
from harness.images.definition import AGENT, RUNTIME, Architecture, runtime_definition
from harness.images.progress import OnProgress


def assemble(work: Path, architecture: Architecture, progress: OnProgress) -> Path:
    """Returns the layer. It holds no links, so any copy of it is whole."""
    definition = runtime_definition()
    packages, tree = work / "packages", work / "tree"
    conda.install(
        [f"python={definition.python}", *definition.packages],
        packages,
        subdir=architecture.subdir,
        glibc=definition.glibc,
        as_of=definition.as_of,
        prefix=RUNTIME,
        progress=progress,
    )
    glibc = conda.install_glibc(definition.glibc, work / "glibc", architecture, progress) / "lib64"

    folder = RUNTIME.lstrip("/")
    runtime = tree / folder
    library = f"lib/python{definition.python_series}"

    # The binary's RPATH is $ORIGIN/../lib. That serves every library it loads, and outranks LD_LIBRARY_PATH.
    python = elf.with_loader((packages / "bin/python").read_bytes(), f"{RUNTIME}/ld.so")
    _write_binary(runtime / "bin/python", python)
    _write_binary(runtime / "ld.so", (glibc / architecture.loader).read_bytes())
    for name in definition.libraries:
        source = glibc if (glibc / name).exists() else packages / "lib"
        _write_binary(runtime / "lib" / name, (source / name).read_bytes())

    # With this file Python takes its path as given: it searches for nothing, and skips the site module.
    search = [f"../{library}", f"../{library}/lib-dynload", f"../{library}/site-packages", AGENT]
    (runtime / "bin/python._pth").write_text("".join(f"{line}\n" for line in search))

    (packages / library).rename(runtime / library)
    toolchain.install_wheels(runtime / library / "site-packages", architecture, progress)
    cache.remove_matching(runtime / library, [*definition.prune, "**/__pycache__"])
    for module in list((runtime / library / "lib-dynload").iterdir()):
        _write_binary(module, module.read_bytes())
    toolchain.compile_bytecode(tree, folder, "unchecked-hash", progress)
    return layers.pack(tree)


def _write_binary(path: Path, binary: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a hard link into the cache of packages.
    path.write_bytes(elf.stripped(binary))
    path.chmod(0o755)
